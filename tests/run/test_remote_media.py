"""Remote media are read many at a time, with the results of reading them one by one."""

import threading
from collections import Counter
from contextlib import contextmanager

import pytest

import vlmprep
from tests.support.cli import read_rejected, read_rows, write_jsonl
from tests.support.rows import picture
from tests.support.servers import S3Store, new_store, s3_proxy, shared_s3, wait_until, web_server
from vlmprep.errors import DataError, StoreError, UsageError
from vlmprep.media import fetch
from vlmprep.run.steps.media import LoadMedia
from vlmprep.storage import read_ahead, remote, retry
from vlmprep.storage.read_ahead import ReadAhead

PICTURES = {f"{number}.png": picture(colour=(number, 0, 0)) for number in range(40)}


@pytest.fixture
def convert(tmp_path):
    def convert(root, names, out="out", **settings):
        """Return the bytes of each written row's images, and the rejections. A name may be a list of names."""
        rows = [
            {"question": "What?", "answer": "That.", "images": [name] if isinstance(name, str) else name}
            for name in names
        ]
        source, out = write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / out
        vlmprep.convert([source], out, media_root=root, workers=1, **{"max_rejected": 1} | settings)
        return [[image["bytes"] for image in row["images"]] for row in read_rows(out)], read_rejected(out)

    return convert


class Requests:
    """A server's `meddle`, which lists the requests. Once it has `gather`ed so many at one time, it answers them."""

    def __init__(self, gather=0, spare=""):
        self.seen, self.gather, self.spare = [], gather, spare
        self.waiting, self.gathered = [], threading.Event()

    def __call__(self, method, path, body=None):
        name = path.partition("?")[0].rpartition("/")[2]
        self.seen.append((method, name))
        if name in PICTURES and name != self.spare:
            self.waiting.append(name)
            if len(self.waiting) >= self.gather:
                self.gathered.set()
            if not self.gathered.wait(60):
                self.gather = 0
                raise AssertionError("the requests came one by one")

    def of_pictures(self):
        return Counter(request for request in self.seen if request[1] in PICTURES)


@contextmanager
def on_s3(monkeypatch, files):
    with s3_proxy(shared_s3()) as proxy:
        store = S3Store(shared_s3(), monkeypatch, through=proxy.endpoint)
        for name, data in files.items():
            store.put(name, data)
        yield store, proxy


def test_web_files_come_many_at_a_time_with_one_request_each(convert):
    names = [name for name in PICTURES for _ in range(2)]
    with web_server(PICTURES) as server:
        server.meddle = requests = Requests(gather=20, spare="0.png")
        images, _ = convert(server.url, names)
    assert images == [[PICTURES[name]] for name in names]
    assert requests.gather and requests.of_pictures() == {("GET", name): 1 for name in PICTURES}


def test_files_that_lie_far_apart_among_text_rows_come_many_at_a_time(convert):
    names = [*[[]] * 100, *(name for own in list(PICTURES)[:12] for name in ([own], *[[]] * 9))]
    with web_server(PICTURES) as server:
        server.meddle = requests = Requests(gather=10, spare="0.png")
        images, _ = convert(server.url, names)
    assert requests.gather and images == [[PICTURES[name] for name in own] for own in names]


