"""The kernel gives the same ids and spans as the `tokenizers` library."""

import random
import sys
import tracemalloc
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre
from transformers import PreTrainedTokenizerFast

from tests.support.models import SMOLLM
from tests.support.reference import reference_processor
from vlmprep.encoding.tokens.kernel import load_kernel
from vlmprep.encoding.tokens.tokenizer import ReferenceTokenizer

TIKTOKEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?LETTERS+|DIGITS"
TIKTOKEN += r"| ?[^\sMARKED\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
ADDED = ["<|end|>", "<|end|>x", "<|e", "d|><", "<｜é｜>"]
BITS = [*"ab sStTdDmM''  \n\n\r\t\v\x1c\x85\xa0\u2003\u3000.,<|>019²٣Ⅷ½ſKß中文é\u0301\u0903😀\x00"]
BITS += ["'re", "'LL", "'Ve", "  ", *ADDED]
TEXTS = st.lists(st.sampled_from(BITS) | st.characters(codec="utf-8"), max_size=30).map("".join)


def split(letters=r"\p{L}", digits=r"\p{N}"):
    pattern = TIKTOKEN.replace("LETTERS", letters).replace("DIGITS", digits).replace("MARKED", letters.strip("[]"))
    return pre.Sequence([pre.Split(Regex(pattern), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)])


PRE_TOKENIZERS = {
    "gpt2": pre.ByteLevel(add_prefix_space=False),
    "digits": pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]),
    "qwen2": split(),
    "qwen3_5": split(letters=r"[\p{L}\p{M}]"),
    "llama3": split(digits=r"\p{N}{1,3}"),
}


@pytest.fixture(scope="module")
def greedy():
    """A vocabulary trained on uncut text merges across every boundary, so a wrong cut changes the ids."""
    rng = random.Random(0)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    corpus = ["".join(rng.choices(BITS, k=4)) for _ in range(20_000)]
    corpus += [f"{bit}{chr(code)}{bit}" for bit in "a1." for code in range(128, 0x110000, 499) if code >> 11 != 27]
    trainer = trainers.BpeTrainer(vocab_size=6000, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.add_tokens([AddedToken(token, normalized=len(token) == 3) for token in ADDED])
    return tokenizer.to_str()


def build(greedy, name):
    tokenizer = Tokenizer.from_str(greedy)
    tokenizer.pre_tokenizer = PRE_TOKENIZERS[name]
    tokenizer.model.ignore_merges = name == "llama3"
    if name.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


@pytest.fixture(scope="module", params=[*PRE_TOKENIZERS, "smollm"])
def pair(request, greedy):
    if request.param == "smollm":
        tokenizer = reference_processor(SMOLLM)
    else:
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=build(greedy, request.param))
    return load_kernel(tokenizer.backend_tokenizer), ReferenceTokenizer(tokenizer, set())


def agree(pair, text, spans=()):
    """Assert that both give the same result. Return False if the kernel leaves the text to the reference."""
    kernel, reference = pair
    ours, theirs = kernel.encode(text, list(spans), []), reference.encode(text, list(spans), [])
    if ours:
        assert (ours[0].tolist(), ours[1]) == (theirs[0].tolist(), theirs[1]), repr(text)
    return bool(ours)


def kernel_must_take(backend, text):
    """The kernel may pass over only a text that the tokenizer would normalize, or that has a byte with no token."""
    if backend.normalizer and not unicodedata.is_normalized("NFC", text):
        return False
    words = pre.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    return all(backend.token_to_id(byte) is not None for word, _ in words for byte in word)


@given(text=TEXTS, data=st.data())
def test_ids_and_spans_equal_the_reference_tokenizers_on_any_text(pair, text, data):
    start = data.draw(st.integers(0, len(text)))
    spans = [(0, len(text))]
    if start < len(text):
        spans.append((start, data.draw(st.integers(start, len(text)))))
    assert agree(pair, text, spans) == kernel_must_take(pair[1].backend, text)


def test_ids_equal_the_reference_tokenizers_on_thousands_of_awkward_texts(pair):
    rng = random.Random(1)
    texts = ["".join(rng.choices(BITS, k=rng.randrange(12))) for _ in range(3000)]
    assert sum(agree(pair, text) for text in texts) > 2000


def test_characters_of_every_category_and_plane_are_cut_as_the_reference_does(pair):
    letters = [chr(code) for code in range(0, sys.maxunicode, 211) if code < 0x32000 or code % 50 == 0]
    letters = [letter for letter in letters if unicodedata.category(letter) != "Cs"]
    assert sum(agree(pair, f"a{c}a 1{c}1.{c}. {c}'{c}") for c in letters) > len(letters) / 2


@pytest.mark.parametrize("unit", ["a", " ", "\n ", "中", "<|e"])
def test_one_very_long_word_is_merged_as_the_reference_does(pair, unit):
    assert agree(pair, unit * 20_000)


def test_the_scratch_memory_of_a_long_word_is_given_back(pair):
    tracemalloc.start()
    try:
        assert pair[0].encode("ab" * 100_000, [], [])
        held, most = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 100_000 < 5_000_000 < most
    assert agree(pair, "abba dTdmM")


def test_an_added_token_is_not_matched_across_an_escape(greedy):
    tokenizer = build(greedy, "gpt2")
    end = tokenizer.token_to_id("<｜é｜>")
    ids, _ = load_kernel(tokenizer).encode("<｜é｜><｜é｜><｜é｜>", [], [6])
    assert ids[0] == ids[-1] == end
    assert end not in ids[1:-1]


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Lowercase()),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre.ByteLevel(add_prefix_space=True)),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", split(digits=r"\p{N}{1,2}")),
        lambda tokenizer: tokenizer.add_tokens([AddedToken("<|user|>", single_word=True)]),
    ],
)
def test_a_tokenizer_with_a_step_that_the_kernel_does_not_know_gets_no_kernel(greedy, change):
    tokenizer = build(greedy, "gpt2")
    change(tokenizer)
    assert load_kernel(tokenizer) is None


def test_a_span_outside_the_text_is_an_error_and_not_a_crash(pair):
    with pytest.raises(IndexError):
        pair[0].encode("é", [(0, 2)], [])
