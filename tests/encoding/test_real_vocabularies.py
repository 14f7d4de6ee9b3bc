"""The kernel gives the reference's ids on the real vocabularies of Mistral, Tekken, Llama 4 and Qwen3.5."""

import json
import random

import pytest
from tokenizers import Tokenizer

from scripts import vocabularies
from tests.support.kernels import BITS, EFFORT, Pair, awkward_texts

pytestmark = pytest.mark.slow

# A large vocabulary takes seconds to build, so `make test` has only Llama 4's.
LARGE = [pytest.param(name, marks=pytest.mark.sanitizers) for name in ("tekken", "qwen3_5")]


@pytest.fixture(scope="module", params=["mistral", "gemma_style", "llama4", *LARGE])
def pair(request, real_data):
    if request.param == "qwen3_5":
        return Pair(Tokenizer.from_file(str(real_data / "models/qwen3_5/tokenizer.json")))
    return Pair(getattr(vocabularies, request.param)())


@pytest.mark.parametrize("name", ["alpaca_en", "alpaca_zh", "glaive_toolcall_en", "kto_en"])
def test_real_text_gets_the_references_ids_and_spans(pair, real_data, name):
    rows = json.loads((real_data / f"llamafactory/{name}_demo.json").read_bytes())[: 40 * EFFORT]
    texts = [json.dumps(row, ensure_ascii=False).replace("\\n", "\n") for row in rows]
    assert pair.share_agreed(texts, random.Random(0)) > 0.95


def test_awkward_texts_of_the_vocabularys_own_tokens_get_the_references_ids_and_spans(pair):
    rng = random.Random(1)
    numbers = rng.sample(range(pair.backend.get_vocab_size()), 2000 * EFFORT)
    tokens = [pair.backend.decode([number]) for number in numbers]
    bits = [*tokens, *[*BITS, *pair.added[:5]] * 10 * EFFORT]
    texts = [text for text in awkward_texts(rng, 1000 * EFFORT, bits) if text]
    assert sum(pair.agree(text, [(len(text) // 2, len(text))]) for text in texts) > 0.8 * len(texts)
