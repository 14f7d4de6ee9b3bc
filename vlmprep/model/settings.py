"""Applies `--processor-arg` settings to a processor, and takes the fingerprint of the result."""

import copy
import hashlib
import inspect
import json
from difflib import get_close_matches
from typing import Any

import msgspec
from huggingface_hub.dataclasses import validate_typed_dict

from vlmprep.errors import UsageError
from vlmprep.model.families import family_of
from vlmprep.model.families.base import CALL_SETTINGS, effective_settings
from vlmprep.model.releases import call_settings, newest_defaults

# These arguments describe a call, not the model's inputs.
_NOT_SETTINGS = {"self", "args", "kwargs", "chat_template", "tokenizer", "device", "disable_grouping", *CALL_SETTINGS}
_NOT_SETTINGS |= {"data_format", "input_data_format", "video_metadata"}
_NOT_SETTINGS |= {"return_tensors", "return_metadata", "return_row_col_info"}
# The switches that change how a tokenizer splits text. They act only while it is loaded.
_SOME_TOKENIZERS_SETTINGS = {"add_prefix_space", "legacy"}  # A class that does not name these ignores them.
_TOKENIZER_SETTINGS = {"add_bos_token", "add_eos_token", "fix_mistral_regex", *_SOME_TOKENIZERS_SETTINGS}

# The vocabulary says what ids mean; this shows how text is normalized, split and merged.
_PROBE_TEXT = "  Héllo, WORLD's ﬁne 12345.678!\n\n\tdef f(x_1): return 你好世界 مرحبا Привет 🙂 e\u0301 "


def _setting_names(component: Any) -> set[str]:
    declared = getattr(getattr(component, "valid_kwargs", None), "__annotations__", {})
    return {*declared, *inspect.signature(type(component).__init__).parameters} - _NOT_SETTINGS


def tokenizer_arguments(args: dict[str, Any]) -> dict[str, bool]:
    """Return the settings that the tokenizer must be loaded with."""
    given = {key.removeprefix("tokenizer."): value for key, value in args.items() if _is_for_tokenizer(key)}
    for key, value in given.items():
        if not isinstance(value, bool):
            raise UsageError(f"--processor-arg {key} must be true or false, not {value}.")
    return given


def check_tokenizer_takes(tokenizer: Any, given: dict[str, bool]) -> None:
    """Refuse a setting that the tokenizer was loaded with and ignored."""
    if ignored := given.keys() & _SOME_TOKENIZERS_SETTINGS - _setting_names(tokenizer):
        raise UsageError(f"{type(tokenizer).__name__} has no setting {min(ignored)} (--processor-arg). Leave it out.")


def _is_for_tokenizer(key: str) -> bool:
    return key.removeprefix("tokenizer.") in _TOKENIZER_SETTINGS


def apply_arguments(processor: Any, args: dict[str, Any]) -> Any:
    """Return a processor with these settings, but for the tokenizer's. The given one is not changed."""
    args = {key: value for key, value in args.items() if not _is_for_tokenizer(key)}
    if not hasattr(processor, "tokenizer"):
        if args:
            raise UsageError(
                f"This model is text-only and has no processor: leave out --processor-arg {min(args)}. "
                f"Its tokenizer takes: {', '.join(sorted(_TOKENIZER_SETTINGS))}."
            )
        return processor
    settings = _by_component(processor, args)
    try:
        if hasattr(processor, "video_processor"):
            settings["video_processor"] = _video_settings(processor, settings["video_processor"], args)
        return _rebuild(processor, {name: given for name, given in settings.items() if given})
    except Exception as error:  # Each component checks its values in its own way.
        raise settings_error(args, error) from None


