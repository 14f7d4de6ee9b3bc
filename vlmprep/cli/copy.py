"""`copy`."""

from vlmprep.cli.terminal import Terminal


def copy(dataset: str, url: str, overwrite: bool = False) -> None:
    """Copy a dataset between any two stores."""
    from vlmprep.pipeline.copying import copy_dataset

    copy_dataset(dataset, url, overwrite=overwrite, reporter=Terminal())
