"""Loads a model's processor from its files, or takes one that the user loaded."""

import os
from contextlib import suppress
from typing import Any

from vlmprep.errors import UsageError
from vlmprep.model.files import ModelFiles, find_files, first_sentence
from vlmprep.model.processor import Model
from vlmprep.model.releases import is_older, with_right_tokenizer
from vlmprep.model.settings import apply_arguments, check_tokenizer_takes, tokenizer_arguments
from vlmprep.model.torchless import has_torch, quiet, skip_torch, tokenizer_warnings
from vlmprep.model.torchless_loading import load_without_torch, loads_without_torch
from vlmprep.process import scan_models_once
from vlmprep.records import ModelInfo


def load_model(name: str, processor_args: dict[str, Any]) -> Model:
    """Load the processor of a folder, a Hub id or ID@REVISION, with no weights and no remote code."""
    files = find_files(name)
    # An older transformers cannot find some image processors where there is no torch.
    if files.is_text_only or (not is_older() and loads_without_torch(files.processor_class, processor_args)):
        skip_torch()
    scan_models_once()  # transformers sets up its logger on import, which must come before `quiet`.
    with tokenizer_warnings() as warnings:
        processor = _load_processor(files, tokenizer_arguments(processor_args))
    with quiet():
        processor = apply_arguments(processor, processor_args)
        model = Model(files.name, processor, processor_args, files.read("config.json"), files.paths())
    if files.commit:
        model.info.revision = files.commit
    model.warnings += map(_with_advice, warnings)
    return model


def load_recorded_model(recorded: ModelInfo, processor_args: dict[str, Any]) -> Model:
    """Load the model that made a dataset, at the commit that made it.

    A machine may lack that commit and a network, and the Hub forgets commits whose history is squashed. The main
    branch then stands in, but only if it has the same fingerprint.
    """
    try:
        return load_model(recorded.pinned_name, processor_args)
    except UsageError:
        if recorded.revision:
            with suppress(UsageError):
                if (model := load_model(recorded.name, processor_args)).info.fingerprint == recorded.fingerprint:
                    return model
        raise


def _with_advice(warning: str) -> str:
    advice = " Give --processor-arg fix_mistral_regex=true, or =false to keep these tokens."
    return f"transformers warns: {warning}{advice if 'fix_mistral_regex' in warning else ''}"


def wrap_processor(processor: Any, processor_args: dict[str, Any], recorded: ModelInfo | None = None) -> Model:
    """Wrap a processor or tokenizer that the user loaded, and leave the user's object as it is.

    A processor does not say which commit it came from. If it has the `recorded` model's name, the config is that one's.
    """
    tokenizer = getattr(processor, "tokenizer", processor)
    for part in (processor, tokenizer):
        if type(part).__name__ == "MistralCommonBackend":  # It has no template to compare, so its folder is loaded.
            if file := getattr(part, "_tokenizer_path", None):
                return load_model(os.path.dirname(os.path.abspath(file)), processor_args)
            if recorded:  # That name is private. Where it has gone, the dataset's own model serves.
                return load_recorded_model(recorded, processor_args)
    name = tokenizer.name_or_path
    config = {}
    with quiet():
        with suppress(UsageError):  # The processor may have been built in memory, or its folder may be gone.
            files = find_files(recorded.pinned_name if recorded and recorded.name == name else name)
            config = files.read("config.json")
            processor = with_right_tokenizer(processor, files, tokenizer_arguments(processor_args))
        return Model(name, apply_arguments(processor, processor_args), processor_args, config, [])


def _load_processor(files: ModelFiles, tokenizer_args: dict[str, bool]) -> Any:
    import transformers

    name = files.name
    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True, **tokenizer_args}
    # Where mistral-common is installed, transformers would prefer its tokenizer, which has no chat template or offsets.
    options["mistral_format"] = False
    if files.commit:
        options["revision"] = files.commit
    # Given these, transformers does not make Python's objects of the whole vocabulary just to find them.
    if added := files.unlisted_added_tokens():
        options["added_tokens_decoder"] = added
    try:
        if files.is_text_only:
            processor = transformers.AutoTokenizer.from_pretrained(name, **options)
        elif has_torch():
            processor = transformers.AutoProcessor.from_pretrained(name, **options)
        else:
            processor = load_without_torch(str(files.processor_class), name, options)
        processor = with_right_tokenizer(processor, files, tokenizer_args)
    except Exception as error:  # transformers raises all sorts on files that it cannot use.
        raise UsageError(_load_error(name, error)) from None
    tokenizer = getattr(processor, "tokenizer", processor)
    if not hasattr(tokenizer, "get_vocab") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{name} has no tokenizer. Give a chat model, or save its tokenizer in the same folder.")
    check_tokenizer_takes(tokenizer, tokenizer_args)
    return processor


def _load_error(name: str, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return f"{name} needs code of its own, which vlmprep never runs. Use a version that transformers supports."
    fix = "Install what it names" if isinstance(error, ImportError) else "Check its files, or upgrade transformers"
    return f"Cannot load the processor of {name}: {first_sentence(error)}. {fix}."
