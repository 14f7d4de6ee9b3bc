"""The strings that open and end an assistant's turn, learned from probe chats."""

import re
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from vlmprep.encoding.template.dialect import ANSWER, ASK, CALL, LAST_ANSWER, PLAIN_CHAT, RESULT, TOOLS, Dialect
from vlmprep.errors import UsageError
from vlmprep.records import Message

# Strings are compared by tags and words, so that `<think>` and `</think>` have no common start.
_TAG = re.compile(r"<[^<>\n]+>|\[[^\[\]\n]+\]")
_ATOM = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)


class Opening(Struct, frozen=True):
    """What the model is given before it generates."""

    lead: str  # Always written: the end of the turn before, then the header.
    header: str
    prefill: list[str]  # The rest of the generation prompt, such as `<think>`; a finished turn may lack it.


class Boundaries(Struct, frozen=True):
    after_user: Opening
    after_tool: Opening
    stops: list[str]


def learn_boundaries(dialect: Dialect) -> Boundaries:
    after_user = _opening(dialect, [ASK], "Askq", None)
    stops = _text_stops(dialect, after_user)
    tools = TOOLS if dialect.takes_tools else None
    after_tool = after_user
    if dialect.takes_results:
        after_tool = _opening(dialect, [ASK, CALL if dialect.takes_calls else ANSWER, RESULT], "Resultq", tools)
        if not dialect.takes_calls:
            stops += _first_tag(_between(dialect.attempt([ASK, ANSWER, RESULT], tools), "Ansq", "Resultq"), stops)
    if dialect.takes_calls:
        stops += _call_stops(dialect, tools, stops)
    return Boundaries(after_user, after_tool, [stop for stop in dict.fromkeys(stops) if stop])


def _between(text: str, start: str, end: str | None = None) -> str:
    rest = text.rpartition(start)[2] if start in text else ""
    return rest.partition(end)[0] if end else rest


def _common(*texts: str) -> str:
    columns = zip(*map(_ATOM.findall, texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def _opening(dialect: Dialect, before: list[Message], word: str, tools: str | None) -> Opening:
    """Compare the generation prompt with what precedes each sort of finished turn."""
    endings = [[ANSWER], PLAIN_CHAT[1:], [replace(ANSWER, reasoning_content="Thinkq")]]
    if dialect.takes_calls:
        endings.append([CALL])
    texts = filter(None, (dialect.attempt(before + ending, tools) for ending in endings))
    written = _common(*(re.split("Ansq|Thinkq", _between(text, word))[0] for text in texts))
    prompt, unprompted = (_between(dialect.attempt(before, tools, flag), word) for flag in (True, False))
    closer = _common(prompt, unprompted)
    if prompt == closer:  # The template has no generation prompt, or always writes it.
        prompt = prompt if prompt.startswith(written) else written.rstrip(" ")
    lead = re.split("</?think>", _common(prompt, written))[0]
    header, prefill = lead[len(closer) :], _ATOM.findall(prompt[len(lead) :])
    if before[-1].role == "user" and prefill and _contradicts(header, prefill[0], written[len(lead) :]):
        raise UsageError(
            f"The chat template cannot be labelled safely: it prompts for an answer with {prompt!r}, but writes "
            f"{written!r} before a finished one. Give a consistent template with --chat-template."
        )
    return Opening(lead, header, prefill)


def _contradicts(header: str, prompted: str, written: str) -> bool:
    """Whether the prompt and the finished turns part ways inside the header, rather than after it."""
    return bool(written.strip()) and "think" not in prompted and (not header.strip() or prompted.isalnum())


def _text_stops(dialect: Dialect, opening: Opening) -> list[str]:
    """What follows both an earlier answer and the last one; where they differ, the first tag after each."""
    text = dialect.render(PLAIN_CHAT)
    earlier, last = _between(text, "Ansq", "Moreq"), _between(text, "Lastq")
    if not opening.header and (closer := _TAG.match(opening.lead)):  # It may prompt again after the last answer.
        last = last.removesuffix(opening.lead[closer.end() :])
    if shared := _common(earlier, last).strip():
        return [shared]
    return _first_tag(earlier, []) + _first_tag(last, [])


def _first_tag(text: str, known: list[str]) -> list[str]:
    tag = _TAG.match(text.lstrip())
    return [tag[0]] if tag and not any(stop in text for stop in known) else []


def _call_stops(dialect: Dialect, tools: str | None, text_stops: list[str]) -> list[str]:
    """Some templates end a call with a token of its own, or only with the header of its result."""
    last = _between(dialect.attempt([ASK, CALL], tools), "Valueq")
    if any(stop in last for stop in text_stops):
        return []
    if _between(dialect.render(PLAIN_CHAT), "Lastq").strip():
        return _TAG.findall(last)[-1:]
    earlier = _between(dialect.attempt([ASK, CALL, RESULT, LAST_ANSWER], tools), "Valueq", "Resultq")
    return _first_tag(earlier.removeprefix(last), [])
