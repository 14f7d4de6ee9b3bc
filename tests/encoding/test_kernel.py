"""The kernel gives the same ids and spans as the `tokenizers` library, on small vocabularies made to test it."""

import ctypes
import json
import random
import sys
import tracemalloc
import unicodedata
from functools import cache
from itertools import pairwise, repeat
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

from tests.support.kernels import ADDED, BITS, EFFORT, Pair, awkward_texts, random_spans
from tests.support.models import SMOLLM
from tests.support.reference import reference_processor
from vlmprep.encoding.tokens.kernel import load_kernel
from vlmprep.errors import RowError

TIKTOKEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?LETTERS+|DIGITS"
TIKTOKEN += r"| ?[^\sMARKED\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
O200K = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+ENDING"
O200K += r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*ENDING"
O200K += r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEKKEN = O200K.replace("ENDING", "").replace("{1,3}", "")
O200K = O200K.replace("ENDING", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?")
TEXTS = st.lists(st.sampled_from([*BITS, "▁"]) | st.characters(codec="utf-8"), max_size=30).map("".join)


def split(pattern, behavior="isolated", invert=False):
    as_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre.Sequence([pre.Split(Regex(pattern), behavior, invert), as_bytes])


def tiktoken(letters=r"\p{L}", digits=r"\p{N}"):
    return split(TIKTOKEN.replace("LETTERS", letters).replace("DIGITS", digits).replace("MARKED", letters.strip("[]")))


SPACES = normalizers.Replace(" ", "▁")
# The normalizer and the pre-tokenizer of each kind.
BYTE_LEVEL = {
    "gpt2": (None, pre.ByteLevel(add_prefix_space=False)),
    "digits": (None, pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)])),
    "qwen2": (normalizers.NFC(), tiktoken()),
    "qwen3_5": (normalizers.NFC(), tiktoken(letters=r"[\p{L}\p{M}]")),
    "llama3": (None, tiktoken(digits=r"\p{N}{1,3}")),
    "tekken": (None, split(TEKKEN)),
    "o200k": (None, split(O200K)),
    "phi4": (None, split(O200K, "removed", invert=True)),
}
SENTENCEPIECE = {
    "gemma": (SPACES, pre.Split(" ", "merged_with_previous")),
    "llama2": (normalizers.Sequence([normalizers.Prepend("▁"), SPACES]), None),
    "mistral": (None, pre.Metaspace(prepend_scheme="first", split=False)),
    "phi3": (None, pre.Metaspace(prepend_scheme="always", split=False)),
    "never": (None, pre.Metaspace(prepend_scheme="never", split=False)),
    "at_spaces": (None, pre.Metaspace(prepend_scheme="always", split=True)),
    "merged_fallbacks": (SPACES, None),
}
KINDS = BYTE_LEVEL | SENTENCEPIECE


@cache
def greedy(of_bytes, merges_fallbacks=False):
    """A vocabulary trained on uncut text merges across every boundary, so a wrong cut changes the ids."""
    rng = random.Random(0)
    tokenizer = Tokenizer(models.BPE())
    corpus = ["".join(rng.choices(BITS, k=4)) for _ in range(20_000 if of_bytes else 3_000)]
    if of_bytes:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        corpus += [f"{bit}{chr(code)}{bit}" for bit in "a1." for code in range(128, 0x110000, 499) if code >> 11 != 27]
        options = {"vocab_size": 6000, "initial_alphabet": pre.ByteLevel.alphabet()}
    else:  # The characters that it lacks fall back on their bytes.
        corpus = [text.translate({32: "▁", ord("文"): None, ord("\t"): None}) for text in corpus]
        if not merges_fallbacks:  # One such merge has the kernel keep every word whole, as on no real vocabulary.
            corpus = [text.replace("<0x41>", "") for text in corpus]
        options = {"vocab_size": 2000, "special_tokens": ["<unk>", *(f"<0x{byte:02X}>" for byte in range(0xF4))]}
    tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(show_progress=False, **options))
    description = json.loads(tokenizer.to_str()) | {"added_tokens": []}
    if not of_bytes:
        description["model"] |= {"byte_fallback": True, "unk_token": "<unk>"}
    return json.dumps(description)


