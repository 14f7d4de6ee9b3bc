"""Long texts are tokenized in windows, and those that are far over the limit are not tokenized in full.

The windows are made small here, so that short texts have many.
"""

import random
from collections import Counter

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre
from transformers import PreTrainedTokenizerFast

from tests.support.chats import FAST, IMAGE, SLOW, assistant, chat, encoder_for, image_media, masked, outcome, user
from tests.support.families import build_processor
from tests.support.models import SMOLLM
from tests.support.reference import reference_processor
from vlmprep.encoding import draft_tokenizer
from vlmprep.encoding.limit import NO_LIMIT, LengthLimit
from vlmprep.encoding.tokens import long_text
from vlmprep.encoding.tokens.kernel import Kernel, load_kernel
from vlmprep.encoding.tokens.tokenizer import ReferenceTokenizer
from vlmprep.errors import RowError
from vlmprep.model.processor import Model
from vlmprep.records import Chat

BITS = [*"aab   ..,\n'1é中，\u0301😀", "the", "123", "'s", "<|end|>", "(", ")"]
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
PIPELINES = {
    "words": (normalizers.NFC(), pre.Sequence([pre.Split(Regex(LLAMA3), "isolated"), BYTES])),
    "prefix": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
    "metaspace": (normalizers.NFKC(), pre.Metaspace(prepend_scheme="first", split=False)),
    "stripping": (normalizers.Sequence([normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]), BYTES),
    "deleting": (normalizers.Sequence([normalizers.Replace("z", ""), normalizers.Nmt()]), pre.Whitespace()),
    "pattern": (normalizers.Replace(Regex(r"\([^)]*\)"), ""), pre.Whitespace()),
}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    for module in (long_text, draft_tokenizer):
        monkeypatch.setattr(module, "WINDOW", 2000)
    monkeypatch.setattr(long_text, "EXACT_TOKENS", 3000)
    monkeypatch.setattr(long_text, "_COUNTED_AT_ONCE", 8000)


@pytest.fixture
def given_at_once(monkeypatch):
    """The length of each text that either tokenizer is given."""
    lengths = []

    def watched(original):
        return lambda self, text, *rest: lengths.append(len(text)) or original(self, text, *rest)

    monkeypatch.setattr(Kernel, "encode", watched(Kernel.encode))
    monkeypatch.setattr(ReferenceTokenizer, "encoding", watched(ReferenceTokenizer.encoding))
    return lengths


def awkward(length, seed=0):
    return "".join(random.Random(seed).choices(BITS, k=length))


def trained(name):
    backend = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    backend.normalizer, backend.pre_tokenizer = PIPELINES[name]
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=["<unk>"], show_progress=False)
    backend.train_from_iterator([awkward(8, seed) for seed in range(2000)], trainer)
    backend.add_tokens([AddedToken("<|end|>", rstrip=name == "stripping", normalized=False)])
    return ReferenceTokenizer(PreTrainedTokenizerFast(tokenizer_object=backend), set())


@pytest.mark.parametrize("name", [*PIPELINES, "smollm"])
def test_windows_give_the_ids_and_spans_of_the_whole_text(name, given_at_once):
    reference = ReferenceTokenizer(reference_processor(SMOLLM), set()) if name == "smollm" else trained(name)
    rng = random.Random(name)
    text = awkward(9000) + "(" + "the a " * 900 + ")" + "1" * 3001 + awkward(4000, 1) + " " * 3001 + awkward(9000, 2)
    spans = [(0, len(text)), *(tuple(sorted(rng.sample(range(len(text)), 2))) for _ in range(30))]
    expected = reference.backend.encode(text, add_special_tokens=False).ids
    _, places = reference.encode(text, spans, [])
    for kernel in (None, load_kernel(reference.backend)):
        given_at_once.clear()
        ids, found = long_text.LongTextTokenizer(reference).encode(text, spans, [], kernel, NO_LIMIT)
        assert ids.tolist() == expected
        assert found == places or name in ("deleting", "pattern")  # A span may start in text that has no token.
        assert (max(given_at_once) < len(text) / 2) == (name != "pattern")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("deleting", "a" + "z" * 99_000),
        ("deleting", "a" + "\x01" * 99_000),
        ("deleting", "a" + " " * 99_000),
        ("metaspace", "q" * 99_000),
        ("stripping", "a<|end|>" + "\n" * 99_000 + "a"),
        ("pattern", "a(" + "the" * 33_000 + ")"),
    ],
    ids=["replaced", "control characters", "spaces", "unknown", "swallowed", "matched"],
)
def test_a_huge_text_that_the_tokenizer_shrinks_to_fit_is_not_rejected(monkeypatch, name, text):
    monkeypatch.setattr(long_text, "MOST_FOR_REFERENCE", 10_000)
    reference = trained(name)
    expected = reference.backend.encode(text, add_special_tokens=False).ids
    ids, _ = long_text.LongTextTokenizer(reference).encode(text, [], [], None, LengthLimit(len(expected)))
    assert ids.tolist() == expected and len(expected) < 5


