"""Loads the processor with which a dataset was made, or checks that the user's is the same."""

import os
from typing import Any

import msgspec

from vlmprep.dataset.manifest import Manifest
from vlmprep.dataset.processor import local_processor
from vlmprep.errors import UsageError
from vlmprep.model.loading import load_model, load_recorded_model, wrap_processor
from vlmprep.model.processor import Model
from vlmprep.records import ModelInfo
from vlmprep.storage import Location


def matching_model(manifest: Manifest, processor: Any, dataset: Location) -> Model:
    """Return the dataset's model with its settings. `processor` is the collator's argument of that name."""
    stored = manifest["model"]
    recorded = msgspec.convert(stored, ModelInfo)
    args = manifest["settings"].get("processor_arg") or {}
    if processor is None:
        try:
            with local_processor(dataset, manifest) as own:  # It has one if tokens were added.
                model = load_model(own, args) if own else load_recorded_model(recorded, args)
        except UsageError as error:
            raise UsageError(f"{error} If the model has moved, pass it: Collator(dataset, processor).") from None
    elif isinstance(processor, str | os.PathLike):
        model = load_model(os.fspath(processor), args)
        if recorded.added_tokens:
            model.add_tokens(recorded.added_tokens)
    else:
        # A tokenizer given for a processor is refused for its fingerprint, and not for the settings that it lacks.
        model = wrap_processor(processor, args if hasattr(processor, "tokenizer") else {}, recorded)
    if model.info.fingerprint != stored["fingerprint"]:
        if recorded.added_tokens:
            raise UsageError(
                f"{dataset} has added tokens, and the {model.info.processor} of {model.info.name} is not the one in "
                "its `processor` folder. Give the collator no processor, and it loads that one."
            )
        raise UsageError(
            f"{dataset} was made with the {stored['processor']} of {stored['name']} (fingerprint "
            f"{stored['fingerprint']}), and the {model.info.processor} of {model.info.name} has fingerprint "
            f"{model.info.fingerprint}: its class, vocabulary, chat template or settings differ, or another release of "
            "transformers read them. "
            "Give the collator that processor unchanged, or its folder, or prepare the dataset again with this one."
        )
    return model
