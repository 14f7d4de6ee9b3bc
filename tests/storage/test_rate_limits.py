"""Servers that answer HTTP 429. Each wait here is one that the usual retries would not outlast."""

import json
import os
import subprocess
import sys
import time
from email.utils import formatdate

import pytest

from tests.support.servers import S3_KEYS, web_server
from vlmprep.errors import StoreError
from vlmprep.storage import Location
from vlmprep.storage.rate_limits import limit_in

WAIT = 3
HUB_LIMIT = {"RateLimit": f'"api";r=0;t={WAIT}'}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("vlmprep.storage.retry._RETRY_TIMEOUTS", 0)
    with web_server({"a": b"data"}) as server:
        yield server


def limiting(headers, answer=lambda *_: None, starts_at=""):
    """Refuse all requests for `WAIT` seconds, from the first whose path holds `starts_at`."""
    refused = []

    def meddle(method, path):
        if time.monotonic() < refused[0] + WAIT if refused else starts_at in path:
            refused.append(time.monotonic())
            return 429, headers, b""
        return answer(method, path)

    meddle.refused = refused
    return meddle


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "45"}, 45),
        (503, {"retry-after": " 7 "}, 7),
        (429, {"RateLimit": '"api";r=0;t=55', "Retry-After": "1"}, 55),
        (503, {"RateLimit": '"api";r=10;t=55'}, None),
        (301, {"Retry-After": "45"}, None),
        *((429, {"Retry-After": odd}, None) for odd in ("", "soon", "-1", "nan", "Wed, 21 Oct 2015 07:28:00 GMT")),
    ],
)
def test_the_wait_is_read_from_the_headers(status, headers, seconds):
    limit = limit_in(status, headers)
    assert (limit and limit.seconds) == seconds


def test_the_wait_may_be_given_as_a_date():
    limit = limit_in(429, {"Retry-After": formatdate(time.time() + 3600, usegmt=True)})
    assert limit.seconds == pytest.approx(3600, abs=60)


@pytest.mark.slow
def test_a_web_server_is_given_the_wait_that_it_asks_for(server, caplog):
    server.meddle = limiting({"Retry-After": WAIT})
    assert Location(f"{server.url}/a").read() == b"data"
    assert caplog.messages == [f"{server.url}/a limits its requests. Waiting 3 s, as it asks."]
    assert len(server.meddle.refused) <= 2  # These are one try's HEAD and GET.


@pytest.mark.slow
def test_an_upload_is_given_the_wait_too(server, caplog):
    limit = limiting({"Retry-After": WAIT}, lambda *_: (200, {"ETag": '"0"'}, b""))
    server.meddle = lambda method, path: limit(method, path) if method == "PUT" else None
    options = {"endpoint_url": server.url, "config_kwargs": {"retries": {"max_attempts": 0}}}
    options |= zip(("key", "secret"), S3_KEYS.values(), strict=True)
    Location("s3://bucket/empty", {"s3": options}).write(b"")
    assert "Waiting 3 s" in caplog.text
    assert len(limit.refused) == 1


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [86_400, 1], ids=["one long wait", "endless short ones"])
def test_waiting_has_a_bound(server, monkeypatch, seconds):
    monkeypatch.setattr("vlmprep.storage.retry._RATE_LIMIT_TIMEOUTS", 0.07)
    server.meddle = lambda *_: (429, {"Retry-After": seconds}, b"")
    with pytest.raises(StoreError, match=rf"limits its requests, and asks for a wait of {seconds:,} s.*later"):
        Location(f"{server.url}/a").size()


def hub_answer(_, path):
    listing = [{"type": "file", "path": "a.jsonl", "size": 4, "oid": "0"}]
    return 200, {}, json.dumps(listing if "/tree/" in path or "/paths-info/" in path else {"id": "me/set"}).encode()


LIST_ON_HUB = """
import os
from vlmprep.storage import Location

Location("hf://datasets/me/first").names()  # The client starts up before the timeout becomes shorter than the wait.
os.environ["VLMPREP_STORE_TIMEOUT"] = "2"
print(Location("hf://datasets/me/set").names())
"""


def list_on_hub(server):
    environment = {**os.environ, "HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "none"}
    command = [sys.executable, "-c", LIST_ON_HUB]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize("starts_at", ["me/set", "me/set/tree/"], ids=["we wait", "its client waits"])
def test_the_hub_is_given_the_wait_that_it_asks_for(server, starts_at):
    server.meddle = limiting(HUB_LIMIT, hub_answer, starts_at)
    done = list_on_hub(server)
    assert done.stdout == "['a.jsonl']\n", done.stderr
    assert done.stderr.count("limits its requests. Waiting 3 s") == 1


@pytest.mark.slow
def test_the_hub_s_client_may_not_wait_for_a_day(server):
    server.meddle = limiting({"RateLimit": '"api";r=0;t=86400'}, hub_answer, "me/set/tree/")
    assert "asks for a wait of 86,400 s" in list_on_hub(server).stderr
