"""Compare every sample of a prepared dataset with what the reference processor gives for its source row.

    python scripts/check_ids.py SOURCE DATASET [--every N]

SOURCE is an Alpaca file, or question/options/answer/image rows like MATH-Vision's. Nothing of vlmprep is imported.
"""

import argparse
import json
import sys
from itertools import accumulate, pairwise
from pathlib import Path
from string import ascii_uppercase

import datasets
from PIL import Image
from transformers import AutoProcessor


def question_text(row: dict) -> str:
    """Return the question with its lettered options. Options that are only their letters are in the picture."""
    options = row.get("options") or []
    if "".join(option.strip("()") for option in options) == ascii_uppercase[: len(options)]:
        return row["question"]
    return row["question"] + "".join(f"\n{ascii_uppercase[index]}. {text}" for index, text in enumerate(options))


def source_chats(source: Path) -> dict[str, tuple[list[dict], str]]:
    """Return each row's chat and its answer, by id."""
    text = source.read_text(encoding="utf-8")
    rows = json.loads(text) if source.suffix == ".json" else [json.loads(line) for line in text.split("\n") if line]
    chats = {}
    for position, row in enumerate(rows):
        if "instruction" in row:
            answer = reply = row["output"]
            prompt = "\n".join(part for part in (row["instruction"], row.get("input")) if part)
        else:
            before, mark, after = question_text(row).partition("<image1>")
            parts = [before, source.parent / row["image"], after] if mark else [source.parent / row["image"], before]
            prompt = [{"type": "image" if isinstance(part, Path) else "text", "text": part} for part in parts if part]
            answer, reply = row["answer"], [{"type": "text", "text": row["answer"]}]
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        chats[str(row.get("id", position))] = messages, answer
    return chats


def reference_ids(processor, messages: list[dict]) -> list[int]:
    text = processor.apply_chat_template(messages, tokenize=False)
    prompt = messages[0]["content"]
    if isinstance(prompt, str):
        return processor(text, add_special_tokens=False)["input_ids"]
    images = [Image.open(part["text"]) for part in prompt if part["type"] == "image"]
    return list(processor(text=[text], images=[images], add_special_tokens=False)["input_ids"][0])


def samples(dataset: Path):
    for pack in datasets.load_dataset(str(dataset), split="train").remove_columns("images"):
        ends = pairwise(accumulate(pack["seq_lengths"], initial=0))
        for id, (start, end) in zip(pack["ids"], ends, strict=True):
            yield id, pack["input_ids"][start:end], pack["labels"][start:end]


def check(source: Path, dataset: Path, every: int = 1) -> tuple[int, list[str]]:
    """Return how many samples were compared, and what is wrong."""
    model = json.loads((dataset / "manifest.json").read_text())["model"]["name"]
    processor = AutoProcessor.from_pretrained(dataset / "processor" if (dataset / "processor").is_dir() else model)
    tokenizer = getattr(processor, "tokenizer", processor)
    chats, written = source_chats(source), list(samples(dataset))
    rejected = [json.loads(line)["id"] for line in (dataset / "rejected.jsonl").read_bytes().splitlines()]
    faults = [] if sorted([id for id, *_ in written] + rejected) == sorted(chats) else ["rows are lost or repeated"]
    for id, ids, labels in written[::every]:
        messages, answer = chats[id]
        if ids != reference_ids(processor, messages):
            faults.append(f"{id}: the ids differ")
        # A token that holds any of the answer is supervised, with the space before it that the template wrote.
        learned = tokenizer.decode([label for label in labels if label != -100], clean_up_tokenization_spaces=False)
        if learned.lstrip() != answer.lstrip() + tokenizer.eos_token:
            faults.append(f"{id}: supervised {learned!r}")
    return len(written[::every]), faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="compare each Nth sample only")
    compared, faults = check(**vars(parser.parse_args()))
    print(*faults, f"{compared} samples compared, {len(faults)} faults", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
