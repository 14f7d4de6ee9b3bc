"""`jsonl`: plain JSON Lines with media files beside them, for ms-swift, axolotl and unsloth.

Tool calls have OpenAI's form, which all three read. Pairs, KTO labels, loss switches and boxes have ms-swift's.
"""

import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import xxhash
from msgspec.structs import replace

from vlmprep.dataset.files import write_bytes
from vlmprep.dataset.manifest import FileEntry, Manifest
from vlmprep.dataset.schema import OWN_COLUMNS
from vlmprep.errors import DataError
from vlmprep.grounding.marks import MARK, holds
from vlmprep.grounding.swift import as_objects
from vlmprep.notes import Note, Notes
from vlmprep.records import MEDIA_KINDS, Chat, Message, marked_parts
from vlmprep.storage import Location, base_name, is_url, is_web, join
from vlmprep.storage.retry import retry_writes
from vlmprep.storage.threads import each
from vlmprep.targets.base import (
    Contents,
    RowGroup,
    Shard,
    Target,
    check_local_file,
    check_one_kind,
    media_suffix,
    unsupported,
)
from vlmprep.targets.native import training_split
from vlmprep.targets.turns import check_results_follow_calls, extras, has_masked_text, with_reasoning

# `datasets` takes a file's columns and their types from its first 10 MiB, and fails on any that come later.
_TYPED_BYTES = 8 * 10**6
_SWIFT_COMMANDS = {"preference": "rlhf --rlhf_type dpo", "kto": "rlhf --rlhf_type kto", "text": "pt"}
# ms-swift would take a column of one of these names for a part of the chat.
_READ_BY_SWIFT = {
    "system", "system_prompt", "image", "audio", "video", "conversation", "conversations", "objects",
    "rejected_response", "rejected_messages", "rejected_images",
}  # fmt: skip
_READ_BESIDE_TEXT = {
    "query", "prompt", "input", "instruction", "question", "problem", "history",
    "response", "answer", "output", "targets", "target", "answer_key", "answers", "solution", "completion", "content",
}  # fmt: skip
_SWIFT_TAG = re.compile("<bbox>|<ref-object>")
_AS_OBJECTS = Note(
    "boxes_as_objects",
    "rows have their boxes in `objects`, which only ms-swift reads",
    "For axolotl or unsloth, write them as text with --box-style NAME. For Qwen's JSON in ms-swift, set "
    "QWENVL_BBOX_FORMAT=new.",
)


class JsonlTarget(Target[Chat]):
    """Writes `SPLIT/part-N.jsonl`, and the media of its rows in `SPLIT/media-N/`."""

    own_columns = OWN_COLUMNS | _READ_BY_SWIFT

    def check(self, record: Chat) -> None:
        messages = record.turns
        if has_masked_text([message for message in messages if message.role == "assistant"]):
            raise unsupported(
                "part of an answer is masked, which these trainers have no common way to say; "
                "`vlmprep prepare` honours it"
            )
        if record.kind == "preference":
            _check_pair(record)
        check_results_follow_calls(record.messages, "ms-swift")
        for kind, items in record.media.items():
            if items and sum(with_reasoning(message).count(f"<{kind}>") for message in messages) != len(items):
                raise unsupported(
                    f"the text holds a literal <{kind}>, which would be taken for a media mark; reword it"
                )
            for item in items:
                if item.data is None and not is_web(item.path or ""):
                    check_local_file(item, kind, "ms-swift")

    def keeps_boxes(self, chat: Chat, notes: Notes) -> bool:
        """ms-swift gives both sides of a pair the same boxes, quotes one in a call, and fills any tag of its own."""
        calls = (call for message in chat.messages for call in message.tool_calls or ())
        if chat.kind == "preference" or any(MARK.search(call.arguments) for call in calls) or holds(chat, _SWIFT_TAG):
            return False
        notes[_AS_OBJECTS] += 1
        return True

    def prompt(self, chat: Chat) -> Chat:
        prompt = super().prompt(chat)
        kinds = [kind for kind, items in prompt.media.items() if items]
        messages = [
            replace(message, content=marked_parts(with_reasoning(message), kinds), reasoning_content=None)
            for message in prompt.messages
        ]
        return replace(prompt, messages=messages)

    def check_contents(self, contents: Contents) -> None:
        check_one_kind(contents.kinds)
        taken = [name for name in contents.kept.serialized if name.lower() in _READ_BESIDE_TEXT]
        if taken and "text" in contents.kinds:
            raise DataError(
                f"beside plain text, ms-swift would read the column {taken[0]!r} as a turn. "
                f"Rename it: --keep my_{taken[0]}={taken[0]}"
            )

    def write(self, folder: Location, shard: Shard, groups: Iterable[RowGroup[Chat]]) -> list[FileEntry]:
        """A line whose keys and types the file's start would not show is moved there."""
        media: dict[str, FileEntry] = {}
        early: list[bytes] = []
        lines: list[bytes] = []
        shapes: set[tuple[str, type]] = set()
        size = 0
        for group in groups:
            files: dict[str, bytes] = {}
            for chat in group.records:
                row = _row(chat, shard, files)
                line, known = msgspec.json.encode(row) + b"\n", len(shapes)
                shapes.update(_filled_keys(row, ""))
                size += len(line)
                (early if size > _TYPED_BYTES and len(shapes) > known else lines).append(line)
            new = [(path, data) for path, data in files.items() if path not in media]
            media |= {entry["path"]: entry for entry in each(lambda file: _write_media(folder, *file), new)}
        entry = write_bytes(folder, f"{shard.split}/part-{shard.number:05}.jsonl", early + lines)
        return [{**entry, "rows": len(early) + len(lines)}, *media.values()]

    @staticmethod
    def loading_lines(manifest: Manifest, place: str) -> str:
        lines, train = [], training_split(manifest)
        if is_url(place):
            remote, place = place, base_name(place)
            lines.append(f"vlmprep copy {shlex.join([remote, place])}")
        words = [f"swift {_SWIFT_COMMANDS.get(manifest['kinds'][0], 'sft')}"]
        if any(manifest["statistics"].get(f"{kind}s") for kind in MEDIA_KINDS):
            lines.insert(0, "# Media paths start in any split's folder.")
            words[0] = f"ROOT_IMAGE_DIR={shlex.quote(join(place, train))} {words[0]}"
        for flag, split in (("--dataset", train), ("--val_dataset", "validation")):
            if split in manifest["splits"] and (flag == "--dataset" or split != train):
                words.append(f"{flag} {shlex.quote(join(place, split))}/*.jsonl")
        return "\n".join([*lines, " \\\n    ".join(words) + "  # and your model's settings"])


