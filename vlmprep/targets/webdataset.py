"""`webdataset`: tar shards for Megatron-Energon. A sample is `KEY.json` and the media members that it names."""

import re
import shlex
import tarfile
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import msgspec

from vlmprep.dataset.manifest import FileEntry, Manifest
from vlmprep.dataset.schema import OWN_COLUMNS
from vlmprep.records import Chat, MediaKind, Message
from vlmprep.storage import Location
from vlmprep.targets.base import RowGroup, Shard, ShardFormat, Target, media_suffix
from vlmprep.targets.turns import extras, has_masked_text, marked_text, typed_parts

_SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}
_ENERGON_SPLITS = {"validation": "val"}
_MARK = re.compile("<(?:image|audio|video)>")


class WebDatasetTarget(Target[Chat]):
    """Writes each chat as ShareGPT-style JSON beside its media."""

    own_columns = OWN_COLUMNS | {"conversations", "kto_tag", "original_names"}

    def write(self, folder: Location, shard: Shard, groups: Iterable[RowGroup[Chat]]) -> list[FileEntry]:
        samples = (
            (_sample(f"{shard.split}_{index:09}", chat), 1)  # Energon wants keys that are unique across splits.
            for group in groups
            for index, chat in enumerate(group.records, group.first_row)
        )
        tar = ShardFormat(".tar", b"", bytes(2 * tarfile.BLOCKSIZE), self.options.shard_size)
        return tar.write(folder, shard, samples)

    @staticmethod
    def loading_lines(manifest: Manifest, place: str) -> str:
        patterns = (f"{_ENERGON_SPLITS.get(name, name)}:{name}/.*" for name in manifest["splits"])
        parts = " ".join(f"--split-parts '{pattern}'" for pattern in patterns)
        return f"""\
energon prepare {shlex.quote(place)} --non-interactive --force-overwrite \\
    --sample-type CrudeWebdataset {parts}"""


def _sample(key: str, chat: Chat) -> bytes:
    row: dict[str, Any] = {"id": chat.id, "source": chat.source}
    if chat.text is None:
        row["conversations"] = list(map(_turn, chat.messages))
    optional = {
        "text": chat.text,
        "tools": chat.tools,
        "chosen": list(map(_turn, chat.chosen or ())) or None,
        "rejected": list(map(_turn, chat.rejected or ())) or None,
        "kto_tag": chat.label,
        "chat_template_kwargs": msgspec.json.decode(chat.template_args) if chat.template_args else None,
    }
    row |= {name: value for name, value in optional.items() if value is not None}
    row |= chat.kept or {}
    members: dict[str, bytes] = {}
    for kind, items in chat.media.items():
        names = row[f"{kind}s"] = []
        for position, item in enumerate(items):
            if item.data is None:
                names.append(item.path)
                continue
            names.append(name := f"{key}.{_suffix(kind, position, item.data)}")
            members[name] = item.data
            if item.path:
                row.setdefault("original_names", {})[name] = item.path
    members = {f"{key}.json": msgspec.json.encode(row), **members}
    return b"".join(block for name, data in members.items() for block in _member(name, data))


def _turn(message: Message) -> dict[str, Any]:
    value = marked_text(message) if _reads_back_from_text(message) else typed_parts(message)
    return {"from": _SPEAKERS[message.role], "value": value, **extras(message)}


def _reads_back_from_text(message: Message) -> bool:
    """In a string, a mark is always media, except in an answer, where it is always text."""
    parts = message.content
    if has_masked_text([message]) or any(first.type == second.type == "text" for first, second in pairwise(parts)):
        return False
    if message.role == "assistant":
        return all(part.type == "text" for part in parts)
    return not any(_MARK.search(part.text or "") for part in parts)


def _suffix(kind: MediaKind, position: int, data: bytes) -> str:
    if kind == "image":
        return f"image_{position}.img" if position else "img"
    return f"{kind}_{position}.{media_suffix(kind, data)}"


def _member(name: str, data: bytes) -> tuple[bytes, bytes, bytes]:
    """Return a tar member with no time and no owner, so that the same rows give the same bytes."""
    info = tarfile.TarInfo(name)
    info.size = len(data)
    return info.tobuf(), data, bytes(-len(data) % tarfile.BLOCKSIZE)
