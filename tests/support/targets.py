"""Small sources for the targets, and the recipes as a user finds them."""

import base64
import json
import re
import textwrap
from pathlib import Path

import vlmprep
from tests.support.cli import read_manifest_json, read_rejected, write_jsonl
from tests.support.rows import noise_image, png
from vlmprep.dataset.manifest import read_manifest
from vlmprep.storage import Location

DOCS = Path(__file__).resolve().parents[2] / "docs" / "trainers.md"
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {key: {}}}}}
    for name, key in (("weather", "city"), ("convert", "rate"))
]


def image(width=64, height=48, seed=0):
    return "data:image/png;base64," + base64.b64encode(png(noise_image(width, height, seed))).decode()


def talk(*texts, **columns):
    """The user and the assistant in turn. A dict adds to a turn's keys, or replaces them."""
    turns = [
        {"role": ("user", "assistant")[n % 2], **(text if isinstance(text, dict) else {"content": text})}
        for n, text in enumerate(texts)
    ]
    return {"messages": turns, **columns}


def tool_talk(name, **arguments):
    call = {"content": "", "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}]}
    return talk("Look it up.", call, {"role": "tool", "content": "Found."}, "Done.", tools=TOOLS)


def verl_row(truth="4", **columns):
    prompt, reward = [{"role": "user", "content": "2 + 2?"}], {"style": "rule", "ground_truth": truth}
    return {"data_source": "sums", "prompt": prompt, "ability": "math", "reward_model": reward, **columns}


def build(folder, rows, target, command="convert", more=(), **settings):
    """`more` holds the rows of further sources."""
    folder.mkdir(exist_ok=True)
    sources = [write_jsonl(folder / f"rows-{n}.jsonl", each) for n, each in enumerate([rows, *more])]
    settings = {"workers": 1, "max_rejected": 1, "overwrite": True, **settings}
    getattr(vlmprep, command)(sources, folder / "out", **({"target": target} if target else {}), **settings)
    return folder / "out"


def refusal(folder, row, target, command="convert", good=None, **settings):
    """The reason and message with which `row` is left out, while a good row is kept."""
    out = build(folder, [good or talk("Hi", "Hello")], target, command, [[row]], **settings)
    [rejection] = read_rejected(out)
    assert rejection["source"].endswith("rows-1.jsonl") and read_manifest_json(out)["counts"]["written"] == 1
    return f"{rejection['reason']}: {rejection['message']}"


def card_recipe(out):
    text = (out / "README.md").read_text().partition("## Loading\n")[2]
    if stored := read_manifest_json(out)["model"]["name"]:  # The card has path/to/NAME for a model's folder.
        text = text.replace(stored, read_manifest(Location(out))["model"]["name"])
    return textwrap.dedent(text).strip().replace("path/to/dataset", str(out))


def doc_blocks(heading):
    """The fenced blocks under a heading of the trainers' page."""
    [section] = re.findall(rf"^#+ {re.escape(heading)}\n(.*?)(?=^##+ |\Z)", DOCS.read_text(), re.DOTALL | re.MULTILINE)
    return re.findall(r"^```\w*\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


def read_lines(out, split="train"):
    """The rows of a `jsonl` dataset."""
    return [
        json.loads(line) for file in sorted(out.glob(f"{split}/*.jsonl")) for line in file.read_bytes().splitlines()
    ]