def _check_pair(chat: Chat) -> None:
    """ms-swift puts `rejected_response` in the place of all that follows the last user turn."""
    endings = [chat.chosen or [], chat.rejected or []]
    is_plain = all(
        len(ending) == 1 and not ending[0].tool_calls and ending[0].weight and ending[0].role == "assistant"
        for ending in endings
    )
    if not (is_plain and chat.messages and chat.messages[-1].role == "user"):
        raise unsupported("here a pair is a user's turn and two plain answers; --target trl takes tool calls too")
    if any(part.type != "text" for [answer] in endings for part in answer.content):
        raise unsupported("an answer of the pair holds media, and only its prompt can")


def _row(chat: Chat, shard: Shard, files: dict[str, bytes]) -> dict[str, Any]:
    """Return the chat's line, and add the media that it names to `files`, by their paths in the dataset."""
    row: dict[str, Any] = {"id": chat.id, "source": chat.source}
    objects = None
    if chat.grounding and not chat.grounding.written_as:
        chat, objects = as_objects(chat)
    if chat.text is None:
        row["messages"] = list(map(_turn, [*chat.messages, *(chat.chosen or ())]))
    optional = {
        "text": chat.text,
        "rejected_response": with_reasoning(chat.rejected[0]) if chat.rejected else None,
        "label": chat.label,
        "chat_template_kwargs": msgspec.json.decode(chat.template_args) if chat.template_args else None,
        "tools": chat.tools,  # As JSON text, so that no definition gains another's keys.
        "objects": objects,
    }
    row |= {name: value for name, value in optional.items() if value is not None}
    for kind, items in chat.media.items():
        if kind not in shard.contents.media:
            continue
        paths = row[f"{kind}s"] = []
        for item in items:
            if item.data is None:
                paths.append(item.path)
                continue
            # Named by its content, an item that many rows share is written once for each shard.
            name = f"{xxhash.xxh3_128_hexdigest(item.data)}.{media_suffix(kind, item.data)}"
            files[path := f"{shard.split}/media-{shard.number:05}/{name}"] = item.data
            paths.append(f"../{path}")  # Trainers take one folder for all paths, and this is right from any split's.
    return row | dict.fromkeys(shard.contents.kept.serialized) | (chat.kept or {})


def _turn(message: Message) -> dict[str, Any]:
    """ms-swift drops `reasoning_content`, so reasoning is written into the text."""
    turn = {"role": message.role, "content": with_reasoning(message), **extras(message)}
    turn.pop("reasoning_content", None)
    if turn.pop("weight", None) == 0:
        turn["loss"] = False
    return turn


def _filled_keys(value: Any, path: str) -> Iterator[tuple[str, type]]:
    """Yield the place and the type of each value that is not null."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _filled_keys(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _filled_keys(item, path)
    elif value is not None:
        yield path, type(value)


def _write_media(folder: Location, path: str, data: bytes) -> FileEntry:
    return retry_writes(lambda: write_bytes(folder, path, [data]))
