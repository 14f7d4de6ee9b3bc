import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.formats import WRITERS
from tests.support.hub import serve_hub
from tests.support.reading import chunks_of, pairs, texts, texts_of, write

pytestmark = pytest.mark.slow

NAMES = ["rows.jsonl", "wrapped.json", "rows.csv.gz", "rows.parquet", "stream.arrow", "rows.feather", "rows.tar"]


@pytest.fixture
def plain_server(tmp_path):
    """Python's own, which cannot serve a part of a file."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("name", NAMES)
def test_a_server_without_ranges_is_streamed_and_a_signature_stays_secret(name, plain_server, tmp_path):
    write(tmp_path / name, WRITERS[name](pairs(600)))
    url = f"{plain_server}/{name}?signature=secret"
    assert texts(url) == texts_of(pairs(600))
    assert chunks_of(url)[0].label == f"{plain_server}/{name}?***"


def test_files_on_a_server_with_ranges_are_cut_into_chunks():
    files = {f"{number}.jsonl": WRITERS["rows.jsonl"](pairs(9000)) for number in (1, 2)}
    with serve_hub({"me/set": {"main": files}}) as address:
        url = address + "/datasets/me/set/resolve/main/{1..2}.jsonl"
        assert len(chunks_of(url)) == 4
        assert texts(url) == texts_of(pairs(9000)) * 2
