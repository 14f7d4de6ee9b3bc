from itertools import count

import pytest

from tests.support.boxes import write_photo
from tests.support.cli import write_jsonl
from tests.support.families import shared_processor


@pytest.fixture
def photo(tmp_path):
    return write_photo(tmp_path / "photo.png")


@pytest.fixture
def model(tmp_path_factory):
    return lambda name: shared_processor(name, tmp_path_factory)


@pytest.fixture
def run(tmp_path):
    """Runs a command on some rows or on a path, and returns the new dataset's folder and its manifest."""
    numbers = count()

    def run(command, rows, **settings):
        out = tmp_path / f"out-{next(numbers)}"
        source = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return out, command(source, out, workers=1, **settings)

    return run
