"""vlmprep beside its peers: python -m scripts.bench [PART...]

The parts are the comparisons (english, chinese, tools, sentencepiece, tekken, o200k, smolvlm and qwen2-vl),
remote-media, collator, reads, scale, photos, packing, workers and start. `targets` stands for all up to scale,
which fill the table of targets. Inputs are kept between runs.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from scripts.bench import collating, inputs, packing, photos, remote_media
from scripts.bench.cases import Case, cases
from scripts.bench.compare import Comparison, compare, prepare
from scripts.bench.plot import PEERS, plot
from scripts.bench.process import VLMPREP, WORK, measure, megabytes, table
from scripts.bench.scale import scale_part
from scripts.bench.targets import Report, summary
from scripts.bench.work_files import reads_part
from vlmprep import tokenize

REAL_TEXT = ("alpaca_en_demo.json", "alpaca_zh_demo.json", "glaive_toolcall_en_demo.json", "c4_demo.jsonl")


def costs(results: list[Comparison]) -> str:
    rows = []
    for result in results:
        case = result.case
        sides = [
            (f"{case.title}: vlmprep", case.rows, result.ours, result.our_start, f"**{result.ratio:.1f}×**"),
            (PEERS[case.peer], case.peer_rows, result.peer, result.peer_start, ""),
        ]
        for name, count, cost, start, ratio in sides:
            times = [f"{cost.cpu:.1f} s", f"{start:.1f} s", f"{cost.wall:.1f} s"]
            rows.append([name, f"{count:,}", *times, megabytes(cost.peak), megabytes(cost.written), ratio])
    return table("work|rows|CPU|the same on 8 rows|wall|largest process|written|rows per CPU second", rows)


def floors(results: list[Comparison]) -> str:
    rows = [
        [
            result.case.title,
            f"{result.tokens / result.case.rows:,.0f}",
            f"{1e6 * result.ours.cpu / result.case.rows:,.0f}",
            ", ".join(f"{name} {1e6 * seconds:,.0f}" for name, seconds in result.floors.items()),
        ]
        for result in results
    ]
    return table("work|tokens a row|vlmprep, µs a row|floors, µs a row", rows)


def figures_of(result: Comparison, name: str) -> dict[str, float]:
    figures = {name: result.ratio}
    if draft := result.floors.get("draft decode"):
        figures[f"{name} drafts"] = result.ours.cpu / result.case.rows / draft
    return figures


def packs(data: Path, model: str, work: Path, items: int) -> str:
    tokenize([data / "llamafactory" / name for name in REAL_TEXT], work / "lengths", model=model, overwrite=True)
    return packing.report(packing.measure(packing.lengths_of([work / "lengths"]), items=items))


def phone_photos(known: dict[str, Case], work: Path, count: int) -> str:
    qwen = ["-m", known["qwen2-vl"].model(), "--processor-arg"]
    models = {f"Qwen2-VL, {tokens} tokens": [*qwen, f"max_pixels={tokens * 28 * 28}"] for tokens in (512, 1280)}
    models["SmolVLM"] = ["-m", known["smolvlm"].model()]
    return photos.report(models, work, count)


def workers(chosen: list[tuple[Case, int]], work: Path) -> str:
    """Each case's input is named several times over, so that start-up, which no worker shares, stays small."""
    rows = []
    for case, times in chosen:
        source, model = case.source(), case.model()
        walls = [
            prepare(case, source, model, work / "ours", *[source] * (times - 1), "--workers", n).wall for n in (1, 2)
        ]
        rows.append(
            [case.title, f"{times * case.rows:,}", *(f"{wall:.1f} s" for wall in walls), f"{walls[0] / walls[1]:.2f}×"]
        )
    return table("work|rows|1 worker|2 workers|speed-up", rows)


def start(case: Case, work: Path) -> str:
    again = [*VLMPREP, "prepare", inputs.head(case.source(), 10_000), "-o", work / "again", "-m", case.model()]
    measure(*again, out=work / "again")
    commands = {
        '`python -c "import datasets"`': [sys.executable, "-c", "import datasets"],
        "`vlmprep --help`": [*VLMPREP, "--help"],
        "`vlmprep prepare`, up to date": again,
    }
    walls = [median(measure(*command).wall for _ in range(7)) for command in commands.values()]
    rows = [[name, f"{wall:.2f} s", f"{wall / walls[0]:.2f}"] for name, wall in zip(commands, walls, strict=True)]
    return table("command|wall, median of 7|ratio", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds mathv/ and llamafactory/")
    parser.add_argument("--work", type=Path, default=WORK)
    parser.add_argument("--scale", type=float, default=1, help="of the inputs' sizes")
    arguments = parser.parse_args()
    data, work = arguments.data, arguments.work.resolve()
    if not (data / "mathv").is_dir():
        parser.error(f"{data} does not hold the real data; see docs/performance.md")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    known = cases(data, work, arguments.scale)
    english = known["english"]
    for_targets = {
        "remote-media": lambda: remote_media.report(known["qwen2-vl"], work),
        "collator": lambda: collating.report([known["smolvlm"], known["qwen2-vl"]], work),
        "reads": lambda: reads_part(work, arguments.scale),
        "scale": lambda: scale_part(work, arguments.scale),
    }
    others = for_targets | {
        "photos": lambda: Report(phone_photos(known, work, max(8, int(400 * arguments.scale))), {}),
        "packing": lambda: Report(packs(data, english.model(), work, int(10**6 * arguments.scale)), {}),
        "workers": lambda: Report(workers([(english, 4), (known["smolvlm"], 2)], work), {}),
        "start": lambda: Report(start(english, work), {}),
    }
    groups = {"targets": [*known, *for_targets]}
    parts = [part for name in arguments.parts for part in groups.get(name, [name])] or [*known, *others]
    if unknown := set(parts) - {*known, *others}:
        parser.error(f"no such part: {', '.join(unknown)}")
    run(parts, known, others, work)
    if arguments.scale != 1:
        print(f"The inputs had {arguments.scale:g} times their sizes. The targets are set for --scale 1.")


def run(parts: list[str], known: dict[str, Case], others: dict[str, Callable[[], Report]], work: Path) -> None:
    """Measure the parts and print their tables. If one stops the benchmark, the earlier ones are still shown."""
    results, details, figures = [], [], {}
    try:
        for part in parts:
            started = time.monotonic()
            if part in known:
                results.append(compare(known[part], work))
                found = figures_of(results[-1], part)
            else:
                text, found = others[part]()
                details.append(text)
            figures |= found
            shown = "".join(f"; {key} {figure:,.2f}" for key, figure in found.items())
            print(f"{part} took {time.monotonic() - started:.0f} s{shown}", file=sys.stderr)
    finally:
        comparisons = [costs(results), floors(results)] if results else []
        print(*comparisons, *details, *([summary(figures)] if figures else []), sep="\n", flush=True)
    if results:
        plot(results, work / "speed.png")


if __name__ == "__main__":
    main()
