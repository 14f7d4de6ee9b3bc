"""Where a run's tasks and work files go."""

import os
from functools import partial
from typing import Any

from vlmprep.chat.loading import own_process
from vlmprep.config.run import RunSettings
from vlmprep.engine.executors import Executor, LocalExecutor
from vlmprep.filesystems import Folder, use_storage_options
from vlmprep.filesystems.stamps import digest
from vlmprep.store.output import Output


def open_executor(settings: RunSettings) -> Executor:
    return LocalExecutor(settings.workers, partial(_set_up_worker, settings.storage_options))


def scratch_folder(settings: RunSettings, output: Output) -> Folder:
    """Spills are read in small pieces, so they stay on a local disk unless other machines need them."""
    if not settings.work_dir and (output.folder.is_local or settings.ray):
        return output.work.child("spills")
    root = settings.work_dir or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Folder(root).child(f"vlmprep-work-{digest(str(output.folder).encode())[:16]}")


def _set_up_worker(storage_options: dict[str, dict[str, Any]]) -> None:
    own_process()
    use_storage_options(storage_options)
