"""Faults are put into an in-memory store here; `make test-faults` has them in real servers."""

import asyncio
import gc
import io
import socket
import struct
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.asyn import get_loop
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cli import read_rows
from vlmprep import convert
from vlmprep.errors import StoreError, UsageError, VlmprepError
from vlmprep.storage import Location, redact
from vlmprep.storage import retry as retries
from vlmprep.storage.threads import each, in_threads


class Faulty(MemoryFileSystem):
    protocol = "faulty"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("faulty://").rpartition("@")[2])


fsspec.register_implementation("faulty", Faulty, clobber=True)


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("VLMPREP_STORE_TIMEOUT", "2")
    return Location(f"faulty://{tmp_path.name}")


def failing(monkeypatch, owner, method, error, times=10**9):
    calls, real = [], getattr(owner, method)

    def fail(*arguments, **options):
        calls.append(arguments)
        if len(calls) <= times:
            raise error
        return real(*arguments, **options)

    monkeypatch.setattr(owner, method, fail)
    return calls


def test_a_passing_fault_is_retried(folder, monkeypatch):
    (folder / "a").write(b"data")
    failing(monkeypatch, Faulty, "info", ConnectionResetError("reset"), times=2)
    assert (folder / "a").size() == 4


def test_a_refusal_is_not_retried(folder, monkeypatch):
    calls = failing(monkeypatch, Faulty, "ls", PermissionError("Access Denied"))
    with pytest.raises(StoreError, match=r"cannot list faulty://.*: Access Denied"):
        folder.names()
    assert len(calls) == 1


@pytest.mark.slow
def test_a_dead_server_is_not_taken_for_a_missing_file(folder, monkeypatch):
    missing = FileNotFoundError("a")
    missing.__cause__ = ConnectionRefusedError("Connection refused")
    failing(monkeypatch, Faulty, "info", missing)
    with pytest.raises(StoreError, match="Connection refused"):
        (folder / "a").size()
    with pytest.raises(StoreError, match="Connection refused"):
        folder.kind()


def test_a_store_that_hangs_is_given_up(folder, monkeypatch):
    thaw = threading.Event()
    for method in ("ls", "info"):
        monkeypatch.setattr(Faulty, method, lambda *_, **__: thaw.wait())
    with pytest.raises(StoreError, match=r"does not answer.*VLMPREP_STORE_TIMEOUT"):
        folder.names()
    thaw.set()


def test_a_call_may_outlast_the_timeout_while_the_store_answers_others(folder, monkeypatch):
    monkeypatch.setenv("VLMPREP_STORE_TIMEOUT", "0.6")
    probes = threading.Semaphore(0)
    monkeypatch.setattr(Faulty, "info", lambda *_: probes.release())
    monkeypatch.setattr(
        Faulty, "ls", lambda *_, **__: [{"name": f"{n}", "type": "file"} for n in range(3) if probes.acquire()]
    )
    assert folder.names() == ["0", "1", "2"]


def test_a_read_that_breaks_goes_on_where_it_was(folder, monkeypatch):
    data = bytes(range(251)) * 30_000
    opened = []

    class Breaking(io.BytesIO):
        def read(self, size):
            piece = super().read(size)
            if self.tell() > 3_000_000 and len(opened) == 1:
                raise ConnectionResetError
            return piece

    monkeypatch.setattr(Faulty, "open", lambda *_, **__: opened.append(1) or Breaking(data))
    assert (folder / "a").read() == data
    assert len(opened) == 2


def test_a_write_that_breaks_starts_again(folder, monkeypatch):
    calls = failing(monkeypatch, fsspec.implementations.memory.MemoryFile, "write", BrokenPipeError(), times=1)
    (folder / "a").write(b"data")
    assert ((folder / "a").read(), folder.names(), len(calls)) == (b"data", ["a"], 2)


