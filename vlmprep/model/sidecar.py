"""Videos need torch. A worker that started without it asks a child process, made when the first video comes."""

import os
import pickle
import subprocess
import sys
import weakref
from contextlib import suppress
from typing import Any

from vlmprep.errors import RowError, VlmprepError

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from vlmprep.model.sidecar import serve; serve()"


class Sidecar:
    """A whole `Model` in another process, which ends when its pipe closes."""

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
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not land among the answers.
    import torch  # noqa: F401  (Once it is here, `load_model` keeps it.)

    from vlmprep.model import load_model, own_process

    own_process()
    model = None
    with suppress(EOFError, BrokenPipeError), answers:
        while True:
            which, method, args = pickle.load(sys.stdin.buffer)
            try:
                model = model or load_model(*which)
                answer = getattr(model, method)(*args)
            except (RowError, VlmprepError) as error:
                answer = error
            pickle.dump(answer, answers)
            answers.flush()
