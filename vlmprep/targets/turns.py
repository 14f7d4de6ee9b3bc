"""Messages in the forms that trainers read, and checks for the trainers that make their own labels."""

from typing import Any

from msgspec import Struct

from vlmprep.errors import RowError
from vlmprep.records import Message, Reason
from vlmprep.targets.base import unsupported


class Turn(Struct, gc=False):
    """A message whose content is a string, with marks such as `<image>` for its media."""

    role: str
    content: str


def marked_text(message: Message) -> str:
    if len(parts := message.content) == 1 and parts[0].type == "text":  # Most messages are so, and this is quicker.
        return parts[0].text or ""
    return "".join(part.text or "" if part.type == "text" else f"<{part.type}>" for part in message.content)


def with_reasoning(message: Message) -> str:
    """Return the message's marked text, after its reasoning in `<think>` tags."""
    text = marked_text(message)
    return f"<think>\n{message.reasoning_content}\n</think>\n\n{text}" if message.reasoning_content else text


def typed_parts(message: Message) -> list[dict[str, object]]:
    return [
        {"type": "text", "text": part.text or "", **({"masked": True} if part.masked else {})}
        if part.type == "text"
        else {"type": part.type}
        for part in message.content
    ]


def has_masked_text(messages: list[Message]) -> bool:
    return any(part.masked for message in messages for part in message.content)


def extras(message: Message) -> dict[str, Any]:
    """Return whatever the message has beyond a role and content, under OpenAI's names. Arguments stay JSON text."""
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


def check_answers(messages: list[Message], trainer: str, may_be_empty: bool = False) -> None:
    """Reject a chat that a trainer which supervises every answer would learn wrongly, or not at all."""
    answers = [message for message in messages if message.role == "assistant"]
    if not may_be_empty and not any(map(_says_something, answers)):
        raise RowError(Reason.NO_LABELS, "the chat has no answer, so there is nothing to learn")
    if not all(message.weight for message in answers):
        raise unsupported(
            f"an answer is switched off by its weight, but {trainer} would train on it; `vlmprep prepare` honours it"
        )
    if has_masked_text(answers):
        raise unsupported(f"part of an answer is masked, but {trainer} would train on it; `vlmprep prepare` honours it")


def check_results_follow_calls(messages: list[Message], trainer: str) -> None:
    """Text has no call ids, so only their order pairs a result with its call."""
    ids: list[str | None] = []
    position = 0
    for message in messages:
        if message.role != "tool":
            ids, position = [call.id for call in message.tool_calls or ()], 0
            continue
        own = message.tool_call_id
        if own and own in ids and ids[position : position + 1] != [own]:
            raise unsupported(
                f"tool results are not in the order of their calls, and {trainer} keeps no call ids; sort them"
            )
        position += 1


def _says_something(message: Message) -> bool:
    return bool(message.tool_calls or message.reasoning_content) or any(
        (part.text or "").strip() for part in message.content
    )
