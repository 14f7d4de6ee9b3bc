"""The command line. It parses flags and prints; the work is done by `run`."""

import os
import sys
from typing import Annotated

import typer

from vlmprep.cli import building, check, copy, geometry3k, inspect
from vlmprep.cli.help import GroupedCommand
from vlmprep.cli.terminal import show_error
from vlmprep.engine.executors import WORKER_ENVIRONMENT
from vlmprep.errors import VlmprepError
from vlmprep.process import interruptible, own_process
from vlmprep.version import VERSION

# `check` leaves torch all the cores, and gets the batches of one rank of torchrun however many GPUs there are.
_CHECK_ENVIRONMENT = {"LOCAL_RANK": "0", "OMP_WAIT_POLICY": "PASSIVE"}

app = typer.Typer(
    name="vlmprep",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (*building.COMMANDS, inspect.inspect, check.check, copy.copy, geometry3k.prepare_geometry3k):
    app.command(cls=GroupedCommand)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"vlmprep {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    """Turn chat and vision-language datasets into packed parquet with exact labels.

    \b
    Try it, with no dataset of your own:
      vlmprep prepare demo -o out -m HuggingFaceTB/SmolVLM-256M-Instruct
      vlmprep inspect out --row 0
    """


def main() -> None:
    own_process()
    for name, value in (_CHECK_ENVIRONMENT if sys.argv[1:2] == ["check"] else WORKER_ENVIRONMENT).items():
        os.environ.setdefault(name, value)
    try:
        with interruptible():
            app(prog_name="vlmprep")
    except VlmprepError as error:
        show_error(str(error))
        sys.exit(error.exit_status)
