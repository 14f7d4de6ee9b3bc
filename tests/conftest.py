import atexit
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.fixtures"]

DATASETS_CACHE = tempfile.mkdtemp(prefix="vlmprep-tests-")
atexit.register(shutil.rmtree, DATASETS_CACHE, ignore_errors=True)

os.environ.update(
    HF_DATASETS_CACHE=DATASETS_CACHE,
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    # There is a test process for each core already. A test of several workers asks for them.
    LOKY_MAX_CPU_COUNT="1",
    OMP_NUM_THREADS="1",
    RAY_USAGE_STATS_ENABLED="0",
    TOKENIZERS_PARALLELISM="false",
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Else each of some hundred commands compiles the package anew.

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Else each full collection walks all that torch and transformers have imported.


@pytest.fixture(scope="session")
def real_data():
    """The public datasets, which live beside the checkout and never in it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"no real data at {folder}")
    return folder