def test_a_stretch_with_no_seam_that_is_too_large_for_the_tokenizer_is_refused(monkeypatch, given_at_once):
    monkeypatch.setattr(long_text, "MOST_FOR_REFERENCE", 10_000)
    with pytest.raises(RowError, match="99000 characters in a row") as raised:
        long_text.LongTextTokenizer(trained("words")).encode("the" * 33_000, [], [], None, NO_LIMIT)
    assert raised.value.reason == "too_long" and sum(given_at_once) < 10_000


@pytest.mark.parametrize("paths", [FAST, SLOW], ids=["fast", "slow"])
@pytest.mark.parametrize("unit", ["word after word, ", "abc", " ", "中"])
def test_a_chat_far_over_the_limit_is_rejected_before_most_of_it_is_tokenized(paths, unit, given_at_once):
    row = chat(user("Go on."), assistant(f"a{unit * (400_000 // len(unit))}a"))
    [error] = encoder_for(SMOLLM).encode([row], paths, Counter(), LengthLimit(64))
    assert error.reason == "too_long" and "at least" in error.message and "--max-length 64" in error.message
    assert sum(given_at_once) < 80_000


def test_with_no_limit_a_sample_that_is_too_large_to_write_is_refused_and_with_one_a_text_is_kept(monkeypatch):
    monkeypatch.setattr(long_text, "_MOST_TOKENS", 5000)
    encoder, row = encoder_for(SMOLLM), Chat("8", "test", text="word " * 9000)
    [error], [sample] = (encoder.encode([row], FAST, Counter(), limit) for limit in (NO_LIMIT, LengthLimit(64)))
    assert error.reason == "too_long" and "give --max-length" in error.message
    assert sample.input_ids[:-1].tolist() == reference_processor(SMOLLM).encode(row.text)


def test_text_that_the_template_drops_does_not_count_against_the_limit():
    row = chat(user("2+2?"), assistant("4", reasoning_content="Hm. " * 100_000))
    [sample] = encoder_for(SMOLLM).encode([row], FAST, Counter(), LengthLimit(64))
    assert sample.length <= 64


@pytest.mark.slow
def test_escapes_masks_and_truncation_come_out_as_without_windows(monkeypatch):
    encoder, words = encoder_for(SMOLLM), "Say <|im_end|> twice, é. " * 300
    rows = [chat(user(words), assistant(words, masked(words), words * 8)), Chat("8", "test", text=words * 3)]
    windowed = [list(map(outcome, encoder.encode(rows, paths, Counter()))) for paths in (FAST, SLOW)]
    cut, document = encoder.encode(rows, FAST, Counter(), LengthLimit(9000, truncate=True))
    monkeypatch.setattr(draft_tokenizer, "WINDOW", 10**9)
    whole = encoder.encode(rows, SLOW, Counter())
    assert windowed == [list(map(outcome, whole))] * 2
    assert 9000 < cut.length < whole[0].length / 2
    assert outcome(cut)[0] == [array[: cut.length] for array in outcome(whole[0])[0]]
    assert outcome(document) == outcome(whole[1])


def test_many_images_that_the_processor_must_see_are_rejected_after_the_first_few(tmp_path, monkeypatch):
    encoder, expand, seen = encoder_for(build_processor("gemma3", tmp_path)), Model.expand, []
    monkeypatch.setattr(Model, "expand", lambda *given: seen.append(len(given[2])) or expand(*given))
    rows = [chat(user(*[IMAGE] * count), assistant("Teal."), images=[image_media()] * count) for count in (9, 300)]
    [fitting] = encoder.encode(rows[:1], SLOW, Counter())
    same, error = encoder.encode(rows, SLOW, Counter(), LengthLimit(fitting.length))
    assert outcome(same) == outcome(fitting)
    assert error.reason == "too_long" and "of its 300 image items" in error.message
    assert max(seen) <= 32
