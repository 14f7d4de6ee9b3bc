"""Runs `vlmprep prepare` on inputs of extreme shapes, under a cap: python -m scripts.bench.extremes [NAME ...]

A run is killed once one of its processes takes 1.5 GB, or after a minute. The script checks which rows each run wrote
and rejected, and ends with status 1 if any run failed. It needs 4 GB of disk, and removes what it wrote.
"""

import argparse
import io
import json
import random
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from transformers import AutoProcessor

from scripts.bench.process import VLMPREP, WORK, measure, megabytes, table

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MEMORY = 1.5 * 10**9
ORDINARY_ROWS = 20


@dataclass
class Extreme:
    """The sources of a run, how many ordinary rows they hold, and whether a row with the id `huge` comes first."""

    sources: list[Path]
    rows: int
    has_huge_row: bool = False


def ordinary(number: int, **columns: Any) -> dict[str, Any]:
    return {"id": str(number), "question": f"What is {number}?", "answer": f"It is {number}.", **columns}


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def huge_first(folder: Path, **columns: Any) -> Extreme:
    rows = [ordinary(0) | {"id": "huge", **columns}, *map(ordinary, range(ORDINARY_ROWS))]
    return Extreme([write_rows(folder / "rows.jsonl", rows)], ORDINARY_ROWS, has_huge_row=True)


def noise(seed: int, side: int) -> bytes:
    image = io.BytesIO()
    Image.frombytes("RGB", (side, side), random.Random(seed).randbytes(3 * side * side)).save(image, "JPEG", quality=95)
    return image.getvalue()


def many_images(folder: Path) -> Extreme:
    for number in range(300):
        (folder / f"{number}.jpg").write_bytes(noise(number, 64))
    return huge_first(folder, images=[f"{number}.jpg" for number in range(300)])


def long_row(folder: Path) -> Extreme:
    sentence = "The quick brown fox jumps over the lazy dog, 1234. "
    return huge_first(folder, answer=sentence * (10**8 // len(sentence)))


def long_word(folder: Path) -> Extreme:
    return huge_first(folder, answer="".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz", k=10**7)))


def many_sources(folder: Path) -> Extreme:
    sources = []
    for source in range(200):
        numbers = range(source * ORDINARY_ROWS, (source + 1) * ORDINARY_ROWS)
        for number in numbers:
            (folder / f"{number}.jpg").write_bytes(noise(number, 64 + number % 64))
        rows = [ordinary(number, image=f"{number}.jpg") for number in numbers]
        sources.append(write_rows(folder / f"source-{source}.jsonl", rows))
    return Extreme(sources, 200 * ORDINARY_ROWS)


def large_row_group(folder: Path) -> Extreme:
    picture = noise(0, 920)
    count = -(-(10**9) // len(picture))
    # What follows a JPEG's end makes each image's bytes its own.
    rows = [ordinary(number, image={"bytes": picture + b"%d" % number, "path": None}) for number in range(count)]
    path = folder / "rows.parquet"
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=count, write_batch_size=8, compression="none")
    return Extreme([path], count)


CASES: dict[str, tuple[str, Callable[[Path], Extreme]]] = {
    "images": ("a first row of 300 images", many_images),
    "row": ("a row of 100 MB", long_row),
    "word": ("a word of 10 MB", long_word),
    "sources": ("200 image sources", many_sources),
    "group": ("a parquet row group of 1 GB", large_row_group),
}


def check_rows(out: Path, extreme: Extreme, tokenizer: Any) -> None:
    """Stop unless each ordinary row's answer is supervised exactly once, and only the huge row is rejected."""
    rejected = [json.loads(line) for line in (out / "rejected.jsonl").read_text().splitlines()]
    if [(row["id"], row["reason"]) for row in rejected] != [("huge", "too_long")] * extreme.has_huge_row:
        raise SystemExit(f"Wrong rejections:\n{rejected[:3]}")
    answers = []
    for shard in (out / "train").glob("*.parquet"):
        for labels in pq.read_table(shard, columns=["labels"])["labels"].to_pylist():
            answers += tokenizer.decode([label for label in labels if label >= 0]).split("<end_of_utterance>")[:-1]
    if sorted(map(str.strip, answers)) != sorted(ordinary(number)["answer"] for number in range(extreme.rows)):
        raise SystemExit(f"Wrong rows:\n{len(answers)} answers, such as {answers[:3]}")


def run(write: Callable[[Path], Extreme], tokenizer: Any, seconds: float) -> list[str]:
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        extreme, out = write(Path(folder)), Path(folder, "out")
        command = [*VLMPREP, "prepare", *extreme.sources, "-m", MODEL, "-o", out, "--workers", 2]
        cost = measure(*command, out=out, memory=MEMORY, seconds=seconds)
        check_rows(out, extreme, tokenizer)
    counts = [f"{extreme.rows:,}", str(int(extreme.has_huge_row))]
    return [*counts, f"{cost.wall:.0f} s", f"{cost.cpu:.0f} s", megabytes(cost.peak)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Some of: {', '.join(CASES)}. The default is all.")
    parser.add_argument("--seconds", type=float, default=60, help="The time that each run may take.")
    arguments = parser.parse_args()
    names = arguments.names or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case named {', '.join(sorted(unknown))}")
    WORK.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoProcessor.from_pretrained(MODEL).tokenizer  # This also fetches the model, as the runs are offline.
    results, failures = [], []
    for label, write in (CASES[name] for name in names):
        try:
            results.append([label, *run(write, tokenizer, arguments.seconds)])
        except SystemExit as failure:
            results.append([label, "failed", "", "", "", ""])
            failures.append(f"{label}: {failure}")
    print(table("input|rows written|rejected as too long|wall|CPU|largest process", results))
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
