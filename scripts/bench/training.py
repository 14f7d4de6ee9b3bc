"""How fast padded, packed and shared batches train: python -m scripts.bench.training [--steps N]

All of SmolVLM-256M is trained on five questions for each MATH-Vision image. Each way starts from the real weights and
has the same samples in each optimizer step, so their losses must agree. The time covers collating, the forward and
backward passes, and AdamW's step. It runs on a GPU in mixed precision where there is one, and otherwise on the CPU in
float32, with one tile an image.
"""

import argparse
import os
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
from transformers import AutoModelForImageTextToText
from transformers.utils.logging import disable_progress_bar

from scripts.bench import inputs
from scripts.bench.process import WORK, table
from scripts.bench.sharing import SMOLVLM, five_questions
from vlmprep import Collator, prepare

WAYS: dict[str, dict[str, Any]] = {"padded": {"pack": "never"}, "packed": {}, "shared": {"share_prefix": True}}
DEFAULTS = {
    "cpu": {"steps": 3, "images": 1, "max_length": 640, "tiles": False},
    "cuda": {"steps": 8, "images": 8, "max_length": 4096, "tiles": True},
}
LOSS_TOLERANCES = {"cpu": 1e-3, "cuda": 5e-2}  # Relative. Rounding grows with each step.


@dataclass
class Step:
    """The samples of one optimizer step, as the rows of each of its batches."""

    collator: Collator
    batches: list[list[dict[str, Any]]]
    samples: int
    labels: int


@dataclass
class Run:
    samples: int = 0
    tokens: int = 0  # With the padding.
    seconds: float = 0
    cpu_seconds: float = 0
    losses: list[float] = field(default_factory=list)


def prepare_step(source: Path, way: str, arguments: argparse.Namespace) -> Step:
    """Prepare one step's samples. A batch is one pack, or as many padded samples as take a pack's tokens on average."""
    out = source.with_name(f"{source.stem}-{way}")
    settings = {"max_length": arguments.max_length, "processor_arg": {"do_image_splitting": arguments.tiles}}
    split = prepare([str(source)], out=str(out), model=SMOLVLM, workers=1, **settings, **WAYS[way])["splits"]["train"]
    rows = pq.read_table(out / "train").to_pylist()
    size = arguments.max_length * split["samples"] // split["tokens"] if way == "padded" else 1
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    return Step(Collator(out), batches, split["samples"], split["supervised_tokens"])


def backward(model: Any, step: Step, rows: list[dict[str, Any]]) -> tuple[float, int]:
    """Add a batch's gradient, and return its part of the step's loss and its number of tokens."""
    batch = step.collator(rows).to(model.device)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=model.device.type == "cuda"):
        loss = model(**batch).loss * (batch["labels"] != -100).sum() / step.labels
    loss.backward()
    return loss.item(), batch["input_ids"].numel()


def train(steps: list[Step], device: str) -> Run:
    model: Any = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32, attn_implementation="sdpa")
    model.to(device).train()
    optimizer, run = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), Run()
    if device == "cuda":  # A GPU's first batch loads its kernels.
        backward(model, steps[0], steps[0].batches[0])
        torch.cuda.synchronize()
    start, cpu_start = time.perf_counter(), time.process_time()
    for step in steps:
        optimizer.zero_grad()
        losses, tokens = zip(*(backward(model, step, rows) for rows in step.batches), strict=True)
        optimizer.step()
        run.samples, run.tokens = run.samples + step.samples, run.tokens + sum(tokens)
        run.losses.append(sum(losses))
    if device == "cuda":
        torch.cuda.synchronize()
    run.seconds, run.cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return run


def report(runs: dict[str, Run], device: str) -> None:
    speeds = {way: run.samples / run.seconds for way, run in runs.items()}
    rows = [
        [
            way,
            f"{run.samples:,}",
            f"{run.tokens:,}",
            f"{run.seconds:.1f} ({run.cpu_seconds:.1f})",
            f"{speeds[way]:.3g}",
            f"{speeds[way] / speeds['packed']:.2f}",
            ", ".join(f"{loss:.4f}" for loss in run.losses),
        ]
        for way, run in runs.items()
    ]
    cpu = f"the CPU in float32, with {torch.get_num_threads()} of {os.cpu_count()} cores"
    print("On", f"a GPU ({torch.cuda.get_device_name()}) in bfloat16" if device == "cuda" else cpu)
    print(table("batches|samples|tokens|seconds (CPU)|samples a second|times packed|loss of each step", rows))
    losses = torch.tensor([run.losses for run in runs.values()])
    if not torch.allclose(losses, losses[:1], rtol=LOSS_TOLERANCES[device]):
        raise SystemExit("the losses differ by more than rounding")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds mathv/")
    parser.add_argument("--work", type=Path, default=WORK)
    parser.add_argument("--steps", type=int, help="optimizer steps (here %(default)s)")
    parser.add_argument("--images", type=int, help="in each step, with five samples each (here %(default)s)")
    parser.add_argument("--max-length", type=int, help="the tokens of a batch (here %(default)s)")
    parser.add_argument("--tiles", action=argparse.BooleanOptionalAction, help="cut each image into up to 17 tiles")
    parser.set_defaults(**DEFAULTS[device])
    arguments = parser.parse_args()
    disable_progress_bar()
    work = arguments.work.resolve() / "training"
    shutil.rmtree(work, ignore_errors=True)
    sources = []
    for first in range(0, arguments.steps * arguments.images, arguments.images):
        rows = five_questions(arguments.data, slice(first, first + arguments.images))
        sources.append(inputs.written(work / f"from-{first}.jsonl", iter(rows)))
    report({way: train([prepare_step(source, way, arguments) for source in sources], device) for way in WAYS}, device)


if __name__ == "__main__":
    main()
