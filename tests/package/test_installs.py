"""All that the README offers with no extra, after a plain install into a new environment: `make test-package`."""

import json
import os
import re
import shutil
import tarfile
import zipfile
from functools import partial

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.package.environments import ROOT, borrow_torch, clone_into, make_environment, pip, run
from tests.support.cli import read_manifest_json, read_rows, write_jsonl
from tests.support.hub import serve_hub
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.servers import web_server

pytestmark = pytest.mark.package

README = (ROOT / "README.md").read_text()
ROWS = [{"question": f"What follows {number}?", "answer": f"{number + 1} does."} for number in range(100)]
SWIFT = re.search(r"ms-swift==[\d.]+", (ROOT / "scripts/install_trainers.sh").read_text())[0]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The `bin` folder of the environment that these tests share. It goes when they end."""
    folder = tmp_path_factory.mktemp("plain")
    try:
        borrow_torch(programs := make_environment(folder / "env"))
        pip(programs, "install", "--no-compile", f"git+{clone_into(folder).as_uri()}", cwd=folder)
        shutil.rmtree(folder / "clone")
        yield programs
    finally:
        shutil.rmtree(folder / "env", ignore_errors=True)


@pytest.fixture
def vlmprep(programs, tmp_path):
    return partial(run, programs / "vlmprep", cwd=tmp_path)


def test_the_demo_is_prepared_shown_and_collated(programs, vlmprep, tmp_path):
    summary = vlmprep("prepare", "demo", "-o", "out", "-m", SMOLVLM)
    assert "360 written" in summary
    assert "warning" not in summary
    vlmprep("inspect", "out", "--html", "report.html", "--verify")
    assert "data:image/" in (tmp_path / "report.html").read_text()
    code = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
    assert "pixel_values" in run(programs / "python", "-c", f"{code}print(list(batch))", cwd=tmp_path)
    assert "[hdfs]" in vlmprep("copy", "out", "hdfs://127.0.0.1:9/x", status=1)


def test_each_kind_of_source_is_read(vlmprep, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    lines = write_jsonl(folder / "a.jsonl", ROWS).read_bytes()
    (tmp_path / "a.json").write_text(json.dumps(ROWS))
    table = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
    (tmp_path / "a.csv").write_text("".join(",".join(cells) + "\n" for cells in table))
    book = openpyxl.Workbook()
    for cells in table:
        book.active.append(cells)
    book.save(tmp_path / "a.xlsx")
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for number, row in enumerate(ROWS):
            archive.add(write_jsonl(tmp_path / "row", [row]), f"{number}.json")
    with web_server({"a.jsonl": lines}) as web, serve_hub({"me/set": {"main": {"train.jsonl": lines}}}) as hub:
        sources = ["a.json", "a.csv", "a.xlsx", "a.parquet", "a.tar", "folder", f"{web.url}/a.jsonl", "me/set"]
        vlmprep("convert", *sources, "-o", "out", HF_ENDPOINT=hub, HF_HOME=str(tmp_path / "hub"), HF_HUB_OFFLINE="0")
    answers = [row["messages"][1]["content"][0]["text"] for row in read_rows(tmp_path / "out")]
    assert sorted(answers) == sorted(row["answer"] for row in ROWS * len(sources))


def test_each_target_is_written(vlmprep, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ROWS)
    for target in ("trl", "verl-sft", "verl-rl", "webdataset"):
        vlmprep("convert", "a.jsonl", "-o", target, "--target", target)
        assert read_manifest_json(tmp_path / target)["counts"]["written"] == len(ROWS)
    vlmprep("prepare", "a.jsonl", "-o", "llamafactory", "--target", "llamafactory", "-m", SMOLLM)
    assert read_manifest_json(tmp_path / "llamafactory")["counts"]["written"] == len(ROWS)


def test_the_makefile_builds_and_copies_once(programs, tmp_path):
    write_jsonl(tmp_path / "chats.jsonl", ROWS)
    (tmp_path / "Makefile").write_text(re.search(r"```make\n(.*?)```", README, re.DOTALL)[1])
    make = partial(run, "make", "HDFS=copy", cwd=tmp_path, PATH=f"{programs}:{os.environ['PATH']}", LC_ALL="C")
    make()
    assert read_manifest_json(tmp_path / "copy")["counts"]["written"] == len(ROWS)
    assert "is up to date" in make()


def test_a_wheel_holds_every_file_of_the_package(programs, tmp_path):
    pip(programs, "wheel", "--no-deps", clone_into(tmp_path), cwd=tmp_path)
    [wheel] = tmp_path.glob("vlmprep-*.whl")
    committed = run("git", "ls-files", "vlmprep", cwd=tmp_path / "clone").split()
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in committed if not name.endswith((".c", ".h"))} <= set(archive.namelist())
    pip(programs, "install", "--no-deps", "--force-reinstall", wheel, cwd=tmp_path)
    run(programs / "python", "-c", "import vlmprep.encoding.tokens._bpe", cwd=tmp_path)
    assert "360 written" in run(programs / "vlmprep", "prepare", "demo", "-o", "out", "-m", SMOLVLM, cwd=tmp_path)


def test_pip_resolves_vlmprep_beside_ms_swift(tmp_path):
    borrow_torch(programs := make_environment(tmp_path / "env"))
    pip(programs, "install", "--dry-run", "--report", "report.json", SWIFT, clone_into(tmp_path), cwd=tmp_path)
    chosen = {
        each["metadata"]["name"].replace("_", "-")
        for each in json.loads((tmp_path / "report.json").read_text())["install"]
    }
    assert {"vlmprep", "ms-swift", "transformers", "datasets"} <= chosen
