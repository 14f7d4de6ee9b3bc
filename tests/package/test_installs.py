"""Installs into new environments, which takes minutes and several gigabytes: `make test-package`."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.cli import read_manifest_json, read_rows, write_jsonl
from tests.support.hub import serve_hub
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.servers import web_server

pytestmark = pytest.mark.package

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# What the product's own dependencies are needed for. The rest of the suite needs trainers or a browser.
CORE_TESTS = "run config cli media sources packing collate model encoding/test_tokenizers.py storage engine dataset"
README = (ROOT / "README.md").read_text()
ROWS = [{"question": f"What follows {number}?", "answer": f"{number + 1} does."} for number in range(100)]


def run(*command, cwd, status=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


@contextmanager
def environment_in(folder):
    """Yields the `bin` folder of a new environment. Beside it is `clone`, which has what is committed."""
    run("git", "clone", ROOT, "clone", cwd=folder)
    try:
        run(sys.executable, "-m", "venv", "env", cwd=folder)
        yield folder / "env/bin"
    finally:
        shutil.rmtree(folder / "env", ignore_errors=True)


@pytest.fixture
def programs(tmp_path):
    with environment_in(tmp_path) as programs:
        yield programs


class TestPlainInstall:
    """All that the README offers with no extra. The tests share one environment, which goes when they end."""

    @pytest.fixture(scope="class")
    @classmethod
    def programs(cls, tmp_path_factory):
        with environment_in(folder := tmp_path_factory.mktemp("plain")) as programs:
            run(programs / "pip", "install", "--no-compile", f"git+{(folder / 'clone').as_uri()}", cwd=folder)
            shutil.rmtree(folder / "clone")
            yield programs

    @pytest.fixture
    def vlmprep(self, programs, tmp_path):
        return partial(run, programs / "vlmprep", cwd=tmp_path)

    def test_the_demo_is_prepared_shown_and_collated(self, programs, vlmprep, tmp_path):
        summary = vlmprep("prepare", "demo", "-o", "out", "-m", SMOLVLM)
        assert "360 written" in summary
        assert "warning" not in summary
        vlmprep("inspect", "out", "--html", "report.html", "--verify")
        assert "data:image/" in (tmp_path / "report.html").read_text()
        code = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
        assert "pixel_values" in run(programs / "python", "-c", f"{code}print(list(batch))", cwd=tmp_path)
        assert "[hdfs]" in vlmprep("copy", "out", "hdfs://127.0.0.1:9/x", status=1)

    def test_each_kind_of_source_is_read(self, vlmprep, tmp_path):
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
            vlmprep(
                "convert", *sources, "-o", "out", HF_ENDPOINT=hub, HF_HOME=str(tmp_path / "hub"), HF_HUB_OFFLINE="0"
            )
        answers = [row["messages"][1]["content"][0]["text"] for row in read_rows(tmp_path / "out")]
        assert sorted(answers) == sorted(row["answer"] for row in ROWS * len(sources))

    def test_each_target_is_written(self, vlmprep, tmp_path):
        write_jsonl(tmp_path / "a.jsonl", ROWS)
        for target in ("trl", "verl-sft", "verl-rl", "webdataset"):
            vlmprep("convert", "a.jsonl", "-o", target, "--target", target)
            assert read_manifest_json(tmp_path / target)["counts"]["written"] == len(ROWS)
        vlmprep("prepare", "a.jsonl", "-o", "llamafactory", "--target", "llamafactory", "-m", SMOLLM)
        assert read_manifest_json(tmp_path / "llamafactory")["counts"]["written"] == len(ROWS)

    def test_the_makefile_builds_and_copies_once(self, programs, tmp_path):
        write_jsonl(tmp_path / "chats.jsonl", ROWS)
        (tmp_path / "Makefile").write_text(re.search(r"```make\n(.*?)```", README, re.DOTALL)[1])
        make = partial(run, "make", "HDFS=copy", cwd=tmp_path, PATH=f"{programs}:{os.environ['PATH']}", LC_ALL="C")
        make()
        assert read_manifest_json(tmp_path / "copy")["counts"]["written"] == len(ROWS)
        assert "is up to date" in make()

    def test_a_wheel_holds_every_file_of_the_package(self, programs, tmp_path):
        run("git", "clone", ROOT, "clone", cwd=tmp_path)
        run(programs / "pip", "wheel", "--no-deps", "./clone", cwd=tmp_path)
        [wheel] = tmp_path.glob("vlmprep-*.whl")
        committed = run("git", "ls-files", "vlmprep", cwd=tmp_path / "clone").split()
        with zipfile.ZipFile(wheel) as archive:
            assert {name for name in committed if not name.endswith((".c", ".h"))} <= set(archive.namelist())
        run(programs / "pip", "install", "--no-deps", "--force-reinstall", wheel, cwd=tmp_path)
        run(programs / "python", "-c", "import vlmprep.encoding.tokens._bpe", cwd=tmp_path)
        assert "360 written" in run(programs / "vlmprep", "prepare", "demo", "-o", "out", "-m", SMOLVLM, cwd=tmp_path)


def test_the_oldest_allowed_versions_work(tmp_path, programs, real_data):
    extras = PROJECT["optional-dependencies"]
    needed = PROJECT["dependencies"] + [
        item for name in ("audio", "video", "hdfs", "s3", "ray") for item in extras[name]
    ]
    assert all(">=" in requirement for requirement in needed)
    oldest = [requirement.replace(">=", "==") for requirement in needed]
    tools = [item for item in extras["dev"] if item not in ("vlmprep[all]", "trl")]
    run(programs / "pip", "install", "--no-compile", "-e", "./clone", *oldest, *tools, cwd=tmp_path)
    os.symlink(real_data.parent, tmp_path / "shared")
    run(programs / "pytest", "-q", *(f"tests/{name}" for name in CORE_TESTS.split()), cwd=tmp_path / "clone")
