"""Every command against a real HDFS, an S3 server and a web server."""

import gzip
import io
import json
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scripts.hdfs import free_ports, write_site
from tests.support.cli import read_rows, vlmprep
from tests.support.models import SMOLVLM
from tests.support.runs import checksums, ends_with, files_in, make_sources, running
from tests.support.servers import S3_KEYS, S3Store, new_s3, new_store, s3_proxy, shared_hdfs, shared_s3, web_server
from vlmprep import VlmprepError, convert, pack, prepare, tokenize

pytestmark = pytest.mark.slow

SMALL = {"model": SMOLVLM, "processor_arg": ["do_image_splitting=false"], "workers": 1}


def upload(store, folder, name):
    for path, data in files_in(folder).items():
        store.put(f"{name}/{path}", data)
    return f"{store.url}/{name}"


def rows_of(files):
    parts = [files[name] for name in sorted(files) if name.endswith(".parquet")]
    return [row for part in parts for row in pq.read_table(io.BytesIO(part)).to_pylist()]


def test_prepare_writes_the_same_bytes_to_a_store_and_they_read_back(store, sources, tmp_path):
    import torch

    from vlmprep import Collator

    url, local = f"{store.url}/out", tmp_path / "out"
    for out in (local, url):
        prepare(sources, out, max_length=1024, shard_size="30KB", work_dir=tmp_path / "work", **SMALL)
    assert checksums(store.files("out")) == checksums(local)
    assert not list((tmp_path / "work").iterdir())
    vlmprep("inspect", url, "--verify")
    rows = read_rows(local)[:1]
    here, there = Collator(local)(rows), Collator(url)(rows)
    assert torch.equal(here["input_ids"], there["input_ids"])


def test_workers_read_sources_and_media_from_a_store_and_spill_to_it(store, sources, dataset, tmp_path):
    remote = upload(store, tmp_path / "in", "in") + "/*.jsonl"
    command = ("convert", remote, "-o", f"{store.url}/out", "--work-dir", f"{store.url}/work", "--workers", 2)
    vlmprep(*command)
    content = [(row["messages"], row["images"]) for row in rows_of(store.files("out"))]
    assert content == [(row["messages"], row["images"]) for row in read_rows(dataset)]
    assert not store.files("work")
    assert "up to date" in vlmprep(*command).stderr
    store.put("in/0.png", changed := (tmp_path / "in/1.png").read_bytes())
    convert(remote, f"{store.url}/out", workers=1)
    assert rows_of(store.files("out"))[0]["images"][0]["bytes"] == changed


def test_pack_reads_from_a_store(store, sources, tmp_path):
    tokenize(sources, tmp_path / "tokens", **SMALL)
    pack(tmp_path / "tokens", tmp_path / "near", workers=1)
    pack(upload(store, tmp_path / "tokens", "tokens"), tmp_path / "far", workers=1)
    assert read_rows(tmp_path / "far") == read_rows(tmp_path / "near")


def test_linked_media_on_a_store_are_collated_in_forked_loaders(store, tmp_path, monkeypatch):
    import torch

    from vlmprep import Collator

    monkeypatch.setenv("VLMPREP_STORE_TIMEOUT", "600")  # So that no retry hides a read that hangs.
    make_sources(tmp_path / "in", files=1, rows=10)
    remote = upload(store, tmp_path / "in", "in") + "/000.jsonl"
    tokenize(remote, tmp_path / "linked", media="link", **SMALL)
    tokenize(remote, tmp_path / "embedded", **SMALL)
    rows, collator = read_rows(tmp_path / "linked")[:1], Collator(tmp_path / "linked")
    assert rows[0]["images"] == [{"bytes": None, "path": f"{store.url}/in/0.png"}]
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 30}
    [batch] = torch.utils.data.DataLoader(rows, collate_fn=collator, **options)
    assert torch.allclose(batch["pixel_values"], collator(read_rows(tmp_path / "embedded")[:1])["pixel_values"])


