"""Where a run's tasks and work files go."""

import os
import socket
from functools import partial
from typing import Any

from vlmprep.config.run import RunSettings
from vlmprep.dataset.output import Output
from vlmprep.engine.executors import Executor, LocalExecutor
from vlmprep.errors import UsageError
from vlmprep.model import own_process
from vlmprep.storage import Folder, absolute, use_storage_options
from vlmprep.storage.stamps import digest


def open_executor(settings: RunSettings) -> Executor:
    if not settings.ray:
        # A memory:// store exists only in this process.
        workers = 1 if "memory://" in settings.model_dump_json(exclude={"storage_options"}) else settings.workers
        return LocalExecutor(workers, partial(_set_up_worker, settings.storage_options))
    from vlmprep.engine.cluster import RayExecutor

    # A node that lacked a media root would reject good rows as missing their media.
    media_roots = [source.media_root for source in getattr(settings, "sources", [])]
    folders = [
        absolute(folder) for folder in (Output(settings.out).work.url, settings.work_dir, *media_roots) if folder
    ]
    shared = list(filter(os.path.isdir, folders))
    return RayExecutor(settings.ray, settings.workers, partial(_set_up_node, settings.storage_options, shared))


def scratch_folder(settings: RunSettings, output: Output) -> Folder:
    """Spills are read in small pieces, so they stay on a local disk unless other machines need them."""
    if not settings.work_dir and (output.folder.is_local or settings.ray):
        return output.work.child("spills")
    root = Folder(settings.work_dir or os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return root.child(f"vlmprep-work-{digest(str(output.folder).rstrip('/').encode())[:16]}")


def _set_up_worker(storage_options: dict[str, dict[str, Any]]) -> None:
    own_process()
    use_storage_options(storage_options)


def _set_up_node(storage_options: dict[str, dict[str, Any]], shared: list[str]) -> None:
    if unseen := next((folder for folder in shared if not os.path.isdir(folder)), None):
        raise UsageError(
            f"the Ray node {socket.gethostname()} does not see {unseen}. "
            "With --ray, sources, media, -o and --work-dir must be URLs, or folders that every node has mounted."
        )
    _set_up_worker(storage_options)
