import shutil
from collections import Counter

import pytest

from tests.support.runs import checksums, files_in, whole_manifest
from vlmprep import convert
from vlmprep.dataset.copy import copy_dataset, copy_files
from vlmprep.engine.progress import Reporter
from vlmprep.errors import DataError, StoreError, UsageError
from vlmprep.storage import Location

PART = "train/part-00001.parquet"
DENIED = (403, "<Code>AccessDenied</Code><Message>Access Denied</Message>")


def copy(dataset, destination, overwrite=False):
    return copy_dataset(Location(dataset), Location(destination), overwrite=overwrite, reporter=Reporter())


def flipped(data):
    return data[:100] + bytes([data[100] ^ 1]) + data[101:]


def corrupting(times, name=PART):
    uploads = []

    def meddle(method, path, body):
        if method == "PUT" and name in path and body:
            uploads.append(path)
            return flipped(body) if len(uploads) <= times else None

    return meddle


def test_a_second_copy_mends_what_is_wrong_and_leaves_the_rest(dataset, tmp_path):
    out = tmp_path / "copy"
    total = copy(dataset, out).files
    assert copy(dataset, out).files == 0
    (out / PART).write_bytes(flipped((out / PART).read_bytes()))
    (out / "README.md").unlink()
    untouched = (out / "train/part-00000.parquet").stat().st_ino
    again = copy(dataset, out)
    assert (again.files, again.skipped) == (2, total - 2)
    assert checksums(out) == checksums(dataset)
    assert (out / "train/part-00000.parquet").stat().st_ino == untouched


def test_another_dataset_is_replaced_only_with_overwrite(dataset, sources, tmp_path):
    convert(sources, tmp_path / "other", shard_size="5KB", val_size=5, workers=1)
    before = files_in(tmp_path / "other")
    with pytest.raises(UsageError, match="--overwrite"):
        copy(dataset, tmp_path / "other")
    assert files_in(tmp_path / "other") == before
    copy(dataset, tmp_path / "other", overwrite=True)
    assert checksums(tmp_path / "other") == checksums(dataset)
    assert not (tmp_path / "other/validation").exists()


@pytest.mark.parametrize("inside", ["", "backup"])
def test_a_dataset_is_not_copied_into_itself(dataset, inside):
    with pytest.raises(UsageError, match="inside"):
        copy(dataset, dataset / inside)


@pytest.mark.parametrize("damage", [flipped, lambda data: data[:-1], None])
def test_a_damaged_source_is_named_and_the_older_copy_stays(dataset, sources, tmp_path, damage):
    convert(sources, tmp_path / "older", workers=1)
    shutil.copytree(tmp_path / "older", tmp_path / "copy")
    part = dataset / PART
    part.write_bytes(damage(part.read_bytes())) if damage else part.unlink()
    with pytest.raises(DataError, match=f"dataset/{PART}"):
        copy(dataset, tmp_path / "copy", overwrite=True)
    assert whole_manifest(files_in(tmp_path / "copy")) == whole_manifest(files_in(tmp_path / "older"))


@pytest.mark.slow
def test_an_upload_that_is_corrupted_once_is_sent_again(dataset, proxied):
    proxied.proxy.meddle = corrupting(times=1)
    copy(dataset, f"{proxied.url}/out")
    assert checksums(proxied.files("out")) == checksums(dataset)


@pytest.mark.slow
def test_corrupted_uploads_leave_no_manifest_and_the_next_copy_carries_on(dataset, proxied, monkeypatch):
    monkeypatch.setenv("VLMPREP_STORE_TIMEOUT", "6")
    proxied.proxy.meddle = corrupting(times=99)
    with pytest.raises(StoreError, match=f"{PART} came back damaged"):
        copy(dataset, f"{proxied.url}/out")
    left = proxied.files("out")
    assert "manifest.json" not in left
    proxied.proxy.meddle = corrupting(times=0)
    assert copy(dataset, f"{proxied.url}/out").skipped == sum("/staged/" in name for name in left) > 0
    assert checksums(proxied.files("out")) == checksums(dataset)


@pytest.mark.slow
def test_a_build_whose_upload_is_corrupted_never_gets_a_manifest_over_it(sources, proxied, tmp_path):
    proxied.proxy.meddle = corrupting(times=1, name="part-00000.parquet")
    convert(sources, f"{proxied.url}/out", workers=1, work_dir=tmp_path / "work")
    assert whole_manifest(proxied.files("out"))


@pytest.mark.slow
def test_a_server_that_asks_to_slow_down_is_waited_for(dataset, proxied):
    seen = Counter()

    def meddle(method, path, _):
        seen[method, path] += 1
        return (503, "<Code>SlowDown</Code>") if PART in path and seen[method, path] == 1 else None

    proxied.proxy.meddle = meddle
    copy(dataset, f"{proxied.url}/out")
    assert checksums(proxied.files("out")) == checksums(dataset)


@pytest.mark.slow
def test_the_manifest_is_written_last(dataset, proxied):
    written = []
    proxied.proxy.meddle = lambda method, path, _: written.append(path) if method == "PUT" else None
    copy(dataset, f"{proxied.url}/out")
    assert [path for path in written if ".vlmprep-work" not in path][-1].endswith("/out/manifest.json")


@pytest.mark.slow
def test_a_read_only_bucket_is_named(dataset, proxied):
    proxied.proxy.meddle = lambda method, *_: None if method in ("GET", "HEAD") else DENIED
    with pytest.raises(StoreError, match=r"cannot write s3://bucket/.*Access Denied"):
        copy(dataset, f"{proxied.url}/out")


@pytest.mark.slow
def test_a_plain_file_is_not_replaced_by_a_corrupted_one(dataset, proxied, monkeypatch):
    monkeypatch.setenv("VLMPREP_STORE_TIMEOUT", "6")
    proxied.put("out/README.md", b"older")
    proxied.proxy.meddle = corrupting(times=99, name="README")
    with pytest.raises(StoreError, match="came back damaged"):
        copy_files(Location(dataset), ["README.md"], Location(f"{proxied.url}/out"), Reporter())
    assert proxied.files("out") == {"README.md": b"older"}


@pytest.mark.parametrize("journal", ['{"stale": [', '{"manifest": {}, "stale": ["../in"], "moved": []}'])
def test_a_damaged_journal_is_named_and_nothing_is_removed(dataset, tmp_path, journal):
    copy(dataset, tmp_path / "copy")
    (tmp_path / "copy/.vlmprep-work").mkdir()
    (tmp_path / "copy/.vlmprep-work/commit.json").write_text(journal)
    before = files_in(tmp_path)
    with pytest.raises(StoreError, match=r"commit\.json is damaged"):
        copy(dataset, tmp_path / "copy")
    assert files_in(tmp_path) == before
