"""Which settings each command takes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from vlmprep.config.fields import added_setting, setting
from vlmprep.config.model import MEASURING_MODEL, ModelSettings, PromptLengthSettings
from vlmprep.config.run import (
    BudgetSettings,
    ConvertTargetSettings,
    LengthSettings,
    OutputSettings,
    PackingSettings,
    PrepareTargetSettings,
    RowSettings,
    RunSettings,
)
from vlmprep.config.sources import MixEntry, ReadSettings, RlSourceSettings, SourceSettings
from vlmprep.errors import UsageError
from vlmprep.storage import redact

SHARED = ReadSettings.model_fields | RlSourceSettings.model_fields  # A source takes these from the run.
_LOCATIONS = ("path", "name", "dataset", "media_root", "dataset_info", "model", "chat_template")


class Settings(RunSettings, OutputSettings):
    """The checked settings of one command."""

    command: ClassVar[str]

    def stored(self) -> dict[str, object]:
        """Return the settings that decide the dataset, as a config file would give them, with no secrets."""
        values = self.model_dump(mode="json", exclude=set(RunSettings.model_fields))
        usual = {name: field.default for name, field in SourceSettings.model_fields.items()}
        if "sources" in values:
            shared = {name: values[name] for name in SHARED if name in values}
            values["sources"] = _own_settings(values["sources"], usual | shared)
            values["exclude"] = _own_settings(values["exclude"], usual)
        if "dataset" in values:
            own = _own_settings(values["dataset"], usual)
            values["dataset"] = own[0]["path"] if [list(entry) for entry in own] == [["path"]] else own
        for name, field in type(self).model_fields.items():
            if (
                isinstance(field.json_schema_extra, dict)
                and "added" in field.json_schema_extra
                and values.get(name) == field.default
            ):
                del values[name]
        return _redacted(values)


def _own_settings(entries: list[dict[str, object]], usual: dict[str, object]) -> list[dict[str, object]]:
    """Return for each entry only the settings that set it apart."""
    return [_redacted({name: value for name, value in own.items() if value != usual[name]}) for own in entries]


def _redacted(values: dict[str, object]) -> dict[str, object]:
    """Prompts stay as they are: a URL in one is the user's text, and a change to it must be noticed."""
    return {
        name: redact(value) if name in _LOCATIONS and isinstance(value, str) else value
        for name, value in values.items()
    }


class SourceListSettings(Settings, RowSettings, ReadSettings):
    """The settings of a command that reads sources."""

    sources: list[SourceSettings] = setting(..., "What to read.", min_length=1)
    exclude: list[SourceSettings] = added_setting(
        [], "Leave out the training rows that match a row of this benchmark. Repeatable.", metavar="SOURCE"
    )


def converts_with_model(values: Mapping[str, object], sources: Iterable[Mapping[str, object]]) -> bool:
    """Tell whether a run's settings and those of its sources, checked or not, give `convert` a use for a model."""
    resizes = any(source.get("resize") == "model" for source in sources)
    return resizes or values.get("box_style") == "qwen2.5-vl" or values.get("max_prompt_length") is not None


class ConvertSettings(SourceListSettings, PromptLengthSettings, RlSourceSettings, ConvertTargetSettings):
    command = "convert"

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.max_prompt_length and not self.model:
            raise UsageError("--max-prompt-length counts a model's tokens. Name the model with -m MODEL.")
        if any(source.resize == "model" for source in self.sources) and not self.model:
            raise UsageError("--resize model needs the model: name it with -m MODEL, or give a longest side in pixels.")
        given = [name for name in MEASURING_MODEL if getattr(self, name)]
        if given and not converts_with_model(dict(self), map(dict, self.sources)):
            raise UsageError(
                f"`convert` uses --{given[0].replace('_', '-')} only to measure prompts or to resize. Add "
                "--max-prompt-length N or --resize model, or write tokens with `vlmprep prepare`."
            )
        if any(source.proportion for source in self.sources):
            raise UsageError(
                "`convert` counts no tokens, so it cannot meet a proportion. Give the sources a weight, or use "
                "`vlmprep prepare` or `vlmprep tokenize`."
            )
        if self.target != "verl-rl" and any(source.ground_truth for source in self.sources):
            raise UsageError("only --target verl-rl takes --ground-truth")
        return self

    def measuring_model(self) -> ModelSettings | None:
        """Return the model by which prompts are measured or media resized, if there is one."""
        return ModelSettings(**{name: getattr(self, name) for name in MEASURING_MODEL}) if self.model else None


class TokenizeSettings(SourceListSettings, BudgetSettings, LengthSettings, ModelSettings, PrepareTargetSettings):
    command = "tokenize"


class PrepareSettings(SourceListSettings, BudgetSettings, PackingSettings, ModelSettings, PrepareTargetSettings):
    command = "prepare"

    @model_validator(mode="after")
    def _check_sharing(self) -> Self:
        if self.share_prefix and self.pack == "never":
            raise UsageError("--share-prefix shares tokens within packs. Leave out either it or --pack never.")
        if self.share_prefix and self.target != "parquet":
            raise UsageError(
                f"only vlmprep's Collator reads shared packs. Leave out --share-prefix or --target {self.target}."
            )
        return self


class PackSettings(Settings, BudgetSettings, PackingSettings):
    command = "pack"
    dataset: list[MixEntry] = setting(..., "The datasets that `vlmprep tokenize` wrote.", min_length=1)
    pack: Literal["auto", "always"] = added_setting("auto", "always also packs hybrids and models that are not proven.")

    @model_validator(mode="after")
    def _refuse_shrinking(self) -> Self:
        if self.too_long == "shrink":
            raise UsageError(
                "`pack` cannot shrink images, as it loads no model to count their tokens again. Give --too-long shrink "
                "and this --max-length to `tokenize` or `prepare`, and --too-long drop to `pack`."
            )
        return self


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
