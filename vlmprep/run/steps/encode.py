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
from vlmprep.records import ModelInfo, Sample
from vlmprep.run.steps import BatchStep, Context, Row
from vlmprep.run.steps.fit import Fit

if TYPE_CHECKING:
    from vlmprep.encoding.encoder import Encoder

# Each thread's run and encoder, as two runs may share a process. Ray would empty a `threading.local` after each task.
_loaded: dict[int, tuple[str, "Encoder"]] = {}


@dataclass(frozen=True)
class Encode(BatchStep):
    """Renders the model's template, tokenizes the text, and labels what the assistant says."""

    wants_many = False

    settings: ModelSettings
    fit: Fit  # The limits that the next step will apply.

    def run(self, batch: list[Row], context: Context) -> Iterator[RowError | None]:
        encoder = load_encoder(self.settings, context.run_id, context.model)
        if context.model and encoder.info.fingerprint != context.model.fingerprint:
            raise UsageError(
                f"{socket.gethostname()} has another version of the model {self.settings.model} than the run began "
                "with. Give every node the same one, and run again."
            )
        limit = LengthLimit(self.fit.max_length, self.fit.truncate)
        chats, rest = [row.chat for row in batch], (context.fast_paths, context.notes, limit)
        by_turn = self.settings.train_on == "each"
        results = (encoder.encode_turns(chat, *rest) for chat in chats) if by_turn else encoder.encode(chats, *rest)
        for row, result in zip(batch, results, strict=True):
            row.selectable = True
            if isinstance(result, Sample):
                row.samples, result.kept = (result,), row.chat.kept
            elif isinstance(result, RowError):
                yield result
                continue
            else:
                row.samples = result
                for sample in result:
                    sample.kept = row.chat.kept
                    row.size += sample.input_ids.nbytes * 2  # Each repeats the turns before it.
            yield None


def load_encoder(settings: ModelSettings, run_id: str, model: ModelInfo | None = None) -> "Encoder":
    """Return this thread's encoder. A worker can outlive a run, and the model may change before the next.

    `model` is the one that the run began with. Its commit holds, whichever this machine's cache has for the branch,
    and so do its added tokens, among which are those that `--add-token auto` found.
    """
    thread = threading.get_ident()
    loaded_run, encoder = _loaded.get(thread, (None, None))
    if not encoder or loaded_run != run_id or (model and _version(model) != _version(encoder.info)):
        from vlmprep.encoding.encoder import Encoder

        if model:
            settings = settings.model_copy(update={"model": model.pinned_name, "add_token": model.added_tokens or []})
        for other in _loaded.keys() - (sys._current_frames().keys() - {thread}):  # Its old one, and ended threads'.
            _loaded.pop(other, None)
        _loaded[thread] = run_id, Encoder(settings)
    return _loaded[thread][1]


def _version(model: ModelInfo) -> tuple[object, ...]:
    return model.revision, model.added_tokens
