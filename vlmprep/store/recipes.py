"""The few lines that load a dataset in its trainer."""

import json
import re
import shlex

from vlmprep.filesystems import is_url, join
from vlmprep.store.manifest import Manifest

_VERL_PROGRAMS = {
    "verl-agent": "python -m verl.trainer.main_ppo",
    "verl-rl": "python -m verl.trainer.main_ppo",
    "verl-sft": "torchrun --standalone -m verl.trainer.sft_trainer",
}
_TRL_METHODS = {"preference": "DPO", "kto": "KTO"}


def loading_recipe(manifest: Manifest, location: str) -> str:
    return _RECIPES[manifest["settings"].get("target", "parquet")](manifest, location)


def loadable_name(split: str) -> str:
    """`datasets` takes only word characters in a split's name."""
    return re.sub(r"\W", "_", split)


def verl_command(target: str, train: list[str], validation: list[str]) -> str:
    overrides = [
        f"data.{name}_files={shlex.quote(json.dumps(files, ensure_ascii=False, separators=(',', ':')))}"
        for name, files in (("train", train), ("val", validation))
        if files
    ]
    return " \\\n    ".join([_VERL_PROGRAMS[target], *overrides]) + "  # and your model's settings"


def _verl(manifest: Manifest, location: str) -> str:
    target, splits = manifest["settings"]["target"], manifest["splits"]

    def files(split: str | None) -> list[str]:
        paths = [file["path"] for file in splits[split]["files"]] if split else []
        if len(paths) > 2 and not is_url(
            location
        ):  # The RL loader takes a glob but no folder; the SFT one, the reverse.
            paths = [f"{split}/*.parquet" if target == "verl-rl" else str(split)]
        return [join(location, path) for path in paths]

    train = _training_split(manifest)
    held_out = next((name for name in ("validation", "test") if name in splits), None)
    # The RL trainer does not start without validation files.
    return verl_command(target, files(train), files(held_out or (train if target == "verl-rl" else None)))


def _chats(manifest: Manifest, location: str) -> str:
    return f"from datasets import load_dataset\n\ndataset = {_load(manifest, location)}"


def _tokens(manifest: Manifest, location: str) -> str:
    model = manifest["model"]
    if _TRL_METHODS.keys() & manifest["kinds"]:
        return f"""\
from datasets import load_dataset
from torch.utils.data import DataLoader
from vlmprep import Collator

rows = {_rows(manifest, location)}
batches = DataLoader(rows, batch_size=4, shuffle=True, collate_fn=Collator({location!r}))"""
    if "Processor" in model["processor"]:
        return f"""\
from datasets import load_dataset
from transformers import AutoModelForMultimodalLM, Trainer, TrainingArguments
from vlmprep import Collator

rows = {_rows(manifest, location)}
model = AutoModelForMultimodalLM.from_pretrained({model["name"]!r})
arguments = TrainingArguments('checkpoints', per_device_train_batch_size=1, remove_unused_columns=False)
Trainer(model, arguments, train_dataset=rows, data_collator=Collator({location!r})).train()"""
    columns = ["input_ids", "labels", "seq_lengths"] if manifest["stage"] == "packed" else ["input_ids", "labels"]
    return _trl_lines("SFT", repr(model["name"]), f"{_rows(manifest, location)}.select_columns({columns!r})")


def _trl_lines(method: str, model: str, rows: str) -> str:
    """By default TRL cuts rows at 1,024 tokens, through images and packs alike."""
    return f"""\
from datasets import load_dataset
from trl import {method}Config, {method}Trainer

rows = {rows}
{method}Trainer({model}, args={method}Config('checkpoints', max_length=None), train_dataset=rows).train()"""


def _training_split(manifest: Manifest) -> str:
    return "train" if "train" in manifest["splits"] else next(iter(manifest["splits"]))


def _rows(manifest: Manifest, location: str) -> str:
    return f"{_load(manifest, location)}[{loadable_name(_training_split(manifest))!r}]"


def _load(manifest: Manifest, location: str) -> str:
    if not is_url(location):
        return f"load_dataset({location!r})"
    # `datasets` looks for a card only in local folders and on the Hub.
    files = {loadable_name(split): join(location, f"{split}/*.parquet") for split in manifest["splits"]}
    return f"load_dataset('parquet', data_files={files!r})"


_RECIPES = {"chat": _chats, "parquet": _tokens, "verl-rl": _verl, "verl-sft": _verl}