def test_a_rename_that_is_passed_over_is_noticed(folder, monkeypatch):
    monkeypatch.setattr(Faulty, "mv", lambda *_: None)
    with pytest.raises(StoreError, match="does not hold the 4 bytes"):
        (folder / "a").write(b"data")


def test_a_file_s_retries_within_a_write_s_retries_share_one_deadline(folder, monkeypatch):
    """The store dies in a write, and each call then takes 12 s to fail. The clock is the test's own."""
    monkeypatch.delenv("VLMPREP_STORE_TIMEOUT")
    (lease := folder / "lease").write(b"")
    clock, info = SimpleNamespace(now=0), Faulty.info

    def sleep(seconds):
        clock.now += seconds

    def refuse(*_):
        sleep(12)
        raise ConnectionRefusedError("Connection refused")

    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    monkeypatch.setattr(fsspec.implementations.memory.MemoryFile, "write", refuse)
    monkeypatch.setattr(Faulty, "info", lambda *path, **_: refuse() if clock.now else info(*path))
    with pytest.raises(StoreError, match="Connection refused"):
        Location(f"{folder.url}/a", lease=lease).write(b"data")
    assert 20 < clock.now < 20 + 12


def test_a_retry_of_a_call_that_hung_gets_only_what_is_left_of_the_timeout(monkeypatch):
    """A write to HDFS has no probe, and hangs for 15 s. Then the store is asked again, with one."""
    clock = SimpleNamespace(now=0)

    def never_ends(_, deadline):
        clock.now = deadline

    monkeypatch.delenv("VLMPREP_STORE_TIMEOUT", raising=False)
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=lambda _: None))
    monkeypatch.setattr(retries._BackgroundCall, "ends_by", never_ends)
    probes = iter([None, int])
    with pytest.raises(TimeoutError):
        retries.retry(lambda: retries.with_timeout(int, next(probes)), retries.is_transient)
    assert (clock.now, list(probes)) == (30, [])


def test_a_call_on_a_loop_gives_its_result_or_its_error_and_is_left_behind_if_it_hangs(monkeypatch):
    def outcome(start):
        return retries.with_timeout(retries.LoopCall(get_loop(), start))

    assert outcome(lambda: asyncio.sleep(0, "answer")) == "answer"
    with pytest.raises(ZeroDivisionError):
        outcome(lambda: asyncio.to_thread(divmod, 1, 0))
    monkeypatch.setenv("VLMPREP_STORE_TIMEOUT", "0.1")
    monkeypatch.setattr(retries, "_thread", retries._ThreadState())
    answered = asyncio.Event()
    with pytest.raises(retries.StoreTimeout):
        outcome(answered.wait)
    get_loop().call_soon_threadsafe(answered.set)


def test_a_driver_whose_rmdir_is_recursive_keeps_the_output(sources, tmp_path):
    from pyarrow.fs import LocalFileSystem

    class Wrapped(ArrowFSWrapper):
        def __init__(self):
            super().__init__(LocalFileSystem())

    fsspec.register_implementation("wrapped", Wrapped, clobber=True)
    convert(sources, f"wrapped://{tmp_path}/out", workers=1, work_dir=tmp_path / "work")
    assert len(read_rows(tmp_path / "out")) == 80
    assert not (tmp_path / "out/.vlmprep-work").exists()


LEAVES_FILES_OPEN = """
import io, threading
from fsspec.implementations.memory import MemoryFileSystem
from vlmprep.storage import Location

class Threaded(io.BytesIO):
    def close(self, Thread=threading.Thread):
        super().close()
        Thread().start()  # As an asynchronous driver does, it needs another thread.

def reading(file):
    with file.open() as data:
        yield data

def writing(file):
    with file.create() as sink:
        yield sink

file = Location("memory://a")
file.write(b"data")
next(writer := writing(file))
MemoryFileSystem.open = lambda *_: Threaded()
next(reader := reading(file))
plain = file.open()
"""


