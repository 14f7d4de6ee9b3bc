"""How time, memory and disk grow with the data: python -m scripts.bench.scale [--rows N...] [--images N...]

Each size is one `prepare` with two workers, and then `inspect --verify`. A hundred million rows need about 35 GB of
disk, and the default sizes 15 GB. It removes what it wrote.
"""

import argparse
import io
import json
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image

from scripts.bench import driver
from scripts.bench.inputs import written
from scripts.bench.process import VLMPREP, WORK, measure, megabytes, table
from scripts.bench.targets import Report

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

_WORKERS = 2
_FILE_ROWS = 5 * 10**6
_BATCH_ROWS = 10**5


def write_sums(path: Path, numbers: range) -> Path:
    """Write a short chat for each number. No two are the same."""
    path.parent.mkdir(parents=True, exist_ok=True)
    endings = [" Yes." * count for count in range(11)]
    with path.open("w") as file:
        for start in range(0, len(numbers), _BATCH_ROWS):
            lines = [
                f'{{"question": "What is {n} plus {n % 997}?", "answer": "It is {n + n % 997}.{endings[n % 11]}"}}\n'
                for n in numbers[start : start + _BATCH_ROWS]
            ]
            file.write("".join(lines))
    return path


def _sums(folder: Path, count: int) -> str:
    parts = [range(count)[start : start + _FILE_ROWS] for start in range(0, count, _FILE_ROWS)]
    with ProcessPoolExecutor(_WORKERS) as pool:
        list(pool.map(write_sums, [folder / f"{at:03}.jsonl" for at in range(len(parts))], parts))
    return f"{folder}/*.jsonl"


def _photos(folder: Path, count: int) -> Iterator[dict[str, str]]:
    """Noise, at half a megabyte a picture. A tail after the JPEG's end makes each file differ."""
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (700, 800, 3), np.uint8)).save(buffer, "JPEG", quality=90)
    folder.mkdir(parents=True, exist_ok=True)
    for n in range(count):
        (folder / f"{n}.jpg").write_bytes(buffer.getvalue() + str(n).encode())
        yield {"question": f"What does picture {n} show?", "answer": "Noise.", "image": f"{folder.name}/{n}.jpg"}


def _bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(f"{parent}/{name}").st_size
    return total


@contextmanager
def _sizes_of(folder: Path, seconds: float) -> Iterator[list[int]]:
    """Yield a list that gets the folder's size every so many seconds."""
    sizes, ended = [0], threading.Event()

    def watch() -> None:
        while not ended.wait(seconds):
            sizes.append(_bytes_in(folder))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield sizes
    finally:
        ended.set()


def _run(part: str, count: int, work: Path) -> list[str]:
    """Return the table's line for one size."""
    inputs, out = work / "in", work / "out"
    try:
        source = (
            _sums(inputs, count) if part == "rows" else written(inputs / "rows.jsonl", _photos(inputs / "jpg", count))
        )
        command = ["prepare", source, "-o", out, "-m", TEXT_MODEL if part == "rows" else IMAGE_MODEL]
        with _sizes_of(out, 0.5 + count / 10**7) as sizes:
            cost = measure(*VLMPREP, *command, "--workers", _WORKERS, out=out)
        manifest = json.loads((out / "manifest.json").read_text())
        if not manifest["counts"]["written"] == manifest["splits"]["train"]["samples"] == count:
            raise SystemExit("rows were left out")
        peaks = cost.worker_peak, cost.driver_peak, _bytes_in(inputs), max(*sizes, cost.written), cost.written
        line = [f"{count:,}", f"{cost.wall:.0f} s", f"{cost.cpu:.0f} s", *map(megabytes, peaks)]
        line.append(f"{manifest['packing']['fill']:.3%}")
        print(f"{' | '.join(line)}; verifying", flush=True)
        return [*line, f"passed in {measure(*VLMPREP, 'inspect', out, '--verify').wall:.0f} s"]
    finally:
        shutil.rmtree(work, ignore_errors=True)


def report(part: str, counts: Sequence[int], work: Path) -> str:
    """Return the table for "rows" or "images"."""
    header = "wall|CPU|a worker's peak|the driver's peak|input|output and work files at most|written|fill|`--verify`"
    return table(f"{part}|{header}", [_run(part, count, work / "scale") for count in counts])


def scale_part(work: Path, scale: float) -> Report:
    """Make a real run of two million rows, and have the driver alone plan a hundred million made-up ones."""
    planned, peak = driver.measured(max(10**4, int(10**8 * scale)), ["prepare"])
    real = report("rows", [max(10**3, int(2 * 10**6 * scale))], work)
    return Report(f"{real}\n{planned}", {"driver": peak / 1e9} if scale == 1 else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for part in ("rows", "images"):
        parser.add_argument(f"--{part}", nargs="+", type=lambda text: int(float(text)), metavar="N", help="such as 1e8")
    parser.add_argument("--work", type=Path, default=WORK)
    arguments = parser.parse_args()
    given = {part: counts for part in ("rows", "images") if (counts := getattr(arguments, part))}
    for part, counts in (given or {"rows": (10**6, 10**7), "images": (2000, 10_000)}).items():
        print(report(part, counts, arguments.work.resolve()), flush=True)


if __name__ == "__main__":
    main()
