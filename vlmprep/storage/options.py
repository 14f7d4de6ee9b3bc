"""Storage options, and keeping their secrets out of what a driver says."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from vlmprep.errors import UsageError
from vlmprep.storage.urls import PASSWORD, redact

_SECRET_NAME = re.compile("secret|pass|token|key$|key_id|credential|auth|sas|sig|cookie|connection_string", re.I)
_SHORTEST_SECRET = 4  # Anything shorter would be found all over a message.

_options: dict[str, dict[str, Any]] = {}


def use_storage_options(options: Mapping[str, dict[str, Any]]) -> None:
    """Set this process's file system arguments, by protocol."""
    if not isinstance(options, Mapping) or not all(isinstance(own, Mapping) for own in options.values()):
        raise UsageError("storage_options: give a mapping for each protocol, such as `s3: {endpoint_url: ...}`")
    _options.clear()
    _options.update(options)


def options_for(protocol: str) -> dict[str, Any]:
    """Those of the YAML, over those that fsspec takes from the environment and its own files."""
    from fsspec.config import conf

    return {**conf.get(protocol, {}), **_options.get(protocol, {})}


def cause_of(error: BaseException, location: str) -> str:
    """What a driver says went wrong, on one line. Drivers quote keys and passwords, so every known one is hidden."""
    from fsspec.config import conf

    while isinstance(error, FileNotFoundError) and isinstance(error.__cause__, OSError):
        error = error.__cause__
    text = str(getattr(error, "strerror", None) or error).strip() or type(error).__name__
    known = [_options, conf, os.environ, dict(parse_qsl(location.partition("?")[2]))]
    known += [
        {"password": unquote(match[2]), "as typed, the password": match[2]} for match in PASSWORD.finditer(location)
    ]
    for secret in sorted(set(_secrets(known)), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***").replace(quote(secret, safe=""), "***")
    return redact(text.splitlines()[0].rstrip(".:"))


def _secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, is_secret)
    elif is_secret and not isinstance(value, bool | None):
        yield from (str(value), repr(str(value))[1:-1])
