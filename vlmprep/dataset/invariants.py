"""What holds for every row of each stage."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from vlmprep.dataset import schema
from vlmprep.records import MASKED, MEDIA_KINDS

SCHEMAS = {
    "chat": [schema.CHAT],
    "tokenized": [schema.TOKENIZED, schema.KTO, schema.PREFERENCE],
    "packed": [schema.PACKED],
}
_OPTIONAL = {"messages", "tools", "chosen", "rejected", "label", "text"}

# A rule as it reads when it is broken, and for each row whether it breaks it.
Check = tuple[str, np.ndarray]


def first_breach(batch: pa.RecordBatch, max_length: int | None, totals: Counter[str]) -> tuple[int, str] | None:
    """A row that breaks a rule, and how. Adds the batch's samples and tokens to `totals`."""
    # Each check may count on the ones before it, so they are taken one at a time.
    for breach, broken in _checks(batch, max_length, totals):
        if broken.any():
            return int(broken.argmax()), breach
    return None


def _checks(batch: pa.RecordBatch, max_length: int | None, totals: Counter[str]) -> Iterator[Check]:
    names = batch.schema.names
    for name in names:
        if name not in _OPTIONAL:
            yield f"{name} is null", _nulls(batch[name])
    for name in schema.MEDIA_COLUMNS:
        data, paths = batch[name].flatten().flatten()
        yield f"one of its {name} has neither bytes nor a path", _any(_nulls(data) & _nulls(paths), _sizes(batch[name]))
    packed = "seq_lengths" in names
    samples = _sizes(batch["seq_lengths"]) if packed else np.ones(len(batch), np.int64)
    totals["samples"] += int(samples.sum())
    if packed:
        yield from _pack_checks(batch, samples)
    sides = [name.removesuffix("input_ids") for name in names if name.endswith("input_ids")]
    for side in sides:
        lengths = _values(batch["seq_lengths"]) if packed else _sizes(batch[f"{side}input_ids"])
        yield from _token_checks(batch, side, lengths, samples, totals)
    if sides:
        longest = np.max([_sizes(batch[f"{side}input_ids"]) for side in sides], axis=0)
        if max_length:
            yield f"it is longer than the max_length of {max_length}", longest > max_length
        if not packed:
            yield "length is not its number of tokens", batch["length"].to_numpy() != longest
    else:
        chats = [bool(messages) for messages in batch["messages"].value_lengths().to_pylist()]
        yield "it has neither messages nor text", ~np.array(chats) & _nulls(batch["text"]) & _nulls(batch["chosen"])


def _pack_checks(batch: pa.RecordBatch, samples: np.ndarray) -> Iterator[Check]:
    yield "the pack is empty", samples == 0
    for name in ("ids", "sources", *(f"{kind}_counts" for kind in MEDIA_KINDS)):
        yield f"{name} does not have one entry for each sample", _sizes(batch[name]) != samples
    for counts, items in [("seq_lengths", "input_ids"), *((f"{kind}_counts", f"{kind}s") for kind in MEDIA_KINDS)]:
        values = _values(batch[counts])
        yield f"{counts} holds a negative number", _any(values < 0, samples)
        yield f"{counts} does not add up to its number of {items}", _sums(values, samples) != _sizes(batch[items])


def _token_checks(
    batch: pa.RecordBatch, side: str, lengths: np.ndarray, samples: np.ndarray, totals: Counter[str]
) -> Iterator[Check]:
    """`lengths` has one entry for each sample, and `samples` says how many of those each row has."""
    ids, labels = batch[f"{side}input_ids"], batch[f"{side}labels"]
    sizes = _sizes(ids)
    yield f"{side}labels and {side}input_ids differ in length", _sizes(labels) != sizes
    yield "a sample has no tokens", _any(lengths == 0, samples)
    yield "a token or a label is null", _any(_nulls(ids.flatten()) | _nulls(labels.flatten()), sizes)
    ids, labels = _values(ids), _values(labels)
    supervised = labels != MASKED
    yield f"{side}input_ids holds a negative id", _any(ids < 0, sizes)
    yield f"a label is neither {MASKED} nor its token", _any(supervised & (labels != ids), sizes)
    yield f"a sample's first label is not {MASKED}", _any(supervised[np.cumsum(lengths) - lengths], samples)
    yield "a sample has no supervised token", _any(_sums(supervised, lengths) == 0, samples)
    totals.update(tokens=len(ids), supervised_tokens=int(supervised.sum()))


def _nulls(array: pa.Array) -> np.ndarray:
    return array.is_null().to_numpy(zero_copy_only=False)


def _sizes(lists: pa.Array) -> np.ndarray:
    return lists.value_lengths().to_numpy().astype(np.int64)


def _values(lists: pa.Array) -> np.ndarray:
    """A null reads as -1, which no rule allows."""
    values = lists.flatten()
    return (values.fill_null(-1) if values.null_count else values).to_numpy()


def _sums(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The sum of each run of values."""
    before = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
    ends = np.cumsum(sizes)
    return before[ends] - before[ends - sizes]


def _any(flags: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return _sums(flags, sizes) > 0 if flags.any() else np.zeros(len(sizes), bool)
