"""Tells which release of transformers is installed, without importing it."""

import re
from functools import cache


@cache
def transformers_version() -> str:
    from importlib.metadata import version  # Slow to import, and `--help` does not need it.

    return version("transformers")


def transformers_is_before(release: str) -> bool:
    return _numbers(transformers_version()) < _numbers(release)


def _numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)[:3]]
