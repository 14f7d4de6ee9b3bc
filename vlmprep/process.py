"""What vlmprep may do to a process that runs nothing else: the command line's own, or a worker."""

import gc
import os
import sys

_owns_process = False


def own_process() -> None:
    """Declare that this process is vlmprep's own, so that libraries may be tuned for it for good."""
    global _owns_process
    _owns_process = True
    gc.set_threshold(200_000)  # Rows hold no cycles, and by default the collector searches every 700 objects.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def owns_process() -> bool:
    return _owns_process


def skip_pandas() -> None:
    """Keep Arrow from importing pandas, if the process is ours. That costs a worker as much as writing 100,000 rows.

    `pyarrow.array` looks for pandas once and remembers the answer. pandas stays importable for all other code.
    """
    import pyarrow as pa

    if _owns_process:
        sys.meta_path.insert(0, finder := _NoPandas())
        try:
            pa.array([])
        finally:
            sys.meta_path.remove(finder)


class _NoPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ImportError(name)
