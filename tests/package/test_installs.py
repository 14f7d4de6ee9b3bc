"""Installs into new environments, which takes minutes and several gigabytes: `make test-package`."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.models import SMOLVLM

pytestmark = pytest.mark.package

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# What the product's own dependencies are needed for. The rest of the suite needs trainers or a browser.
CORE_TESTS = "pipeline config cli media sources packing collate chat/families chat/test_tokenizers.py stores"


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.fixture
def programs(tmp_path):
    """The `bin` folder of a new environment. Beside it is `clone`, which has what is committed."""
    run("git", "clone", ROOT, "clone", cwd=tmp_path)
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    yield tmp_path / "env/bin"
    shutil.rmtree(tmp_path / "env")


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_demo_works_with_no_extra(tmp_path, programs, route):
    package = f"git+{(tmp_path / 'clone').as_uri()}"
    if route == "wheel":
        run(programs / "pip", "wheel", "--no-deps", "./clone", cwd=tmp_path)
        [package] = tmp_path.glob("vlmprep-*.whl")
    run(programs / "pip", "install", package, cwd=tmp_path)
    shutil.rmtree(tmp_path / "clone")
    summary = run(programs / "vlmprep", "prepare", "demo", "-o", "out", "-m", SMOLVLM, cwd=tmp_path)
    assert "360 written" in summary
    assert "warning" not in summary
    run(programs / "vlmprep", "inspect", "out", "--html", "report.html", cwd=tmp_path)
    assert "data:image/" in (tmp_path / "report.html").read_text()
    assert next(tmp_path.glob("env/lib/*/site-packages/vlmprep/py.typed"))
    refused = subprocess.run(
        [programs / "vlmprep", "copy", "out", "hdfs://127.0.0.1:9/x"], cwd=tmp_path, capture_output=True
    )
    assert (refused.returncode, b"[hdfs]" in refused.stderr) == (1, True)


def test_the_oldest_allowed_versions_work(tmp_path, programs, real_data):
    extras = PROJECT["optional-dependencies"]
    needed = PROJECT["dependencies"] + [
        item for name in ("audio", "video", "hdfs", "s3", "ray") for item in extras[name]
    ]
    assert all(">=" in requirement for requirement in needed)
    oldest = [requirement.replace(">=", "==") for requirement in needed]
    tools = [item for item in extras["dev"] if item not in ("vlmprep[all]", "trl")]
    run(programs / "pip", "install", "-e", "./clone", *oldest, *tools, cwd=tmp_path)
    os.symlink(real_data.parent, tmp_path / "shared")
    run(programs / "pytest", "-q", *(f"tests/{name}" for name in CORE_TESTS.split()), cwd=tmp_path / "clone")