@pytest.mark.slow
def test_s3_files_come_with_one_request_each_and_are_watched_many_at_a_time(convert, monkeypatch):
    with on_s3(monkeypatch, PICTURES) as (store, proxy):
        proxy.meddle = requests = Requests(gather=20, spare="0.png")
        assert convert(store.url, PICTURES)[0] == [[data] for data in PICTURES.values()]
        assert requests.gather and requests.of_pictures() == {("GET", name): 1 for name in PICTURES}
        proxy.meddle = requests = Requests(gather=20)
        convert(store.url, PICTURES)
        assert requests.gather and requests.of_pictures() == {("HEAD", name): 1 for name in PICTURES}
        store.put("7.png", PICTURES["8.png"])
        assert convert(store.url, PICTURES)[0][7] == [PICTURES["8.png"]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3", "hdfs"])
def test_a_store_rejects_the_rows_that_a_disk_does_and_notices_a_file_that_appears(kind, convert, monkeypatch):
    monkeypatch.setattr(remote, "_MOST_BYTES_A_REQUEST", 2000)
    store, long = new_store(kind, monkeypatch), PICTURES["2.png"] + bytes(3000)
    files = {
        "1.png": PICTURES["1.png"],
        "long.png": long,
        "huge.png": long * 9,
        "text.png": b"no",
        "folder/a.png": long,
    }
    for name, data in (files | {"empty.png": b""}).items():
        store.put(name, data)
    names = ["1.png", ["none.png", "1.png"], "huge.png", "long.png", "text.png", "folder", "empty.png", "1.png"]
    images, rejected = convert(store.url, names, max_media_size="10kB")
    assert images == [[PICTURES["1.png"]], [long], [PICTURES["1.png"]]]
    causes = ["No such file", "--max-media-size", "not an image", "not a file", "not an image"]
    assert all(cause in line["message"] for cause, line in zip(causes, rejected, strict=True))
    store.put("none.png", long)
    assert convert(store.url, names, max_media_size="10kB")[0][1] == [long, PICTURES["1.png"]]


@pytest.mark.slow
def test_a_fault_of_s3_is_retried_and_a_refusal_ends_the_run_unless_no_row_needs_the_file(convert, monkeypatch):
    faults = {"3.png": [(500, "<Code>InternalError</Code>")] * 2, "9.png": [(403, "<Code>AccessDenied</Code>")] * 9}
    with on_s3(monkeypatch, PICTURES) as (store, proxy):
        proxy.meddle = lambda _, path, __: (faults.get(path.rpartition("/")[2]) or [None]).pop()
        images, _ = convert(store.url, ["1.png", ["none.png", "9.png"], "3.png"])
        assert images == [[PICTURES["1.png"]], [PICTURES["3.png"]]] and not faults["3.png"]
        with pytest.raises(StoreError, match=r"cannot read s3://.*9\.png"):
            convert(store.url, ["1.png", "9.png", "3.png"], out="other")


@pytest.mark.slow
def test_a_file_that_breaks_off_on_s3_is_read_again(convert):
    data = PICTURES["1.png"]
    bodies = [data, data[:20]]
    with web_server({}) as server:
        server.meddle = lambda *_: (200, {"Content-Length": len(data), "ETag": "1"}, bodies.pop())
        options = {"s3": {"endpoint_url": server.url, "key": "made-up", "secret": "made-up"}}
        assert convert("s3://bucket", ["1.png"], storage_options=options) == ([[data]], [])


FAILURES = {
    "HTTP Error 500": (500, {}, b""),
    "HTTP Error 404": (404, {}, b""),
    "the server sent a web page": (200, {"Content-Type": "text/html; charset=utf-8"}, b"\n<!DOCTYPE html>Down"),
    "the server sent an empty file": (200, {}, b""),
}
THREE = ["0.png", "1.png", "2.png"]


@contextmanager
def failing(monkeypatch, answer):
    """Yields a server that gives this answer for 1.png, until its `meddle` is replaced."""
    monkeypatch.setattr(fetch, "_ATTEMPTS", 1)
    with web_server(PICTURES) as server:
        server.meddle = lambda method, path: answer if path.startswith("/1.png") else None
        yield server


@pytest.mark.parametrize("cause", FAILURES)
def test_overwrite_gets_a_file_whose_download_had_failed(cause, convert, monkeypatch):
    with failing(monkeypatch, FAILURES[cause]) as server:
        images, [line] = convert(server.url, THREE)
        assert cause in line["message"] and "--overwrite" in line["message"]
        server.meddle = requests = Requests()
        assert convert(server.url, THREE) == (images, [line])
        assert requests.seen == []
        assert convert(server.url, THREE, overwrite=True) == ([[PICTURES[name]] for name in THREE], [])


def test_overwrite_asks_only_for_the_failed_file_while_that_still_fails(convert):
    with web_server(PICTURES) as server:
        first = convert(server.url, [*THREE, "none.png"])
        server.meddle = requests = Requests()
        assert convert(server.url, [*THREE, "none.png"], overwrite=True) == first
    assert requests.seen == [("GET", "none.png")]


@pytest.mark.parametrize("query", ["", "?signature=hunter2"])
def test_a_run_that_failed_downloads_ended_gets_every_row_once_the_server_is_back(query, convert, monkeypatch):
    names = ["0.png", f"1.png{query}", "2.png"]
    with failing(monkeypatch, FAILURES["HTTP Error 500"]) as server:
        with pytest.raises(DataError, match="HTTP Error 500"):
            convert(server.url, names, max_rejected=0)
        server.meddle = lambda method, path: (200, {}, PICTURES[path[1:].partition("?")[0]])
        assert convert(server.url, names, max_rejected=0) == ([[PICTURES[name]] for name in THREE], [])


def test_an_image_that_its_server_calls_html_is_read(convert, monkeypatch):
    with failing(monkeypatch, (200, {"Content-Type": "text/html"}, PICTURES["1.png"])) as server:
        assert convert(server.url, ["1.png"]) == ([[PICTURES["1.png"]]], [])


def test_a_name_with_marks_of_a_url_is_reached_by_escaping_them(convert):
    with web_server({"a%23b%3F%25.png": PICTURES["1.png"]}) as server:
        assert convert(server.url, ["a%23b%3F%25.png"]) == ([[PICTURES["1.png"]]], [])


@pytest.mark.slow
def test_a_key_that_reads_as_a_chain_of_urls_costs_only_its_row(convert, monkeypatch):
    with on_s3(monkeypatch, {"1.png": PICTURES["1.png"]}) as (store, _):
        images, [line] = convert(store.url, ["img/a::b.png", "1.png"])
    assert images == [[PICTURES["1.png"]]]
    assert "`::`" in line["message"]


def test_no_row_is_lost_to_a_server_that_bans_many_requests_at_once(convert, monkeypatch):
    """The ban lasts until the wait that it names has been served."""
    requests, waits = Requests(gather=8, spare="0.png"), []
    monkeypatch.setattr(retry, "_announce", lambda _, seconds: waits.append(seconds))
    monkeypatch.setattr(retry.time, "sleep", lambda _: None)

    def meddle(method, path):
        requests(method, path)
        return (429, {"Retry-After": 300}, b"") if path != "/0.png" and not waits else None

    with web_server(PICTURES) as server:
        server.meddle = meddle
        assert convert(server.url, PICTURES) == ([[data] for data in PICTURES.values()], [])
    assert max(requests.of_pictures().values()) == 2


@pytest.mark.parametrize("sizes", [[30_000] * 40, [1000] + [150_000] * 12, [1000, 900_000] * 4])
def test_the_bytes_that_are_read_ahead_are_bounded(sizes, convert, monkeypatch):
    """Each row is held up until the downloads under way have ended, and then the bytes in hand are counted."""
    monkeypatch.setattr(read_ahead, "_MOST_BYTES", most := 400_000)
    files = {name: data.ljust(size, b"\0") for (name, data), size in zip(PICTURES.items(), sizes, strict=False)}
    held, peaks, download, load = {}, [], fetch._download, LoadMedia._load

    def downloaded(url, *arguments):
        held[url] = len(data := download(url, *arguments))
        return data

    def loaded(step, kind, context, ahead, item):
        result = load(step, kind, context, ahead, item)
        wait_until(lambda: all(at in ahead._outcomes for at, size in ahead._claims.copy().items() if size), 30)
        del held[item.path]
        peaks.append(sum(held.copy().values()))
        return result

    monkeypatch.setattr(fetch, "_download", downloaded)
    monkeypatch.setattr(LoadMedia, "_load", loaded)
    with web_server(files) as server:
        assert convert(server.url, files)[0] == [[data] for data in files.values()]
    assert max(peaks) <= most


def test_the_frames_of_a_video_come_many_at_a_time(tmp_path):
    with web_server(PICTURES) as server:
        server.meddle = requests = Requests(gather=20, spare="0.png")
        source = write_jsonl(tmp_path / "a.jsonl", [{"question": "What?", "answer": "That.", "videos": [[*PICTURES]]}])
        assert vlmprep.convert([source], tmp_path / "out", media_root=server.url, workers=1)["counts"]["written"] == 1
    assert requests.gather


def test_no_request_is_made_ahead_to_a_server_that_the_user_did_not_name(convert):
    with web_server(PICTURES) as named, web_server(PICTURES) as other:
        other.meddle = requests = Requests()
        images, [line] = convert(named.url, ["0.png", f"{other.url}/1.png", "2.png"])
    assert len(images) == 2 and "--fetch-media" in line["message"] and not requests.seen


def test_threads_end_with_the_context_and_read_no_further():
    started, release = [], threading.Event()

    def read(url, room):
        room.claim(1)
        started.append(threading.current_thread())
        assert url == "0" or release.wait(60)
        return url

    with ReadAhead(read, map(str, range(500))) as files:
        assert files.take("0") == "0"
        wait_until(lambda: len(started) == 33)
    release.set()
    wait_until(lambda: not any(thread.is_alive() for thread in started))
    assert len(started) == 33


def test_the_number_of_requests_can_be_set(monkeypatch):
    monkeypatch.setenv("VLMPREP_STORE_REQUESTS", "1")
    with ReadAhead(lambda _, room: room.claim(1) and threading.current_thread(), "abcdef") as files:
        assert len({files.take(url) for url in "abcdef"}) == 1
    monkeypatch.setenv("VLMPREP_STORE_REQUESTS", "many")
    with pytest.raises(UsageError, match="VLMPREP_STORE_REQUESTS"), ReadAhead(print, "a"):
        pass
