"""Settings for choosing rows, limiting their length, choosing what is written, and running."""

from typing import Any, Literal

from pydantic import ValidationInfo, field_validator

from vlmprep.config.fields import PathOrUrl, SettingsGroup, Size, setting
from vlmprep.storage import StorageOptions


class RowSettings(SettingsGroup):
    media: Literal["embed", "link"] = setting("embed", "Store the media's bytes, or their absolute paths and URLs.")
    val_size: float = setting(0, "A fraction or a count of rows to hold out as `validation`.", metavar="X", ge=0)
    dedup: Literal["off", "exact", "normalized"] = setting(
        "off", "Drop repeated rows. normalized ignores case, punctuation, articles and extra spaces."
    )

    @field_validator("dedup", mode="before")
    @classmethod
    def _yaml_off(cls, value: Any) -> Any:
        """YAML reads a bare `off` as false."""
        return "off" if value is False else value

    @field_validator("val_size")
    @classmethod
    def _fraction_or_count(cls, size: float) -> float:
        if size > 1 and size != int(size):
            raise ValueError("give a fraction below 1, or a whole number of rows")
        return size


def max_length_setting(default: int | None) -> Any:
    return setting(default, "The most tokens in a sample and in a pack.", metavar="N", ge=2, lt=2**31)


class LengthSettings(SettingsGroup):
    max_length: int | None = max_length_setting(None)
    too_long: Literal["drop", "truncate"] = setting("drop", "What to do with a longer sample.")


class PackingSettings(LengthSettings):
    max_length: int = max_length_setting(4096)
    max_images_per_pack: int | None = setting(None, "The most images in a pack.", metavar="N", gt=0)


class ConvertTargetSettings(SettingsGroup):
    target: Literal["chat", "verl-rl", "verl-sft", "trl", "webdataset", "jsonl"] = setting(
        "chat", "The form to write, or the trainer that will read it."
    )
    data_source: str | None = setting(
        None,
        "verl-rl: the name by which verl picks its scorer. Else each row's own, or its source.",
        metavar="NAME",
        min_length=1,
    )
    ability: str | None = setting(
        None, "verl-rl: the task's kind, such as math. Else each row's own, or general.", metavar="NAME"
    )
    instruction: str | None = setting(None, "verl-rl: text to put after each question.", metavar="TEXT")

    @field_validator("data_source", "ability", "instruction")
    @classmethod
    def _only_for_verl_rl(cls, value: Any, info: ValidationInfo) -> Any:
        if value is not None and info.data.get("target", "verl-rl") != "verl-rl":
            raise ValueError("only --target verl-rl takes it")
        return value


class PrepareTargetSettings(SettingsGroup):
    target: Literal["parquet", "llamafactory"] = setting(
        "parquet", "The form to write, or the trainer that will read it."
    )


class OutputSettings(SettingsGroup):
    seed: int = setting(0, "The seed of splitting, mixing and shuffling.", metavar="N", ge=0, lt=2**63)
    shard_size: Size = setting("128MB", "The most data in a file.", metavar="SIZE", gt=0, validate_default=True)


class RunSettings(SettingsGroup):
    """Where and how a run goes. None of these changes a byte of the dataset, so the manifest holds none of them."""

    out: PathOrUrl = setting(..., "The folder or URL to write.", metavar="OUT", short="-o", min_length=1)
    overwrite: bool = setting(False, "Replace a vlmprep dataset that was made with other sources or settings.")
    max_rejected: float = setting(
        0.1, "Fail if a larger share of the rows is rejected. Duplicates don't count.", metavar="FRACTION", ge=0, le=1
    )
    hdfs_dir: PathOrUrl | None = setting(None, "Also copy the finished dataset into this folder.", metavar="URL")
    workers: int | None = setting(None, "Local processes. Else one for each usable core.", metavar="N", gt=0)
    ray: str | None = setting(None, "Run on this Ray cluster.", metavar="ADDRESS")
    work_dir: PathOrUrl | None = setting(
        None, "Where to keep work files. Else in OUT, or in your cache folder if OUT is remote.", metavar="DIR"
    )
    storage_options: StorageOptions = setting({}, "fsspec's arguments, by protocol.", repr=False)
