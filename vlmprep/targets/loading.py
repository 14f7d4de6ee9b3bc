"""The few lines that load a dataset in its trainer."""

import json
import shlex

from vlmprep.dataset.manifest import Manifest
from vlmprep.storage import is_url, join

_VERL_PROGRAMS = {
    "verl-agent": "python -m verl.trainer.main_ppo",
    "verl-rl": "python -m verl.trainer.main_ppo",
    "verl-sft": "torchrun --standalone -m verl.trainer.sft_trainer",
}
_METHODS = {"preference": "DPO", "kto": "KTO"}
_ENERGON_SPLITS = {"validation": "val"}


def loading_recipe(manifest: Manifest, location: str) -> str:
    return _RECIPES[manifest["settings"].get("target", "parquet")](manifest, location)


def llamafactory_width(max_length: int) -> int:
    """A pack ends in padding, as its own do. Its collator pads all but `position_ids` to a multiple of 8."""
    return max_length // 8 * 8 + 8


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
    command = verl_command(target, files(train), files(held_out or (train if target == "verl-rl" else None)))
    if target == "verl-rl" and not manifest["settings"]["data_source"]:
        return f"# verl picks its scorer by name: convert with --data-source, or give it a reward function.\n{command}"
    return command


def _chats(manifest: Manifest, location: str) -> str:
    return f"from datasets import load_dataset\n\ndataset = {_load(manifest, location)}"


def _tokens(manifest: Manifest, location: str) -> str:
    model = manifest["model"]
    if _METHODS.keys() & manifest["kinds"]:
        return f"""\
from datasets import load_dataset
from torch.utils.data import DataLoader
from vlmprep import Collator

rows = {_rows(manifest, location)}
batches = DataLoader(rows, batch_size=4, shuffle=True, collate_fn=Collator({location!r}))"""
    if _has_processor(manifest):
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


def _trl(manifest: Manifest, location: str) -> str:
    return _trl_lines(_METHODS.get(manifest["kinds"][0], "SFT"), "MODEL", _rows(manifest, location))


def _energon(manifest: Manifest, location: str) -> str:
    parts = " ".join(f"--split-parts '{_ENERGON_SPLITS.get(name, name)}:{name}/.*'" for name in manifest["splits"])
    return f"""\
energon prepare {shlex.quote(location)} --non-interactive --force-overwrite \\
    --sample-type CrudeWebdataset {parts}"""


def _llamafactory(manifest: Manifest, location: str) -> str:
    settings = manifest["settings"]
    lines = [
        "# In LLaMA-Factory's YAML, beside the model's template:",
        f"model_name_or_path: {json.dumps(manifest['model']['name'], ensure_ascii=False)}",
        f"stage: {_METHODS.get(manifest['kinds'][0], 'SFT').lower()}",
        f"tokenized_path: {json.dumps(location, ensure_ascii=False)}",
        "dataset: unused  # It asks for a name.",
    ]
    if manifest["stage"] == "packed":
        lines += ["neat_packing: true", f"cutoff_len: {llamafactory_width(settings['max_length'])}"]
        if _has_processor(manifest) and manifest["statistics"]["images"] < manifest["statistics"]["samples"]:
            lines.append("# If it fails on a pack with no image, write unpacked rows with `vlmprep tokenize`.")
    if manifest["statistics"]["images"]:
        lines += ["image_min_pixels: 1  # Resized images would not match their tokens.", f"image_max_pixels: {2**40}"]
        if settings["processor_arg"]:
            lines.append(f"# The model's saved processor must have these settings: {settings['processor_arg']!r}")
    return "\n".join(lines)


def _has_processor(manifest: Manifest) -> bool:
    """Whether the model takes more than text."""
    return "Processor" in manifest["model"]["processor"]


def _training_split(manifest: Manifest) -> str:
    return "train" if "train" in manifest["splits"] else next(iter(manifest["splits"]))


def _rows(manifest: Manifest, location: str) -> str:
    return f"{_load(manifest, location)}[{_training_split(manifest)!r}]"


def _load(manifest: Manifest, location: str) -> str:
    if not is_url(location):
        return f"load_dataset({location!r})"
    # `datasets` looks for a card only in local folders and on the Hub.
    files = {split: join(location, f"{split}/*.parquet") for split in manifest["splits"]}
    return f"load_dataset('parquet', data_files={files!r})"


_RECIPES = {
    "chat": _chats,
    "parquet": _tokens,
    "verl-rl": _verl,
    "verl-sft": _verl,
    "trl": _trl,
    "webdataset": _energon,
    "llamafactory": _llamafactory,
}
