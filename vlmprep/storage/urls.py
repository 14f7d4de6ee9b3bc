"""Paths and URLs as text."""

import os
import re

_SCHEME = re.compile(r"[a-zA-Z][\w+.-]*(://|::)")
# A password may hold a slash, as AWS's keys do; but digits and then a slash are a port and a path.
PASSWORD = re.compile(r"(?<=://)([^/\s:@\[]*):(?!:)((?:(?!\d*/)[^\s@:]*)?[^/\s]*)@")
_TOKEN = re.compile(r"(https?://)[^/\s:@]+@")
_QUERY = re.compile(r"(https?://[^\s?'\"]*|://[^\s?'\"]*(?=\?\w+=))\?[^\s'\"]+")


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
    if "://" not in text:
        return text
    return _QUERY.sub(r"\1?***", _TOKEN.sub(r"\1***@", PASSWORD.sub(r"\1:***@", text)))
