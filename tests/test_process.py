"""The tuning of a process that runs only vlmprep must not change what the libraries offer."""

import subprocess
import sys

import pytest

LISTING = """
import sys
from vlmprep.model.torchless import skip_torch
from vlmprep.process import own_process, scan_models_once

own_process()
skip_torch()
from transformers.utils import import_utils

read, fetch = [], import_utils.fetch__all__
import_utils.fetch__all__ = lambda source: read.append(None) or fetch(source)
if sys.argv[1] == "once":
    scan_models_once()
import transformers.models

print(len(read), *dir(transformers.models))
"""


@pytest.mark.slow
def test_transformers_lists_the_same_models_without_reading_their_source_again():
    once, twice = (
        subprocess.check_output([sys.executable, "-c", LISTING, way], text=True).split() for way in ("once", "twice")
    )
    assert (int(once[0]), int(twice[0]) > 1000, "Qwen2Tokenizer" in once) == (0, True, True)
    assert once[1:] == twice[1:]