def build(name):
    tokenizer = Tokenizer.from_str(greedy(name in BYTE_LEVEL, name == "merged_fallbacks"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = KINDS[name]
    tokenizer.model.ignore_merges = name in ("llama3", "tekken", "o200k")
    for number, token in enumerate(ADDED):
        strips = {"lstrip": number % 3 == 1, "rstrip": number % 2 == 0} if name.startswith("phi") else {}
        tokenizer.add_tokens([AddedToken(token, normalized=len(token) == 3 and name != "llama2", **strips)])
    return tokenizer


@cache
def pair_of(name):
    return Pair(reference_processor(SMOLLM).backend_tokenizer if name == "smollm" else build(name))


@pytest.fixture(params=[*KINDS, "smollm"])
def pair(request):
    return pair_of(request.param)


@pytest.mark.sanitizers
def test_the_kernel_under_test_is_built_with_the_sanitizers():
    compiled = Path(sys.modules["vlmprep.encoding.tokens._bpe"].__file__).read_bytes()
    assert b"__asan_report_load" in compiled
    assert b"__ubsan_handle" in compiled
    assert hasattr(ctypes.CDLL(None), "__asan_init")


@settings(max_examples=30 * EFFORT)
@given(text=TEXTS, data=st.data())
def test_ids_and_spans_equal_the_reference_tokenizers_on_any_text(pair, text, data):
    assert pair.agree(text) == pair.must_take(text)
    if text:
        start = data.draw(st.integers(0, len(text) - 1))
        taken = pair.agree(text, [(0, len(text)), (start, data.draw(st.integers(start, len(text))))])
        assert taken == pair.must_take(text) or pair.strips


def test_ids_equal_the_reference_tokenizers_on_thousands_of_awkward_texts(pair):
    rng = random.Random(1)
    assert pair.share_agreed(awkward_texts(rng, 1500 * EFFORT), rng) > 2 / 3


def test_characters_of_every_category_and_plane_are_cut_as_the_reference_does(pair):
    letters = [chr(code) for code in range(0, sys.maxunicode, 211 // EFFORT) if code < 0x32000 or code % 50 == 0]
    letters = [letter for letter in letters if unicodedata.category(letter) != "Cs"]
    assert sum(pair.agree(f"a{c}a 1{c}1.{c}. {c}'{c} A{c}A") for c in letters) > len(letters) / 2


@pytest.mark.parametrize("unit", ["a", " ", "\n ", "中", "<|e", "A中"])
def test_one_very_long_word_is_merged_as_the_reference_does(pair, unit):
    assert pair.agree(unit * 4000 * EFFORT)


def in_strings(text, spans, rng):
    """Cut a text anywhere, and give each position in any of the strings that it touches."""
    cuts = sorted([0, *rng.choices(range(len(text) + 1), k=rng.randrange(6)), len(text)])

    def place(position):
        at = rng.choice([at for at, (start, end) in enumerate(pairwise(cuts)) if start <= position <= end])
        return at, position - cuts[at]

    return [text[start:end] for start, end in pairwise(cuts)], [(*place(start), *place(end)) for start, end in spans]


def test_many_texts_in_one_call_get_the_ids_and_labels_that_the_reference_gives_each(pair):
    rng = random.Random(2)
    texts = [*awkward_texts(rng, 100 * EFFORT, [*BITS, "▁"]), "", "a"]
    spans = [random_spans(text, rng) for text in texts]
    strings, string_spans = zip(*map(in_strings, texts, spans, repeat(rng)), strict=True)
    ids, labels, ends = pair.kernel.encode_many([["half a pair: ", "\ud83d"], *strings], [[], *string_spans])
    assert (ends[0], ends[-1], ends[-1]) == (0, len(ids), len(labels))
    assert ids.flags.writeable and labels.flags.writeable
    for text, own, start, end in zip(texts, spans, ends, ends[1:], strict=False):
        expected, places = pair.reference.encode(text, own, []) if pair.kernel.encode(text, own, []) else ([], [])
        supervised = [any(first <= at < last for first, last in places) for at in range(len(expected))]
        assert ids[start:end].tolist() == list(expected)
        assert labels[start:end].tolist() == np.where(supervised, expected, -100).tolist()


def test_a_text_with_more_characters_than_the_most_gets_no_tokens():
    _, _, ends = pair_of("gpt2").kernel.encode_many([["é", "éé"], ["éé", "éé"], [], ["a"]], [[]] * 4, longest=3)
    assert 0 < ends[0] == ends[1] == ends[2] < ends[3]


def test_the_scratch_memory_of_a_long_word_is_given_back():
    pair = pair_of("gpt2")
    tracemalloc.start()
    try:
        assert pair.kernel.encode("ab" * 100_000, [], [])
        held, most = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 100_000 < 5_000_000 < most
    assert pair.agree("abba dTdmM")


def test_an_added_token_is_not_matched_across_an_escape():
    pair = pair_of("gpt2")
    end = pair.backend.token_to_id("<｜é｜>")
    ids, _ = pair.kernel.encode("<｜é｜><｜é｜><｜é｜>", [], [6])
    assert ids[0] == ids[-1] == end
    assert end not in ids[1:-1]


def tiny_sentencepiece(tokens, merges):
    vocabulary = {token: number for number, token in enumerate([*tokens, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = SPACES
    return tokenizer


def test_an_escaped_token_that_merging_would_make_is_left_to_the_reference_which_refuses_it():
    tokenizer = tiny_sentencepiece("<s>a", [("<", "s"), ("<s", ">")])
    tokenizer.add_special_tokens(["<s>"])
    pair = Pair(tokenizer)
    assert pair.agree("a<s>a")
    assert pair.kernel.encode("a<s>a", [], [2]) is None
    with pytest.raises(RowError):
        pair.reference.encode("a<s>a", [], [2])


def test_a_fallback_byte_merges_where_the_vocabulary_has_such_a_merge():
    pair = Pair(tiny_sentencepiece(["a", "<0x0A>", "<0xC3>", "<0xA9>"], [("a", "<0x0A>"), ("<0xA9>", "a")]))
    assert pair.agree("a\néaa\n\n", [(1, 3)])


def test_a_fallback_token_that_is_typed_out_stays_text():
    pair = Pair(tiny_sentencepiece(["<0x3C>", *"0x3C>"], []))
    assert pair.agree("<0x3C>")
    assert pair.agree("<0x3C>0")


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("gpt2", lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Lowercase())),
        ("gpt2", lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre.ByteLevel(add_prefix_space=True))),
        ("gpt2", lambda tokenizer: setattr(tokenizer, "pre_tokenizer", tiktoken(digits=r"\p{N}{1,2}"))),
        ("gpt2", lambda tokenizer: setattr(tokenizer, "encode_special_tokens", True)),
        ("gpt2", lambda tokenizer: tokenizer.add_tokens([AddedToken("user", single_word=True)])),
        ("phi4", lambda tokenizer: tokenizer.add_tokens(["\n\n"])),
        ("gemma", lambda tokenizer: tokenizer.add_tokens([AddedToken("a b", normalized=True)])),
        ("llama2", lambda tokenizer: tokenizer.add_tokens([AddedToken("<user>", normalized=True)])),
        ("mistral", lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.NFC())),
        ("mistral", lambda tokenizer: setattr(tokenizer.model, "ignore_merges", True)),
        ("mistral", lambda tokenizer: setattr(tokenizer, "model", models.BPE({"a": 2**24}, []))),
        ("mistral", lambda tokenizer: setattr(tokenizer, "model", models.BPE({"a": 0, "b": 0}, []))),
    ],
)
def test_a_tokenizer_with_a_step_that_the_kernel_does_not_know_gets_no_kernel(kind, change):
    tokenizer = build(kind)
    change(tokenizer)
    assert load_kernel(tokenizer) is None


@pytest.mark.parametrize("span", [(0, 2), (-1, 1), (0,)])
def test_a_span_outside_the_text_is_an_error_and_not_a_crash(span):
    with pytest.raises(IndexError):
        pair_of("gpt2").kernel.encode("é", [span], [])


@pytest.mark.parametrize("span", [(0, 0, 0, 2), (0, -1, 1, 1), (0, 0, 2, 0), (-1, 0, 0, 0), (0, 0, 1)])
def test_a_span_outside_its_strings_is_an_error_and_not_a_crash(span):
    with pytest.raises(IndexError):
        pair_of("gpt2").kernel.encode_many([["a"], ["é", "abc"]], [[], [span]])
