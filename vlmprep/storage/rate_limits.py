"""Reads how long a server that limits its requests asks us to wait."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress

BUSY_STATUSES = (429, 503)  # With these, a server turns away too many requests.


class RateLimited(Exception):
    """A server has turned a request down, and named the seconds after which to ask again."""

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds)
        self.seconds = seconds


def http_status(error: BaseException) -> object:
    """Return the error's HTTP status, from where botocore, httpx, requests and aiohttp keep it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None) or getattr(error, "status", None)


def limit_behind(error: BaseException) -> RateLimited | None:
    """Return the rate limit that caused a driver's error, if the server named a wait."""
    if isinstance(error, RateLimited):
        return error
    response = getattr(error, "response", error)
    if isinstance(response, dict):
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(response, "headers", None)
    limit = limit_in(http_status(error), headers or {})
    return limit_behind(error.__cause__) if limit is None and error.__cause__ else limit


def limit_in(status: object, headers: Mapping[str, str]) -> RateLimited | None:
    """Return the rate limit that a response announces in `Retry-After` or, as the Hub does, in `RateLimit`."""
    if status not in BUSY_STATUSES:
        return None
    values = {name.lower(): value for name, value in headers.items()}
    # The Hub sends `RateLimit` with every response. `r` counts the requests that remain, and `t` the seconds.
    used_up = re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", values.get("ratelimit", ""))
    seconds = int(used_up[1]) if used_up else _seconds_until(values.get("retry-after", "").strip())
    return RateLimited(seconds) if seconds > 0 else None


def _seconds_until(retry_after: str) -> float:
    """Read a `Retry-After` value, which is a number of seconds or a date."""
    from email.utils import parsedate_to_datetime

    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0
