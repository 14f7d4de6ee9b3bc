"""Servers that die or freeze, and disks that fill. Each ends in recovery, or in exit 1 with the cause."""

import os
import re
import signal
from contextlib import suppress

import pytest

from tests.support.cli import vlmprep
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
from tests.support.servers import HdfsStore, S3Store, new_hdfs, new_s3, small_disk
from vlmprep import convert

pytestmark = pytest.mark.faults

MINUTE = 60  # What the docs promise, with the default timeout.


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Some 150 MB: a command that lacks its `-o`, and what it writes."""
    root = tmp_path_factory.mktemp("large")
    sources = make_sources(root / "in", files=10, rows=100, side=500)
    convert(sources, root / "out", shard_size="40MB", workers=1)
    return ("convert", sources, "--shard-size", "40MB", "--workers", 2), root / "out"


@pytest.fixture
def cluster():
    with new_hdfs() as cluster:
        yield cluster


def writing(store):
    with suppress(FileNotFoundError):
        return any(True for _ in store.client.list_status(f"{store.path}/out/.vlmprep-work/staged/train"))


def command_for(verb, large, store):
    return (
        ("copy", large[1], f"{store.url}/out")
        if verb == "copy"
        else (*large[0], "-o", f"{store.url}/out", "--work-dir", large[1].parent / "work")
    )


@pytest.mark.parametrize("verb", ["copy", "convert"])
@pytest.mark.parametrize("node", ["namenode", "datanode"])
def test_a_node_that_dies_in_a_write_fails_the_run_and_the_next_finishes_it(cluster, large, node, verb):
    command = command_for(verb, large, store := HdfsStore(cluster))
    with running(*command) as run:
        reach(run, lambda: writing(store))
        cluster.kill(node)
        error = ends_with(1, run, MINUTE).splitlines()[-1]
        assert re.match(rf"error: cannot \w+ {store.url}/out.*: \w", error)
    cluster.start(node)
    assert "manifest.json" not in [os.path.basename(s.path) for s in store.client.list_status(f"{store.path}/out")]
    messages = vlmprep(*command).stderr
    assert verb == "copy" or "10 of 10 tasks done" in messages
    assert checksums(store.files("out")) == checksums(large[1])


@pytest.mark.parametrize(("node", "verb"), [("namenode", "copy"), ("datanode", "copy"), ("datanode", "convert")])
def test_a_node_that_comes_back_in_time_costs_only_a_wait(cluster, large, node, verb, monkeypatch):
    monkeypatch.setenv("VLMPREP_STORE_TIMEOUT", "180")  # On a busy machine, Java takes over the usual 20 s to start.
    with running(*command_for(verb, large, store := HdfsStore(cluster))) as run:
        reach(run, lambda: writing(store))
        cluster.kill(node)
        cluster.start(node)
        ends_with(0, run)
    assert checksums(store.files("out")) == checksums(large[1])


def test_with_the_namenode_down_hdfs_dir_fails_and_the_local_output_stays(cluster, large, tmp_path):
    cluster.kill("namenode")
    with running(*large[0], "-o", tmp_path / "out", "--hdfs-dir", f"{cluster.url}/out") as run:
        reach(run, (tmp_path / "out/manifest.json").exists)
        assert "Connection refused" in ends_with(1, run, MINUTE)
    assert checksums(tmp_path / "out") == checksums(large[1])


@pytest.mark.parametrize(("node", "verb"), [("namenode", "convert"), ("datanode", "copy")])
def test_a_frozen_node_is_given_up_within_a_minute(cluster, large, node, verb):
    command = command_for(verb, large, store := HdfsStore(cluster))
    with running(*command) as run:
        reach(run, lambda: writing(store))
        cluster.nodes[node].send_signal(signal.SIGSTOP)
        assert "does not answer" in ends_with(1, run, MINUTE)
    cluster.nodes[node].send_signal(signal.SIGCONT)
    vlmprep(*command)
    assert checksums(store.files("out")) == checksums(large[1])


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "dead"])
def test_a_frozen_or_dead_s3_server_is_given_up_within_a_minute(large, monkeypatch, fault):
    with new_s3() as server:
        command = command_for("copy", large, store := S3Store(server, monkeypatch))
        with running(*command) as run:
            reach(run, lambda: store.client.list_multipart_uploads(Bucket="bucket").get("Uploads"))
            server.send_signal(fault)
            error = ends_with(1, run, MINUTE).splitlines()[-1]
            assert re.match(rf"error: cannot \w+ {store.url}/out.*: \w", error)
        if fault == signal.SIGSTOP:
            server.send_signal(signal.SIGCONT)
            assert "manifest.json" not in store.files("out")
            vlmprep(*command)
            assert checksums(store.files("out")) == checksums(large[1])


@pytest.mark.parametrize("room", [60, 220], ids=["first pass", "second pass"])
def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(large, tmp_path, room):
    with small_disk(tmp_path / "disk", "size=400m") as disk:
        with open(disk / "ballast", "wb") as ballast:
            os.posix_fallocate(ballast.fileno(), 0, (400 - room) * 2**20)
        assert "No space left on device" in vlmprep(*large[0], "-o", disk / "out", status=1).stderr
        assert whole_manifest(files_in(disk / "out")) is None
        finished = sum(marker.parent.name == "spills" for marker in done_markers(disk / "out"))
        (disk / "ballast").unlink()
        assert f"resuming, with {finished} of 10 tasks" in vlmprep(*large[0], "-o", disk / "out").stderr
        assert checksums(disk / "out") == checksums(large[1])


def test_a_full_disk_leaves_the_dataset_that_was_to_be_replaced(large, dataset, tmp_path):
    with small_disk(tmp_path / "disk", "size=50m") as disk:
        vlmprep("copy", dataset, disk / "out")
        assert "No space left" in vlmprep("copy", large[1], disk / "out", "--overwrite", status=1).stderr
        assert whole_manifest(files_in(disk / "out")) == whole_manifest(files_in(dataset))


def test_a_read_only_disk_is_named(large, tmp_path):
    with small_disk(tmp_path / "disk", "ro") as disk:
        for command in ((*large[0], "-o"), ("copy", large[1])):
            assert f"{disk}/out: Read-only file system" in vlmprep(*command, disk / "out", status=1).stderr
