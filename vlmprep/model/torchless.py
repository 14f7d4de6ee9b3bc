"""Running transformers without torch, and quietly.

A process that runs only vlmprep leaves torch out, to start faster. Videos need torch, so such a process sends them to a
sidecar, which it starts when the first video comes.
"""

import logging
import os
import pickle
import subprocess
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from typing import Any

from vlmprep.errors import RowError, VlmprepError
from vlmprep.process import own_process, owns_process

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from vlmprep.model.torchless import serve; serve()"


def skip_torch() -> None:
    """Import transformers as if torch were not installed, unless user code runs here or either is already loaded.

    transformers remembers the answer; torch itself stays importable for other libraries.
    """
    if not owns_process() or "torch" in sys.modules or "transformers" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        has_torch()
    finally:
        del sys.modules["torch"]


def has_torch() -> bool:
    from transformers.utils import is_torch_available

    return bool(is_torch_available())


@contextmanager
def quiet(library: str = "transformers") -> Iterator[None]:
    """Hold back an imported library's warnings, and leave its settings as they were."""
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def tokenizer_warnings() -> Iterator[list[str]]:
    """Hold back transformers' warnings. On leaving, the list holds those that its tokenizer modules gave."""
    logger, handler, found = logging.getLogger("transformers"), BufferingHandler(sys.maxsize), list[str]()
    before = logger.level, logger.handlers, logger.propagate
    logger.setLevel(logging.WARNING)
    logger.handlers, logger.propagate = [handler], False
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield found
    finally:
        level, logger.handlers, logger.propagate = before
        logger.setLevel(level)
    given = [(record.pathname, record.getMessage()) for record in handler.buffer]
    given += [(each.filename, str(each.message)) for each in caught or () if each.category is UserWarning]
    found += dict.fromkeys(" ".join(text.split()) for file, text in given if "tokeniz" in os.path.basename(file))


class Sidecar:
    """A child process that holds a `Model` with torch, and ends when its pipe closes."""

    def __init__(self, name: str, processor_args: dict[str, Any]) -> None:
        self._model = (name, processor_args)
        # A session of its own keeps Ctrl-C, which is the parent's to handle, from printing a traceback there.
        self._child = subprocess.Popen(
            [sys.executable, "-c", _SERVE, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"OMP_NUM_THREADS": "1", **os.environ},
            start_new_session=True,
        )
        weakref.finalize(self, _end, self._child)

    def call(self, method: str, *args: Any) -> Any:
        assert self._child.stdin and self._child.stdout
        try:
            pickle.dump((self._model, method, args), self._child.stdin)
            self._child.stdin.flush()
            answer = pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise VlmprepError(
                f"The process that handles videos ended with status {self._child.wait()}. If memory ran out, "
                "use fewer --workers or fewer frames (--processor-arg fps=1)."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def _end(child: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), child:
        child.kill()


def serve() -> None:
    """Run in the sidecar: answer each call that arrives on standard input."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not land among the answers.
    import torch  # noqa: F401  (`load_model` skips torch only if it is not yet imported.)

    from vlmprep.model.loading import load_model

    own_process()
    model = None
    with suppress(EOFError, BrokenPipeError), answers:
        while True:
            model_arguments, method, args = pickle.load(sys.stdin.buffer)
            try:
                model = model or load_model(*model_arguments)
                answer = getattr(model, method)(*args)
            except (RowError, VlmprepError) as error:
                answer = error
            pickle.dump(answer, answers)
            answers.flush()
