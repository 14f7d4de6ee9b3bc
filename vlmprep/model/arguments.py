"""`--processor-arg`: each key goes to every part of the processor that knows it, or as PART.KEY to one."""

import copy
import inspect
from difflib import get_close_matches
from typing import Any

from vlmprep.errors import UsageError
from vlmprep.model.families import family_of

# Each part, and the attribute in which a processor keeps what it passes to that part on every call.
PARTS = {"image_processor": "images_kwargs", "video_processor": "videos_kwargs", "feature_extractor": "audio_kwargs"}
_OWN = "processor"
# These describe a call, not the model's inputs.
_NOT_SETTINGS = {
    *("self", "args", "kwargs", "chat_template", "tokenizer", "device", "disable_grouping", "data_format"),
    *("input_data_format", "return_tensors", "return_metadata", "return_row_col_info", "video_metadata", *PARTS),
}


def concerns_video(args: dict[str, Any]) -> bool:
    return any(word in key for key in args for word in ("video", "frame", "fps"))


def setting_names(part: Any) -> set[str]:
    declared = getattr(getattr(part, "valid_kwargs", None), "__annotations__", {})
    return {*declared, *inspect.signature(type(part).__init__).parameters} - _NOT_SETTINGS


def apply_arguments(processor: Any, args: dict[str, Any]) -> Any:
    """A processor with these settings. It shares the tokenizer with the given one, which is not changed."""
    if not hasattr(processor, "tokenizer"):
        if args:
            raise UsageError(f"This model is text-only and has no processor: leave out --processor-arg {min(args)}.")
        return processor
    shares = _share_out(processor, args)
    if hasattr(processor, "video_processor"):
        shares["video_processor"] = family_of(processor).video_settings(shares["video_processor"])
    try:
        return _rebuild(processor, {name: share for name, share in shares.items() if share})
    except Exception as error:  # Each part checks its values in its own way.
        raise bad_values(args, error) from None


def bad_values(args: dict[str, Any], error: Exception) -> UsageError:
    cause = " ".join(str(error).split()).rstrip(".")
    if not args:
        return UsageError(f"The model's processor fails on a plain input ({cause}). Set it right with --processor-arg.")
    given = ", ".join(f"{key}={value}" for key, value in args.items())
    return UsageError(f"The processor cannot work with --processor-arg {given}: {cause}. Values are read as JSON.")


def _share_out(processor: Any, args: dict[str, Any]) -> dict[str, dict[str, Any]]:
    known = {name: setting_names(getattr(processor, name)) for name in PARTS if hasattr(processor, name)}
    known[_OWN] = setting_names(processor)
    shares: dict[str, dict[str, Any]] = {name: {} for name in known}
    for full_key, value in sorted(args.items(), key=lambda item: "." in item[0]):
        only, _, key = full_key.rpartition(".")
        takers = [name for name in known if key in known[name] and only in ("", name)]
        if not takers:
            names = sorted(set().union(*known.values()))
            close = get_close_matches(full_key, names, 1)
            hint = f"Did you mean {close[0]}?" if close else f"It takes: {', '.join(names)}."
            raise UsageError(f"{type(processor).__name__} has no setting {full_key} (--processor-arg). {hint}")
        for name in takers:
            shares[name][key] = value
    return shares


def _rebuild(processor: Any, shares: dict[str, dict[str, Any]]) -> Any:
    if own := shares.pop(_OWN, None):
        parts = {name: getattr(processor, name) for name in processor.get_attributes()}
        if getattr(processor, "lacks_video", False):
            parts["video_processor"] = None
        processor = processor.from_dict(processor.to_dict() | parts | own | {"chat_template": processor.chat_template})
    processor = copy.copy(processor)
    for name, share in shares.items():
        setattr(processor, name, _rebuild_part(getattr(processor, name), share))
        passed = getattr(processor, PARTS[name], {})
        setattr(processor, PARTS[name], {key: share.get(key, value) for key, value in passed.items()})
    return processor


def _rebuild_part(part: Any, share: dict[str, Any]) -> Any:
    from huggingface_hub.dataclasses import validate_typed_dict

    if hasattr(part, "valid_kwargs"):
        declared = part.valid_kwargs.__annotations__
        validate_typed_dict(part.valid_kwargs, {k: v for k, v in share.items() if k in declared and v is not None})
    rebuilt = part.from_dict(copy.deepcopy(part.to_dict() | share))
    for key in (key for key, value in share.items() if value is None):
        setattr(rebuilt, key, None)  # A constructor reads None as "the default".
    return rebuilt
