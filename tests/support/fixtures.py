"""Fixtures that the tests of several packages use."""

import pytest

from tests.support.runs import make_sources
from tests.support.servers import SERVERS, S3Store, new_store, s3_proxy, shared_s3
from vlmprep import convert


@pytest.fixture(params=SERVERS)
def store(request, monkeypatch):
    return new_store(request.param, monkeypatch)


@pytest.fixture
def proxied(monkeypatch):
    """An S3 store whose `proxy` can meddle with requests."""
    with s3_proxy(shared_s3()) as proxy:
        store = S3Store(shared_s3(), monkeypatch, through=proxy.endpoint)
        store.proxy = proxy
        yield store


@pytest.fixture
def sources(tmp_path):
    return make_sources(tmp_path / "in")


@pytest.fixture
def dataset(sources, tmp_path):
    convert(sources, tmp_path / "dataset", shard_size="20KB", workers=1)
    return tmp_path / "dataset"
