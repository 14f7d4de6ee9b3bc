"""Settings that decide tokens and labels."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from vlmprep.config.fields import PathOrUrl, SettingsGroup, added_setting, listed, pairs, setting

_WORDS = {"true": True, "false": False, "none": None}


def _typed_pairs(value: Any) -> Any:
    """Flags are text: read each value as JSON where it is JSON."""
    if not isinstance(value, str | list | tuple):
        return value
    typed = {}
    for key, text in pairs(value).items():
        try:
            typed[key] = json.loads(text)
        except ValueError:
            typed[key] = _WORDS.get(text.lower(), text)
    return typed


class ModelSettings(SettingsGroup):
    model: PathOrUrl = setting(
        ..., "The Hub id or folder of the model whose template and processor apply.", metavar="MODEL", short="-m"
    )
    train_on: Literal["assistant", "last", "all"] = setting(
        "assistant", "Supervise every assistant turn, the last one, or all text."
    )
    mask_token: Annotated[list[str], BeforeValidator(listed)] = setting(
        [], "Never supervise this token. Repeatable.", metavar="TOKEN"
    )
    allow_token: Annotated[list[str], BeforeValidator(listed)] = added_setting(
        [],
        "This special token is meant where it is typed, as the model's grounding tokens are. Repeatable.",
        metavar="TOKEN|all|none",
    )
    chat_template: PathOrUrl | None = setting(None, "A Jinja template in place of the model's.", metavar="FILE")
    processor_arg: Annotated[dict[str, Any], BeforeValidator(_typed_pairs)] = setting(
        {}, "A processor setting, such as do_image_splitting=false. Repeatable.", metavar="KEY=VALUE"
    )


class PromptLengthSettings(SettingsGroup):
    """The model by which `convert` measures prompts. All but the limit are fields of `ModelSettings` too."""

    max_prompt_length: int | None = added_setting(
        None, "Reject rows whose prompt has more tokens, media included. Needs -m.", metavar="N", gt=0
    )
    model: PathOrUrl | None = added_setting(
        None, "--max-prompt-length: the Hub id or folder of the model that counts.", metavar="MODEL", short="-m"
    )
    chat_template: PathOrUrl | None = added_setting(
        None, "--max-prompt-length: a Jinja template in place of the model's.", metavar="FILE"
    )
    processor_arg: Annotated[dict[str, Any], BeforeValidator(_typed_pairs)] = added_setting(
        {}, "--max-prompt-length: a processor setting. Repeatable.", metavar="KEY=VALUE"
    )


MEASURING_MODEL = tuple(name for name in PromptLengthSettings.model_fields if name in ModelSettings.model_fields)
