"""`prepare-geometry3k`. Its flags are those of verl-agent's own script, so each also has an underscore spelling."""

from typing import Annotated, Any

import typer

from vlmprep.cli.terminal import Terminal, print_json
from vlmprep.config.commands import (
    GEOMETRY3K_HUB_ID,
    GEOMETRY3K_INSTRUCTION,
    Geometry3kMode,
    Geometry3kSettings,
    Geometry3kTarget,
)
from vlmprep.config.loading import read_storage_options
from vlmprep.config.run import RunSettings
from vlmprep.errors import UsageError


def _option(name: str, metavar: str, help: str, **limits: Any) -> Any:
    return typer.Option(f"--{name}", f"--{name.replace('_', '-')}", metavar=metavar, help=help, **limits)


def prepare_geometry3k(
    mode: Annotated[Geometry3kMode, typer.Option(help="With the diagrams, or without.")] = "visual",
    local_dir: Annotated[str, _option("local_dir", "DIR", "Write DIR/MODE/{train,test}.parquet.")] = "~/data/",
    hdfs_dir: Annotated[str | None, _option("hdfs_dir", "URL", "Also copy both files to URL/MODE/.")] = None,
    train_data_size: Annotated[int, _option("train_data_size", "N", "Rows of the train split.", min=1)] = 256,
    val_data_size: Annotated[int, _option("val_data_size", "N", "Rows of the test split.", min=1)] = 256,
    source: Annotated[
        str,
        typer.Option("--source", metavar="SOURCE", help="A Hub id, or a folder in the Hub's or the release's layout."),
    ] = GEOMETRY3K_HUB_ID,
    target: Annotated[Geometry3kTarget, typer.Option(help="The form to write.")] = "verl-agent",
    instruction: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="verl-rl: text after each question. Else a request for what verl scores."),
    ] = None,
    config: Annotated[
        str | None, typer.Option("-c", "--config", metavar="FILE", help="YAML, of which storage_options is used.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Local processes. Else one for each usable core.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON on stdout.")] = False,
) -> None:
    """Write Geometry3K for verl or verl-agent.

    \b
    Examples:
      vlmprep prepare-geometry3k --mode text --train_data_size 16 --val_data_size 128
      vlmprep prepare-geometry3k --target verl-rl --train_data_size 2101 --hdfs_dir hdfs://cluster/data
    """
    from vlmprep.geometry3k import describe_files, write_geometry3k

    if instruction is not None and target != "verl-rl":
        raise UsageError("only --target verl-rl takes --instruction")
    if not local_dir:
        raise UsageError("--local_dir is empty. Name a folder.")
    instruction = GEOMETRY3K_INSTRUCTION if instruction is None else instruction
    settings = Geometry3kSettings(source, mode, target, train_data_size, val_data_size, instruction)
    run = RunSettings(out=local_dir, hdfs_dir=hdfs_dir, workers=workers, storage_options=read_storage_options(config))
    folder, up_to_date = write_geometry3k(settings, run, Terminal())
    if json:
        print_json({"out": str(folder), "up_to_date": up_to_date, "splits": describe_files(folder)})
