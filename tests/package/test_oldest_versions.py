"""Runs vlmprep on exactly the lower bounds of its dependencies: `make test-package`.

The environment takes 8 GB, nearly all of it for the oldest torch, so it stays in .cache/oldest for the next time.
"""

import os
import pickle
import re
import tomllib

import pytest
import torch

import vlmprep
from tests.package import tokenize_and_collate
from tests.package.environments import ROOT, clone_into, make_environment, pip, run
from tests.support.batches import write_chats
from tests.support.cli import read_rows
from tests.support.models import SMOLLM, SMOLVLM

pytestmark = pytest.mark.package

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
REQUIREMENTS = PROJECT["dependencies"] + [item for name in EXTRAS.keys() - {"all", "dev"} for item in EXTRAS[name]]
# The pinned ones are the newest that suit the oldest s3fs and pydantic. pip would take minutes to find them.
TOOLS = [
    *("accelerate", "flask", "flask-cors", "hypothesis", "moto[s3]", "openpyxl", "psutil", "pytest"),
    *("zstandard", "aiobotocore==2.26.0", "boto3==1.41.5", "mistral-common==1.12.0"),
]
# Between them, these reach what each dependency is needed for.
CHOSEN_TESTS = [
    "collate/test_separation.py::test_a_familys_packs_give_each_samples_own_logits",
    "collate/test_separation.py::test_each_text_architecture_that_is_packed_keeps_samples_apart",
    "collate/test_sharing.py::test_a_familys_shared_packs_give_each_samples_own_logits_and_gradient",
    "collate/test_sharing.py::test_each_text_architecture_that_is_packed_can_share",
    "config",
    "dataset/test_card.py",
    "dataset/test_released_formats.py::test_each_dataset_verifies_and_loads[packed-1]",
    "dataset/test_released_formats.py::test_the_collator_still_knows_the_fingerprint",
    "encoding/test_kernel.py::test_ids_equal_the_reference_tokenizers_on_thousands_of_awkward_texts",
    "engine/test_ray.py::test_two_nodes_write_the_bytes_that_one_worker_does",
    "media",
    "model/test_revisions.py",
    "report/test_screen.py",
    "sources/finding/test_hub.py::test_a_hub_dataset_is_read_by_config_split_and_revision",
    "sources/finding/test_hub.py::test_a_rate_limit_is_waited_out",
    "sources/formats/test_columnar.py",
    "sources/formats/test_http.py",
    "sources/formats/test_tables.py",
    "sources/test_where.py",
    "storage/test_location.py",
    "targets/test_trl.py",
]


@pytest.fixture(scope="module")
def oldest(tmp_path_factory, real_data):
    """A function that runs the oldest environment's Python in a clone, which is installed there."""
    assert all(">=" in requirement for requirement in REQUIREMENTS)
    pins = [requirement.replace(">=", "==") for requirement in REQUIREMENTS]
    clone, programs = clone_into(tmp_path_factory.mktemp("oldest")), make_environment(ROOT / ".cache/oldest")
    os.symlink(real_data.parent, clone.parent / "shared")
    pip(programs, "install", "--no-compile", "-e", clone, *pins, *TOOLS, cwd=clone.parent)
    return lambda *arguments: run(programs / "python", *arguments, cwd=clone)


def test_the_demo_is_prepared_shown_and_collated(oldest, tmp_path):
    assert "360 written" in (
        summary := oldest("-m", "vlmprep", "prepare", "demo", "-o", tmp_path / "old", "-m", SMOLVLM)
    )
    assert "warning" not in summary
    oldest("-m", "vlmprep", "inspect", tmp_path / "old", "--html", tmp_path / "report.html", "--verify")
    vlmprep.prepare("demo", out=tmp_path / "out", model=SMOLVLM, workers=1)
    assert read_rows(tmp_path / "old") == read_rows(tmp_path / "out")
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "pixel_values" in oldest("-c", f"import os; os.chdir({str(tmp_path)!r})\n{code}print(list(batch))")


def test_a_text_model_gives_the_same_rows(oldest, tmp_path):
    source = write_chats(tmp_path, [[]] * 5)[0]
    oldest("-m", "vlmprep", "prepare", source, "-o", tmp_path / "old", "-m", SMOLLM, "--workers", "1")
    vlmprep.prepare(source, out=tmp_path / "new", model=SMOLLM, workers=1)
    assert read_rows(tmp_path / "old") == read_rows(tmp_path / "new")


def test_each_family_gives_the_same_dataset_and_collates_the_other_environments(oldest, tmp_path):
    tokenize_and_collate.write_inputs(tmp_path)
    made_here = tokenize_and_collate.tokenize(tmp_path, "newest")
    oldest("-m", tokenize_and_collate.__name__, tmp_path)
    made_there, batches_there = pickle.loads((tmp_path / "oldest.pickle").read_bytes())
    assert made_there == made_here
    # The two torchvisions may round a resized pixel to neighbouring levels.
    torch.testing.assert_close(batches_there, tokenize_and_collate.collate(tmp_path, "oldest"), atol=0.02, rtol=0)


def test_the_chosen_tests_pass(oldest):
    oldest("-m", "pytest", "-q", "-m", "not package", *(f"tests/{name}" for name in CHOSEN_TESTS))
