"""`llamafactory`: what LLaMA-Factory would itself save at `tokenized_path`, which is a `save_to_disk` folder."""

import json
import posixpath
import shlex
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from vlmprep.dataset import schema
from vlmprep.dataset.files import write_bytes
from vlmprep.dataset.manifest import FileEntry, Manifest, named_commit
from vlmprep.dataset.rows import column, lists, token_column
from vlmprep.records import MASKED, MEDIA_KINDS, Sample, Tokens
from vlmprep.storage import Location, base_name, is_url
from vlmprep.storage.stamps import digest
from vlmprep.targets.base import (
    Contents,
    EncodedRows,
    RowGroup,
    Shard,
    ShardFormat,
    Target,
    check_local_file,
    check_one_kind,
    unsupported,
)
from vlmprep.targets.native import TRAINING_METHODS, has_processor

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_BATCH_TOKENS = 2**19  # Padding can make a group of short packs many times its size.
_SHORTEST_SIDE = 28
_STRETCHED = ("Qwen", "Glm")  # The processors whose images go through LLaMA-Factory's plugin for Qwen2-VL.
# By this column LLaMA-Factory restarts Qwen-VL's 3-D positions at each sample. The padding counts as a last sample.
_PACKING_PARAMS = pa.struct(
    [
        ("sequence_boundaries", schema.TOKENS),
        *((f"{kind}_subseq_ids", schema.TOKENS) for kind in MEDIA_KINDS),
        ("right_padding_length", pa.int32()),
    ]
)


class LlamaFactoryTarget(Target[Sample]):
    """Writes a row for each sample, preference pair or KTO example."""

    holds_kept = False  # LLaMA-Factory makes a tensor of every column.

    def check(self, record: Sample) -> None:
        if record.videos:
            raise unsupported(
                "LLaMA-Factory picks and scales a video's frames its own way, so they would not match these tokens; "
                "use --target parquet"
            )
        for item in record.audios:
            check_local_file(item, "audio", "LLaMA-Factory")
        for item in record.images:
            if item.data is None:
                check_local_file(item, "image", "LLaMA-Factory")
            if (
                self.model
                and self.model.processor.startswith(_STRETCHED)
                and item.size
                and min(item.size) < _SHORTEST_SIDE
            ):
                raise unsupported(
                    f"LLaMA-Factory stretches an image with a side under {_SHORTEST_SIDE} pixels, "
                    "so it would not match these tokens; enlarge it, or use --target parquet"
                )
        if record.kind == "kto" and record.media_spans and record.media_spans[-1].end > _answer_start(record):
            raise unsupported("the judged answer holds media, and LLaMA-Factory lends each answer to another row")

    def check_contents(self, contents: Contents) -> None:
        check_one_kind(contents.kinds, alike={"chat", "text"})

    def write(self, folder: Location, shard: Shard, groups: Iterable[RowGroup[Sample]]) -> list[FileEntry]:
        batches = (self._batch(rows) for group in groups for rows in self._row_batches(group))
        first = next(batches)
        stream = ShardFormat(".arrow", first.schema.serialize().to_pybytes(), _END_OF_STREAM, self.options.shard_size)
        blocks = (block for batch in chain([first], batches) for block in _blocks(batch, stream.room))
        return stream.write(folder, shard, blocks)

    def finish(self, folder: Location, manifest: Manifest) -> list[FileEntry]:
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

    @staticmethod
    def loading_lines(manifest: Manifest, place: str) -> str:
        settings = manifest["settings"]
        lines = []
        if is_url(place):
            remote, place = place, base_name(place)
            lines.append(f"# It reads only local folders, so first: vlmprep copy {shlex.join([remote, place])}")
        lines += [
            "# In LLaMA-Factory's YAML, beside the model's template:",
            f"model_name_or_path: {json.dumps(manifest['model']['name'], ensure_ascii=False)}",
            *([f"model_revision: {json.dumps(commit)}"] if (commit := named_commit(manifest)) else []),
            f"stage: {TRAINING_METHODS.get(manifest['kinds'][0], 'SFT').lower()}",
            f"tokenized_path: {json.dumps(place, ensure_ascii=False)}",
            "dataset: unused  # It asks for a name.",
        ]
        if "added_tokens" in manifest["model"]:
            lines.append(f"# For the added tokens, copy {place}/processor/* into a copy of the model, and name that.")
            lines.append("resize_vocab: true")
        if manifest["stage"] == "packed":
            lines += ["neat_packing: true", f"cutoff_len: {_pack_width(settings['max_length'] or 0)}"]
            if has_processor(manifest) and manifest["statistics"]["images"] < manifest["statistics"]["samples"]:
                lines.append("# If it fails on a pack with no image, write unpacked rows with `vlmprep tokenize`.")
        if manifest["statistics"]["images"]:
            lines += [
                "image_min_pixels: 1  # Resized images would not match their tokens.",
                f"image_max_pixels: {2**40}",
            ]
            lines += _processor_lines(manifest["model"].get("processor", ""), settings["processor_arg"])
        return "\n".join(lines)

    def _row_batches(self, group: RowGroup[Sample]) -> Iterator[list[list[Sample]]]:
        yield [[sample] for sample in group.records]

    def _columns(self, rows: list[list[Sample]]) -> dict[str, pa.Array]:
        samples = [sample for [sample] in rows]
        own = [(sample.input_ids, sample.labels) for sample in samples]
        if samples[0].kind == "preference":
            rejected = [(sample.rejected_input_ids, sample.rejected_labels) for sample in samples]
            return _sequence_columns(own, "chosen_") | _sequence_columns(rejected, "rejected_")
        return _sequence_columns(own) | (
            _kto_columns(samples, self.options.max_length) if samples[0].kind == "kto" else {}
        )

    def _batch(self, rows: list[list[Sample]]) -> pa.RecordBatch:
        """There is no `id` or `source`, since LLaMA-Factory makes a tensor of every column that it does not know."""
        paths = pa.list_(pa.string())
        media = {
            "images": column([[item for sample in row for item in sample.images] for row in rows], schema.MEDIA),
            "videos": column([[] for _ in rows], paths),
            "audios": column([[item.path for sample in row for item in sample.audios] for row in rows], paths),
        }
        columns = self._columns(rows) | media
        return pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))


