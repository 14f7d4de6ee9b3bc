"""Which settings each command takes."""

from typing import Any, ClassVar

from vlmprep.config.fields import Location, setting
from vlmprep.config.model import ModelSettings
from vlmprep.config.run import LengthSettings, OutputSettings, PackingSettings, RowSettings, RunSettings
from vlmprep.config.sources import ReadSettings, SourceSettings
from vlmprep.config.targets import ConvertTargetSettings, PrepareTargetSettings


class Settings(RunSettings, OutputSettings):
    command: ClassVar[str]

    def recipe(self) -> dict[str, Any]:
        """The settings that decide the dataset, in the form of a config file."""
        return self.model_dump(mode="json", exclude=set(RunSettings.model_fields))


class ReadingSettings(Settings, RowSettings, ReadSettings):
    sources: list[SourceSettings] = setting(..., "What to read.", min_length=1)

    def recipe(self) -> dict[str, Any]:
        """Each source lists only what sets it apart."""
        recipe = super().recipe()
        usual = {name: field.default for name, field in SourceSettings.model_fields.items()} | recipe
        recipe["sources"] = [
            {name: value for name, value in source.items() if value != usual[name]} for source in recipe["sources"]
        ]
        return recipe


class ConvertSettings(ReadingSettings, ConvertTargetSettings):
    command = "convert"


class TokenizeSettings(ReadingSettings, LengthSettings, ModelSettings, PrepareTargetSettings):
    command = "tokenize"


class PrepareSettings(ReadingSettings, PackingSettings, ModelSettings, PrepareTargetSettings):
    command = "prepare"


class PackSettings(Settings, PackingSettings):
    command = "pack"
    dataset: Location = setting(..., "A dataset that `vlmprep tokenize` wrote.")


COMMANDS: tuple[type[Settings], ...] = (PrepareSettings, ConvertSettings, TokenizeSettings, PackSettings)