def test_copy_goes_from_disk_to_hdfs_to_s3_and_back(dataset, tmp_path, monkeypatch):
    hdfs, s3 = new_store("hdfs", monkeypatch), new_store("s3", monkeypatch)
    vlmprep("copy", dataset, f"{hdfs.url}/a")
    vlmprep("copy", f"{hdfs.url}/a", f"{s3.url}/b")
    summary = json.loads(vlmprep("copy", f"{s3.url}/b", tmp_path / "back", "--json").stdout)
    expected = checksums(dataset)
    assert checksums(hdfs.files("a")) == checksums(s3.files("b")) == checksums(tmp_path / "back") == expected
    assert (summary["files"], summary["skipped"]) == (len(expected) - 1, 0)


def test_hdfs_dir_follows_the_local_dataset_as_its_sources_change(store, sources, tmp_path):
    settings = {"hdfs_dir": f"{store.url}/out", "shard_size": "20KB", "workers": 1}
    convert(sources, tmp_path / "out", **settings)
    assert checksums(store.files("out")) == checksums(tmp_path / "out")
    for name in ("001.jsonl", "002.jsonl"):
        (tmp_path / "in" / name).unlink()
    assert convert(sources, tmp_path / "out", **settings)["counts"]["written"] == 40
    assert checksums(store.files("out")) == checksums(tmp_path / "out")


def test_geometry3k_is_copied_to_hdfs_dir(store, real_data, tmp_path):
    source = real_data / "geometry3k"
    vlmprep("prepare-geometry3k", "--source", source, "--local_dir", tmp_path, "--hdfs_dir", f"{store.url}/data")
    names = ("visual/train.parquet", "visual/test.parquet")
    assert store.files("data") == {name: (tmp_path / name).read_bytes() for name in names}


def test_a_foreign_folder_or_file_on_a_store_is_never_written_to(store, dataset):
    store.put("theirs/notes.txt", b"mine")
    for url in (f"{store.url}/theirs", f"{store.url}/theirs/notes.txt"):
        assert "never written to" in vlmprep("copy", dataset, url, "--overwrite", status=2).stderr
    assert store.files("theirs") == {"notes.txt": b"mine"}


def test_a_run_that_rejects_too_much_can_be_run_again_on_a_store(store, sources, tmp_path):
    settings = {"out": f"{store.url}/out", "workers": 1, "work_dir": tmp_path / "work"}
    with pytest.raises(VlmprepError, match="max-rejected"):
        convert(sources, max_rejected=0, **settings)
    assert store.files("out")["rejected.jsonl"].count(b"\n") == 4
    assert convert(sources, **settings)["counts"]["written"] == 80


def test_a_name_service_from_hadoop_s_configuration_fails_over(dataset, tmp_path, monkeypatch):
    store = new_store("hdfs", monkeypatch)
    write_site(tmp_path / "core-site.xml", {"fs.defaultFS": "hdfs://lake"})
    write_site(
        tmp_path / "hdfs-site.xml",
        {
            "dfs.nameservices": "lake",
            "dfs.ha.namenodes.lake": "down,up",
            "dfs.namenode.rpc-address.lake.down": f"127.0.0.1:{free_ports(1)[0]}",
            "dfs.namenode.rpc-address.lake.up": shared_hdfs().address,
        },
    )
    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))
    vlmprep("copy", dataset, f"hdfs://lake{store.path}/named")
    vlmprep("copy", dataset, f"hdfs://{store.path}/default")
    assert checksums(store.files("named")) == checksums(store.files("default")) == checksums(dataset)


def test_a_folder_of_another_hdfs_user_is_refused_and_the_local_output_stays(sources, tmp_path, monkeypatch):
    store = new_store("hdfs", monkeypatch)
    monkeypatch.setenv("HADOOP_USER_NAME", "guest")
    done = vlmprep("convert", sources, "-o", tmp_path / "out", "--workers", 1, "--hdfs-dir", store.url, status=1)
    assert "Permission denied: user=guest" in done.stderr
    assert "org.apache" not in done.stderr
    assert len(read_rows(tmp_path / "out")) == 80


