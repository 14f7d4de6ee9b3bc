"""One case: vlmprep and its peer, proved to agree and then measured."""

import json
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from scripts.bench import floors, inputs
from scripts.bench.cases import Case
from scripts.bench.process import VLMPREP, Cost, measure

_FLOOR_ROWS = 5070


@dataclass
class Comparison:
    case: Case
    tokens: int
    ours: Cost
    peer: Cost
    our_start: float  # CPU seconds on a handful of rows.
    peer_start: float
    floors: dict[str, float]  # CPU seconds a row.

    @property
    def ratio(self) -> float:
        """Rows per CPU second, ours over the peer's, start-up included."""
        return (self.case.rows / self.ours.cpu) / (self.case.peer_rows / self.peer.cpu)


def prepare(case: Case, source: Path, model: str, out: Path, *flags: object) -> Cost:
    return measure(
        *VLMPREP, "prepare", source, *flags, "-o", out, "-m", model, "--max-length", case.max_length, out=out
    )


def compare(case: Case, work: Path) -> Comparison:
    source, model, ours, theirs = case.source(), case.model(), work / "ours", work / "peer"

    def both(our_source: Path, peer_source: Path) -> tuple[Cost, Cost]:
        peer = sys.executable, "-m", "scripts.bench.peers", case.peer, peer_source, model, theirs, case.max_length
        costs = prepare(case, our_source, model, ours), measure(*peer, out=theirs)
        streams = (pa.ipc.open_stream(file) for file in json.loads((theirs / "files.json").read_text()))
        expected, found = _samples(batch for stream in streams for batch in stream), _samples(_batches(ours))
        if not expected or expected - found or (our_source == peer_source and expected != found):
            raise SystemExit(
                f"{case.title}: {(expected - found).total()} of the peer's samples have other tokens than ours"
            )
        return costs

    few = inputs.head(source, 8)
    our_start, peer_start = both(few, few)
    costs = both(source, source if case.peer_rows == case.rows else inputs.head(source, case.peer_rows))
    sample = inputs.head(source, _FLOOR_ROWS)
    if case.peer == "trl":
        bare = {"tokenizer": floors.bare_tokenizer(sample, model)}
    else:
        bare = {
            name: floors.bare_decoding(sample, draft=name == "draft decode") for name in ("full decode", "draft decode")
        }
    bare["parquet write"] = floors.bare_write(ours)
    lengths = [length for batch in _batches(ours) for length in batch["seq_lengths"].flatten().to_pylist()]
    if len(lengths) != case.rows:
        raise SystemExit(f"{case.title}: vlmprep wrote {len(lengths)} of {case.rows} rows")
    return Comparison(case, sum(lengths), *costs, our_start.cpu, peer_start.cpu, bare)


def _batches(dataset: Path) -> Iterable[pa.RecordBatch]:
    for file in sorted(dataset.glob("train/*.parquet")):
        yield from pq.ParquetFile(file).iter_batches(1000, columns=["input_ids", "seq_lengths"])


def _samples(batches: Iterable[pa.RecordBatch]) -> Counter[int]:
    """A hash of each sample's ids, however they were packed."""
    found: Counter[int] = Counter()
    for batch in batches:
        ids = batch["input_ids"].flatten().to_numpy().astype(np.int32)
        ends = np.cumsum(batch["seq_lengths"].flatten().to_numpy())
        found.update(hash(sample.tobytes()) for sample in np.split(ids, ends[:-1]))
    return found
