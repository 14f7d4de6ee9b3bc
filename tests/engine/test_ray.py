import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from scripts import hdfs as hdfs_script
from scripts.hdfs import free_ports
from tests.support.cli import read_rejected, read_rows, shard_checksums, vlmprep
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
from tests.support.servers import S3_KEYS, background, kill_tree, new_ray, unavailable, wait_until
from vlmprep import VlmprepError, convert, prepare

TASKS = 50
# Without this the first pass takes under a second, and may end before a test has seen a node at work.
SLOWLY = """
import time

def slowly(row):
    time.sleep(0.001)
    return row
"""


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A command that lacks its `-o`, and the checksums that one local worker gives."""
    root = tmp_path_factory.mktemp("ray")
    sources = make_sources(root / "in", files=TASKS, rows=250)
    (root / "slow.py").write_text(SLOWLY)
    slowly = f"{root}/slow.py:slowly"
    settings = {"model": SMOLVLM, "processor_arg": ["do_image_splitting=false"], "shard_size": "2MB", "map": slowly}
    prepare(sources, root / "out", workers=1, **settings)
    flags = ("-m", SMOLVLM, "--processor-arg", "do_image_splitting=false", "--shard-size", "2MB", "--map", slowly)
    return ("prepare", sources, *flags), checksums(root / "out")


@pytest.fixture(scope="module")
def ray():
    with new_ray() as cluster:
        yield cluster


@pytest.fixture
def node(ray):
    """A second node."""
    yield (node := ray.add_node())
    kill_tree(node)


def is_spilling(node):
    with suppress(psutil.Error):
        workers = [child for child in psutil.Process(node.pid).children(True) if child.name().startswith("ray::")]
        return any(".spill." in file.path for worker in workers for file in worker.open_files())


def on(ray, *command):
    return running(*command, "--ray", ray.address, prefix=ray.prefix)


def test_a_missing_ray_names_its_extra(sources, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(VlmprepError, match=r"pip install '\.\[ray\]'"):
        convert(sources, tmp_path / "out", ray="auto")


def test_a_cluster_that_is_not_there_is_named(sources, tmp_path):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    done = vlmprep("convert", sources, "-o", tmp_path / "out", "--ray", address, status=1)
    assert f"cannot join the Ray cluster at {address}" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.faults
def test_two_nodes_write_the_bytes_that_one_worker_does(ray, node, prepared, tmp_path):
    (command, expected), out = prepared, tmp_path / "out"
    with on(ray, *command, "-o", out) as run:
        for each in (node, ray.head):
            reach(run, lambda each=each: is_spilling(each))
        ends_with(0, run)
    assert checksums(out) == expected


@pytest.mark.faults
def test_a_node_that_is_lost_midway_costs_only_its_tasks(ray, node, prepared, tmp_path):
    (command, expected), out = prepared, tmp_path / "out"
    with on(ray, *command, "-o", out) as run:
        reach(run, lambda: len(done_markers(out)) > 4 and is_spilling(node))
        kill_tree(node)
        reach(run, lambda: len(done_markers(out)) >= TASKS - 2)
        finished = {marker: os.stat(marker).st_mtime_ns for marker in done_markers(out)[:3]}
        reach(run, (out / ".vlmprep-work/staged").exists)
        assert finished == {marker: os.stat(marker).st_mtime_ns for marker in finished}
        ends_with(0, run)
    assert checksums(out) == expected


@pytest.mark.faults
def test_a_cluster_spills_and_writes_to_s3_with_the_driver_s_options(ray, node, dataset, sources, tmp_path):
    ray.start(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", 5000)
    options = {"endpoint_url": "http://127.0.0.1:5000", **dict(zip(("key", "secret"), S3_KEYS.values(), strict=True))}
    (config := tmp_path / "stores.yaml").write_text(f"storage_options: {{s3: {options}}}")
    make = f"import s3fs; s3fs.S3FileSystem(**{options}).mkdir('bucket')"
    wait_until(lambda: ray.start(sys.executable, "-c", make).wait() == 0)
    with on(ray, "convert", sources, "-o", "s3://bucket/out", "--shard-size", "20KB", "-c", config) as run:
        ends_with(0, run)
    with running("copy", "s3://bucket/out", tmp_path / "back", "-c", config, prefix=ray.prefix) as run:
        ends_with(0, run)
    assert checksums(tmp_path / "back") == checksums(dataset)


UPLOAD = """
import sys
from pathlib import Path
from hdfs_native import Client, WriteOptions

client = Client(sys.argv[1])
for path in Path(sys.argv[2]).iterdir():
    with client.create(f"/in/{path.name}", WriteOptions()) as file:
        file.write(path.read_bytes())
"""

AWAIT_SPILLS = """
import sys, time
from hdfs_native import Client

client = Client(sys.argv[1])
client.mkdirs("/work", create_parent=True)
while sum(file.path.endswith(".done") for file in client.list_status("/work", True)) < 5:
    time.sleep(0.05)
