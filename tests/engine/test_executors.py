import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.runs import checksums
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


def test_two_runs_in_one_process_each_hear_their_own_ticks():
    both = threading.Barrier(2)

    def task(amount):
        both.wait(60)
        tick(amount)
        both.wait(60)

    def run(amount):
        list(LocalExecutor(1, lambda: None).map(task, [amount], (heard := []).append))
        return heard

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(run, [1, 2])) == [[1], [2]]


IN_A_POOL = """
import multiprocessing, sys, vlmprep

if __name__ == "__main__":
    method, sources, out = sys.argv[1:]
    with multiprocessing.get_context(method).Pool(1) as pool:
        print(pool.apply(vlmprep.convert, (sources, out), {"shard_size": "20KB", "workers": 2})["counts"]["written"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_api_works_inside_a_pool_whose_processes_may_have_no_children(method, sources, dataset, tmp_path):
    command = [sys.executable, "-c", IN_A_POOL, method, sources, tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "80\n", done.stderr
    assert done.stderr.startswith("Using one worker, not 2")
    assert checksums(tmp_path / "out") == checksums(dataset)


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
