"""A digest of what decides tokens and pixels, the same wherever and however the processor was loaded."""

import hashlib
import inspect
import json
from typing import Any

from vlmprep.model.arguments import setting_names
from vlmprep.model.families import effective_settings

# The vocabulary says what ids mean; this shows how text is normalized, split and merged.
_PROBE = "  Héllo, WORLD's ﬁne 12345.678!\n\n\tdef f(x_1): return 你好世界 مرحبا Привет 🙂 e\u0301 "


def fingerprint(processor: Any, tokenizer: Any, chat_template: str | None) -> str:
    """The video part is left out, as it is not loaded where there is no torch."""
    facts: dict[str, Any] = {
        "vocabulary": tokenizer.get_vocab(),
        "probe": tokenizer.encode(_PROBE),
        "template": chat_template,
    }
    if processor is not tokenizer:
        facts["processor"] = [type(processor).__name__, _chosen(processor, {})]
        for name, passed in (("image_processor", "images_kwargs"), ("feature_extractor", "audio_kwargs")):
            if part := getattr(processor, name, None):
                facts[name] = _chosen(part, effective_settings(part, getattr(processor, passed, {})))
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _chosen(part: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Settings at their default are left out, so that one which a later transformers adds changes nothing."""
    kind = type(part)
    defaults = {name: parameter.default for name, parameter in inspect.signature(kind.__init__).parameters.items()}
    values = {key: _plain(settings.get(key, getattr(part, key, None))) for key in setting_names(part)}
    return {
        key: value
        for key, value in values.items()
        if value not in (None, _plain(getattr(kind, key, defaults.get(key))))
    }


def _plain(value: Any) -> Any:
    """JSON values, with no trace of the containers and number types that one backend or another prefers."""
    if isinstance(value, int | float):
        return float(value)
    if value is None or isinstance(value, str):
        return value
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict) or type(value).__name__ == "SizeDict":
        return {str(key): _plain(item) for key, item in dict(value).items() if item is not None}
    return type(value).__name__
