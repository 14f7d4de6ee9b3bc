"""The step that turns a chat into a sample, with the model that each worker loads once."""

import socket
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vlmprep.config.model import ModelSettings
from vlmprep.encoding.limit import LengthLimit
from vlmprep.errors import RowError, UsageError
from vlmprep.run.steps import BatchStep, Context, Row
from vlmprep.run.steps.fit import Fit

if TYPE_CHECKING:
    from vlmprep.encoding.encoder import Encoder

# Each thread's run and encoder, as two runs may share a process. Ray would empty a `threading.local` after each task.
_loaded: dict[int, tuple[str, "Encoder"]] = {}


@dataclass(frozen=True)
class Encode(BatchStep):
    """Renders the model's template, tokenizes the text, and labels what the assistant says."""

    settings: ModelSettings
    fit: Fit  # The limits that the next step will apply.

    def run(self, batch: list[Row], context: Context) -> Iterator[RowError | None]:
        encoder = load_encoder(self.settings, context.run_id)
        if context.model and encoder.info.fingerprint != context.model.fingerprint:
            raise UsageError(
                f"{socket.gethostname()} has another version of the model {self.settings.model} than the run began "
                "with. Give every node the same one, and run again."
            )
        limit = LengthLimit(self.fit.max_length, self.fit.truncate)
        samples = encoder.encode([row.chat for row in batch], context.fast_paths, context.notes, limit)
        for row, sample in zip(batch, samples, strict=True):
            row.selectable = True
            if isinstance(sample, RowError):
                yield sample
            else:
                row.samples, sample.kept = [sample], row.chat.kept
                yield None


def load_encoder(settings: ModelSettings, run_id: str) -> "Encoder":
    """Return this thread's encoder. A worker can outlive a run, and the model may change before the next."""
    thread = threading.get_ident()
    if thread not in _loaded or _loaded[thread][0] != run_id:
        from vlmprep.encoding.encoder import Encoder

        for other in _loaded.keys() - (sys._current_frames().keys() - {thread}):  # Its old one, and ended threads'.
            _loaded.pop(other, None)
        _loaded[thread] = run_id, Encoder(settings)
    return _loaded[thread][1]
