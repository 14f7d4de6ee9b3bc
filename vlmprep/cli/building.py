"""`prepare`, `convert`, `tokenize` and `pack`: one shape of command, with flags made from the settings."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from vlmprep.cli.terminal import Terminal, print_json
from vlmprep.config.commands import ConvertSettings, PackSettings, PrepareSettings, Settings, TokenizeSettings
from vlmprep.report.text import byte_size

_NO_FLAG = {"sources", "dataset", "storage_options"}

_SOURCES = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SOURCE...",
        help="Files, globs, folders, URLs, Hub datasets, names from --dataset-info, or `demo`.",
        show_default=False,
    ),
]
_DATASET = Annotated[
    list[str] | None, typer.Argument(metavar="DATASET...", help="What `tokenize` wrote.", show_default=False)
]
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
_PACK = """Pack one tokenized dataset, or mix several. Needs no model.

\b
Examples:
  vlmprep pack tokens -o packed --max-length 8192 --too-long truncate
  vlmprep pack tokens/chats tokens/charts -o packed --total-tokens 200M
"""


def _command(kind: type[Settings], help: str) -> Callable[..., None]:
    def command(config: str | None, json: bool, dry_run: bool = False, **given: Any) -> None:
        from vlmprep.api import estimate_prepare, run_command

        given = {name: value for name, value in given.items() if value != []}
        terminal = Terminal()
        if dry_run:
            return terminal.estimate(estimate_prepare(config, given, terminal), json)
        try:
            outcome = run_command(kind, config, given, terminal)
        except KeyboardInterrupt:
            terminal.say("Interrupted. The same command carries on from the finished tasks.")
            raise
        if outcome.up_to_date:
            terminal.say(f"{terminal.place(outcome.out)} is up to date.")
            for warning in outcome.manifest.get("warnings", []):
                terminal.warn(warning)
        else:
            terminal.summary(outcome.manifest, outcome.out)
        if json:
            print_json({**outcome.manifest, "out": terminal.place(outcome.out), "up_to_date": outcome.up_to_date})

    argument = _parameter("dataset", _DATASET) if kind is PackSettings else _parameter("sources", _SOURCES)
    parameters = [argument, _parameter("config", _CONFIG), *_flags(kind), _parameter("json", _JSON, False)]
    if kind is PrepareSettings:
        parameters.append(_parameter("dry_run", _DRY_RUN, False))
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    command.__name__, command.__doc__ = kind.command, help
    return command


def _flags(kind: type[Settings]) -> list[inspect.Parameter]:
    """Each flag is text and defaults to None, "not given": the settings class reads it and knows the default."""
    fields = kind.model_fields.items()
    return [_parameter(name, _annotation(name, field)) for name, field in fields if name not in _NO_FLAG]


def _parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _annotation(name: str, field: FieldInfo) -> Any:
    extra: Any = field.json_schema_extra
    flag = "--" + name.replace("_", "-")
    origin = get_origin(field.annotation)
    if field.annotation is bool:
        return Annotated[bool | None, typer.Option(flag, help=field.description)]
    choices = get_args(field.annotation) if origin is Literal else ()
    has_default = not field.is_required() and field.default not in (None, {}, [])
    default = (
        byte_size(field.default) if extra["metavar"] == "SIZE" and isinstance(field.default, int) else field.default
    )
    option = typer.Option(
        *filter(None, [extra["short"], flag]),
        help=f"{field.description} [default: {default}]" if has_default else field.description,
        metavar=extra["metavar"] or "|".join(choices) or "NAME",
        show_default=False,
        autocompletion=(lambda: list(choices)) if choices else None,
    )
    return Annotated[list[str] | None, option] if origin in (list, dict) else Annotated[str | None, option]


COMMANDS = (
    _command(PrepareSettings, _PREPARE),
    _command(ConvertSettings, _CONVERT),
    _command(TokenizeSettings, _TOKENIZE),
    _command(PackSettings, _PACK),
)
