"""`llamafactory`: what LLaMA-Factory would itself save at `tokenized_path`, which is a `save_to_disk` folder."""

import json
import posixpath
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from vlmprep.dataset import schema
from vlmprep.dataset.arrays import column
from vlmprep.dataset.files import File, write_bytes
from vlmprep.dataset.manifest import Manifest
from vlmprep.records import Sample
from vlmprep.storage import Folder
from vlmprep.storage.stamps import digest
from vlmprep.targets.base import Contents, Group, Part, Target
from vlmprep.targets.bounded import Block, Container
from vlmprep.targets.limits import local_file, one_kind, unsupported
from vlmprep.targets.llamafactory_rows import answer_start, kto_columns, pack_columns, sequence_columns
from vlmprep.targets.loading import llamafactory_width

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_BATCH_TOKENS = 2**19  # Padding can make a group of short packs many times its size.
_QWEN_SHORTEST_SIDE = 28


class LlamaFactoryTarget(Target):
    """One sample, pair or KTO row a row."""

    def check(self, record: Sample) -> None:
        if record.videos:
            raise unsupported(
                "LLaMA-Factory picks and scales a video's frames its own way, so they would not match these tokens; "
                "use --target parquet"
            )
        for item in record.audios:
            local_file(item, "audio", "LLaMA-Factory")
        for item in record.images:
            if item.data is None:
                local_file(item, "image", "LLaMA-Factory")
            if self.model and "Qwen" in self.model.processor and item.size and min(item.size) < _QWEN_SHORTEST_SIDE:
                raise unsupported(
                    f"LLaMA-Factory stretches an image with a side under {_QWEN_SHORTEST_SIDE} pixels, "
                    "so it would not match these tokens; enlarge it, or use --target parquet"
                )
        if record.kind == "kto" and record.media_spans and record.media_spans[-1].end > answer_start(record):
            raise unsupported("the judged answer holds media, and LLaMA-Factory lends each answer to another row")

    def check_contents(self, contents: Contents) -> None:
        one_kind(contents.kinds, alike={"chat", "text"})

    def write(self, folder: Folder, part: Part, groups: Iterable[Group]) -> list[File]:
        batches = (self._batch(rows) for group in groups for rows in self._slices(group))
        first = next(batches)
        stream = Container(".arrow", first.schema.serialize().to_pybytes(), _END_OF_STREAM, self.settings.shard_size)
        blocks = (block for batch in chain([first], batches) for block in _blocks(batch, stream.room))
        return stream.write(folder, part, blocks)

    def finish(self, folder: Folder, manifest: Manifest) -> list[File]:
        """No features are named, so that any release of `datasets` infers them from the files."""
        documents: dict[str, Any] = {"dataset_dict.json": {"splits": list(manifest["splits"])}}
        for name, split in manifest["splits"].items():
            documents[f"{name}/dataset_info.json"] = {}
            documents[f"{name}/state.json"] = {
                "_data_files": [{"filename": posixpath.basename(file["path"])} for file in split["files"]],
                "_fingerprint": digest("".join(file["sha256"] for file in split["files"]).encode())[:16],
                "_format_columns": None,
                "_format_kwargs": {},
                "_format_type": None,
                "_output_all_columns": False,
                "_split": name,
            }
        return [write_bytes(folder, path, [json.dumps(value, indent=2).encode()]) for path, value in documents.items()]

    def _slices(self, group: Group) -> Iterator[list[list[Sample]]]:
        yield [[sample] for sample in group.records]

    def _columns(self, rows: list[list[Sample]]) -> dict[str, pa.Array]:
        samples = [sample for [sample] in rows]
        own = [(sample.input_ids, sample.labels) for sample in samples]
        if samples[0].kind == "preference":
            rejected = [(sample.rejected_input_ids, sample.rejected_labels) for sample in samples]
            return sequence_columns(own, "chosen_") | sequence_columns(rejected, "rejected_")
        return sequence_columns(own) | (
            kto_columns(samples, self.settings.max_length) if samples[0].kind == "kto" else {}
        )

    def _batch(self, rows: list[list[Sample]]) -> pa.RecordBatch:
        """No `id` or `source`: LLaMA-Factory makes a tensor of every column that it does not know."""
        paths = pa.list_(pa.string())
        media = {
            "images": column([[item for sample in row for item in sample.images] for row in rows], schema.MEDIA),
            "videos": column([[] for _ in rows], paths),
            "audios": column([[item.path for sample in row for item in sample.audios] for row in rows], paths),
        }
        columns = self._columns(rows) | media
        return pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))


class PackedLlamaFactoryTarget(LlamaFactoryTarget):
    """Its neat packs."""

    def _slices(self, group: Group) -> Iterator[list[list[Sample]]]:
        packs = [group.records[start:end] for start, end in pairwise([0, *np.cumsum(group.counts)])]
        step = max(1, _BATCH_TOKENS // self.settings.max_length)
        return (packs[start : start + step] for start in range(0, len(packs), step))

    def _columns(self, rows: list[list[Sample]]) -> dict[str, pa.Array]:
        assert self.model
        return pack_columns(rows, llamafactory_width(self.settings.max_length), self.model.pad_token_id)


def _blocks(batch: pa.RecordBatch, most_bytes: int) -> Iterator[Block]:
    """Small blocks let a file be filled close to its limit."""
    if len(batch) > 1 and pa.ipc.get_record_batch_size(batch) > most_bytes // 8:
        yield from _blocks(batch.slice(0, len(batch) // 2), most_bytes)
        yield from _blocks(batch.slice(len(batch) // 2), most_bytes)
    else:
        yield batch.serialize().to_pybytes(), len(batch)
