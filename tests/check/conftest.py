import json
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from tests.collate.conftest import flash_calls, no_gpus, one_thread  # noqa: F401  (They are fixtures.)
from vlmprep.cli import app
from vlmprep.errors import VlmprepError


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def check():
    """Run the command in this process. It must end with `status`. Gives what it printed, and its error."""

    def run(*arguments, status=0):
        done = CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=True)
        if done.exception and not isinstance(done.exception, VlmprepError):
            raise done.exception
        error = str(done.exception or "")
        assert (done.exception.exit_status if done.exception else 0) == status, done.output + error
        found = json.loads(done.stdout) if "--json" in arguments and done.stdout else None
        return SimpleNamespace(stdout=done.stdout, stderr=done.stderr, error=error, json=found)

    return run
