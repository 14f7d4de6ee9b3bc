import io
import random
import subprocess
import sys
import tarfile
import uuid
import zipfile

import pytest

from tests.support.servers import SERVERS, new_store, web_server
from vlmprep.errors import StoreError, UsageError
from vlmprep.storage import Location
from vlmprep.storage.stamps import stamp_files


@pytest.fixture(params=["disk", "memory", *SERVERS])
def folder(request, tmp_path, monkeypatch):
    if request.param in ("hdfs", "s3"):
        return Location(new_store(request.param, monkeypatch).url)
    return Location(tmp_path / "folder" if request.param == "disk" else f"memory://{uuid.uuid4().hex}")


def test_files_are_written_replaced_moved_and_removed(folder):
    assert (folder.names(), (folder / "a").size()) == ([], None)
    (folder / "a").write(b"old")
    (folder / "a").write(b"newer")
    (folder / "deep/er/b").write(b"")
    (folder / "deeper").write(b"kept")
    assert ((folder / "a").read(), (folder / "deep/er/b").size(), folder.names()) == (
        b"newer",
        0,
        ["a", "deep", "deeper"],
    )
    (folder / "a").move_to(folder / "deep/er/b")
    assert ((folder / "deep/er/b").read(), (folder / "a").size()) == (b"newer", None)
    folder.remove_if_empty()
    (folder / "deep").remove()
    (folder / "never there").remove()
    assert folder.names() == ["deeper"]
    with pytest.raises(StoreError, match=r"cannot read .*/a: "):
        (folder / "a").read()


def test_a_large_file_reads_back_whole_in_ranges_and_past_its_end(folder):
    rng = random.Random(0)
    data = rng.randbytes(9 * 2**20 + 1)
    (folder / "big").write(data)
    assert (folder / "big").read() == data
    starts = sorted(rng.sample(range(len(data) - 5000), 40))
    sizes = [rng.randrange(1, 5000) for _ in starts]
    for start, size in zip(starts, sizes, strict=True):
        assert (folder / "big").read_range(start, size) == data[start : start + size]
    with (folder / "big").open() as file:
        file.seek(-3, 2)
        assert (file.read(100), file.read(100), file.tell()) == (data[-3:], b"", len(data))
    with pytest.raises(StoreError, match="cut short"):
        (folder / "big").read_range(len(data) - 1, 2)


@pytest.mark.parametrize("size", [10, 11 * 2**20])
def test_a_write_that_is_given_up_leaves_the_old_file(folder, size):
    (folder / "a").write(b"old")
    with pytest.raises(KeyboardInterrupt), (folder / "a").create() as sink:
        sink.write(bytes(size))
        raise KeyboardInterrupt
    del sink
    assert (folder.names(), (folder / "a").read()) == (["a"], b"old")


def test_signs_in_a_name_are_neither_a_pattern_nor_part_of_a_url(folder):
    (folder / "out1/a").write(b"another's")
    odd = folder / "out[1]"
    if folder.url.startswith("memory"):
        with pytest.raises(UsageError, match="pattern"):
            odd.remove()
    else:
        (odd / "a #1;é%20").write(b"ours")
        (odd / "a #1;é%20").move_to(odd / "b#2")
        assert (odd.names(), (odd / "b#2").read()) == (["b#2"], b"ours")
        odd.remove()
    assert (folder.names(), (folder / "out1/a").read()) == (["out1"], b"another's")


def test_a_file_that_changes_but_keeps_its_size_is_noticed(folder):
    (folder / "a").write(b"one")
    [stamp] = stamp_files([(folder / "a").url], {})
    assert stamp.is_unchanged({})
    (folder / "a").write(b"two")
    assert not stamp.is_unchanged({})


def test_a_folder_s_state_follows_its_names_and_nothing_else(folder):
    (folder / "config.json").write(b"{}")
    before = folder.state()
    (folder / "config.json").write(b"{ }")
    assert folder.state() == before
    (folder / "chat_template.jinja").write(b"")
    assert folder.state() not in (before, None)
    (folder / "chat_template.jinja").remove()
    assert folder.state() == before


def archive_of(kind, data):
    """An archive as reproducible builds make them: its one member, `a`, always has the same date."""
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(zipfile.ZipInfo("a"), data)
    else:
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            (member := tarfile.TarInfo("a")).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize("folder", ["disk", "memory", SERVERS[1]], indirect=True)
def test_a_member_of_an_archive_that_changes_but_keeps_its_size_is_noticed(folder, kind):
    (archive := folder / f"set.{kind}").write(archive_of(kind, b"one"))
    member = Location(f"{kind}://a::{archive.url}")
    before = member.state()
    assert member.state() == before
    archive.write(archive_of(kind, b"two"))
    assert member.state() not in (before, None)
    assert Location(f"{kind}://b::{archive.url}").state() is None


@pytest.mark.slow
def test_a_server_that_reports_no_version_is_not_trusted_by_size():
    with web_server(files := {"a": b"one"}) as server:
        file = Location(f"{server.url}/a")
        before = file.state()
        assert file.state() == before
        files["a"] = b"two"
        assert file.state() not in (before, None)


@pytest.mark.slow
def test_a_mistyped_bucket_is_not_created(monkeypatch):
    store = new_store("s3", monkeypatch)
    with pytest.raises(StoreError, match="bucket does not exist"):
        (Location("s3://bukcet/out") / "a").write(b"x")
    assert [bucket["Name"] for bucket in store.client.list_buckets()["Buckets"]] == ["bucket"]


@pytest.mark.slow
def test_a_folder_made_in_the_s3_console_is_empty(monkeypatch):
    store = new_store("s3", monkeypatch)
    store.put("out/", b"")
    assert Location(f"{store.url}/out").names() == []


def test_a_local_folder_needs_no_fsspec(tmp_path):
    code = (
        "import sys; from vlmprep.storage import Location; f = Location(sys.argv[1]); (f / 'a').write(b''); f.names()"
    )
    code += "; assert not {'fsspec', 'asyncio'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
