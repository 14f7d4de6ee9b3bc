import random
import subprocess
import sys
import uuid

import pytest

from tests.support.servers import new_store
from vlmprep.errors import StoreError, UsageError
from vlmprep.storage import Folder
from vlmprep.storage.stamps import stamp_files


@pytest.fixture(params=["disk", "memory", "hdfs", "s3"])
def folder(request, tmp_path, monkeypatch):
    if request.param in ("hdfs", "s3"):
        return Folder(new_store(request.param, monkeypatch).url)
    return Folder(tmp_path / "folder" if request.param == "disk" else f"memory://{uuid.uuid4().hex}")


def test_files_are_written_replaced_moved_and_removed(folder):
    assert (folder.names(), folder.size("a")) == ([], None)
    folder.write("a", b"old")
    folder.write("a", b"newer")
    folder.write("deep/er/b", b"")
    folder.write("deeper", b"kept")
    assert (folder.read("a"), folder.size("deep/er/b"), folder.names()) == (b"newer", 0, ["a", "deep", "deeper"])
    folder.move("a", "deep/er/b")
    assert (folder.read("deep/er/b"), folder.size("a")) == (b"newer", None)
    folder.prune()
    folder.remove("deep")
    folder.remove("never there")
    assert folder.names() == ["deeper"]
    with pytest.raises(StoreError, match=r"cannot read .*/a: "):
        folder.read("a")


def test_a_large_file_reads_back_whole_in_ranges_and_past_its_end(folder):
    rng = random.Random(0)
    data = rng.randbytes(9 * 2**20 + 1)
    folder.write("big", data)
    assert folder.read("big") == data
    starts = sorted(rng.sample(range(len(data) - 5000), 40))
    sizes = [rng.randrange(1, 5000) for _ in starts]
    assert folder.read_ranges("big", starts, sizes) == [data[a : a + n] for a, n in zip(starts, sizes, strict=True)]
    with folder.open("big") as file:
        file.seek(-3, 2)
        assert (file.read(100), file.read(100), file.tell()) == (data[-3:], b"", len(data))
    with pytest.raises(StoreError, match="cut short"):
        folder.read_ranges("big", [len(data) - 1], [2])


@pytest.mark.parametrize("size", [10, 11 * 2**20])
def test_a_write_that_is_given_up_leaves_the_old_file(folder, size):
    folder.write("a", b"old")
    with pytest.raises(KeyboardInterrupt), folder.create("a") as sink:
        sink.write(bytes(size))
        raise KeyboardInterrupt
    del sink
    assert (folder.names(), folder.read("a")) == (["a"], b"old")


def test_signs_in_a_name_are_neither_a_pattern_nor_part_of_a_url(folder):
    folder.write("out1/a", b"another's")
    odd = folder.child("out[1]")
    if folder.url.startswith("memory"):
        with pytest.raises(UsageError, match="pattern"):
            odd.remove()
    else:
        odd.write("a #1;é%20", b"ours")
        odd.move("a #1;é%20", "b#2")
        assert (odd.names(), odd.read("b#2")) == (["b#2"], b"ours")
        odd.remove()
    assert (folder.names(), folder.read("out1/a")) == (["out1"], b"another's")


def test_a_file_that_changes_but_keeps_its_size_is_noticed(folder):
    folder.write("a", b"one")
    [stamp] = stamp_files([folder.child("a").url])
    assert stamp.holds()
    folder.write("a", b"two")
    assert not stamp.holds()


def test_a_mistyped_bucket_is_not_created(monkeypatch):
    store = new_store("s3", monkeypatch)
    with pytest.raises(StoreError, match="bucket does not exist"):
        Folder("s3://bukcet/out").write("a", b"x")
    assert [bucket["Name"] for bucket in store.client.list_buckets()["Buckets"]] == ["bucket"]


def test_a_folder_made_in_the_s3_console_is_empty(monkeypatch):
    store = new_store("s3", monkeypatch)
    store.put("out/", b"")
    assert Folder(f"{store.url}/out").names() == []


def test_a_local_folder_needs_no_fsspec(tmp_path):
    code = "import sys; from vlmprep.storage import Folder; f = Folder(sys.argv[1]); f.write('a', b''); f.names()"
    code += "; assert not {'fsspec', 'asyncio'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
