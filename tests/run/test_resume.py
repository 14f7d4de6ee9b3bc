import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.cli import vlmprep
from tests.support.models import SMOLVLM
from tests.support.runs import (
    checksums,
    done_markers,
    ends_with,
    files_in,
    make_sources,
    reach,
    running,
    whole_manifest,
)
from tests.support.servers import wait_until
from vlmprep import convert, prepare
from vlmprep.dataset.copy import copy_dataset
from vlmprep.engine.progress import Reporter
from vlmprep.storage import Location

pytestmark = pytest.mark.slow

TASKS, ROWS = 40, 251


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """A command that lacks its `-o`, and the checksums that one undisturbed worker gives."""
    root = tmp_path_factory.mktemp("long")
    sources = make_sources(root / "in", files=TASKS, rows=ROWS - 1)
    convert(sources, root / "out", shard_size="100KB", dedup="exact", val_size=0.1, workers=1)
    flags = ("--shard-size", "100KB", "--dedup", "exact", "--val-size", 0.1)
    return ("convert", sources, *flags, "--workers", 2), checksums(root / "out")


def resume(command, out, expected):
    """Run to the end. No row of a finished task may be read again, and no finished file written again."""
    spilled = sum(marker.parent.name == "spills" for marker in done_markers(out))
    staged = out / ".vlmprep-work/staged"
    parts = ["{}/part-{}.parquet".format(*marker.stem[1:].split("-")) for marker in staged.glob("*.done")]
    times = {part: (staged / part).stat().st_mtime_ns for part in parts if (staged / part).exists()}
    messages = vlmprep(*command, "-o", out).stderr
    assert checksums(out) == expected
    assert not (out / ".vlmprep-work").exists()
    assert times == {part: (out / part).stat().st_mtime_ns for part in times}
    read = re.search(r"(?:Converting|Tokenizing): ([\d,]+) rows in", messages)
    assert not read or int(read[1].replace(",", "")) == (TASKS - spilled) * ROWS


def gone(processes):
    for process in processes:
        try:
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            pass
    return True


def test_four_workers_write_the_bytes_that_one_does(long_run, tmp_path):
    command, expected = long_run
    vlmprep(*command, "--workers", 4, "-o", tmp_path / "out")
    assert checksums(tmp_path / "out") == expected


@pytest.mark.parametrize("finished", [3, TASKS + 2])
def test_a_killed_run_takes_its_workers_along_and_is_resumed(long_run, tmp_path, finished):
    (command, expected), out = long_run, tmp_path / "out"
    with running(*command, "-o", out) as run:
        reach(run, lambda: len(done_markers(out)) >= finished)
        workers = psutil.Process(run.pid).children()
        run.kill()
        wait_until(lambda: gone(workers))
    whole_manifest(files_in(out))
    resume(command, out, expected)


