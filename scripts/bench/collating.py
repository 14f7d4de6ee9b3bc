"""vlmprep's collator beside TRL's for images, on the same batches, from encoded images to tensors."""

import io
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
from PIL import Image
from transformers import AutoProcessor
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

from scripts.bench import inputs
from scripts.bench.cases import Case
from scripts.bench.process import VLMPREP, measure, table
from scripts.bench.targets import Report
from vlmprep import Collator

_BATCH = 4
_PEER_ROWS_A_SAMPLE = 8  # An eighth of the rows that the reference processor gets are collated.


def report(cases: list[Case], work: Path) -> Report:
    torch.set_num_threads(1)
    rows = []
    for case in cases:
        count = _BATCH * max(2, case.peer_rows // _PEER_ROWS_A_SAMPLE // _BATCH)
        ours, theirs = _compare(case, count, work)
        times = [f"{1000 * seconds:.1f} ms" for seconds in (ours, theirs)]
        rows.append([case.title, f"{count:,}", *times, f"**{theirs / ours:.2f}×**"])
    return Report(table("collating|samples|vlmprep, CPU a sample|TRL, likewise|samples per CPU second", rows), {})


def _compare(case: Case, count: int, work: Path) -> tuple[float, float]:
    """Return the CPU seconds for a sample, ours and TRL's. They take turns, so both meet the same load."""
    with inputs.head(case.source(), count).open("rb") as lines:
        problems = [json.loads(line) | {"id": str(number)} for number, line in enumerate(lines)]
    source, out = inputs.written(work / f"collated-{count}.jsonl", iter(problems)), work / "ours"
    measure(*VLMPREP, "tokenize", source, "-o", out, "-m", case.model(), "--workers", 1, out=out)
    stored = {row["id"]: row for row in pq.read_table(out / "train").to_pylist()}
    our_collator = Collator(out)
    their_collator = DataCollatorForVisionLanguageModeling(AutoProcessor.from_pretrained(case.model()))

    def ours(batch: list[dict]) -> Any:
        return our_collator([stored[problem["id"]] for problem in batch])

    def theirs(batch: list[dict]) -> Any:
        return their_collator([_example(problem, files[problem["id"]]) for problem in batch])

    files = {problem["id"]: (work / problem["image"]).read_bytes() for problem in problems}
    seconds = dict.fromkeys((ours, theirs), 0.0)

    def timed(collate: Callable[[list[dict]], Any], batch: list[dict]) -> Any:
        start = time.process_time()
        made = collate(batch)
        seconds[collate] += time.process_time() - start
        return made

    for collate in seconds:
        collate(problems[:1])  # The first call imports and sets up.
    for first in range(0, count, _BATCH):
        batch, order = problems[first : first + _BATCH], (ours, theirs) if first // _BATCH % 2 else (theirs, ours)
        made = {collate: timed(collate, batch) for collate in order}
        for key in made[theirs].keys() - {"labels"}:  # TRL's labels take in the prompt and the images too.
            if key not in made[ours] or not torch.equal(made[ours][key], made[theirs][key]):
                raise SystemExit(f"{case.title}: the collators give different {key} from sample {first} on")
    return seconds[ours] / count, seconds[theirs] / count


def _example(problem: dict[str, str], image: bytes) -> dict[str, Any]:
    """Return the problem as a dataset gives it to TRL."""
    messages = [{"role": "user", "content": problem["question"]}, {"role": "assistant", "content": problem["answer"]}]
    return {"messages": messages, "images": [Image.open(io.BytesIO(image))]}
