"""Settings for choosing rows, limiting their length, and running."""

from typing import Any, Literal

from pydantic import field_validator

from vlmprep.config.fields import Group, Location, Size, setting


class RowSettings(Group):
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


class LengthSettings(Group):
    max_length: int | None = max_length_setting(None)
    too_long: Literal["drop", "truncate"] = setting("drop", "What to do with a longer sample.")


class PackingSettings(LengthSettings):
    max_length: int = max_length_setting(4096)
    max_images_per_pack: int | None = setting(None, "The most images in a pack.", metavar="N", gt=0)


class OutputSettings(Group):
    seed: int = setting(0, "The seed of splitting, mixing and shuffling.", metavar="N", ge=0, lt=2**63)
    shard_size: Size = setting("128MB", "The most data in a file.", metavar="SIZE", gt=0, validate_default=True)


class RunSettings(Group):
    """Where and how a run goes. None of these changes a byte of the dataset, so the manifest holds none of them."""

    out: Location = setting(..., "The folder or URL to write.", metavar="OUT", short="-o", min_length=1)
    overwrite: bool = setting(False, "Replace a vlmprep dataset that was made with other sources or settings.")
    max_rejected: float = setting(
        0.1, "Fail if a larger share of the rows is rejected. Duplicates don't count.", metavar="FRACTION", ge=0, le=1
    )
    hdfs_dir: Location | None = setting(None, "Also copy the finished dataset into this folder.", metavar="URL")
    workers: int | None = setting(None, "Local processes. Else one for each usable core.", metavar="N", gt=0)
    ray: str | None = setting(None, "Run on this Ray cluster.", metavar="ADDRESS")
    work_dir: Location | None = setting(
        None, "Where to keep work files. Else in OUT, or in your cache folder if OUT is remote.", metavar="DIR"
    )
    storage_options: dict[str, dict[str, Any]] = setting({}, "fsspec's arguments, by protocol.", repr=False)
