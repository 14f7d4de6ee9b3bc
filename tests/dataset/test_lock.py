import errno
import fcntl
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager

import pytest

from tests.support.servers import SERVERS, background, new_store
from vlmprep.dataset import lock
from vlmprep.dataset.output import Output
from vlmprep.errors import StoreError
from vlmprep.storage import Location

HOLDER = """
import sys
from vlmprep.dataset.output import Output
from vlmprep.storage import Location
with Output(Location(sys.argv[1])).claimed():
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(params=["disk", *SERVERS])
def out(request, tmp_path, monkeypatch):
    return f"{tmp_path if request.param == 'disk' else new_store(request.param, monkeypatch).url}/out"


@pytest.fixture
def far(monkeypatch):
    """An output, and a short lease."""
    monkeypatch.setenv("VLMPREP_STORE_TIMEOUT", "2")
    return f"memory://{uuid.uuid4().hex}"


@contextmanager
def on_another_machine(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "elsewhere")
        yield


def test_a_live_run_keeps_others_out_and_a_killed_one_does_not(out, caplog):
    with background([sys.executable, "-c", HOLDER, out], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        for _ in range(2):
            with pytest.raises(StoreError, match="another vlmprep is writing"), Output(Location(out)).claimed():
                pass
    with Output(Location(out)).claimed():
        pass
    assert Output(Location(out)).folder.names() == []
    assert "Watching" not in caplog.text


def test_a_live_run_on_another_machine_keeps_others_out(far, monkeypatch):
    with Output(Location(far)).claimed(), on_another_machine(monkeypatch):
        host = rf"process {os.getpid()} on (?!elsewhere)"
        with pytest.raises(StoreError, match=host), Output(Location(far)).claimed():
            pass


def test_a_stalled_run_on_another_machine_loses_its_lock_and_can_do_no_harm(far, monkeypatch):
    monkeypatch.setattr(lock, "_beat", lambda *_: None)
    stalled, fresh = Output(Location(far)), Output(Location(far))
    with stalled.claimed(), on_another_machine(monkeypatch):
        with pytest.raises(StoreError, match="lost its lock"), (stalled.staged / "part").create() as sink:
            sink.write(b"stale")
            claim = fresh.claimed()
            claim.__enter__()
            (fresh.staged / "part").write(b"fresh")
        with pytest.raises(StoreError, match="lost its lock"):
            stalled.staged.remove()
        assert (fresh.staged / "part").read() == b"fresh"
        claim.__exit__(None, None, None)


def test_a_disk_without_flock_gets_a_lease(tmp_path, monkeypatch):
    flock = fcntl.flock

    def refuse(file, how):
        if how == fcntl.LOCK_EX | fcntl.LOCK_NB:
            raise OSError(errno.ENOLCK, "No locks available")
        flock(file, how)

    monkeypatch.setattr(fcntl, "flock", refuse)
    out = str(tmp_path / "out")
    with (
        Output(Location(out)).claimed(),
        pytest.raises(StoreError, match="another vlmprep"),
        Output(Location(out)).claimed(),
    ):
        pass
    assert not os.path.exists(out)


def test_runs_that_race_never_hold_the_lock_together(out):
    inside, crowds, errors = [], [], []

    def race():
        while len(crowds) < (300 if out.startswith("/") else 4) and not errors:
            try:
                with Output(Location(out)).claimed():
                    inside.append(1)
                    time.sleep(0.001)
                    crowds.append(len(inside))
                    inside.pop()
            except Exception as error:
                if "another vlmprep is writing" not in str(error):
                    errors.append(error)

    threads = [threading.Thread(target=race) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (errors, set(crowds)) == ([], {1})