def test_files_that_are_left_open_do_not_keep_python_from_ending():
    done = subprocess.run([sys.executable, "-c", LEAVES_FILES_OPEN], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_uploads_whose_connections_are_reset_give_the_error_and_no_traceback(monkeypatch, caplog):
    def reset_all():
        with suppress(OSError):
            while connection := server.accept()[0]:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                connection.close()

    monkeypatch.setenv("VLMPREP_STORE_TIMEOUT", "2")
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=reset_all, daemon=True).start()
        options = {"key": "none", "secret": "none", "endpoint_url": f"http://127.0.0.1:{server.getsockname()[1]}"}
        options["config_kwargs"] = {"retries": {"max_attempts": 0}}
        bucket = Location("s3://bucket", {"s3": options})
        with pytest.raises(StoreError, match="cannot write s3://bucket/"):
            each(lambda number: (bucket / str(number)).write(b"data"), range(16))
        server.shutdown(socket.SHUT_RDWR)
    gc.collect()
    assert "never retrieved" not in caplog.text


def test_a_driver_that_quotes_secrets_is_censored(folder, monkeypatch):
    secrets = ["from-the-yaml", "in/the+headers", "from-the-shell", "in-the-url"]
    options = {"faulty": {"secret": secrets[0], "client": {"headers": {"Authorization": secrets[1]}}}}
    monkeypatch.setenv("SOME_SESSION_TOKEN", secrets[2])
    failing(monkeypatch, Faulty, "ls", RuntimeError(f"bad login {secrets}"))
    with pytest.raises(StoreError, match="bad login") as caught:
        Location(f"faulty://me:{secrets[3]}@host/x", options).names()
    assert not any(secret in "".join(traceback.format_exception(caught.value)) for secret in secrets)


@given(st.text("abcXYZ019+/=%-_.@", min_size=1).filter(lambda tail: not ("@" in tail and "/" in tail)))
def test_no_password_outlives_redaction(tail):
    assert redact(f"cannot read sftp://me:p{tail}@host/a: no") == "cannot read sftp://me:***@host/a: no"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://host/a.png?X-Amz-Signature=abc", "https://host/a.png?***"),
        ("abfs://box@account/a?sv=1&sig=abc", "abfs://box@account/a?***"),
        ("https://token@host/a", "https://***@host/a"),
        ("zip://a::ftp://me:pw@host/a.zip", "zip://a::ftp://me:***@host/a.zip"),
        *((same, same) for same in ["hdfs://host:8020/icon@2x.png", "s3://b/part-?.jsonl", "hf://datasets/a/b@main/c"]),
    ],
)
def test_only_secrets_are_redacted(url, shown):
    assert redact(url) == shown


@pytest.mark.parametrize(("url", "module", "extra"), [("hdfs://x/a", "hdfs_native", "hdfs"), ("s3://x", "s3fs", "s3")])
def test_a_missing_driver_names_its_extra(monkeypatch, url, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    for location in (url, f"zip://a::{url}"):
        with pytest.raises(VlmprepError, match=rf"pip install '\.\[{extra}\]'") as caught:
            Location(location).kind()
        assert caught.value.exit_status == 1


@pytest.mark.parametrize(
    ("url", "words"),
    [("hfds://x/a", "Protocol not known"), ("s3://KEY:a/b@x/a", "no keys"), ("s3://x/out::v2", "chain of URLs")],
)
def test_a_wrong_url_is_wrong_usage(url, words):
    with pytest.raises(UsageError, match=words) as caught:
        Location(url).kind()
    assert "a/b" not in str(caught.value)


def test_one_failed_thread_stops_the_others():
    begun = []

    def work(item, advance):
        begun.append(item)
        while item:
            advance(1)
        raise StoreError("the first")

    with pytest.raises(StoreError, match="the first"):
        in_threads(work, [1, 0, 1, 1], threads=2)
    assert sorted(begun) == [0, 1]
