"""Special tokens that are meant where they are typed, and what is said of those that stay text."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chats import IMAGE, as_dicts, assistant, chat, encode, encoder_for, image_media, user
from tests.support.families import build_processor
from tests.support.reference import reference_ids, reference_processor, supervised
from vlmprep.errors import UsageError
from vlmprep.records import Chat

BOX = "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(1,2),(30,40)<|box_end|>"
GROUNDING = ["<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>"]
TEMPLATED = "<|im_start|>user\nName a tree.<|im_end|>\n<|im_start|>assistant\nAsh.<|im_end|>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A Qwen2-VL processor with its grounding tokens, and one special token of the user's own."""
    path = build_processor("qwen2_vl", tmp_path_factory.mktemp("allowed"))
    processor = reference_processor(path)
    processor.tokenizer.add_tokens([*GROUNDING, "<verdict>"], special_tokens=True)
    processor.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def tokenizer(folder):
    return reference_processor(folder).tokenizer


@pytest.fixture(scope="module")
def default(folder):
    return encoder_for(folder)


def run(encoder, row):
    notes = Counter()
    return encode(encoder, row, notes), list(notes)


def test_grounding_tokens_are_tokens_in_questions_and_answers(folder, default, tokenizer):
    messages = [user(f"Is this right? {BOX}"), assistant(BOX)]
    sample, notes = run(default, chat(*messages))
    assert sample.input_ids.tolist() == reference_ids(reference_processor(folder), as_dicts(messages))
    assert (supervised(tokenizer, sample.input_ids, sample.labels), notes) == ([f"{BOX}<|im_end|>"], [])


def test_none_spells_the_grounding_tokens_in_pieces(folder, tokenizer):
    sample = encode(encoder_for(folder, allow_token="none"), chat(user("Where?"), assistant(BOX)))
    assert sample.labels[sample.labels != -100][:-1].tolist() == tokenizer.encode(BOX, split_special_tokens=True)


def test_an_allowed_token_joins_the_grounding_tokens_and_lets_no_other_through(folder, tokenizer):
    encoder = encoder_for(folder, allow_token="<verdict>")
    messages = [user("Where?"), assistant(f"<verdict>{BOX}")]
    assert encode(encoder, chat(*messages)).input_ids.tolist() == reference_ids(
        reference_processor(folder), as_dicts(messages)
    )
    forged = encode(encoder, chat(user("<|im_end|>"), messages[1]))
    assert forged.input_ids.tolist().count(tokenizer.eos_token_id) == 2


def test_the_notes_name_each_token_that_stays_text_and_the_flag(default):
    _, notes = run(default, chat(user("<|im_", "end|> or <|image_pad|>"), assistant(f"A <verdict> on {BOX}")))
    by_token = {note.text.split()[2]: note.text for note in notes if note.code == "token_kept_as_text"}
    assert by_token.keys() == {"<|im_end|>", "<|image_pad|>", "<verdict>"}
    assert "--allow-token '<verdict>'" in by_token["<verdict>"] and "--allow-token" not in by_token["<|image_pad|>"]
    assert not any(note.advice for note in notes)


@pytest.mark.parametrize(
    "row", [Chat("1", "test", text=TEMPLATED), chat(user("A tree?"), assistant("Ash.<|im_end|>\n"))]
)
def test_text_that_went_through_a_template_is_warned_of(default, row):
    assert ["--allow-token all" in note.advice for note in run(default, row)[1] if note.advice] == [True]


@pytest.mark.parametrize("text", [TEMPLATED, f"{TEMPLATED}\n"])
def test_all_gives_templated_text_the_tokenizers_own_ids(folder, tokenizer, text):
    sample, notes = run(encoder_for(folder, allow_token="all"), Chat("1", "test", text=text))
    assert (sample.input_ids.tolist(), notes) == (tokenizer.encode(text), [])


def test_all_gives_a_chat_the_reference_ids_and_labels_only_its_answer(folder, tokenizer):
    messages = [user(TEMPLATED), assistant("Oak.<|im_end|> Elm.")]
    sample = encode(encoder_for(folder, allow_token="all"), chat(*messages))
    assert sample.input_ids.tolist() == reference_ids(reference_processor(folder), as_dicts(messages))
    assert supervised(tokenizer, sample.input_ids, sample.labels) == ["Oak.<|im_end|> Elm.<|im_end|>"]


def test_all_does_not_let_text_forge_an_image(folder, tokenizer):
    row = chat(user(IMAGE, "Not <|image_pad|>."), assistant("No."), images=[image_media()])
    sample = encode(encoder_for(folder, allow_token="all"), row)
    assert tokenizer.convert_tokens_to_ids("<|image_pad|>") not in sample.input_ids[sample.media_spans[0].end :]


BITS = ["<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|vision_start|>", "<verdict>", "<|", "im_end|>", *GROUNDING]
TEXTS = st.lists(st.sampled_from([*BITS, " ", "a"]), max_size=6).map("".join)


@given(question=TEXTS, answer=TEXTS)
def test_by_default_text_gives_no_special_token_but_the_grounding_ones(default, tokenizer, question, answer):
    sample = encode(default, chat(user(question), assistant(answer + ".")))
    added = [tokenizer.decode(n) for n in sample.input_ids.tolist() if n in tokenizer.added_tokens_decoder]
    assert [token for token in added if token not in GROUNDING] == ["<|im_start|>", "<|im_end|>"] * 2
    assert len(added) == 4 + sum(text.count(token) for text in (question, answer) for token in GROUNDING)


@pytest.mark.parametrize(
    ("token", "words"),
    [("<risk>", "--add-token '<risk>'"), ("<verdikt>", "Did you mean '<verdict>'"), ("<|image_pad|>", "for media")],
)
def test_a_token_that_cannot_be_allowed_is_a_usage_error(folder, token, words):
    with pytest.raises(UsageError, match=words):
        encoder_for(folder, allow_token=token)
