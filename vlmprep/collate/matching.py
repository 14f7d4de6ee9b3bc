"""Matches a dataset with the processor that made it, and works out what limits its batches."""

import os
from dataclasses import dataclass
from typing import Any

import msgspec

from vlmprep.dataset.manifest import Manifest, target_of
from vlmprep.dataset.processor import local_processor
from vlmprep.errors import UsageError
from vlmprep.model.loading import load_model, load_recorded_model, wrap_processor
from vlmprep.model.processor import Model
from vlmprep.records import ModelInfo, PackingRisk
from vlmprep.storage import Location


@dataclass(frozen=True)
class MatchedDataset:
    """A dataset of tokens with its model. `check` makes several collators of one."""

    manifest: Manifest
    model: Model
    limits: ModelInfo  # What keeps samples from sharing a row.
    risk: PackingRisk | None  # Set where `--pack always` has overruled the model's `unpackable`.


def match_dataset(folder: Location, manifest: Manifest, processor: Any, how_to_name: str) -> MatchedDataset:
    """Load the dataset's processor, or check that `processor`, the collator's argument of that name, is the same.

    `how_to_name` tells the user how to give a model that has moved.
    """
    if manifest["stage"] not in ("tokenized", "packed"):
        raise UsageError(f"{folder} holds no tokens. Make it with `vlmprep tokenize` or `vlmprep prepare`.")
    if (target := target_of(manifest)) != "parquet":
        raise UsageError(f"{folder} is for {target}'s own collator. For this one, leave out --target.")
    recorded = msgspec.convert(manifest["model"], ModelInfo)
    model = _load(folder, manifest, recorded, processor, how_to_name)
    _check_fingerprint(folder, recorded, model)
    # Without a config, the model that is loaded here knows less than the one that made the dataset.
    known_here = model.info if model.family.config else recorded
    strictest = known_here if known_here.unpackable else recorded
    is_forced = manifest["stage"] == "packed" and manifest["settings"].get("pack") == "always"
    risk = (strictest.packing_risk or None) if is_forced else None
    limits = msgspec.structs.replace(known_here, unpackable=None if risk else strictest.unpackable)
    return MatchedDataset(manifest, model, limits, risk)


def _load(folder: Location, manifest: Manifest, recorded: ModelInfo, processor: Any, how_to_name: str) -> Model:
    args = manifest["settings"].get("processor_arg") or {}
    if processor is None:
        try:
            with local_processor(folder, manifest) as own:
                return load_model(own, args) if own else load_recorded_model(recorded, args)
        except UsageError as error:
            raise UsageError(f"{error} If the model has moved, {how_to_name}.") from None
    if isinstance(processor, str | os.PathLike):
        model = load_model(os.fspath(processor), args)
        if recorded.added_tokens:
            model.add_tokens(recorded.added_tokens)
        return model
    # A tokenizer given for a processor is refused for its fingerprint, and not for the settings that it lacks.
    return wrap_processor(processor, args if hasattr(processor, "tokenizer") else {}, recorded)


def _check_fingerprint(folder: Location, recorded: ModelInfo, model: Model) -> None:
    found = model.info
    if found.fingerprint == recorded.fingerprint:
        return
    if recorded.added_tokens:
        raise UsageError(
            f"{folder} has added tokens, and the {found.processor} of {found.name} is not the one in its `processor` "
            "folder. Give the collator no processor, and it loads that one."
        )
    raise UsageError(
        f"{folder} was made with the {recorded.processor} of {recorded.name} (fingerprint {recorded.fingerprint}), "
        f"and the {found.processor} of {found.name} has fingerprint {found.fingerprint}: its class, vocabulary, chat "
        "template or settings differ, or another release of transformers read them. Give the collator that processor "
        "unchanged, or its folder, or prepare the dataset again with this one."
    )
