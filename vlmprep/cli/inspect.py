"""`inspect`."""

from typing import Annotated

import typer

from vlmprep.cli.terminal import print_json


def inspect(
    dataset: Annotated[str, typer.Argument(metavar="DATASET")],
    json: Annotated[bool, typer.Option("--json", help="Print the manifest and statistics as JSON.")] = False,
) -> None:
    """Show what a dataset holds."""
    from vlmprep.report.summary import summary
    from vlmprep.store.manifest import read_manifest

    manifest = read_manifest(dataset)
    print_json(manifest) if json else print(summary(manifest, dataset))
