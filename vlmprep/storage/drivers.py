"""Finds the fsspec driver of a URL, and sets it up with the run's options."""

import os
import re
from typing import TYPE_CHECKING, Any

import fsspec

from vlmprep.errors import UsageError, require
from vlmprep.storage.rate_limits import limit_in
from vlmprep.storage.retry import allow_wait, is_transient
from vlmprep.storage.threads import requests_at_once
from vlmprep.storage.urls import HADOOP, S3, StorageOptions, is_false_chain, is_pinned, redact
from vlmprep.version import VERSION

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_EXTRAS = {**dict.fromkeys(HADOOP, ("hdfs_native", "hdfs")), **dict.fromkeys(S3, ("s3fs", "s3"))}
# Other processes write where we look, so no listing may be remembered; and s3fs would read 50 MB ahead.
_S3_DEFAULTS = {"use_listings_cache": False, "default_block_size": 2**23}
# Each group names one kind of store. http and https are none: a password for the one must not travel on the other.
_SYNONYMS = (S3, HADOOP, ("gs", "gcs"), ("abfs", "abfss", "az"))

_pinned_drivers: dict[object, Any] = {}


def protocols_in(url: str) -> list[str]:
    """Return the URL's protocols. A chain such as `zip://a.json::s3://bucket/set.zip` has several."""
    return re.findall(r"(?:^|::)([a-zA-Z][\w+.-]*)(?=://|::)", url)


def connect(url: str, options: StorageOptions) -> tuple[Any, str]:
    """Return the file system that holds the URL, and the path in it."""
    protocols = protocols_in(url)
    for protocol in _EXTRAS.keys() & protocols:
        module, extra = _EXTRAS[protocol]
        require(module, extra=extra, purpose=f"{protocol}://")
    if re.search(r"(^|::)s3a?://[^/]*:(?!aws)", url) and "@" in url:
        raise UsageError(
            f"{redact(url)}: S3 takes no keys in a URL. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or storage_options in the YAML."
        )
    if is_false_chain(url):
        raise UsageError(f"{redact(url)}: fsspec reads `::` as a chain of URLs. Use a name without it.")
    arguments = {protocol: _arguments(protocol, options) for protocol in protocols}
    if protocols[0] in HADOOP:
        from vlmprep.storage import hdfs

        return hdfs.connect(url, arguments[protocols[0]])
    if "hf" in protocols:
        _watch_hub_client()
    if is_pinned(url) and len(protocols) == 1:
        return _pinned_driver(arguments["hf"]), url.removeprefix("hf://").rstrip("/")
    driver, path = fsspec.core.url_to_fs(url, **(arguments if len(protocols) > 1 else arguments[protocols[0]]))
    if driver.async_impl and driver.loop.get_exception_handler() is None:
        driver.loop.set_exception_handler(_report_unless_transient)
    return driver, path


def _arguments(protocol: str, options: StorageOptions) -> dict[str, Any]:
    """Return a driver's arguments. The run's win over those that fsspec takes from the environment and its files."""
    synonyms = [name for group in _SYNONYMS if protocol in group for name in group]
    arguments: dict[str, Any] = dict(_S3_DEFAULTS) if protocol in S3 else {}
    for given in (fsspec.config.conf, options):
        for name in (*synonyms, protocol):
            arguments.update(given.get(name, {}))
    if protocol in S3:
        # botocore would keep 10 connections, and each request of ours may need a second for its probe. It would also
        # compose its own user agent twice for each request, which is a seventh of the request's CPU time.
        config = {"max_pool_connections": 2 * requests_at_once(), "user_agent": f"vlmprep/{VERSION}"}
        arguments["config_kwargs"] = config | (arguments.get("config_kwargs") or {})
    return arguments


def _pinned_driver(arguments: dict[str, Any]) -> Any:
    """Return one driver of the Hub for all threads. With one each, all would list and remember the same folders."""
    from huggingface_hub import constants

    key = os.getpid(), constants.ENDPOINT, repr(arguments)
    if key not in _pinned_drivers:
        _pinned_drivers.setdefault(key, fsspec.filesystem("hf", **arguments))
    return _pinned_drivers[key]


def _report_unless_transient(loop: "AbstractEventLoop", context: dict[str, Any]) -> None:
    """Keep asyncio from printing a traceback for a broken connection, which the request itself fails with too.

    aiohttp sends a request's body in a task of its own, and does not always collect that task's error.
    """
    if "exception" not in context or not is_transient(context["exception"]):
        loop.default_exception_handler(context)


def _watch_hub_client() -> None:
    """Have the Hub's client tell us of rate limits: it sleeps through them inside a call, which looks like a hang."""
    from huggingface_hub import get_session

    hooks = get_session().event_hooks["response"]
    if _on_hub_response not in hooks:
        hooks.append(_on_hub_response)


def _on_hub_response(response: Any) -> None:
    if limit := limit_in(response.status_code, response.headers):
        allow_wait(limit, "The Hub")
