import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vlmprep
from tests.support.cli import read_rejected, read_rows
from tests.support.reading import jsonl, pairs, write
from tests.support.rows import picture
from tests.support.runs import files_in
from vlmprep.storage import redact

ODD = ["my file.{}?sig=hunter2", "it's.{}?sig=hunter2", "a.{}?name=it's a file&sig=hunter2", "a.{}?sig=x' hunter2"]


@pytest.fixture
def address():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = picture() if ".png" in self.path else jsonl([*pairs(1), None]).encode()
            self.send_response(404 if "gone" in self.path else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def with_images(folder, urls):
    return write(folder / "a.jsonl", jsonl([{"question": "q", "answer": "a", "image": url} for url in urls]))


@given(*[st.text("ab '\"(),;%é", max_size=8)] * 3)
def test_no_signature_outlives_redaction(path, before, after):
    url = f"https://host/{path}.png?name=x{before}&sig=hunter2&next={after}&token=hunter2"
    assert redact(url) == redact(redact(url)) == f"https://host/{path}.png?***"
    assert redact(f"cannot read '{url}' today. Why?") == f"cannot read 'https://host/{path}.png?***' today. Why?"


def test_a_sentence_keeps_its_words():
    assert redact("https://h/a?sig=1 changed. Run again.") == "https://h/a?*** changed. Run again."
    assert redact("a https://h/a?s=1 and https://h/b?x=1&s=2 b") == "a https://h/a?*** and https://h/b?*** b"
    assert redact(same := "https://h/a.csv has no 'anser'. Did you mean answer? Say so") == same


@pytest.mark.slow
@pytest.mark.parametrize("odd", ODD)
def test_a_signature_reaches_no_output(odd, address, tmp_path):
    images = with_images(tmp_path, [f"{address}/{folder}/{odd.format('png')}" for folder in ("here", "gone")])
    out, sources = tmp_path / "out", [f"{address}/{odd.format('jsonl')}", images]
    vlmprep.convert(sources, out, fetch_media=True, max_rejected=1, workers=1)
    assert (len(read_rows(out)), len(read_rejected(out))) == (2, 2)
    assert "hunter2" not in str([read_rows(out), files_in(out)])


def test_a_signed_link_gets_a_warning_and_a_plain_one_does_not(address, tmp_path):
    source = with_images(tmp_path, [f"{address}/a.png?{query}" for query in ("X-Amz-Signature=1", "width=200")])
    manifest = vlmprep.convert(source, tmp_path / "out", fetch_media=True, media="link", workers=1)
    assert [count for note, count in manifest["notes"].items() if "signature" in note] == [1]
    assert "Leave --media link out" in str(manifest["warnings"])
