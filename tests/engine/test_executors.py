import os
import signal
from contextlib import closing

import pytest

from vlmprep.engine.executors import LocalExecutor, tick
from vlmprep.engine.resuming import mark_done, read_done
from vlmprep.errors import DataError, VlmprepError
from vlmprep.storage import Location
from vlmprep.storage.retry import BrokenWrite


@pytest.fixture(params=[1, 2])
def executor(request):
    with closing(LocalExecutor(request.param, lambda: None)) as executor:
        yield executor


def test_every_result_and_tick_arrives(executor):
    heard = []
    results = dict(executor.map(lambda number: tick(number) or (number**2, os.getpid()), range(9), heard.append))
    assert [results[number][0] for number in range(9)] == [number**2 for number in range(9)]
    assert sorted(heard) == list(range(9))
    assert (os.getpid() in {process for _, process in results.values()}) == (executor.workers == 1)


def test_a_task_s_error_keeps_its_kind(executor):
    def fail(_):
        raise DataError("bad file")

    with pytest.raises(DataError, match="bad file"):
        list(executor.map(fail, range(3)))


def test_a_task_whose_write_breaks_off_is_done_again(executor, tmp_path):
    def write(number):
        if not (tried := tmp_path / str(number)).exists():
            tried.touch()
            raise BrokenWrite("lost a DataNode")
        return number

    assert dict(executor.map(write, range(2))) == {0: 0, 1: 1}


def test_a_worker_that_dies_is_reported():
    with closing(LocalExecutor(2, lambda: None)) as executor, pytest.raises(VlmprepError, match="worker process died"):
        list(executor.map(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(2)))


def test_a_damaged_marker_is_no_marker(tmp_path):
    marker = Location(tmp_path / "task.done")
    mark_done(marker, list(range(100)))
    assert read_done(marker, list[int]) == list(range(100))
    os.truncate(tmp_path / "task.done", 50)
    assert read_done(marker, list[int]) is None
