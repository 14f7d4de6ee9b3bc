"""Which settings each command takes."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from vlmprep.config.fields import PathOrUrl, setting
from vlmprep.config.model import MEASURING_MODEL, ModelSettings, PromptLengthSettings
from vlmprep.config.run import (
    ConvertTargetSettings,
    LengthSettings,
    OutputSettings,
    PackingSettings,
    PrepareTargetSettings,
    RowSettings,
    RunSettings,
)
from vlmprep.config.sources import ReadSettings, RlSourceSettings, SourceSettings
from vlmprep.errors import UsageError
from vlmprep.storage import redact

_LOCATIONS = ("path", "name", "dataset", "media_root", "dataset_info", "model", "chat_template")


class Settings(RunSettings, OutputSettings):
    """The checked settings of one command."""

    command: ClassVar[str]

    def stored(self) -> dict[str, object]:
        """Return the settings that decide the dataset, as a config file would give them, with no secrets."""
        values = self.model_dump(mode="json", exclude=set(RunSettings.model_fields))
        if "sources" in values:  # Each source lists only what sets it apart.
            usual = {name: field.default for name, field in SourceSettings.model_fields.items()} | values
            own = [
                {name: value for name, value in source.items() if value != usual[name]} for source in values["sources"]
            ]
            values["sources"] = list(map(_redacted, own))
        for name, field in type(self).model_fields.items():
            if (
                isinstance(field.json_schema_extra, dict)
                and "added" in field.json_schema_extra
                and values.get(name) == field.default
            ):
                del values[name]
        return _redacted(values)


def _redacted(values: dict[str, object]) -> dict[str, object]:
    """Prompts stay as they are: a URL in one is the user's text, and a change to it must be noticed."""
    return {
        name: redact(value) if name in _LOCATIONS and isinstance(value, str) else value
        for name, value in values.items()
    }


class SourceListSettings(Settings, RowSettings, ReadSettings):
    """The settings of a command that reads sources."""

    sources: list[SourceSettings] = setting(..., "What to read.", min_length=1)


class ConvertSettings(SourceListSettings, PromptLengthSettings, RlSourceSettings, ConvertTargetSettings):
    command = "convert"

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.max_prompt_length and not self.model:
            raise UsageError("--max-prompt-length counts a model's tokens. Name the model with -m MODEL.")
        if not self.max_prompt_length and (given := [name for name in MEASURING_MODEL if getattr(self, name)]):
            raise UsageError(
                f"`convert` uses --{given[0].replace('_', '-')} only to measure prompts. Add --max-prompt-length N, "
                "or write tokens with `vlmprep prepare`."
            )
        if self.target != "verl-rl" and any(source.ground_truth for source in self.sources):
            raise UsageError("only --target verl-rl takes --ground-truth")
        return self

    def measuring_model(self) -> ModelSettings | None:
        """Return the model by which prompts are measured, if they are."""
        return ModelSettings(**{name: getattr(self, name) for name in MEASURING_MODEL}) if self.model else None


class TokenizeSettings(SourceListSettings, LengthSettings, ModelSettings, PrepareTargetSettings):
    command = "tokenize"


class PrepareSettings(SourceListSettings, PackingSettings, ModelSettings, PrepareTargetSettings):
    command = "prepare"


class PackSettings(Settings, PackingSettings):
    command = "pack"
    dataset: PathOrUrl = setting(..., "A dataset that `vlmprep tokenize` wrote.")


COMMANDS: tuple[type[Settings], ...] = (PrepareSettings, ConvertSettings, TokenizeSettings, PackSettings)

GEOMETRY3K_HUB_ID = "hiyouga/geometry3k"
# verl's scorer for this dataset rewards <think> tags and reads the answer only from \boxed{}.
GEOMETRY3K_INSTRUCTION = r"Reason step by step inside <think> </think> tags, then give the final answer in \boxed{}."

Geometry3kMode = Literal["visual", "text"]
Geometry3kTarget = Literal["verl-agent", "verl-rl", "verl-sft"]


@dataclass(frozen=True)
class Geometry3kSettings:
    """All that decides the two files of `prepare-geometry3k`, whose flags are those of verl-agent's own script."""

    source: str
    mode: Geometry3kMode
    target: Geometry3kTarget
    train_data_size: int
    val_data_size: int
    instruction: str
