"""What we may do to a process that runs nothing but vlmprep, and how we keep quiet in any other."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_ours = False


def own_process() -> None:
    """Declare that no user code runs here, so transformers may be silenced and left without torch for good."""
    global _ours
    _ours = True
    gc.set_threshold(200_000)  # Rows hold no cycles, and by default the collector searches every 700 objects.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def skip_torch() -> None:
    """Import transformers as if torch were not installed, if the process is ours and it is not too late.

    transformers remembers the answer; torch itself stays importable for other libraries.
    """
    if not _ours or "torch" in sys.modules or "transformers" in sys.modules:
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
