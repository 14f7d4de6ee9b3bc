"""A process that ends while one of its threads is still writing to a store."""

import subprocess
import sys

import pytest

from tests.support.servers import new_store

WRITES_DURING_EXIT = """
import atexit, gc, sys, threading

begun, ending = threading.Event(), threading.Event()
atexit.register(lambda: (ending.set(), thread.join()))  # It runs after vlmprep's own.
gc.disable()
from vlmprep.storage import Location

def write():
    try:
        with Location(sys.argv[1]).create() as sink:
            sink.write(b"half of it")
            begun.set()
            ending.wait()
    except SystemExit as error:
        error.cycle = error  # So its frames, and the file, are collected only as Python shuts down.

thread = threading.Thread(target=write, daemon=True)
thread.start()
begun.wait()
"""


@pytest.mark.slow
def test_an_unfinished_file_does_not_keep_python_from_ending(monkeypatch):
    store = new_store("s3", monkeypatch)
    subprocess.run([sys.executable, "-c", WRITES_DURING_EXIT, f"{store.url}/out/file"], check=True, timeout=60)
    assert store.files("out") == {}
