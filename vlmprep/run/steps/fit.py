"""The step that holds a sample to the limits on length and on images."""

import shlex
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from msgspec import structs

from vlmprep.encoding.limit import EXACT_TOKENS
from vlmprep.errors import RowError
from vlmprep.notes import Note
from vlmprep.records import MASKED, ModelInfo, Reason, Sample
from vlmprep.run.steps import Context, Row, Step

_SPLIT = Note("text_split", "long texts were split into pieces")
_TRUNCATED = Note("sample_truncated", "samples were truncated")
_TURNS_LOST = Note(
    "turns_too_long",
    "rows lost the samples of some turns, as those are too long",
    "To learn those turns too, raise --max-length.",
)


@dataclass(frozen=True)
class Fit(Step):
    """Splits a long text, truncates or drops any other sample that is too long, and rejects a row with none left."""

    max_length: int | None
    truncate: bool
    max_images: int | None
    shrink: bool = False  # Whether `ResizeImages` has tried to make the row fit.

    def apply(self, row: Row, context: Context) -> None:
        if len(row.samples) == 1:  # As in nearly every row.
            sample = row.samples[0]
            if not sample.images and (self.max_length is None or sample.length <= self.max_length):
                return
        kept: list[Sample] = []
        failure = None
        for sample in row.samples:
            try:
                kept += self._fitted(sample, context)
            except RowError as error:
                failure = failure or (error, sample.length)
        if failure and not kept:
            if failure[0].reason == Reason.TOO_LONG:
                row.rejected_length = failure[1]
            raise failure[0]
        if failure:
            context.notes[_TURNS_LOST] += 1
        row.samples = kept

    def _fitted(self, sample: Sample, context: Context) -> list[Sample]:
        limit = self.max_length
        if limit is not None and sample.length > limit:
            if sample.kind == "text":
                context.notes[_SPLIT] += 1
                return _split_text(sample, limit)
            if not self.truncate:
                raise RowError(Reason.TOO_LONG, _too_long(sample, limit, context.model, self.shrink))
            sample = _truncated(sample, limit)
            context.notes[_TRUNCATED] += 1
        if self.max_images and len(sample.images) > self.max_images:
            message = f"{len(sample.images)} images, over --max-images-per-pack {self.max_images}; raise that"
            raise RowError(Reason.TOO_LONG, message)
        return [sample]


def _too_long(sample: Sample, limit: int, model: ModelInfo | None, shrink: bool) -> str:
    images = [span.end - span.start for span in sample.media_spans if span.kind == "image"]
    message = f"{sample.length} tokens" + (f", {sum(images)} of them for images" if images else "")
    message += f", over --max-length {limit}"
    message += ", and smaller images do not save enough; " if shrink and images else "; "
    for cap in model.image_caps if model and images else ():
        length = sample.length - sum(max(0, tokens - cap.image_tokens) for tokens in images)
        if length <= limit:
            flags = " ".join(f"--processor-arg {shlex.quote(argument)}" for argument in cap.processor_args)
            return message + f"with {flags} it would take at most {length}"
    return message + "raise that, or pass --too-long truncate"


def _truncated(sample: Sample, limit: int) -> Sample:
    """Cut the sample's end, but never inside a media item: one that does not fit goes whole, with all that follows."""
    end = min([limit, *(span.start for span in sample.media_spans if span.end > limit)])
    spans = [span for span in sample.media_spans if span.end <= end]
    kept = Counter(span.kind for span in spans)
    cut = structs.replace(
        sample,
        input_ids=sample.input_ids[:end],
        labels=sample.labels[:end],
        media_spans=spans,
        **{f"{kind}s": items[: kept[kind]] for kind, items in sample.media.items()},
    )
    sides = [cut.labels]
    if sample.rejected_input_ids is not None:
        cut.rejected_input_ids, cut.rejected_labels = sample.rejected_input_ids[:end], sample.rejected_labels[:end]
        sides.append(cut.rejected_labels)
    if any((labels == MASKED).all() for labels in sides):
        # The encoder may not have tokenized all of a huge row.
        length = sample.length if sample.length <= EXACT_TOKENS else f"{sample.length} or more"
        message = f"cutting its {length} tokens to --max-length {limit} leaves nothing to learn; raise that"
        raise RowError(Reason.NO_LABELS, message)
    return cut


def _split_text(sample: Sample, limit: int) -> list[Sample]:
    cuts = [*range(0, sample.length, limit), sample.length]
    if cuts[-1] - cuts[-2] == 1 and limit > 2:
        cuts[-2] -= 1  # A piece of one token would have no label.
    pieces = []
    for start, end in pairwise(cuts):
        labels = sample.labels[start:end].copy()
        labels[0] = MASKED
        pieces.append(structs.replace(sample, input_ids=sample.input_ids[start:end], labels=labels))
    return pieces