def test_storage_options_reach_workers_and_no_file_or_message(sources, tmp_path, monkeypatch):
    store = new_store("s3", monkeypatch)
    remote = upload(store, tmp_path / "in", "in") + "/*.jsonl"
    for name in S3_KEYS:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_ports(1)[0]}")
    options = {"key": "AKIAFROMTHEYAML", "secret": "hush-hush", "endpoint_url": shared_s3().endpoint}
    (config := tmp_path / "stores.yaml").write_text(json.dumps({"storage_options": {"s3": options}}))
    runs = [
        vlmprep("convert", remote, "-o", f"{store.url}/out", "-c", config, "--workers", 2, "--json"),
        vlmprep("copy", f"{store.url}/out", tmp_path / "back", "-c", config, "--json"),
    ]
    files = store.files("out")
    texts = [
        *files.values(),
        gzip.decompress(files[".vlmprep-inputs"]),
        *((r.stdout + r.stderr).encode() for r in runs),
    ]
    assert not any(secret in text for text in texts for secret in (b"AKIAFROMTHEYAML", b"hush-hush"))
    assert len(read_rows(tmp_path / "back")) == 80


def chats_that_end_badly(name):
    """Return a source file whose last row has an unknown role. That row's error keeps the file's reader alive."""
    roles = ["user"] * 39 + ["wizard"]
    rows = [{"messages": [{"role": role, "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]} for role in roles]
    if name.endswith(".jsonl"):
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("kind", ["http", "s3", "hdfs"])
def test_the_process_ends_after_a_remote_source_whose_last_row_is_rejected(kind, name, tmp_path, monkeypatch):
    with ExitStack() as stack:
        if kind == "http":
            store = stack.enter_context(web_server({name: chats_that_end_badly(name)}))
        else:
            (store := new_store(kind, monkeypatch)).put(name, chats_that_end_badly(name))
        run = stack.enter_context(running("convert", f"{store.url}/{name}", "-o", tmp_path / "out"))
        assert "39 written, 1 rejected" in ends_with(0, run, 60)


def test_a_zip_member_that_changes_but_keeps_its_size_is_read_again(tmp_path):
    for answer in ("one", "two"):
        with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
            archive.writestr(zipfile.ZipInfo("a.jsonl"), json.dumps({"question": "Which?", "answer": answer}))
        convert(f"zip://a.jsonl::{tmp_path}/set.zip", tmp_path / "out", workers=1)
        assert read_rows(tmp_path / "out")[0]["messages"][1]["content"][0]["text"] == answer


def test_two_threads_each_reach_their_own_server_by_either_name_of_s3(tmp_path, monkeypatch):
    """Both use the same paths, and neither server takes a first upload until the other has one too."""
    both_write = threading.Barrier(2)

    def run(server, protocol, rows):
        def meet(method, *_):
            if method == "PUT":
                proxy.meddle = lambda *_: None
                both_write.wait(120)

        with s3_proxy(server) as proxy:
            proxy.meddle = meet
            options = {"s3": {"endpoint_url": proxy.endpoint}}
            url, work = f"{protocol}://bucket/{stores[0].path}", tmp_path / f"work{rows}"
            convert(f"{url}/in/*.jsonl", f"{url}/out", workers=1, work_dir=work, storage_options=options)

    with new_s3() as other, ThreadPoolExecutor() as threads:
        servers, sizes = (shared_s3(), other), (20, 25)
        stores = [S3Store(server, monkeypatch, f"http://127.0.0.1:{free_ports(1)[0]}") for server in servers]
        for store, rows in zip(stores, sizes, strict=True):
            store.path = stores[0].path
            make_sources(tmp_path / f"in{rows}", files=2, rows=rows, seed=rows)
            upload(store, tmp_path / f"in{rows}", "in")
            convert(f"{tmp_path}/in{rows}/*.jsonl", tmp_path / f"out{rows}", workers=1)
        list(threads.map(run, servers, ("s3", "s3a"), sizes))
        for store, rows in zip(stores, sizes, strict=True):
            content = [(row["messages"], row["images"]) for row in rows_of(store.files("out"))]
            assert content == [(row["messages"], row["images"]) for row in read_rows(tmp_path / f"out{rows}")]