class PackedLlamaFactoryTarget(LlamaFactoryTarget):
    """Writes packs as LLaMA-Factory's `neat_packing` does: padded to one width, with the samples numbered."""

    def _row_batches(self, group: RowGroup[Sample]) -> Iterator[list[list[Sample]]]:
        packs = [list(group.records[start:end]) for start, end in pairwise([0, *np.cumsum(group.counts)])]
        step = max(1, _BATCH_TOKENS // (self.options.max_length or 1))
        return (packs[start : start + step] for start in range(0, len(packs), step))

    def _columns(self, rows: list[list[Sample]]) -> dict[str, pa.Array]:
        assert self.model and self.options.max_length
        return _pack_columns(rows, _pack_width(self.options.max_length), self.model.pad_token_id)


def _processor_lines(processor: str, arguments: dict[str, object]) -> list[str]:
    """Return the lines that make LLaMA-Factory cut images up as the model's processor did here.

    It calls the image processor alone, so InternVL's tiles, which the whole processor asks for, need a setting.
    That setting fixes their number at 1 to 12; other limits must come from the saved image processor.
    """
    lines = []
    if processor == "InternVLProcessor" and arguments.get("crop_to_patches", True):
        if arguments.keys().isdisjoint(("min_patches", "max_patches")):
            lines.append("crop_to_patches: true")
        else:
            arguments = arguments | {"crop_to_patches": True}
    return lines + ([f"# The model's saved processor must have these settings: {arguments!r}"] if arguments else [])


def _blocks(batch: pa.RecordBatch, most_bytes: int) -> Iterator[EncodedRows]:
    """Small blocks let a file be filled close to its limit."""
    if len(batch) > 1 and pa.ipc.get_record_batch_size(batch) > most_bytes // 8:
        yield from _blocks(batch.slice(0, len(batch) // 2), most_bytes)
        yield from _blocks(batch.slice(len(batch) // 2), most_bytes)
    else:
        yield batch.serialize().to_pybytes(), len(batch)


def _pack_width(max_length: int) -> int:
    """A pack ends in padding, as LLaMA-Factory's do. Its collator pads all but `position_ids` to a multiple of 8."""
    return max_length // 8 * 8 + 8


def _sequence_columns(sequences: list[tuple[Tokens, Tokens]], prefix: str = "") -> dict[str, pa.Array]:
    """Return the token columns, from each row's ids and labels."""
    ids, labels = zip(*sequences, strict=True)
    values = {"input_ids": ids, "attention_mask": list(map(np.ones_like, ids)), "labels": labels}
    return {prefix + name: token_column(rows) for name, rows in values.items()}


def _answer_start(sample: Sample) -> int:
    return int(np.argmax(sample.labels != MASKED))


def _kto_columns(samples: list[Sample], max_length: int | None) -> dict[str, pa.Array]:
    """KTO's reference point comes from mismatched rows: each prompt with the answer of the row before."""
    mismatched = []
    for sample, other in zip(samples, [samples[-1], *samples[:-1]], strict=True):
        end, start = _answer_start(sample), _answer_start(other)
        ids = np.concatenate([sample.input_ids[:end], other.input_ids[start:]])
        labels = np.concatenate([sample.labels[:end], other.labels[start:]])
        mismatched.append((ids[:max_length], labels[:max_length]))
    return _sequence_columns(mismatched, "kl_") | {"kto_tags": column([sample.label for sample in samples], pa.bool_())}


def _pack_columns(packs: list[list[Sample]], width: int, pad_token_id: int) -> dict[str, pa.Array]:
    """The attention mask numbers a pack's samples from 1, and is 0 on padding."""
    fills = {"input_ids": pad_token_id, "attention_mask": 0, "position_ids": 0, "labels": MASKED}
    grids = {name: np.full((len(packs), width), fill, np.int32) for name, fill in fills.items()}
    ids, numbers, positions, labels = grids.values()
    counting = np.arange(width)
    packings = []
    for row, samples in enumerate(packs):
        starts = [0, *accumulate(sample.length for sample in samples)]
        for number, (sample, start) in enumerate(zip(samples, starts, strict=False), 1):
            span = row, slice(start, start + sample.length)
            ids[span], labels[span] = sample.input_ids, sample.labels
            numbers[span], positions[span] = number, counting[: sample.length]
        images, audios, videos = (
            [number for number, sample in enumerate(samples) for _ in sample.media[kind]] for kind in MEDIA_KINDS
        )
        packings.append(([*starts, width], images, audios, videos, width - starts[-1]))
    columns = {name: lists(grid.ravel(), np.full(len(packs), width)) for name, grid in grids.items()}
    return columns | {"packing_params": pa.array(packings, _PACKING_PARAMS)}