def _video_settings(processor: Any, given: dict[str, Any], args: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that have the effect which the user asks for on this family's video processor."""
    family = family_of(processor)
    if family.caps_frames_apart:  # A `max_pixels` with no prefix stays with the images, as datasets were made so.
        given = {key: value for key, value in given.items() if key != "max_pixels"}
        if (pixels := args.get("video_processor.max_pixels")) is not None:
            given = family.cap_frames(processor, pixels) | given
    return family.video_settings(given)


def settings_error(args: dict[str, Any], error: Exception) -> UsageError:
    cause = " ".join(str(error).split()).rstrip(".")
    if not args:
        return UsageError(f"The model's processor fails on a plain input ({cause}). Set it right with --processor-arg.")
    given = ", ".join(f"{key}={value}" for key, value in args.items())
    return UsageError(f"The processor cannot work with --processor-arg {given}: {cause}. Values are read as JSON.")


def _by_component(processor: Any, args: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Give each key to every component that knows it, or, if it is written COMPONENT.KEY, to that one alone."""
    known = {name: _setting_names(getattr(processor, name)) for name in CALL_SETTINGS if hasattr(processor, name)}
    known["processor"] = _setting_names(processor)
    if "video_processor" in known and family_of(processor).caps_frames_apart:
        known["video_processor"].add("max_pixels")
    settings: dict[str, dict[str, Any]] = {name: {} for name in known}
    for full_key, value in sorted(args.items(), key=lambda item: "." in item[0]):
        only, _, key = full_key.rpartition(".")
        matching = [name for name in known if key in known[name] and only in ("", name)]
        if not matching:
            names = sorted(_TOKENIZER_SETTINGS.union(*known.values()))
            close = get_close_matches(full_key, names, 1)
            hint = f"Did you mean {close[0]}?" if close else f"It takes: {', '.join(names)}."
            raise UsageError(f"{type(processor).__name__} has no setting {full_key} (--processor-arg). {hint}")
        for name in matching:
            settings[name][key] = value
    return settings


def _rebuild(processor: Any, settings: dict[str, dict[str, Any]]) -> Any:
    if own := settings.pop("processor", None):
        components = {name: getattr(processor, name) for name in processor.get_attributes()}
        if getattr(processor, "lacks_video", False):
            components["video_processor"] = None
        saved = processor.to_dict() | {"chat_template": processor.chat_template}
        accepted = {*inspect.signature(type(processor).__init__).parameters, *components}
        processor = type(processor)(
            **{key: value for key, value in (saved | components | own).items() if key in accepted}
        )
    processor = copy.copy(processor)
    for name, given in settings.items():
        setattr(processor, name, _rebuild_component(getattr(processor, name), given))
        passed = call_settings(processor, CALL_SETTINGS[name]) | family_of(processor).read_from_call(name, given)
        setattr(processor, CALL_SETTINGS[name], {key: given.get(key, value) for key, value in passed.items()})
    return processor


def _rebuild_component(component: Any, given: dict[str, Any]) -> Any:
    if hasattr(component, "valid_kwargs"):
        declared = component.valid_kwargs.__annotations__
        validate_typed_dict(component.valid_kwargs, {k: v for k, v in given.items() if k in declared and v is not None})
    rebuilt = component.from_dict(copy.deepcopy(component.to_dict() | given))
    for key, value in given.items():
        if value is None:
            setattr(rebuilt, key, None)  # A constructor reads None as "the default".
    return rebuilt


def fingerprint(processor: Any, tokenizer: Any, chat_template: str | None) -> str:
    """Return a digest of what decides tokens and pixels, the same wherever and however the processor was loaded.

    The video processor is left out, as it is not loaded where there is no torch.
    """
    facts: dict[str, Any] = {
        # msgspec sorts a vocabulary in a fraction of the time that `json` would take for it below.
        "vocabulary": msgspec.json.decode(msgspec.json.encode(tokenizer.get_vocab(), order="sorted")),
        "probe": tokenizer.encode(_PROBE_TEXT),
        "template": chat_template,
    }
    if processor is not tokenizer:
        facts["processor"] = [type(processor).__name__, _non_default(processor, {})]
        for name in ("image_processor", "feature_extractor"):
            if component := getattr(processor, name, None):
                facts[name] = _non_default(component, effective_settings(processor, name))
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _non_default(component: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that are not at their default, so that one which transformers adds later changes nothing."""
    kind = type(component)
    defaults = {name: parameter.default for name, parameter in inspect.signature(kind.__init__).parameters.items()}
    changed = {}
    for key in _setting_names(component):
        value = _as_json(settings.get(key, getattr(component, key, None)))
        default = newest_defaults(component).get(key, getattr(kind, key, defaults.get(key)))
        if value not in (None, _as_json(default)):
            changed[key] = value
    return changed


def _as_json(value: Any) -> Any:
    """Return a value as JSON data, without the containers and number types that differ between backends."""
    if isinstance(value, int | float):
        return float(value)
    if value is None or isinstance(value, str):
        return value
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, dict) or type(value).__name__ == "SizeDict":
        return {str(key): _as_json(item) for key, item in dict(value).items() if item is not None}
    return type(value).__name__
