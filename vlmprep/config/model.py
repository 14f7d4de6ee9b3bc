"""Settings that decide tokens and labels."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from vlmprep.config.fields import PathOrUrl, SettingsGroup, added_setting, listed, pairs, setting

AUTO = "auto"  # For --add-token and --stop-token.
NO_TEMPLATE = "none"
CHAT_VARIABLES = ("messages", "tools", "add_generation_prompt")  # A template gets these from the chat alone.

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


def _template_variables(variables: dict[str, Any]) -> dict[str, Any]:
    if taken := next((name for name in variables if name in CHAT_VARIABLES), None):
        raise ValueError(f"{taken} comes from each row, and cannot be set")
    return variables


def _new_token(token: str) -> str:
    if not token.strip() or not token.isprintable():
        raise ValueError("give a token of printable characters, such as '<risk>'")
    return token


_TemplateVariables = Annotated[dict[str, Any], BeforeValidator(_typed_pairs), AfterValidator(_template_variables)]


class ModelSettings(SettingsGroup):
    model: PathOrUrl = setting(
        ...,
        "The Hub id, ID@REVISION or folder of the model whose template and processor apply.",
        metavar="MODEL",
        short="-m",
    )
    train_on: Literal["assistant", "each", "last", "all"] = setting(
        "assistant", "Supervise every assistant turn; each as it stood when generated; the last one; or all text."
    )
    mask_token: Annotated[list[str], BeforeValidator(listed)] = setting(
        [], "Never supervise this token. Repeatable.", metavar="TOKEN"
    )
    allow_token: Annotated[list[str], BeforeValidator(listed)] = added_setting(
        [],
        "This special token is meant where it is typed, as the model's grounding tokens are. Repeatable.",
        metavar="TOKEN|all|none",
    )
    add_token: Annotated[list[Annotated[str, AfterValidator(_new_token)]], BeforeValidator(listed)] = added_setting(
        [], "Add this token, or with auto Donut's tags, and save OUT/processor. Repeatable.", metavar="TOKEN|auto"
    )
    stop_token: str | None = added_setting(
        None, "End answers with this token where the template writes none. auto is the model's.", metavar="TOKEN|auto"
    )
    chat_template: PathOrUrl | None = setting(
        None, "A Jinja template in place of the model's. none joins prompt and answer as they are.", metavar="FILE|none"
    )
    template_arg: _TemplateVariables = added_setting(
        {}, "A variable of the chat template, such as enable_thinking=false. Repeatable.", metavar="KEY=VALUE"
    )
    processor_arg: Annotated[dict[str, Any], BeforeValidator(_typed_pairs)] = setting(
        {},
        "A processor setting, such as max_pixels=200704 or do_image_splitting=false. Repeatable.",
        metavar="KEY=VALUE",
    )

    @property
    def template_file(self) -> str | None:
        return None if self.chat_template == NO_TEMPLATE else self.chat_template


class PromptLengthSettings(SettingsGroup):
    """The model by which `convert` measures prompts. All but the limit are fields of `ModelSettings` too."""

    max_prompt_length: int | None = added_setting(
        None, "Reject rows whose prompt has more tokens, media included. Needs -m.", metavar="N", gt=0
    )
    model: PathOrUrl | None = added_setting(
        None,
        "Only for --max-prompt-length, --resize model and --box-style qwen2.5-vl: a Hub id or a folder.",
        metavar="MODEL",
        short="-m",
    )
    chat_template: PathOrUrl | None = added_setting(
        None, "--max-prompt-length: a Jinja template in place of the model's.", metavar="FILE|none"
    )
    template_arg: _TemplateVariables = added_setting(
        {}, "--max-prompt-length: a variable of the chat template. Repeatable.", metavar="KEY=VALUE"
    )
    processor_arg: Annotated[dict[str, Any], BeforeValidator(_typed_pairs)] = added_setting(
        {}, "With -m: a processor setting, such as max_pixels=200704. Repeatable.", metavar="KEY=VALUE"
    )


MEASURING_MODEL = tuple(name for name in PromptLengthSettings.model_fields if name in ModelSettings.model_fields)
