"""The `copy` command."""

from dataclasses import asdict
from typing import Annotated

import typer

from vlmprep.cli.terminal import Terminal, print_json
from vlmprep.config.loading import read_storage_options
from vlmprep.storage import Location


def copy(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="The dataset's folder or URL.")],
    url: Annotated[str, typer.Argument(metavar="URL", help="The folder or URL that becomes the dataset.")],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a dataset that was made with other sources or settings.")
    ] = False,
    config: Annotated[
        str | None, typer.Option("-c", "--config", metavar="FILE", help="YAML, of which storage_options is used.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON on stdout.")] = False,
) -> None:
    """Copy a dataset between any two stores, and verify it by checksum.

    Run it again to carry on after a failure: files that are right already are skipped.

    \b
    Examples:
      vlmprep copy out hdfs://cluster/datasets/mix
      vlmprep copy s3://bucket/mix ./mix -c stores.yaml
    """
    from vlmprep.dataset.copy import copy_dataset

    options, terminal = read_storage_options(config), Terminal()
    copied = copy_dataset(Location(dataset, options), Location(url, options), overwrite=overwrite, reporter=terminal)
    if json:
        print_json({"dataset": terminal.place(dataset), "out": terminal.place(url), **asdict(copied)})
