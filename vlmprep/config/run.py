"""Settings for choosing rows, limiting their length, choosing what is written, and running."""

from typing import Any, Literal

from pydantic import ValidationInfo, field_validator

from vlmprep.config.fields import Count, FractionOrCount, PathOrUrl, SettingsGroup, Size, added_setting, setting
from vlmprep.storage import StorageOptions

BoxStyleName = Literal[
    "qwen2-vl", "qwen2.5-vl", "qwen3-vl", "internvl", "glm-v", "gemma4", "norm1000", "norm1", "pixels"
]


class RowSettings(SettingsGroup):
    media: Literal["embed", "link"] = setting("embed", "Store the media's bytes, or their absolute paths and URLs.")
    val_size: FractionOrCount = setting(0, "A fraction or a count of rows to hold out as `validation`.", metavar="X")
    dedup: Literal["off", "exact", "normalized"] = setting(
        "off", "Drop repeated rows. normalized ignores case, punctuation, articles and extra spaces."
    )
    box_style: BoxStyleName | None = added_setting(
        None, "How boxes are written. Else as the model writes them; `convert` keeps them as data."
    )

    @field_validator("dedup", mode="before")
    @classmethod
    def _yaml_off(cls, value: Any) -> Any:
        """YAML reads a bare `off` as false."""
        return "off" if value is False else value


class BudgetSettings(SettingsGroup):
    total_tokens: Count | None = added_setting(
        None, "Draw or repeat the training rows to reach this many tokens, such as 200M.", metavar="N", gt=0
    )
    proportion_of: Literal["tokens", "supervised", "samples"] = added_setting(
        "tokens", "What a source's `proportion` in the YAML is a share of."
    )


def max_length_setting(default: int | None) -> Any:
    return setting(default, "The most tokens in a sample and in a pack.", metavar="N", ge=2, lt=2**31)


class LengthSettings(SettingsGroup):
    max_length: int | None = max_length_setting(None)
    too_long: Literal["drop", "truncate", "shrink"] = setting(
        "drop", "What to do with a longer sample. shrink makes its images smaller, and else drops it."
    )


class PackingSettings(LengthSettings):
    max_length: int = max_length_setting(4096)
    max_images_per_pack: int | None = setting(None, "The most images in a pack.", metavar="N", gt=0)
    packs_multiple_of: int = added_setting(
        1, "Make each split's number of packs a multiple of N, so that no rank repeats or drops one.", metavar="N", gt=0
    )
    pack: Literal["auto", "always", "never"] = added_setting(
        "auto", "auto packs the models that are proven safe. always also packs hybrids, such as Qwen3.5, and the rest."
    )
    share_prefix: bool = added_setting(
        False, "Store an image or a long prompt once in a pack for all the samples that start with it."
    )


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
    min_shards: int = added_setting(
        1, "Write each split as N files of equally many rows, or a multiple of N, for streaming.", metavar="N", gt=0
    )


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
