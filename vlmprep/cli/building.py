"""`prepare`, `convert`, `tokenize` and `pack`: one pipeline, so one shape of command."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from vlmprep.cli.flags import flags, parameter
from vlmprep.cli.terminal import Terminal, print_json, print_lines, screen_of
from vlmprep.config.commands import ConvertSettings, PackSettings, PrepareSettings, Settings, TokenizeSettings

_SOURCES = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SOURCE...",
        help="Files, globs, folders, URLs, Hub datasets, names from --dataset-info, or `demo`.",
        show_default=False,
    ),
]
_DATASET = Annotated[str | None, typer.Argument(metavar="DATASET", help="What `tokenize` wrote.", show_default=False)]
_CONFIG = Annotated[
    str | None, typer.Option("-c", "--config", metavar="FILE", help="YAML with any of these settings. Flags win.")
]
_JSON = Annotated[bool, typer.Option("--json", help="Print the summary as JSON on stdout.")]
_DRY_RUN = Annotated[
    bool, typer.Option("--dry-run", help="Write nothing: show one example, and estimates from a sample of the rows.")
]

_PREPARE = """Convert, tokenize and pack in one go.

\b
Examples:
  vlmprep prepare demo -o out -m HuggingFaceTB/SmolVLM-256M-Instruct
  vlmprep prepare 'chats/*.jsonl' -o out -m ./my-model --max-length 8192 --val-size 0.02
  vlmprep prepare qa.csv -m ./my-model --dry-run
  vlmprep prepare -c mix.yaml --hdfs-dir hdfs://cluster/datasets/mix
"""
_CONVERT = """Write role/content chats with their media. Needs no model.

\b
Examples:
  vlmprep convert qa.csv -o chats --column prompt=Question --column response=Reply
  vlmprep convert problems.jsonl -o rl --target verl-rl
"""
_TOKENIZE = """Write one sample a row, with labels.

\b
Example:
  vlmprep tokenize chats -o tokens -m HuggingFaceTB/SmolLM2-135M-Instruct --train-on last
"""
_PACK = """Pack a tokenized dataset. Needs no model.

\b
Example:
  vlmprep pack tokens -o packed --max-length 8192 --too-long truncate
"""


def _command(kind: type[Settings], help: str) -> Callable[..., None]:
    def command(config: str | None, json: bool, dry_run: bool = False, **given: Any) -> None:
        from vlmprep.config.loading import load_settings
        from vlmprep.pipeline.run import run

        given = {name: value for name, value in given.items() if value != []}
        if dry_run:
            return _dry_run(config, given, json)
        settings = load_settings(kind, config, given)
        terminal = Terminal()
        try:
            outcome = run(settings, terminal)
        except KeyboardInterrupt:
            terminal.say("Interrupted. The same command carries on from the finished tasks.")
            raise
        if outcome.up_to_date:
            terminal.say(f"{terminal.place(settings.out)} is up to date.")
        else:
            terminal.summary(outcome.manifest, settings.out)
        if json:
            print_json({**outcome.manifest, "out": terminal.place(settings.out), "up_to_date": outcome.up_to_date})

    argument = parameter("dataset", _DATASET) if kind is PackSettings else parameter("sources", _SOURCES)
    parameters = [argument, parameter("config", _CONFIG), *flags(kind), parameter("json", _JSON, False)]
    if kind is PrepareSettings:
        parameters.append(parameter("dry_run", _DRY_RUN, False))
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    command.__name__, command.__doc__ = kind.command, help
    return command


def _dry_run(config: str | None, given: dict[str, Any], json: bool) -> None:
    from vlmprep.pipeline.dry_run import estimate
    from vlmprep.report.advice import advise
    from vlmprep.report.samples.decoding import load_decoder
    from vlmprep.report.samples.rows import view_of
    from vlmprep.report.summary import estimate_summary
    from vlmprep.report.transcript import transcript

    terminal, screen = Terminal(), screen_of()
    expected = estimate(config, given, terminal)
    if json:
        return print_json(expected | {"advice": advise(expected)})
    if example := expected["dry_run"]["example"]:
        view = view_of(example, load_decoder(expected, None, terminal.warn))
        print_lines(["", *transcript(view, "example", screen)])
    print_lines(["", *estimate_summary(expected, screen)])


COMMANDS = (
    _command(PrepareSettings, _PREPARE),
    _command(ConvertSettings, _CONVERT),
    _command(TokenizeSettings, _TOKENIZE),
    _command(PackSettings, _PACK),
)
