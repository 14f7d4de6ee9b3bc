"""Paths and URLs as text."""

import os
import re

_SCHEME = re.compile(r"[a-zA-Z][\w+.-]*(://|::)")
_PASSWORD = re.compile(r"(?<=://)([^/\s:@]*):[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?'\"]*)\?[^\s'\"]+")


def is_url(location: str) -> bool:
    """Whether `location` is anything but a path on this machine."""
    return bool(_SCHEME.match(location)) and not location.startswith("file://")


def absolute(location: str) -> str:
    if is_url(location):
        return location
    return os.path.abspath(os.path.expanduser(location.removeprefix("file://")))


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if name else folder


def redact(text: str) -> str:
    """Take passwords and query strings, which hold the signatures of signed links, out of the URLs in `text`."""
    return _QUERY.sub(r"\1?***", _PASSWORD.sub(r"\1:***@", text))
