"""How time and memory grow with the data: python -m scripts.bench.scale [rows] [images]

It needs about 15 GB of disk, and removes what it wrote.
"""

import io
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from scripts.bench.inputs import written
from scripts.bench.process import VLMPREP, WORK, Cost, measure, megabytes, table

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def sums(count: int) -> Iterator[dict[str, str]]:
    for n in range(count):
        yield {"question": f"What is {n} plus {n % 997}?", "answer": f"It is {n + n % 997}." + " Yes." * (n % 11)}


def photos(folder: Path, count: int) -> Iterator[dict[str, str]]:
    """Noise, at half a megabyte a picture. A tail after the JPEG's end makes each file differ."""
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (700, 800, 3), np.uint8)).save(buffer, "JPEG", quality=90)
    folder.mkdir(parents=True, exist_ok=True)
    for n in range(count):
        (folder / f"{n}.jpg").write_bytes(buffer.getvalue() + str(n).encode())
        yield {"question": f"What does picture {n} show?", "answer": "Noise.", "image": f"{folder.name}/{n}.jpg"}


def run(part: str, count: int) -> Cost:
    work = WORK / "scale"
    rows, model = (sums(count), TEXT_MODEL) if part == "rows" else (photos(work / "photos", count), IMAGE_MODEL)
    try:
        source, out = written(work / "rows.jsonl", rows), work / "out"
        cost = measure(*VLMPREP, "prepare", source, "-o", out, "-m", model, "--workers", 2, out=out)
        if json.loads((out / "manifest.json").read_text())["counts"]["written"] != count:
            raise SystemExit("rows were left out")
        return cost
    finally:
        shutil.rmtree(work)


def main() -> None:
    sizes = {"rows": (10**6, 10**7), "images": (2000, 10_000)}
    for part in sys.argv[1:] or sizes:
        costs = {count: run(part, count) for count in sizes[part]}
        rows = [
            [f"{count:,}", f"{cost.wall:.0f} s", f"{cost.cpu:.0f} s"]
            + [megabytes(size) for size in (cost.worker_peak, cost.driver_peak, cost.written)]
            for count, cost in costs.items()
        ]
        print(table(f"{part}|wall|CPU|a worker's peak|the driver's peak|written", rows))
        if part == "rows":
            (few, small), (many, large) = costs.items()
            growth = (large.driver_peak - small.driver_peak) / (many - few)
            print(f"The driver grows by {growth:.0f} bytes a row.\n", flush=True)


if __name__ == "__main__":
    main()