@pytest.mark.parametrize("moment", ["as workers start", "midway"])
def test_ctrl_c_ends_quietly_with_130_and_is_resumed(long_run, tmp_path, moment):
    (command, expected), out = long_run, tmp_path / "out"
    with running(*command, "-o", out, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as run:
        children = psutil.Process(run.pid).children
        reach(run, lambda: done_markers(out) if moment == "midway" else len(children()) > 2)
        workers = children()
        os.killpg(run.pid, signal.SIGINT)
        assert "Warning" not in ends_with(130, run)
        wait_until(lambda: gone(workers))
    resume(command, out, expected)


def test_a_dead_worker_ends_the_run_with_its_cause_and_is_resumed(long_run, tmp_path):
    (command, expected), out = long_run, tmp_path / "out"
    with running(*command, "-o", out) as run:
        reach(run, lambda: done_markers(out))
        next(child for child in psutil.Process(run.pid).children() if "--process-name" in child.cmdline()).kill()
        assert "a worker process died" in ends_with(1, run)
    resume(command, out, expected)


def test_a_second_run_on_the_same_output_is_turned_away(long_run, tmp_path):
    (command, expected), out = long_run, tmp_path / "out"
    with running(*command, "-o", out) as run:
        reach(run, lambda: done_markers(out))
        run.send_signal(signal.SIGSTOP)
        assert "another vlmprep" in vlmprep(*command, "--seed", 1, "--overwrite", "-o", out, status=1).stderr
        run.send_signal(signal.SIGCONT)
        ends_with(0, run)
    assert checksums(out) == expected


@pytest.mark.parametrize("changed", ["source", "media", "setting"])
def test_what_changes_between_a_kill_and_the_next_run_is_noticed(tmp_path, changed):
    sources, out = make_sources(tmp_path / "in", files=TASKS, rows=100), tmp_path / "out"
    with running("convert", sources, "-o", out, "--workers", 1) as run:
        reach(run, lambda: done_markers(out))
    settings = {"workers": 1, "system": "Be brief." if changed == "setting" else None}
    if changed == "source":
        (first := tmp_path / "in/000.jsonl").write_text(first.read_text().replace("Question", "QUESTION"))
    if changed == "media":
        (tmp_path / "in/0.png").write_bytes((tmp_path / "in/1.png").read_bytes())
    convert(sources, out, overwrite=True, **settings)
    convert(sources, tmp_path / "fresh", **settings)
    assert checksums(out) == checksums(tmp_path / "fresh")


@pytest.mark.parametrize("command", [pytest.param("convert", marks=pytest.mark.faults), "copy"])
def test_a_kill_at_any_step_of_overwriting_leaves_the_old_dataset_or_all_of_the_new(tmp_path, command):
    sources = make_sources(tmp_path / "in", files=2)
    old = convert(sources, tmp_path / "old", val_size=5, shard_size="8KB", workers=1)
    new = convert(sources, tmp_path / "new", shard_size="12KB", workers=1)
    call = {
        "convert": f"vlmprep.convert({sources!r}, out, shard_size='12KB', workers=1, overwrite=True)",
        "copy": f"copy_dataset(Location('{tmp_path}/new'), Location(out), overwrite=True, reporter=reporter)",
    }[command]
    crashing = [sys.executable, "-m", "tests.support.crashing", tmp_path / "old", tmp_path / "tries", call]
    subprocess.run(crashing, check=True, cwd=Path(__file__).parents[2], timeout=300)
    expected, seen = checksums(tmp_path / "new"), []
    for out in (tmp_path / "tries").iterdir():
        seen.append(whole_manifest(files := files_in(out)))
        if seen[-1] is None:
            assert set(expected.values()) <= set(checksums(files).values())
        if command == "convert":
            convert(sources, out, shard_size="12KB", workers=1, overwrite=True)
        else:
            copy_dataset(Location(tmp_path / "new"), Location(out), overwrite=True, reporter=Reporter())
        assert checksums(out) == expected
    assert all(state in seen for state in (old, None, new))


@pytest.fixture(scope="module")
def long_prepare(long_run, tmp_path_factory):
    sources, out = long_run[0][1], tmp_path_factory.mktemp("prepared")
    prepare(sources, out, model=SMOLVLM, processor_arg=["do_image_splitting=false"], shard_size="1MB", workers=1)
    flags = ("-m", SMOLVLM, "--processor-arg", "do_image_splitting=false", "--shard-size", "1MB")
    return ("prepare", sources, *flags, "--workers", 2), checksums(out)


@pytest.mark.faults
def test_prepare_writes_the_same_bytes_with_four_workers(long_prepare, tmp_path):
    command, expected = long_prepare
    vlmprep(*command, "--workers", 4, "-o", tmp_path / "out")
    assert checksums(tmp_path / "out") == expected


@pytest.mark.faults
@pytest.mark.parametrize("seed", range(20))
def test_prepare_killed_at_a_seeded_moment_resumes_to_the_same_bytes(long_prepare, tmp_path, seed):
    (command, expected), out, rng = long_prepare, tmp_path / "out", random.Random(seed)
    finished = rng.randrange(TASKS) if seed % 2 else TASKS + rng.randrange(len(expected) - 6)
    with running(*command, "-o", out) as run:
        reach(run, lambda: out.exists() and len(done_markers(out)) >= finished)
        time.sleep(rng.uniform(0, 0.02))
        os.killpg(run.pid, signal.SIGKILL)
        assert run.wait() == -signal.SIGKILL
    whole_manifest(files_in(out))
    resume(command, out, expected)
