"""Where media stand among the tokens, and the run's check of each fast path."""

from collections import Counter

import msgspec
import pytest

from tests.support.chats import IMAGE, SLOW, assistant, chat, encode, encoder_for, image_media, outcome, user
from tests.support.families import build_processor
from tests.support.models import SMOLLM
from tests.support.reference import reference_ids, reference_processor, supervised
from vlmprep.encoding.fast_paths import FastPaths
from vlmprep.encoding.template.skeletons import Skeletons
from vlmprep.encoding.tokens import kernel
from vlmprep.model.processor import Model

IMAGES = [image_media(200, 90), image_media(60, 60), image_media(70, 150)]
ROW = chat(user(IMAGE, IMAGE, "Same?"), assistant("No."), user("And ", IMAGE, " é?"), assistant("Yes."), images=IMAGES)
TEXT_ROW = chat(user("France?"), assistant("Paris."))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("families")
    return {name: build_processor(name, parent) for name in ("qwen2_vl", "gemma3", "idefics3")}


def expected_ids(folder):
    messages = [{"role": message.role, "content": msgspec.to_builtins(message.content)} for message in ROW.messages]
    return reference_ids(reference_processor(folder), messages, [image.data for image in IMAGES])


def run(encoder, row):
    fast_paths = msgspec.json.decode(msgspec.json.encode(encoder.calibrate([row])), type=FastPaths)
    return fast_paths, encoder.encode([row], fast_paths, Counter())[0]


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("qwen2_vl", "<|vision_start|>", "<|vision_end|>"),
        ("gemma3", "<start_of_image>", "<end_of_image>"),
        ("idefics3", "<fake_token_around_image>", "<fake_token_around_image>"),
    ],
)
def test_a_media_span_runs_from_the_opening_token_to_the_closing_one(folders, name, first, last):
    tokenizer, encoder = reference_processor(folders[name]).tokenizer, encoder_for(folders[name])
    sample = encode(encoder, ROW)
    assert sample.input_ids.tolist() == expected_ids(folders[name])
    assert [text.split("<")[0].strip() for text in supervised(tokenizer, sample.input_ids, sample.labels)] == [
        "No.",
        "Yes.",
    ]
    assert len(sample.media_spans) == 3
    outside, done = [], 0
    for span in sample.media_spans:
        assert tokenizer.convert_ids_to_tokens(sample.input_ids[[span.start, span.end - 1]]) == [first, last]
        assert done <= span.start
        outside, done = [*outside, *sample.input_ids[done : span.start]], span.end
    assert not set(encoder.info.media_token_ids) & {*outside, *sample.input_ids[done:]}


def test_an_image_in_an_answer_is_not_supervised(folders):
    sample = encode(
        encoder_for(folders["qwen2_vl"]), chat(user("Draw."), assistant("A", IMAGE, "B"), images=IMAGES[:1])
    )
    tokenizer = reference_processor(folders["qwen2_vl"]).tokenizer
    assert supervised(tokenizer, sample.input_ids, sample.labels) == ["A", "B<|im_end|>"]


@pytest.mark.parametrize("rows", [[ROW], [TEXT_ROW], []], ids=["images", "text", "none"])
def test_every_fast_path_passes_its_check_whether_or_not_the_first_rows_have_images(folders, rows):
    assert encoder_for(folders["gemma3"]).calibrate(rows) == FastPaths(
        skeletons=True, kernel=True, sized_media=["image"]
    )


@pytest.mark.parametrize("always", [False, True], ids=["quick count", "any expansion"])
@pytest.mark.parametrize("name", ["qwen2_vl", "gemma3"])
def test_a_wrong_expansion_falls_back_aloud_to_the_same_ids_and_labels(folders, monkeypatch, name, always):
    encoder, expand = encoder_for(folders[name]), Model.expand
    right = encode(encoder, ROW)

    def wrong(self, kind, items, fast):
        return [text * (1 + (fast or always)) for text in expand(self, kind, items, fast)]

    monkeypatch.setattr(Model, "expand", wrong)
    fast_paths, sample = run(encoder, ROW)
    assert (fast_paths.sized_media, fast_paths.reference_media) == ([], ["image"] * always)
    assert "row 7 of test" in fast_paths.warnings[0]
    assert outcome(sample)[0] == outcome(right)[0]
    for span, exact in zip(sample.media_spans, right.media_spans, strict=True):
        assert span.start <= exact.start and exact.end <= span.end


def test_a_processor_that_adds_to_the_text_makes_the_ids(monkeypatch):
    encoder, original = encoder_for(SMOLLM), Model.reference_ids
    (ids, labels), _ = outcome(encode(encoder, TEXT_ROW))
    monkeypatch.setattr(Model, "reference_ids", lambda *arguments: [0, *original(*arguments)])
    fast_paths, sample = run(encoder, TEXT_ROW)
    assert outcome(sample)[0] == [[0, *ids], [-100, *labels]]
    assert len(fast_paths.warnings) == 1


@pytest.mark.parametrize(
    ("owner", "method", "path"), [(Skeletons, "render", "skeletons"), (kernel.Kernel, "encode", "kernel")]
)
def test_a_wrong_text_path_is_switched_off_aloud(monkeypatch, owner, method, path):
    encoder, original = encoder_for(SMOLLM), getattr(owner, method)

    def wrong(self, given, *rest):
        return original(self, given.upper() if path == "kernel" else [user("?"), *given[1:]], *rest)

    monkeypatch.setattr(owner, method, wrong)
    fast_paths, sample = run(encoder, TEXT_ROW)
    assert (fast_paths.skeletons, fast_paths.kernel, len(fast_paths.warnings)) == (
        path != "skeletons",
        path != "kernel",
        1,
    )
    assert outcome(sample) == outcome(encoder.encode([TEXT_ROW], SLOW, Counter())[0])


def test_without_the_compiled_tokenizer_the_run_says_so_and_goes_on(monkeypatch):
    expected = outcome(encode(encoder_for(SMOLLM), TEXT_ROW))
    monkeypatch.setattr(kernel, "IS_BUILT", False)
    fast_paths, sample = run(encoder_for(SMOLLM), TEXT_ROW)
    assert "not built" in fast_paths.warnings[0]
    assert outcome(sample) == expected
