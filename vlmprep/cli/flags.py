"""Flags, made from the declarations of settings."""

import inspect
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from vlmprep.config.fields import Group
from vlmprep.report.text import byte_size

_YAML_ONLY = {"storage_options"}
_ARGUMENTS = {"sources", "dataset"}
_FIRST = ("out", "model")


def flags(kind: type[Group]) -> list[inspect.Parameter]:
    """Each flag is text and defaults to None, "not given": the settings class reads it and knows the default."""
    fields = {name: field for name, field in kind.model_fields.items() if name not in _YAML_ONLY | _ARGUMENTS}
    names = [name for name in _FIRST if name in fields] + [name for name in fields if name not in _FIRST]
    return [parameter(name, _annotation(name, fields[name])) for name in names]


def parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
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
