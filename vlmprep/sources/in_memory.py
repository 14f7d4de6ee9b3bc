"""Makes a source of a `datasets.Dataset` or `DatasetDict`, by writing it to Arrow files that workers can read.

The files are temporary. The source is known by a digest of its rows, so their place decides nothing about the output.
"""

import os
import sys
from functools import partial
from typing import Any

import xxhash

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import UsageError
from vlmprep.sources.names import distinct_splits, split_in
from vlmprep.storage import Location
from vlmprep.storage.retry import retry_writes

PATH = "<datasets.Dataset>"  # The manifest has this for the source's path.
_BATCH_ROWS, _BATCH_BYTES = 1024, 16 * 10**6


class SavedSettings(SourceSettings):
    """The settings of a dataset that was given in memory. The manifest holds only those of the base class."""

    urls: dict[str, str]  # Each split has one Arrow file.
    version: str


def is_dataset(value: object) -> bool:
    """Tell whether this is one of the `datasets` library's. It cannot be if the caller has not imported that."""
    kinds = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return "datasets" in sys.modules and isinstance(value, tuple(getattr(sys.modules["datasets"], k) for k in kinds))


def splits_of(dataset: Any) -> dict[str, Any]:
    """Return the `Dataset` of each split, or raise `UsageError` if its rows cannot be had as it shows them."""
    import datasets

    if isinstance(dataset, dict):
        names = distinct_splits(map(str, dataset))
        splits = {names[str(name)]: part for name, part in dataset.items()}
    else:
        splits = {split_in(str(dataset.split)) or "train": dataset}
    for part in splits.values():
        if not isinstance(part, datasets.Dataset):
            raise UsageError(
                f"an {type(part).__name__} cannot be a source, as a source is read more than once. Load it without "
                "streaming=True, give its Hub name or its files, or use Dataset.from_generator."
            )
        if part.format["type"] == "custom":
            raise UsageError(
                "the dataset has a transform, which applies only when a row is indexed. "
                "Apply it with `map`, or drop it with `with_format(None)`."
            )
    return splits


def name_of(splits: dict[str, Any]) -> str:
    """Return the name under which the dataset was loaded, such as `gsm8k`, or else `dataset`."""
    infos = (part.info for part in splits.values())
    return next((info.dataset_name for info in infos if info.dataset_name not in (None, info.builder_name)), "dataset")


def save(splits: dict[str, Any], settings: SourceSettings, folder: Location) -> SavedSettings:
    """Write the splits into `folder`, and return the settings by which the source is read from there."""
    files = {split: folder / f"{split}.arrow" for split in splits}
    digests = [retry_writes(partial(_write, splits[split], file)) for split, file in files.items()]
    # Relative media paths start at the working folder, as they do for `datasets`.
    version = xxhash.xxh3_128_hexdigest(ascii([digests, settings.media_root or os.getcwd()]).encode())
    urls = {split: file.url for split, file in files.items()}
    return SavedSettings.model_construct(**dict(settings), urls=urls, version=version)


def _write(dataset: Any, file: Location) -> str:
    """Write the rows that the dataset shows, in its order, and return a digest of them."""
    import pyarrow as pa

    if not dataset.format["output_all_columns"] and dataset.format["columns"] != dataset.column_names:
        dataset = dataset.select_columns(dataset.format["columns"])
    schema = dataset.data.schema.with_metadata(
        dataset.features.arrow_schema.metadata
    )  # It names a ClassLabel's values.
    rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES * len(dataset.data) // max(dataset.data.nbytes, 1)))
    hasher = xxhash.xxh3_128(schema.serialize())
    with file.create(scratch=True) as sink, pa.ipc.new_file(sink, schema) as writer:
        for table in dataset.with_format("arrow").iter(rows):
            for batch in table.combine_chunks().to_batches():
                hasher.update(batch.serialize())
                writer.write_batch(batch)
    return hasher.hexdigest()
