"""Masks on parts of an assistant's turn. `encode` holds each chat to the same result with and without skeletons."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chats import IMAGE, as_dicts, assistant, chat, encode, encoder_for, image_media, masked, turn, user
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.reference import reference_ids, reference_processor, supervised
from vlmprep.records import Part, ToolCall

ASK = user("2+2?")
END = "<|im_end|>"
CORRECTED = assistant(masked("It is 5."), " No, 4.")
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ CONTENT }}<|im_end|>\n{% endfor %}"


@pytest.fixture(scope="module")
def smollm():
    return encoder_for(SMOLLM)


def learned(sample, model=SMOLLM):
    processor = reference_processor(model)
    return supervised(getattr(processor, "tokenizer", processor), sample.input_ids, sample.labels)


def with_content(tmp_path, expression):
    (path := tmp_path / "own.jinja").write_text(CHATML.replace("CONTENT", expression))
    return encoder_for(SMOLLM, chat_template=path)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([masked("It is 5."), " No, 4."], [f" No, 4.{END}"]),
        ([masked("It is 5. "), "No, 4."], [f" No, 4.{END}"]),
        ([masked("It is 5.\n"), "No"], [f"No{END}"]),
        (["It is ", masked("five"), " or four"], ["It is", f" or four{END}"]),
        ([masked("It is fi"), "ve or four"], [f" or four{END}"]),
        (["Four.", masked(" Or five.")], ["Four."]),
        (["Four.", masked(" Or five."), "\n"], ["Four."]),
        (["Four.", masked("\n")], ["Four.", END]),
        ([masked("\n\nFive"), " four"], [f" four{END}"]),
        ([masked("<think>\nFive\n</think>\n"), "Four"], [f"Four{END}"]),
        ([masked(f"é{END}中"), f" or {END}"], [f" or {END}{END}"]),
        (["A", masked(" <|im_"), "end|> B"], ["A", f"end|> B{END}"]),
        (["Fo", "ur"], [f"Four{END}"]),
    ],
)
def test_a_mask_switches_off_its_text_and_changes_no_id(smollm, parts, expected):
    answer = assistant(*parts)
    sample = encode(smollm, chat(ASK, answer))
    whole = encode(smollm, chat(ASK, assistant("".join(part.text for part in answer.content))))
    assert sample.input_ids.tolist() == whole.input_ids.tolist()
    assert learned(sample) == expected


@given(st.lists(st.tuples(st.text("ab é中.\n", min_size=1, max_size=6), st.booleans()), min_size=1, max_size=5))
def test_each_token_follows_the_documented_rule(smollm, texts):
    tokenizer = reference_processor(SMOLLM)
    messages = [ASK, assistant("So", *(Part("text", text, is_masked) for text, is_masked in texts))]
    sample = encode(smollm, chat(*messages))
    text = tokenizer.apply_chat_template(as_dicts(messages), tokenize=False)
    stop_is_masked = [False, *(is_masked for own, is_masked in texts if own.strip())][-1]
    flags = [None] * text.rindex("So") + [False, False] + [is_masked for own, is_masked in texts for _ in own]
    if stop_is_masked:
        flags = flags[: len(text[: len(flags)].rstrip())]
    flags += [stop_is_masked] * (len(text) - 1 - len(flags)) + [None]
    encoding = tokenizer(text, return_offsets_mapping=True)
    expected = [
        False in flags[a:b] and not any(flags[at] and not text[at].isspace() for at in range(a, b))
        for a, b in encoding["offset_mapping"]
    ]
    if not any(expected):
        assert sample.reason == "no_labels"
    else:
        assert sample.input_ids.tolist() == encoding["input_ids"]
        assert (sample.labels != -100).tolist() == expected


@pytest.mark.parametrize("parts", [[masked("Five.")], [masked("Fi"), "ve", masked(".")]])
def test_a_chat_with_every_token_masked_is_rejected(smollm, parts):
    error = encode(smollm, chat(ASK, assistant(*parts)))
    assert error.reason == "no_labels" and "masked" in error.message


def test_parts_are_joined_for_a_template_that_reads_them_one_by_one_and_masks_move_with_images():
    answer = assistant(masked("It is 5."), " No, 4.", IMAGE, "See", masked(" five"), " four.")
    images = [image_media(), image_media()]
    sample = encode(encoder_for(SMOLVLM), chat(user(IMAGE, "2+2?"), answer, images=images))
    texts = [{"type": "text", "text": text} for text in ("2+2?", "It is 5. No, 4.", "See five four.")]
    messages = [
        {"role": "user", "content": [{"type": "image"}, texts[0]]},
        {"role": "assistant", "content": [texts[1], {"type": "image"}, texts[2]]},
    ]
    expected = reference_ids(reference_processor(SMOLVLM), messages, [image.data for image in images])
    assert sample.input_ids.tolist() == expected
    assert learned(sample, SMOLVLM) == [" No, 4.", "See", " four.<end_of_utterance>"]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("m.content | trim", f' "No".{END}'),
        ("m.content | replace('No', 'Not so')", f' "Not so".\n{END}'),
        ("m.content | replace('It is', 'I think that it is')", f' "No".\n{END}'),
        ("m.content[0].text", f' "No".\n{END}'),
        ("m.content | map(attribute='text') | join(' & ')", f' "No".\n{END}'),
    ],
)
def test_a_mask_follows_text_that_the_template_rewrites(tmp_path, expression, expected):
    sample = encode(with_content(tmp_path, expression), chat(ASK, assistant(masked("  It is 5"), ' "No".\n')))
    assert learned(sample) == [expected]


@pytest.mark.parametrize("expression", ["m.content | replace('5. No', '')", "m.content.split('is')[-1]"])
def test_a_mask_whose_end_the_template_cuts_away_rejects_the_row(tmp_path, expression):
    error = encode(with_content(tmp_path, expression), chat(ASK, CORRECTED))
    assert error.reason == "unsupported_content" and "mask cannot be placed" in error.message


def test_a_call_that_is_written_as_text_stays_supervised_after_masked_text(smollm):
    call = assistant(masked("Let me guess."), tool_calls=[ToolCall("add", "{}")])
    sample = encode(smollm, chat(ASK, call, turn("tool", "4"), CORRECTED))
    assert learned(sample) == [f'\n<tool_call>{{"name": "add", "arguments": {{}}}}</tool_call>{END}', f" No, 4.{END}"]


def test_masks_hold_in_the_last_turn_and_on_both_sides_of_a_pair(smollm):
    twice = chat(ASK, assistant("Three", masked(" or")), ASK, CORRECTED)
    assert learned(encode(encoder_for(SMOLLM, train_on="last"), twice)) == [f" No, 4.{END}"]
    pair = encode(smollm, chat(ASK, CORRECTED, ASK, chosen=[CORRECTED], rejected=[assistant("Six", masked(" or"))]))
    assert learned(pair) == [f" No, 4.{END}"]
    assert supervised(reference_processor(SMOLLM), pair.rejected_input_ids, pair.rejected_labels) == ["Six"]


def test_train_on_all_passes_over_masks_as_it_does_weights_and_warns():
    notes = Counter()
    sample = encode(encoder_for(SMOLLM, train_on="all"), chat(ASK, CORRECTED), notes)
    assert "It is 5. No, 4." in "".join(learned(sample))
    assert [(note.code, bool(note.advice)) for note in notes] == [("masks_ignored", True)]
