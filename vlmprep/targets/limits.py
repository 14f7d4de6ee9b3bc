"""What several trainers cannot take, each with the way out."""

from collections.abc import Set

from vlmprep.errors import DataError, RowError
from vlmprep.records import Chat, Kind, Media, MediaKind, Message, Reason
from vlmprep.storage import is_url, redact

_KINDS = {
    "text": "a plain-text row has no turns",
    "preference": "the row is a preference pair",
    "kto": "the row has a KTO label",
}


def unsupported(message: str) -> RowError:
    return RowError(Reason.UNSUPPORTED_CONTENT, message)


def one_kind(kinds: Set[Kind], alike: Set[Kind] = frozenset()) -> None:
    """Only kinds that are `alike` may share a dataset."""
    if len(kinds) > 1 and not kinds <= alike:
        raise DataError(
            f"the sources mix {' and '.join(sorted(kinds))} rows, which different trainers read. "
            "Write a dataset for each kind."
        )


def only_conversations(chat: Chat, target: str) -> None:
    if cause := _KINDS.get(chat.kind):
        raise unsupported(f"{cause}, which --target {target} cannot express; --target trl can")


def _says_something(message: Message) -> bool:
    return bool(message.tool_calls or message.reasoning_content) or any(
        (part.text or "").strip() for part in message.content
    )


def trained_on_every_answer(messages: list[Message], trainer: str, may_be_empty: bool = False) -> None:
    """For a trainer that makes its own labels."""
    answers = [message for message in messages if message.role == "assistant"]
    if not may_be_empty and not any(map(_says_something, answers)):
        raise RowError(Reason.NO_LABELS, "the chat has no answer, so there is nothing to learn")
    if not all(message.weight for message in answers):
        raise unsupported(
            f"an answer is switched off by its weight, but {trainer} would train on it; `vlmprep prepare` honours it"
        )


def local_file(item: Media, kind: MediaKind, trainer: str) -> None:
    """For a trainer that opens this kind of media by its path."""
    if item.data is not None:
        raise unsupported(f"{trainer} reads {kind} only from files: keep it in files, and pass --media link")
    if item.path and is_url(item.path):
        raise unsupported(f"{trainer} cannot open {redact(item.path)}: copy it to a local disk")
