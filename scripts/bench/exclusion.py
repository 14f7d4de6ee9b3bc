"""What `--exclude` costs: python -m scripts.bench.exclusion [--scale S]

Half of the real rows are grown into the training data, and the other half into a benchmark of 10,000 rows. Five
training rows are put into the benchmark too. The run must find them.
"""

import argparse
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Any

from scripts.bench import inputs
from scripts.bench.process import VLMPREP, WORK, Cost, measure, megabytes, table

BENCHMARK_ROWS = 10_000
PLANTED_ROWS = 5
MODELS = {"text": "HuggingFaceTB/SmolLM2-135M-Instruct", "images": "HuggingFaceTB/SmolVLM-256M-Instruct"}


def grown(kind: str, half: int, rows: int, data: Path, work: Path) -> Iterator[dict[str, Any]]:
    if kind == "text":
        return inputs.grown_chats(inputs.alpaca(data / "llamafactory/alpaca_en_demo.json")[half::2], rows)
    problems = map(json.loads, (data / "mathv/problems.jsonl").read_bytes().splitlines()[half::2])
    located = (problem | {"image": str((data / "mathv" / problem["image"]).resolve())} for problem in problems)
    return inputs.grown_problems(inputs.written(work / f"half-{half}.jsonl", located), work / f"pictures-{half}", rows)


def compare(kind: str, rows: int, data: Path, work: Path) -> list[str]:
    source = inputs.written(work / f"{kind}-{rows}.jsonl", grown(kind, 0, rows, data, work))
    planted = map(json.loads, islice(source.read_bytes().splitlines(), PLANTED_ROWS))
    others = grown(kind, 1, BENCHMARK_ROWS - PLANTED_ROWS, data, work)
    benchmark = inputs.written(work / f"{kind}-benchmark.jsonl", chain(planted, others))

    def prepare(out: str, *flags: object) -> Cost:
        command = [*VLMPREP, "prepare", source, "-o", work / out, "-m", MODELS[kind], "--workers", 1, *flags]
        return measure(*command, out=work / out)

    with ThreadPoolExecutor() as threads:  # Side by side, the two runs meet the same load on the machine.
        runs = threads.submit(prepare, "plain"), threads.submit(prepare, "out", "--exclude", benchmark)
    plain, excluding = (run.result() for run in runs)
    excluded = json.loads((work / "out/manifest.json").read_bytes())["counts"]["excluded"]
    if excluded < PLANTED_ROWS:
        raise SystemExit("the planted rows were not found")
    times = [f"{plain.cpu:.1f} s", f"{excluding.cpu:.1f} s", f"{excluding.cpu / plain.cpu - 1:.0%}"]
    return [kind, f"{rows:,}", f"{excluded:,}", *times, f"{megabytes(plain.peak)} to {megabytes(excluding.peak)}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="text|images", default=list(MODELS))
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds mathv/ and llamafactory/")
    parser.add_argument("--work", type=Path, default=WORK)
    parser.add_argument("--scale", type=float, default=1, help="of the training data's size")
    arguments = parser.parse_args()
    sizes, work = {"text": 250_000, "images": 30_420}, arguments.work.resolve() / "exclusion"
    rows = [compare(kind, int(sizes[kind] * arguments.scale), arguments.data, work) for kind in arguments.kinds]
    print(table("work|rows|excluded|CPU|with `--exclude`|added|memory", rows))


if __name__ == "__main__":
    main()
