"""Paths and URLs as text, and keeping the secrets in them out of messages."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

# A run's arguments for fsspec's drivers, by protocol.
StorageOptions = Mapping[str, Mapping[str, Any]]

S3 = ("s3", "s3a")
HADOOP = ("hdfs", "viewfs")

_SCHEME = re.compile(r"[a-zA-Z][\w+.-]*(://|::)")
# A password may hold a slash, as AWS's keys do; but digits and then a slash are a port and a path.
PASSWORD = re.compile(r"(?<=://)([^/\s:@\[]*):(?!:)((?:(?!\d*/)[^\s@:]*)?[^/\s]*)@")
_TOKEN = re.compile(r"(https?://)[^/\s:@]+@")
# A URL may hold spaces and quotes as it was typed. After such a path, only `?name=` is taken for a query.
_BEFORE_QUERY = r"(https?://[^\s?'\"]*+|://(?:(?!://)[^\n?]){0,2000}+(?=\?[\w.%-]+=))\?(?!\*\*\*)"
# Inside a sentence, a query reaches to the end of its last `&name=value`, short of a closing quote.
_QUERY = re.compile(
    _BEFORE_QUERY + r"(?=[^\s'\"])(?:(?:(?!\s\S{0,20}://).){0,4000}&[\w.%-]+=)?(?:[^\s'\"]|['\"]+(?=[\w%&=+/-]))*"
)
_QUERY_TO_THE_END = re.compile(_BEFORE_QUERY + ".+", re.DOTALL)
_SECRET_NAME = re.compile("secret|pass|token|key$|key_id|credential|auth|sas|sig|cookie|connection_string", re.I)
_SHORTEST_SECRET = 4  # Anything shorter would be found all over a message.


def is_url(text: str) -> bool:
    """Tell whether `text` is anything but a path on this machine."""
    return bool(_SCHEME.match(text)) and not text.startswith("file://")


def is_web(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def absolute(url: str) -> str:
    return url if is_url(url) else os.path.abspath(os.path.expanduser(url.removeprefix("file://")))


def join(folder: str, name: str) -> str:
    path, rest = _split(folder)
    return (path + name if path.endswith("://") else f"{path.rstrip('/')}/{name}") + rest if name else folder


def parent(url: str) -> str:
    path, rest = _split(url)
    folder = path.rpartition("/")[0]
    return (folder + "/" if folder.endswith(":/") else folder or "/") + (rest if rest.startswith("::") else "")


def base_name(url: str) -> str:
    return _split(url)[0].rstrip("/").rpartition("/")[2]


def server_of(url: str) -> str:
    """Return the protocol with the host or the bucket, such as `s3://bucket`."""
    return "/".join(url.split("/", 3)[:3])


def is_false_chain(url: str) -> bool:
    """Tell whether a path on S3 or HDFS holds `::`, which fsspec would take for the link to another URL."""
    return url.partition("://")[0] in (*S3, *HADOOP) and "::" in url.removeprefix(server_of(url))


def _split(url: str) -> tuple[str, str]:
    """Return the path that names the file, and what follows it: a query, or the rest of a chain such as `::a.zip`."""
    if url.startswith(("http://", "https://")):
        path, mark, rest = url.partition("?")
    elif is_url(url) and "://" in url.partition("::")[0]:
        path, mark, rest = url.partition("::")
    else:
        return url, ""
    return path, mark + rest


def redact(text: str) -> str:
    """Take passwords and query strings, which hold the signatures of signed links, out of the URLs in `text`."""
    if "://" not in text:
        return text
    is_one_url = _SCHEME.match(text) and not text.endswith(".") and "?***" not in text  # A sentence has a full stop.
    query = _QUERY_TO_THE_END if is_one_url else _QUERY
    return query.sub(r"\1?***", _TOKEN.sub(r"\1***@", PASSWORD.sub(r"\1:***@", text)))


def holds_secret(url: str) -> bool:
    """Tell whether a URL has a password, a token or a signature. A query such as `?width=200` is none of these."""
    names = (name for name, _ in parse_qsl(url.partition("?")[2]))
    return is_url(url) and bool(PASSWORD.search(url) or _TOKEN.match(url) or any(map(_SECRET_NAME.search, names)))


def is_pinned(url: str) -> bool:
    """Tell whether a URL names a file of the Hub at one commit, which can never change."""
    return bool(re.match(r"hf://datasets/[^/@]+/[^/@]+@[0-9a-f]{40}/", url))


def cause_of(error: BaseException, url: str, options: object) -> str:
    """Return what a driver says went wrong, on one line.

    Drivers quote keys and passwords, so each secret in the URL, the options or the environment is hidden.
    """
    while isinstance(error, FileNotFoundError) and isinstance(error.__cause__, OSError):
        error = error.__cause__
    text = str(getattr(error, "strerror", None) or error).strip() or type(error).__name__
    secrets = set(_secrets([options, os.environ, dict(parse_qsl(url.partition("?")[2]))]))
    secrets.update(form for match in PASSWORD.finditer(url) for form in (match[2], unquote(match[2])))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            for form in (secret, repr(secret)[1:-1], quote(secret, safe="")):
                text = text.replace(form, "***")
    return redact(text.splitlines()[0].rstrip(".:"))


def _secrets(value: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, is_secret)
    elif is_secret and not isinstance(value, bool | None):
        yield str(value)
