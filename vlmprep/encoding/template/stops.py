"""Gives a stop token to the turns for which a template writes none, as `--stop-token` asks."""

import re
from bisect import bisect_right
from itertools import pairwise

from vlmprep.config.model import AUTO
from vlmprep.encoding.draft import Draft
from vlmprep.errors import UsageError
from vlmprep.model.files import find_files
from vlmprep.model.processor import Model

# A turn with no stop token is taken to end at its last word, but think tags may follow that.
_LAST_TAGS = re.compile(r"(?:\s*</?think>)*")


def stop_token(setting: str | None, model: Model) -> str | None:
    """Return the token that the setting names. For `auto`, that is the first at which the model's generation ends."""
    if setting is None:
        return None
    added = {number: token.content for number, token in model.tokenizer.added_tokens_decoder.items()}
    if setting != AUTO:
        if setting not in added.values():
            raise UsageError(f"--stop-token {setting!r} is not a special token of this model. Give one, or {AUTO}.")
        return setting
    # transformers looks in the same places, in this order.
    files = find_files(model.info.pinned_name)
    config = files.read("config.json")
    stated = (files.read("generation_config.json"), config, config.get("text_config") or {})
    for ids in [*(each.get("eos_token_id") for each in stated), model.tokenizer.eos_token_id]:
        for number in ids if isinstance(ids, list) else [ids]:
            if number in added:
                return str(added[number])
    raise UsageError(f"{model.info.name} names no end token. Give the one that it is to learn: --stop-token TOKEN.")


def with_stops(draft: Draft, ends: list[int], token: str) -> Draft:
    """Return the draft with the token after each of these turns' ends, which are in order.

    The token is supervised where the text before it is. White space after the chat's last one is left out.
    """
    text = draft.text
    places = [match.end() for end in ends if (match := _LAST_TAGS.match(text, end))]
    pieces = [text[start:end] for start, end in pairwise([0, *places, len(text)])]
    pieces[-1] = pieces[-1] if pieces[-1].strip() else ""
    moved_ends = dict(zip(ends, places, strict=True))

    def moved(position: int) -> int:
        return position + len(token) * bisect_right(places, position)

    supervised = [(moved(start), moved(moved_ends.get(end, end))) for start, end in draft.supervised]
    masked = [(moved(start), moved(end - 1) + 1) for start, end in draft.masked]
    return Draft(token.join(pieces), supervised, masked=masked)