"""


@pytest.fixture
def hdfs(ray, tmp_path):
    """The URL of an HDFS in the cluster's network."""
    if not shutil.which("java"):
        unavailable("the test HDFS needs Java")
    hdfs_script.jars()  # Nothing can be fetched from within that network.
    command = [*ray.prefix, sys.executable, hdfs_script.__file__, tmp_path / "hdfs"]
    with background(command, stdout=subprocess.PIPE, text=True) as server:
        url = server.stdout.readline().strip()
        assert url, "HDFS did not start"
        yield url


def is_in_a_task(node):
    with suppress(psutil.Error):
        return any("ray::_on_node" in child.cmdline()[:1] for child in psutil.Process(node.pid).children(True))


@pytest.mark.faults
def test_a_cluster_on_hdfs_that_loses_a_node_writes_the_bytes_of_a_local_run(ray, node, hdfs, tmp_path):
    """The source has a name, as its path would else be in every row. The manifest and the rejections do hold paths."""
    settings = {
        "model": SMOLVLM,
        "processor_arg": ["do_image_splitting=false"],
        "shard_size": "500KB",
    }
    sources = make_sources(tmp_path / "in", files=TASKS, rows=60)
    local = prepare({"path": sources, "name": "chats"}, tmp_path / "local", workers=1, **settings)
    config = tmp_path / "run.json"
    config.write_text(json.dumps({"sources": [{"path": f"{hdfs}/in/*.jsonl", "name": "chats"}], **settings}))
    assert ray.start(sys.executable, "-c", UPLOAD, hdfs, tmp_path / "in").wait() == 0
    spills = ray.start(sys.executable, "-c", AWAIT_SPILLS, hdfs)
    with on(ray, "prepare", "-c", config, "-o", f"{hdfs}/out", "--work-dir", f"{hdfs}/work") as run:
        reach(run, lambda: spills.poll() is not None and is_in_a_task(node))
        kill_tree(node)
        assert spills.returncode == 0
        ends_with(0, run, seconds=900)
    with running("copy", f"{hdfs}/out", tmp_path / "back", prefix=ray.prefix) as run:
        ends_with(0, run)
    remote = whole_manifest(files_in(tmp_path / "back"))
    assert len(shard_checksums(local)) > 4 and shard_checksums(remote) == shard_checksums(local)
    assert (remote["counts"], remote["splits"]) == (local["counts"], local["splits"])
    rejected = [[(line["id"], line["reason"]) for line in read_rejected(tmp_path / out)] for out in ("back", "local")]
    assert rejected[0] == rejected[1] and len(rejected[0]) == TASKS


@pytest.mark.faults
def test_a_function_for_map_travels_to_nodes_that_do_not_see_its_file(ray, sources, dataset, tmp_path):
    (own := tmp_path / "own").mkdir()
    code = "def shout(row):\n    return {**row, 'instruction': row['instruction'].upper()}\n"
    setup = f'mount -t tmpfs tmpfs {own} && printf %s "$0" > {own}/edit.py && exec "$@"'
    command = ("convert", sources, "-o", tmp_path / "out", "--map", f"{own}/edit.py:shout", "--ray", "auto")
    with running(*command, prefix=[*ray.prefix, "unshare", "--mount", "sh", "-c", setup, code]) as run:
        ends_with(0, run)
    assert not list(own.iterdir())
    questions = [[row["messages"][0]["content"][-1]["text"] for row in read_rows(out)] for out in (dataset, command[3])]
    assert questions[1] == [question.upper() for question in questions[0]]


@pytest.mark.faults
def test_a_node_that_does_not_see_the_output_is_named(ray, sources, tmp_path):
    (out := tmp_path / "out").mkdir()
    hiding = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs tmpfs {out} && exec "$@"', "sh"]
    with running("convert", sources, "-o", out, "--ray", "auto", prefix=[*ray.prefix, *hiding]) as run:
        assert "does not see" in ends_with(2, run)


TWO_RUNS = """
import os, sys, time
from pathlib import Path
import psutil
from vlmprep.engine.cluster import RayExecutor

def hang(path):
    Path(path).write_text(str(os.getpid()))
    time.sleep(3600)

def tasks(path):
    yield path
    while not (os.path.exists(path) and Path(path).read_text()):
        time.sleep(0.05)
    raise KeyboardInterrupt

for number, run in enumerate([RayExecutor("auto", 2, int), RayExecutor("auto", 2, int)]):
    try:
        list(run.map(hang, tasks(path := f"{sys.argv[1]}/{number}")))
    except KeyboardInterrupt:
        worker = psutil.Process(int(Path(path).read_text()))
        run.close()
        worker.wait(60)
        print("ended")
"""


@pytest.mark.faults
def test_two_runs_share_a_connection_and_each_ends_its_own_tasks(ray, tmp_path):
    command = [*ray.prefix, sys.executable, "-c", TWO_RUNS, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.count("ended")) == (0, 2), done.stderr
