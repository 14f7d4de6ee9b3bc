"""Building blocks of settings. A setting is declared once; its flag, YAML key and Python keyword follow."""

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class SettingsGroup(BaseModel):
    """Settings that belong together."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)


def setting(default: Any, help: str, *, metavar: str | None = None, short: str | None = None, **limits: Any) -> Any:
    """Declare a setting, with what its flag needs. `limits` are pydantic's, such as `gt=0`."""
    return Field(default, description=help, json_schema_extra={"metavar": metavar, "short": short}, **limits)


def added_setting(default: Any, help: str, **details: Any) -> Any:
    """Declare a setting that the first release lacked. A manifest holds it only where it is set.

    So a dataset that an older release wrote still has the same settings as one that is written now.
    """
    field = setting(default, help, **details)
    field.json_schema_extra["added"] = True
    return field


def _size(value: Any) -> Any:
    """pydantic's `ByteSize` would not do: it refuses `128M`, and reads `1,5GB` as one byte."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*((?:[kmgt]i?)?)b?", value.strip().lower())
    if not match:
        raise ValueError("give a size such as 256MB, 1GiB or 500000")
    return int(float(match[1]) * _UNITS[match[2]])


def _count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(
        r"(\d+(?:\.\d+)?(?:e\d\d?)?)\s*([kmbgt]?)", re.sub(r"[,_](?=\d{3})", "", value.strip().lower())
    )
    if not match:
        raise ValueError("give a number such as 500000, 200M or 1.5B")
    return round(float(match[1]) * _UNITS[match[2].replace("b", "g")])


def _percent(value: Any) -> Any:
    return float(value.strip()[:-1]) / 100 if isinstance(value, str) and value.strip().endswith("%") else value


def _fraction_or_count(size: float) -> float:
    if size < 0 or (size > 1 and size != int(size)):
        raise ValueError("give a fraction below 1, or a whole number of rows")
    return size


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def listed(value: Any) -> Any:
    """One value where a list is expected stands for a list of one."""
    return [value] if isinstance(value, str | os.PathLike | dict) else value


def pairs(value: Any) -> Any:
    """Read repeated `KEY=VALUE` flags as the mapping that YAML and Python give directly."""
    if not isinstance(value, str | list | tuple):
        return value
    mapping: dict[str, str] = {}
    for item in listed(value):
        key, equals, text = str(item).partition("=")
        if not (key.strip() and equals):
            raise ValueError(f"{item!r} is not of the form KEY=VALUE")
        if mapping.setdefault(key.strip(), text) != text:
            raise ValueError(f"{key.strip()} is given twice; give it once (several media columns go as A,B)")
    return mapping


Size = Annotated[int, BeforeValidator(_size)]
Count = Annotated[int, BeforeValidator(_count)]
Share = Annotated[float, BeforeValidator(_percent)]
FractionOrCount = Annotated[Share, AfterValidator(_fraction_or_count)]
PathOrUrl = Annotated[str, BeforeValidator(_path)]
