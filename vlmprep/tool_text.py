"""Tools as text, for templates and trainers that would leave them out."""

import json
from typing import Any

from msgspec.structs import replace

from vlmprep.errors import RowError
from vlmprep.records import Message, Part, Reason

_PREFACE = (
    "You can call the tools below. To call one, write "
    '<tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>.\n<tools>\n'
)

dump_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode  # As a template's `tojson` writes.


def parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RowError(Reason.BAD_CONVERSATION, f"{what} are not valid JSON: {error}.") from None


def spell_out_tools(
    messages: list[Message],
    tools: str | None,
    *,
    takes_tools: bool = False,
    takes_calls: bool = False,
    takes_results: bool = False,
    takes_system: bool = True,
) -> tuple[list[Message], str | None]:
    """Turn into text whichever of definitions, calls and results the reader does not take.

    Gives `messages` itself where there is nothing to do.
    """
    for message in messages:
        if tools or message.tool_calls or message.role == "tool":
            break
    else:
        return messages, tools  # Most chats have nothing to spell out.
    if not takes_calls and any(message.tool_calls for message in messages):
        messages = [_with_calls(message) if message.tool_calls else message for message in messages]
    if not takes_results and any(message.role == "tool" for message in messages):
        messages = _results_as_user(messages)
    if tools and not takes_tools:
        if definitions := parse_json(tools, "The tools"):
            messages = _with_definitions(messages, definitions, takes_system)
        tools = None
    return messages, tools


def _joined(first: list[Part], gap: str, second: list[Part]) -> list[Part]:
    """Return both lists with `gap` between.

    Touching texts become one part, since some templates read only the first. A masked text stays a part of its own.
    """
    first, second = ([part for part in parts if part.text or part.type != "text"] for parts in (first, second))
    if not (first and second):
        return first or second
    if first[-1].text and first[-1].masked is not True:
        gap = f"{first.pop().text}{gap}"
    if second[0].text and second[0].masked is not True:
        gap = f"{gap}{second.pop(0).text}"
    return [*first, Part("text", gap), *second]


def _with_calls(message: Message) -> Message:
    calls = (
        dump_json({"name": call.name, "arguments": parse_json(call.arguments, "A tool call's arguments")})
        for call in message.tool_calls or ()
    )
    text = "\n".join(f"<tool_call>{call}</tool_call>" for call in calls)
    return replace(message, content=_joined(message.content, "\n", [Part("text", text)]), tool_calls=None)


def _results_as_user(messages: list[Message]) -> list[Message]:
    """Results that follow each other share a turn, so that roles still alternate."""
    turns: list[Message] = []
    for index, message in enumerate(messages):
        if message.role == "tool":
            parts = _joined([Part("text", "<tool_response>")], "", message.content)
            parts = _joined(parts, "", [Part("text", "</tool_response>")])
            if index and messages[index - 1].role == "tool":
                parts = _joined(turns.pop().content, "\n", parts)
            message = Message("user", parts)
        turns.append(message)
    return turns


def _with_definitions(messages: list[Message], definitions: list[Any], takes_system: bool) -> list[Message]:
    listing = Message("system", [Part("text", _PREFACE + "\n".join(map(dump_json, definitions)) + "\n</tools>")])
    roles = [message.role for message in messages]
    if not takes_system and "user" in roles:
        at = roles.index("user")
        content = _joined(listing.content, "\n\n", messages[at].content)
    elif roles[0] == "system":
        at, content = 0, _joined(messages[0].content, "\n\n", listing.content)
    else:
        return [listing, *messages]
    return [*messages[:at], replace(messages[at], content=content), *messages[at + 1 :]]
