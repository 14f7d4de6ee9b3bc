"""A message in the forms that other tools read."""

from typing import Any, NamedTuple

from vlmprep.records import Message


class Turn(NamedTuple):
    role: str
    content: str


def marked_text(message: Message) -> str:
    return "".join(part.text or "" if part.type == "text" else f"<{part.type}>" for part in message.content)


def typed_parts(message: Message) -> list[dict[str, str]]:
    return [
        {"type": "text", "text": part.text or ""} if part.type == "text" else {"type": part.type}
        for part in message.content
    ]


def extras(message: Message) -> dict[str, Any]:
    """Whatever it has beyond a role and content, under OpenAI's names. Arguments stay JSON text."""
    calls = [
        {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        | ({} if call.id is None else {"id": call.id})
        for call in message.tool_calls or ()
    ]
    fields = {
        "reasoning_content": message.reasoning_content,
        "tool_calls": calls or None,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
        "weight": None if message.weight else 0,
    }
    return {name: value for name, value in fields.items() if value is not None}
