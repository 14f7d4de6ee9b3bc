"""Where a run's tasks and work files go."""

import os
import socket
from functools import partial

from vlmprep.config.run import RunSettings
from vlmprep.dataset.output import Output
from vlmprep.engine.executors import Executor, LocalExecutor
from vlmprep.errors import UsageError
from vlmprep.process import own_process
from vlmprep.storage import Location, absolute
from vlmprep.storage.stamps import digest


def open_executor(settings: RunSettings, urls: list[str]) -> Executor:
    """Start local workers, or join the Ray cluster. `urls` are the files and folders that tasks will use."""
    if not settings.ray:
        # A memory:// store exists only in this process.
        in_memory = any("memory://" in url for url in (*urls, settings.work_dir or ""))
        return LocalExecutor(1 if in_memory else settings.workers, own_process)
    from vlmprep.engine.cluster import RayExecutor

    paths = [absolute(folder) for folder in (*urls, settings.work_dir) if folder]
    return RayExecutor(settings.ray, settings.workers, partial(_set_up_node, list(filter(os.path.isdir, paths))))


def work_folder(settings: RunSettings, output: Output) -> Location:
    """Return the folder for spills. They stay local, which saves sending them twice, unless Ray needs them."""
    if not settings.work_dir and (output.folder.is_local or settings.ray):
        return output.work / "spills"
    root = Location(settings.work_dir or os.environ.get("XDG_CACHE_HOME") or "~/.cache", settings.storage_options)
    return root / f"vlmprep-work-{digest(str(output.folder).rstrip('/').encode())[:16]}"


def _set_up_node(shared: list[str]) -> None:
    """A node that lacked a media root would reject good rows as missing their media."""
    if unseen := next((folder for folder in shared if not os.path.isdir(folder)), None):
        raise UsageError(
            f"the Ray node {socket.gethostname()} does not see {unseen}. "
            "With --ray, sources, media, -o and --work-dir must be URLs, or folders that every node has mounted."
        )
    own_process()
