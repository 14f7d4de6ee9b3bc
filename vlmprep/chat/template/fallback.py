"""Tools as text, for templates that would leave them out."""

from typing import Any

from msgspec.structs import replace

from vlmprep.chat.template.dialect import Dialect, dump_json, parse_json, say
from vlmprep.records import Message, Part

_PREFACE = (
    "You can call the tools below. To call one, write "
    '<tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>.\n<tools>\n'
)


def spell_out_tools(dialect: Dialect, messages: list[Message], tools: str | None) -> tuple[list[Message], str | None]:
    """Turn into text whichever of definitions, calls and results the template does not take.

    Gives `messages` itself where there is nothing to do.
    """
    if not dialect.takes_calls and any(message.tool_calls for message in messages):
        messages = [_with_calls(message) if message.tool_calls else message for message in messages]
    if not dialect.takes_results and any(message.role == "tool" for message in messages):
        messages = _results_as_user(messages)
    if tools and not dialect.takes_tools:
        if definitions := parse_json(tools, "The tools"):
            messages = _with_definitions(messages, definitions, dialect.takes_system)
        tools = None
    return messages, tools


def _joined(first: list[Part], gap: str, second: list[Part]) -> list[Part]:
    """Both lists with `gap` between. Touching texts become one part, since some templates read only the first."""
    first, second = ([part for part in parts if part.text or part.type != "text"] for parts in (first, second))
    if not (first and second):
        return first or second
    if first[-1].text:
        gap = f"{first.pop().text}{gap}"
    if second[0].text:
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
    listing = say("system", _PREFACE + "\n".join(map(dump_json, definitions)) + "\n</tools>")
    roles = [message.role for message in messages]
    if not takes_system and "user" in roles:
        at = roles.index("user")
        content = _joined(listing.content, "\n\n", messages[at].content)
    elif roles[0] == "system":
        at, content = 0, _joined(messages[0].content, "\n\n", listing.content)
    else:
        return [listing, *messages]
    return [*messages[:at], replace(messages[at], content=content), *messages[at + 1 :]]
