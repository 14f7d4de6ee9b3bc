"""From ids and labels back to text."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from vlmprep.dataset.manifest import Manifest
from vlmprep.errors import VlmprepError
from vlmprep.records import MASKED
from vlmprep.report.samples.views import Piece
from vlmprep.report.text import counted

Run = tuple[str, bool, list[int]]  # A piece's kind, whether it is supervised, and its tokens.


class Decoder:
    """With no tokenizer, it writes the ids themselves. `caveat` says why the text is missing or may be wrong."""

    def __init__(self, media_ids: list[int], tokenizer: Any = None, caveat: str | None = None) -> None:
        self.caveat = caveat
        self._media_ids = set(media_ids)
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder if tokenizer is not None else {}
        # Some vocabularies also add words and runs of white space.
        self._control = {
            number: token.content for number, token in added.items() if token.special or token.content.startswith("<")
        }

    def pieces(self, ids: list[int], labels: list[int]) -> list[Piece]:
        pieces = []
        for at, (kind, supervised, tokens) in enumerate(self._folded(self._runs(ids, labels))):
            if kind == "media":
                pieces.append(Piece(self._fold_text(tokens), "media"))
            elif kind == "control":
                pieces += [Piece(self._control[token], "control", supervised) for token in tokens]
            else:
                pieces.append(Piece(self._text(tokens, starts=not at), "text", supervised))
        return pieces

    def _runs(self, ids: list[int], labels: list[int]) -> Iterator[Run]:
        def nature(pair: tuple[int, int]) -> tuple[str, bool]:
            token, supervised = pair[0], pair[1] != MASKED
            if token in self._media_ids and not supervised:  # A supervised one is a fault, which must show.
                return "media", False
            return "control" if token in self._control else "text", supervised

        for (kind, supervised), pairs in groupby(zip(ids, labels, strict=True), nature):
            yield kind, supervised, [token for token, _ in pairs]

    def _folded(self, runs: Iterator[Run]) -> list[Run]:
        """Join the runs of one media token that only masked control tokens and white space part, as tiles are."""
        folded: list[Run] = []
        last = None
        for kind, supervised, tokens in runs:
            if kind != "media":
                last = None if supervised or (kind == "text" and self._text(tokens).strip()) else last
                folded.append((kind, supervised, tokens))
            elif last is not None and folded[last][2][0] == tokens[0]:
                folded[last][2].extend([token for run in folded[last + 1 :] for token in run[2]] + tokens)
                del folded[last + 1 :]
            else:
                last = len(folded)
                folded.append((kind, supervised, tokens))
        return folded

    def _fold_text(self, tokens: list[int]) -> str:
        count = sum(token in self._media_ids for token in tokens)
        names = dict.fromkeys(self._control.get(token, f"id {token}") for token in tokens if token in self._media_ids)
        between = f", and {counted(len(tokens) - count, 'token')} between them" if count < len(tokens) else ""
        return f"{' '.join(names)} x {count:,}{between}"

    def _text(self, tokens: list[int], starts: bool = False) -> str:
        if self._tokenizer is None:
            return "".join(f"{token} " for token in tokens)
        # SentencePiece drops the space that a text starts with, so decode behind a token, and cut that off.
        lead = [] if starts else list(self._control)[:1]
        return self._decode(lead + tokens)[len(self._decode(lead)) :]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False))


def load_decoder(manifest: Manifest, model: str | None, warn: Callable[[str], None]) -> Decoder:
    """The decoder of the dataset's model, or of `model`, which then has to load. Chats need none."""
    info = manifest["model"]
    if not info["name"]:
        return Decoder([])
    from vlmprep.model import load_model

    tokenizer = caveat = None
    try:
        loaded = load_model(model or info["name"], manifest["settings"]["processor_arg"])
    except VlmprepError as error:
        if model:
            raise
        caveat = f"The model is out of reach, so token ids stand in for text; name a copy with -m MODEL. {error}"
    else:
        tokenizer = loaded.tokenizer
        if loaded.info.fingerprint != info["fingerprint"]:
            caveat = (
                f"The tokenizer, template or processor of {loaded.info.name} is not the one that this dataset was "
                "made with, so the text shown may be wrong. Name the right one with -m MODEL."
            )
    if caveat:
        warn(caveat)
    return Decoder(info["media_token_ids"], tokenizer, caveat)
