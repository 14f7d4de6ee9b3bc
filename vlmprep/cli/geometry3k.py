"""`prepare-geometry3k`. Its flags are those of verl-agent's own script, so each also has an underscore spelling."""

from typing import Annotated, Any

import typer

from vlmprep.cli.terminal import Terminal
from vlmprep.config.geometry3k import HUB_ID, INSTRUCTION, Geometry3kSettings, Mode, TargetName
from vlmprep.errors import UsageError


def _option(name: str, metavar: str, help: str, **limits: Any) -> Any:
    return typer.Option(f"--{name}", f"--{name.replace('_', '-')}", metavar=metavar, help=help, **limits)


def prepare_geometry3k(
    mode: Annotated[Mode, typer.Option(help="With the diagrams, or without.")] = "visual",
    local_dir: Annotated[str, _option("local_dir", "DIR", "Write DIR/MODE/{train,test}.parquet.")] = "~/data/",
    hdfs_dir: Annotated[str | None, _option("hdfs_dir", "URL", "Also copy both files to URL/MODE/.")] = None,
    train_data_size: Annotated[int, _option("train_data_size", "N", "Rows of the train split.", min=1)] = 256,
    val_data_size: Annotated[int, _option("val_data_size", "N", "Rows of the test split.", min=1)] = 256,
    source: Annotated[
        str,
        typer.Option("--source", metavar="SOURCE", help="A Hub id, or a folder in the Hub's or the release's layout."),
    ] = HUB_ID,
    target: Annotated[TargetName, typer.Option(help="The layout to write.")] = "verl-agent",
    instruction: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="verl-rl: text after each question. Else a request for what verl scores."),
    ] = None,
    config: Annotated[
        str | None, typer.Option("-c", "--config", metavar="FILE", help="YAML, of which storage_options is used.")
    ] = None,
) -> None:
    """Write Geometry3K for verl or verl-agent.

    \b
    Examples:
      vlmprep prepare-geometry3k --mode text --train_data_size 16 --val_data_size 128
      vlmprep prepare-geometry3k --target verl-rl --train_data_size 2101 --hdfs_dir hdfs://cluster/data
    """
    from vlmprep.config.loading import read_config
    from vlmprep.pipeline.geometry3k import write_geometry3k
    from vlmprep.storage import use_storage_options

    if instruction is not None and target != "verl-rl":
        raise UsageError("only --target verl-rl takes --instruction")
    instruction = INSTRUCTION if instruction is None else instruction
    settings = Geometry3kSettings(source, mode, target, train_data_size, val_data_size, instruction)
    use_storage_options(read_config(config).get("storage_options") or {})
    write_geometry3k(settings, local_dir, hdfs_dir, Terminal())
