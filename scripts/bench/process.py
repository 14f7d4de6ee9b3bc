"""What a command costs, as a whole process with all that it starts. Linux only."""

import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

VLMPREP = [sys.executable, "-m", "vlmprep"]
WORK = Path(".cache/bench")

# For every process, peers too: idle threads would add to their CPU time. The models are in the cache by then.
QUIET = {
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@dataclass
class Cost:
    cpu: float
    wall: float
    driver_peak: int
    worker_peak: int
    written: int

    @property
    def peak(self) -> int:
        """Of the largest process."""
        return max(self.driver_peak, self.worker_peak)


def measure(*command: object, out: Path | None = None, memory: float = math.inf, seconds: float = math.inf) -> Cost:
    """Run the command. `out` is the folder that it writes, which is removed first.

    It is killed, and so fails, once one of its processes has held more than `memory` bytes, or after `seconds`.
    """
    if out:
        shutil.rmtree(out, ignore_errors=True)
    os.sync()
    peaks: dict[int, int] = {}
    ended = threading.Event()
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=os.environ | QUIET)
        watcher = threading.Thread(target=_watch, args=(process.pid, peaks, ended, memory, start + seconds))
        watcher.start()
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        process.returncode = status
        ended.set()
        watcher.join()
        if status:
            log.seek(0)
            when = f"after {wall:.0f} s, at {megabytes(max(peaks.values(), default=0))}"
            raise SystemExit(f"{str(process.args)[:500]} failed {when}:\n{log.read().decode()[-3000:]}")
    written = sum(file.stat().st_size for file in out.rglob("*") if file.is_file()) if out else 0
    driver = peaks.pop(process.pid, 0)
    return Cost(usage.ru_utime + usage.ru_stime, wall, driver, max(peaks.values(), default=0), written)


def _watch(root: int, peaks: dict[int, int], ended: threading.Event, memory: float, deadline: float) -> None:
    """Read the kernel's own high-water marks, so a peak between two looks is not missed."""
    while not ended.wait(0.1):
        family = [root]
        for pid in family:
            with suppress(OSError, IndexError):
                peaks[pid] = 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
                for children in Path(f"/proc/{pid}/task").glob("*/children"):
                    family += map(int, children.read_text().split())
        if max(peaks.values(), default=0) > memory or time.perf_counter() > deadline:
            for pid in family:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return


def table(header: str, rows: list[list[str]]) -> str:
    """Markdown, as the docs quote it. `header` has the columns' names between bars."""
    names = header.split("|")
    lines = [names, ["---"] + ["--:"] * (len(names) - 1), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) + "\n"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"
