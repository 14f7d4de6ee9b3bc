"""Numbers in tool calls, spelled so that `datasets` reads them right.

It decodes JSON columns with pandas' fast parser, to which 0.3 is 0.30000000000000004, and that is what TRL would teach
the model. The same parser reads 0.30 exactly. Every spelling here is the same number to an exact parser.
"""

import json
import math
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

from msgspec import Raw

from vlmprep.targets.limits import unsupported

_MOST_ZEROS = 18


def readable_arguments(arguments: str) -> Any:
    """Ready for `msgspec.json.encode`."""
    return json.loads(arguments, parse_float=_float, parse_int=_integer)


def _integer(text: str) -> int:
    if len(text) > 20 or not -(2**63) <= int(text) < 2**64:
        raise _unreadable(text)
    return int(text)


@lru_cache(4096)
def _float(text: str) -> Raw:
    from pandas.io.json import ujson_loads  # Slow to import, and few datasets need it.

    number = float(text)
    for spelling in _spellings(number) if math.isfinite(number) else ():
        try:
            if repr(ujson_loads(spelling)) == repr(number):
                return Raw(spelling)
        except ValueError:
            continue
    raise _unreadable(text)


def _spellings(number: float) -> Iterator[str]:
    shortest = Decimal(repr(number))
    yield repr(number)
    for shift in sorted(range(-_MOST_ZEROS, _MOST_ZEROS), key=abs):
        power = shift + (0 if abs(shortest.adjusted()) < _MOST_ZEROS else shortest.adjusted())
        digits = format(shortest.scaleb(-power), "f")
        digits += "" if "." in digits else ".0"
        for zeros in range(_MOST_ZEROS):
            yield digits + "0" * zeros + (f"e{power}" if power else "")


def _unreadable(text: str) -> Exception:
    return unsupported(f"`datasets` would misread the number {text[:40]} in a tool call; round it, or make it a string")
