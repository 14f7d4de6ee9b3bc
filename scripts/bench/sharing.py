"""What `--share-prefix` saves and costs: python -m scripts.bench.sharing [--scale S]

It prepares three datasets with the flag and without: five questions on each MATH-Vision image, and two in which there
is nothing to share, grown from MATH-Vision's own problems and from English chats.
"""

import argparse
import json
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scripts.bench import inputs
from scripts.bench.process import VLMPREP, WORK, Cost, measure, table

SMOLVLM, SMOLLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


def five_questions(data: Path, images: slice) -> list[dict[str, Any]]:
    """Return each of these MATH-Vision problems with four more questions that its columns answer, all shuffled."""
    rows = []
    for problem in map(json.loads, (data / "mathv/problems.jsonl").read_bytes().splitlines()[images]):
        answers = {
            problem["question"].replace("<image1>", "").strip(): problem["answer"],
            "Which branch of mathematics is this figure from?": f"It is from {problem['subject']}.",
            "On a scale of 1 to 5, how hard is the problem that goes with this figure?": f"Level {problem['level']}.",
            "Does the problem offer answers to choose from?": "Yes." if problem["options"] else "No.",
            "Is the answer to the problem a whole number?": "Yes." if problem["answer"].isdigit() else "No.",
        }
        image = str((data / "mathv" / problem["image"]).resolve())
        rows += [{"question": question, "answer": answer, "image": image} for question, answer in answers.items()]
    return random.Random(0).sample(rows, len(rows))


def own_pictures(problems: Iterator[dict[str, Any]], folder: Path) -> Iterator[dict[str, Any]]:
    """Keep one problem for each picture, as a few of MATH-Vision's have the same."""
    yield from {hash((folder / problem["image"]).read_bytes()): problem for problem in problems}.values()


def numbered(chats: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Start each chat with its number, as copies of a long question would otherwise share its first words."""
    for number, chat in enumerate(chats):
        chat["messages"][0]["content"] = f"{number}. {chat['messages'][0]['content']}"
        yield chat


def sources(data: Path, work: Path, scale: float) -> Iterator[tuple[str, Path, str]]:
    """Yield the name, the file and the model of each case."""
    images, problems, chats = (max(1, int(rows * scale)) for rows in (1014, 10_140, 200_000))
    rows = iter(five_questions(data, slice(images)))
    yield "five questions an image", inputs.written(work / f"five-{images}.jsonl", rows), SMOLVLM
    rows = own_pictures(inputs.grown_problems(data / "mathv/problems.jsonl", work / "pictures", problems), work)
    yield "one question an image", inputs.written(work / f"problems-{problems}.jsonl", rows), SMOLVLM
    rows = numbered(inputs.grown_chats(inputs.alpaca(data / "llamafactory/alpaca_en_demo.json"), chats))
    yield "English chats", inputs.written(work / f"chats-{chats}.jsonl", rows), SMOLLM


def compare(name: str, source: Path, model: str, work: Path) -> list[str]:
    def prepare(out: Path, *flags: str) -> tuple[Cost, dict[str, Any]]:
        cost = measure(*VLMPREP, "prepare", source, "-o", out, "-m", model, "--workers", 1, *flags, out=out)
        return cost, json.loads((out / "manifest.json").read_bytes())["splits"]["train"]

    with ThreadPoolExecutor() as threads:  # Side by side, the two runs meet the same load on the machine.
        runs = threads.submit(prepare, work / "plain"), threads.submit(prepare, work / "shared", "--share-prefix")
    (plain_cost, plain), (shared_cost, shared) = (run.result() for run in runs)
    if any(plain[key] != shared[key] for key in ("samples", "supervised_tokens")):
        raise SystemExit(f"{name}: the two datasets differ in their samples or labels")
    before, after = plain_cost.written / 1e6, shared_cost.written / 1e6
    return [
        name,
        f"{plain['samples']:,}",
        f"{plain['tokens']:,} to {shared['tokens']:,} ({plain['tokens'] / shared['tokens']:.2f} times fewer)",
        f"{before:,.1f} to {after:,.1f} MB ({before / after:.2f} times smaller)",
        f"{plain_cost.cpu:.1f} to {shared_cost.cpu:.1f} s ({shared_cost.cpu / plain_cost.cpu - 1:+.0%})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds mathv/ and llamafactory/")
    parser.add_argument("--work", type=Path, default=WORK)
    parser.add_argument("--scale", type=float, default=1, help="of each dataset's size")
    arguments = parser.parse_args()
    work = arguments.work.resolve() / "sharing"
    rows = [compare(*case, work) for case in sources(arguments.data, work, arguments.scale)]
    print(table("data|samples|tokens|size|CPU", rows))


if __name__ == "__main__":
    main()
