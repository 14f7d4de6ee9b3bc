"""From a name, or from a user's own processor, to a `Model`."""

from typing import Any

from vlmprep.errors import UsageError
from vlmprep.model.arguments import apply_arguments, concerns_video
from vlmprep.model.families import FAMILIES
from vlmprep.model.files import ModelFiles, find_files, gist
from vlmprep.model.model import Model
from vlmprep.model.process import has_torch, quiet, skip_torch


def load_model(name: str, processor_args: dict[str, Any]) -> Model:
    """Load a Hub id's or a folder's processor, with no weights and no remote code."""
    files = find_files(name)
    if files.is_text_only or (files.processor_class in FAMILIES and not concerns_video(processor_args)):
        skip_torch()
    import transformers  # noqa: F401  (It sets up its logger on import, which must come before `quiet`.)

    with quiet():
        processor = apply_arguments(_load_processor(name, files), processor_args)
        return Model(name, processor, processor_args, files.read("config.json"), files.paths())


def adopt_processor(processor: Any, processor_args: dict[str, Any]) -> Model:
    """Wrap a processor or tokenizer that the user loaded, and leave the user's object as it is."""
    name = getattr(processor, "tokenizer", processor).name_or_path
    try:
        config = find_files(name).read("config.json")
    except UsageError:
        config = {}  # The processor was built in memory, or its folder is gone.
    with quiet():
        return Model(name, apply_arguments(processor, processor_args), processor_args, config, [])


def _load_processor(name: str, files: ModelFiles) -> Any:
    import transformers

    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    if files.commit:
        options["revision"] = files.commit
    try:
        if files.is_text_only:
            processor = transformers.AutoTokenizer.from_pretrained(name, **options)
        elif has_torch():
            processor = transformers.AutoProcessor.from_pretrained(name, **options)
        else:
            processor = _load_without_video(getattr(transformers, str(files.processor_class)), name, options)
    except Exception as error:  # transformers raises all sorts on files that it cannot use.
        raise UsageError(_explain(name, error)) from None
    tokenizer = getattr(processor, "tokenizer", processor)
    if not hasattr(tokenizer, "get_vocab") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{name} has no tokenizer. Give a chat model, or save its tokenizer in the same folder.")
    return processor


def _load_without_video(cls: Any, name: str, options: dict[str, Any]) -> Any:
    """Only the video part of a processor needs torch."""
    parts = [part for part in cls.get_attributes() if part != "video_processor"]
    if parts == cls.get_attributes():
        return cls.from_pretrained(name, **options)
    light: Any = type(cls.__name__, (cls,), {"get_attributes": classmethod(lambda _: parts), "lacks_video": True})
    return light.from_pretrained(name, video_processor=None, **options)


def _explain(name: str, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return f"{name} needs code of its own, which vlmprep never runs. Use a version that transformers supports."
    fix = "Install what it names" if isinstance(error, ImportError) else "Check its files, or upgrade transformers"
    return f"Cannot load the processor of {name}: {gist(error)}. {fix}."
