"""From chats to samples, with the model that each worker loads once."""

import socket
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec import structs

from vlmprep import encoding
from vlmprep.config.commands import PrepareSettings, TokenizeSettings
from vlmprep.dataset.inputs import StampLog
from vlmprep.errors import RowError, UsageError
from vlmprep.records import Chat, ModelInfo
from vlmprep.stages.convert import converted_rows
from vlmprep.stages.job import Job, Row, Slice
from vlmprep.storage.stamps import Stamp, stamp_files

if TYPE_CHECKING:
    from vlmprep.encoding import Encoder

_PROBED_SLICES = 4
_PROBED_ROWS = 64

_loaded: dict[str, "Encoder"] = {}


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    stamps: list[Stamp]
    fast_paths: encoding.FastPaths


def probes(slices: list[Slice]) -> list[Slice]:
    """Some rows from all over each source, on which the fast paths must agree with the stock processor."""
    chosen = []
    for source in sorted({task.source for task in slices}):
        own = [task for task in slices if task.source == source]
        spread = own[:: -(-len(own) // _PROBED_SLICES)]
        chosen += [structs.replace(task, rows=min(task.rows, _PROBED_ROWS // len(spread)), weight=1) for task in spread]
    return chosen


def load_model(
    run: str, settings: PrepareSettings | TokenizeSettings, probed: list[Slice] | None
) -> LoadedModel | None:
    """A task for each worker, so that all load at once. The one that is given `probed` rows checks and reports."""
    encoder = _encoder(run, settings)
    if probed is None:
        return None
    rows = [row for task in probed for row in converted_rows(settings, task, Counter(), StampLog())]
    chats = [row.value for row in rows if row and isinstance(row.value, Chat)]
    return LoadedModel(encoder.info, stamp_files(encoder.files), encoder.calibrate(chats))


def tokenize_rows(job: Job, rows: list[Row], notes: Counter[str]) -> None:
    pending = [(row, row.value) for row in rows if isinstance(row.value, Chat)]
    encoder = _encoder(job.run, job.settings)
    if job.model and encoder.info.fingerprint != job.model.fingerprint:
        raise UsageError(
            f"{socket.gethostname()} has another version of the model {job.settings.model} than the run began with. "
            "Give every node the same one, and run again."
        )
    samples = encoder.encode([value for _, value in pending], job.fast_paths, notes)
    for (row, _), sample in zip(pending, samples, strict=True):
        row.value = sample if isinstance(sample, RowError) else [sample]


def _encoder(run: str, settings: PrepareSettings | TokenizeSettings) -> "Encoder":
    if run not in _loaded:
        _loaded.clear()
        _loaded[run] = encoding.Encoder(settings)
    return _loaded[run]
