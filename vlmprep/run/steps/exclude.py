"""The step that leaves out the training rows that match a benchmark's."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import compress
from typing import TYPE_CHECKING

from msgspec import UNSET

from vlmprep.errors import RowError
from vlmprep.notes import Note
from vlmprep.records import Reason, ShownRow
from vlmprep.run.steps import BatchStep, BenchmarkFiles, Context, Row
from vlmprep.run.steps.media import naming
from vlmprep.sources.names import split_in

if TYPE_CHECKING:
    from vlmprep.run.exclusion.benchmark import Benchmark, Match

_SHOWN_CHARACTERS = 1500
_IMAGE_ONLY = Note("benchmark_image", "training rows have an image of --exclude with another question, and are kept")
_DOUBTFUL = Note(
    "excluded_by_short_question",
    "rows with media were excluded by a short question alone, as the benchmark's row has no media",
    "If the benchmark has media, name their column in its entry of `exclude` in the YAML.",
)


class Exclude(BatchStep):
    """Rejects a training row, as `excluded`, if it has a benchmark's question and, where both have media, its media."""

    def run(self, batch: list[Row], context: Context) -> Iterator[RowError | None]:
        if not context.benchmark:  # Only the first pass has it, and not the check that comes before.
            yield from (None for _ in batch)
            return
        benchmark = _load(context.benchmark)
        is_training = {split: split_in(split) == "train" for split in {row.split for row in batch}}
        errors = [_add_sketches(row) if row.chat.images and benchmark.has_images else None for row in batch]
        is_compared = [is_training[row.split] and not error for row, error in zip(batch, errors, strict=True)]
        matches = benchmark.matches([row.chat for row in compress(batch, is_compared)])
        for row, error, compared in zip(batch, errors, is_compared, strict=True):
            match = next(matches) if compared else None
            if match and match.by == "image":
                context.notes[_IMAGE_ONLY] += 1
            elif match:
                error = _excluded(row, match, benchmark, context)
            for image in row.chat.images:
                image.sketch = UNSET  # It would only take room in the spill.
            yield error


def _add_sketches(row: Row) -> RowError | None:
    """Most images got their sketch while they were checked. One that is yet to be resized may not decode."""
    from vlmprep.media.images import sketch_of

    for position, image in enumerate(row.chat.images):
        try:
            image.sketch = image.sketch or sketch_of(image.data or b"")
        except RowError as error:
            return naming(error, "image", image, position)
    return None


@lru_cache(1)
def _load(files: BenchmarkFiles) -> "Benchmark":
    from vlmprep.run.exclusion.benchmark import Benchmark

    return Benchmark(files.folder)


def _excluded(row: Row, match: "Match", benchmark: "Benchmark", context: Context) -> RowError:
    from vlmprep.run.exclusion.pictures import preview

    other, own, image = match.row, match.own_image, match.image
    if match.is_doubtful:
        context.notes[_DOUBTFUL] += 1
    context.counts["excluded"] += 1
    if context.benchmark and context.counts["excluded"] <= context.benchmark.pairs_a_task:
        own_preview = None
        with suppress(RowError):
            own_preview = preview(own.data, own.size) if own and own.data and own.size else None
        other_preview = preview(benchmark.image_bytes(image), image.size) if image else None
        row.pair = (
            ShownRow("", row.number, row.id, match.own_question.strip()[:_SHOWN_CHARACTERS], own_preview),
            ShownRow(other.source, other.row, other.id, match.question.strip()[:_SHOWN_CHARACTERS], other_preview),
        )
    return RowError(Reason.EXCLUDED, f"it has the {match.by} of {other.source} row {other.row} (id {other.id})")
