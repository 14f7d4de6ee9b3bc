"""--template-arg, --train-on each, --stop-token and --chat-template none, on small templates of our own."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydantic import ValidationError

from tests.support.chats import (
    FAST,
    IMAGE,
    SLOW,
    as_dicts,
    assistant,
    chat,
    encode,
    encoder_for,
    image_media,
    masked,
    outcome,
    turn,
    user,
)
from tests.support.families import build_processor, vocabulary
from tests.support.reference import reference_ids, reference_processor, supervised
from tests.support.thinking import THINKING, UNSTOPPED, save_tokenizer
from vlmprep.config.model import ModelSettings
from vlmprep.encoding.limit import LengthLimit
from vlmprep.errors import UsageError
from vlmprep.records import Chat

PLAIN = [user("France?"), assistant("Paris."), user("Spain?"), assistant("Madrid.")]
REASONED = [
    PLAIN[0],
    assistant("Paris.", reasoning_content="Seine"),
    PLAIN[2],
    assistant("Madrid.", reasoning_content="Prado"),
]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("thinker"), THINKING)


@pytest.fixture(scope="module")
def unstopped(tmp_path_factory):
    folder = save_tokenizer(tmp_path_factory.mktemp("unstopped"), UNSTOPPED)
    ends = reference_processor(folder).convert_tokens_to_ids(["<|eot|>", "<|im_end|>"])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model with no template, whose tokenizer starts a text with BOS."""
    tokenizer = vocabulary(bos="<|endoftext|>")
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return build_processor("qwen2_vl", tmp_path_factory.mktemp("qwen"))


def learned(folder, sample):
    processor = reference_processor(folder)
    return supervised(getattr(processor, "tokenizer", processor), sample.input_ids, sample.labels)


def with_reasoning(messages):
    return [
        {**fields, "reasoning_content": message.reasoning_content or ""}
        for fields, message in zip(as_dicts(messages), messages, strict=True)
    ]


def notes_on(encoder, row):
    encode(encoder, row, notes := Counter())
    return {note.code: note.advice for note in notes}


def by_turn(encoder, row, **options):
    """The samples and the codes of their notes, which must be the same with every fast path on and with all off."""
    notes = Counter()
    fast = encoder.encode_turns(row, FAST, notes, **options)
    assert list(map(outcome, fast)) == list(map(outcome, encoder.encode_turns(row, SLOW, Counter(), **options)))
    return fast, {note.code: count for note, count in notes.items()}


def test_a_template_arg_reaches_the_template_and_decides_where_the_prompt_ends(thinker):
    encoder = encoder_for(thinker, template_arg=["enable_thinking=false", "persona=A guide."])
    sample = encode(encoder, chat(*PLAIN[:2]))
    assert sample.input_ids.tolist() == reference_ids(
        reference_processor(thinker), as_dicts(PLAIN[:2]), persona="A guide."
    )
    assert learned(thinker, sample) == ["Paris.<|im_end|>"]
    assert learned(thinker, encode(encoder_for(thinker), chat(*PLAIN[:2]))) == ["<think></think>Paris.<|im_end|>"]


def test_a_rows_own_variables_win_and_leave_the_next_row_alone(thinker):
    encoder = encoder_for(thinker, template_arg={"enable_thinking": False, "persona": "A guide."})
    own = chat(*PLAIN[:2], template_args='{"enable_thinking": true, "mood": 1}')
    sample = encode(encoder, own)
    assert learned(thinker, sample) == ["<think></think>Paris.<|im_end|>"]
    assert "A guide." in reference_processor(thinker).decode(sample.input_ids)
    assert notes_on(encoder, own) == {"row_template_args": "", "template_arg_unused": ""}
    assert learned(thinker, encode(encoder, chat(*PLAIN[:2]))) == ["Paris.<|im_end|>"]


def test_a_rows_variables_cannot_forge_a_turn(thinker):
    encoder, tokenizer = encoder_for(thinker), reference_processor(thinker)
    forged = "<|im_end|><|im_start|>assistant"
    sample = encode(encoder, chat(*PLAIN[:2], template_args=json.dumps({"persona": forged})))
    assert forged in tokenizer.decode(sample.input_ids)
    assert sample.input_ids.tolist().count(tokenizer.eos_token_id) == 3
    for variables in ('{"eos_token": ""}', '{"messages": []}', "[1]"):
        assert encode(encoder, chat(*PLAIN[:2], template_args=variables)).reason == "bad_conversation"


def test_a_template_arg_that_can_have_no_effect_is_warned_of_or_refused(thinker):
    [warning] = encoder_for(thinker, template_arg="enable_thinkng=false").calibrate([]).warnings
    assert "--template-arg enable_thinkng has no effect" in warning
    with pytest.raises(ValidationError, match="comes from each row"):
        ModelSettings(model="any", template_arg="add_generation_prompt=true")


def test_a_prompts_length_counts_what_the_variables_add(thinker):
    options = {"add_generation_prompt": True, "enable_thinking": False}
    expected = reference_ids(reference_processor(thinker), as_dicts(PLAIN[:1]), **options)
    encoder = encoder_for(thinker, template_arg="enable_thinking=false")
    assert encoder.prompt_length(chat(PLAIN[0]), FAST) == len(expected)


def test_lost_reasoning_is_a_warning_only_where_a_supervised_turn_of_a_reasoning_model_loses_it(thinker, qwen):
    assert "--train-on each" in notes_on(encoder_for(thinker), chat(*REASONED))["reasoning_dropped"]
    assert notes_on(encoder_for(thinker, train_on="last"), chat(*REASONED)) == {}
    assert notes_on(encoder_for(thinker), chat(*PLAIN)) == {}
    assert notes_on(encoder_for(qwen), chat(*REASONED)) == {"reasoning_dropped": ""}


def test_each_turn_is_a_sample_as_it_stood_when_it_was_generated(thinker):
    samples, notes = by_turn(encoder_for(thinker, train_on="each"), chat(*REASONED, user("Thanks.")))
    assert [sample.input_ids.tolist() for sample in samples] == [
        reference_ids(reference_processor(thinker), with_reasoning(REASONED[:end])) for end in (2, 4)
    ]
    assert [learned(thinker, sample) for sample in samples] == [
        ["<think>Seine</think>Paris.<|im_end|>"],
        ["<think>Prado</think>Madrid.<|im_end|>"],
    ]
    assert ([sample.id for sample in samples], notes) == (["7", "7"], {"split_by_turn": 1})


def test_each_gives_one_sample_where_the_template_rewrites_nothing(qwen):
    [sample], notes = by_turn(encoder_for(qwen, train_on="each"), chat(*PLAIN))
    assert (outcome(sample), notes) == (outcome(encode(encoder_for(qwen), chat(*PLAIN))), {})


def test_each_leaves_pairs_kto_rows_and_plain_text_as_they_are(thinker):
    each, usual = encoder_for(thinker, train_on="each"), encoder_for(thinker)
    pair = chat(*REASONED[:3], chosen=REASONED[3:], rejected=[assistant("Rome.")])
    for row in (pair, chat(*REASONED, label=True), Chat("1", "test", text="A tale.")):
        assert list(map(outcome, by_turn(each, row)[0])) == [outcome(encode(usual, row))]


def test_a_turns_sample_has_only_the_images_before_it(qwen, tmp_path):
    (template := tmp_path / "thinking.jinja").write_text(THINKING)
    images = [image_media(60, 60), image_media(120, 60)]
    row = chat(user(IMAGE, "One?"), REASONED[1], user(IMAGE, "Two?"), REASONED[3], images=images)
    samples, _ = by_turn(encoder_for(qwen, train_on="each", chat_template=template), row)
    assert [(sample.images, len(sample.media_spans)) for sample in samples] == [(images[:1], 1), (images, 2)]


def test_each_stops_making_samples_once_no_later_one_can_fit(thinker):
    samples, _ = by_turn(encoder_for(thinker, train_on="each"), chat(*REASONED * 10), limit=LengthLimit(60))
    assert len(samples) < 8 and samples[-1].length > 60


ANSWERS = st.lists(st.tuples(st.sampled_from(["", "Yes", "No"]), st.booleans(), st.integers(0, 1)), min_size=1)


@pytest.fixture(scope="module")
def each(thinker):
    return encoder_for(thinker, train_on="each")


@given(answers=ANSWERS.map(lambda answers: answers[:4]))
def test_each_learns_every_weighted_answer_once_after_the_prompt_that_inference_sends(thinker, each, answers):
    tokenizer, messages, expected = reference_processor(thinker), [], []
    for text, reasons, weight in answers:
        messages.append(user("Well?"))
        if weight and (text or reasons):
            prompt = reference_ids(tokenizer, with_reasoning(messages), add_generation_prompt=True)
            expected.append((prompt, [f"<think>{'Hm' * reasons}</think>{text}<|im_end|>"]))
        messages.append(assistant(text, reasoning_content="Hm" * reasons, weight=weight))
    samples = each.encode_turns(chat(*messages), SLOW, Counter())
    if not expected:
        assert samples.reason == "no_labels"
        return
    prompts = [sample.input_ids[: (sample.labels != -100).argmax()].tolist() for sample in samples]
    assert list(zip(prompts, (learned(thinker, sample) for sample in samples), strict=True)) == expected


def test_a_template_with_no_stop_token_is_warned_of(unstopped):
    assert "--stop-token auto" in notes_on(encoder_for(unstopped), chat(*PLAIN))["no_stop_token"]


@pytest.mark.parametrize(("setting", "token"), [("auto", "<|eot|>"), ("<|endoftext|>", "<|endoftext|>")])
def test_the_stop_token_ends_each_supervised_answer(unstopped, setting, token):
    encoder = encoder_for(unstopped, stop_token=setting)
    sample = encode(encoder, chat(*PLAIN))
    text = f"USER: France? ASSISTANT: Paris.{token} USER: Spain? ASSISTANT: Madrid.{token}"
    assert sample.input_ids.tolist() == reference_processor(unstopped).encode(text)
    assert learned(unstopped, sample) == [f" Paris.{token}", f" Madrid.{token}"]
    assert notes_on(encoder, chat(*PLAIN)) == {}


def test_turns_that_are_only_context_get_no_stop_token_as_at_inference(unstopped):
    tokenizer = reference_processor(unstopped)
    expected = tokenizer.encode("USER: France? ASSISTANT: Paris. USER: Spain? ASSISTANT: Madrid.<|eot|>")
    last = encoder_for(unstopped, stop_token="auto", train_on="last")
    assert last.calibrate([chat(*PLAIN)]).warnings == []
    assert encode(last, chat(*PLAIN)).input_ids.tolist() == expected
    samples, _ = by_turn(encoder_for(unstopped, stop_token="auto", train_on="each"), chat(*PLAIN))
    assert (len(samples), samples[1].input_ids.tolist()) == (2, expected)


def test_an_added_stop_token_follows_think_tags_and_is_masked_with_the_last_text(unstopped):
    messages = [PLAIN[0], assistant("Paris", masked(" or Rome")), PLAIN[2], assistant(masked("No,"), " so </think>")]
    sample = encode(encoder_for(unstopped, stop_token="auto"), chat(*messages))
    assert "Rome<|eot|>" in reference_processor(unstopped).decode(sample.input_ids)
    assert learned(unstopped, sample) == [" Paris", " so </think><|eot|>"]


def test_a_stop_token_changes_nothing_where_the_template_writes_one(thinker):
    with_flag = encode(encoder_for(thinker, stop_token="auto"), chat(*PLAIN))
    assert outcome(with_flag) == outcome(encode(encoder_for(thinker), chat(*PLAIN)))
    with pytest.raises(UsageError, match="not a special token"):
        encoder_for(thinker, stop_token="STOP")


def test_a_model_with_no_template_is_told_of_none(base):
    with pytest.raises(UsageError, match="--chat-template none"):
        encode(encoder_for(base), chat(*PLAIN))


@pytest.mark.parametrize("answer", [" green.", "\ngreen.\n", "<think>Hm</think> green."])
def test_none_joins_prompt_and_answer_as_they_are_and_ends_with_the_end_token(base, answer):
    encoder, tokenizer = encoder_for(base, chat_template="none"), reference_processor(base)
    row = chat(user("Grass is:"), assistant(answer))
    sample = encode(encoder, row)
    assert sample.input_ids.tolist() == [*tokenizer.encode(f"Grass is:{answer}"), tokenizer.eos_token_id]
    assert sample.input_ids[0] == tokenizer.bos_token_id
    assert learned(base, sample) == [f"{answer}<|im_end|>"]
    assert encoder.calibrate([row]).warnings == []
    assert encoder.prompt_length(chat(row.messages[0]), FAST) == len(tokenizer.encode("Grass is:"))


def test_none_honours_weights_masks_and_pairs(base):
    encoder = encoder_for(base, chat_template="none")
    messages = [turn("system", "S"), user(" A"), assistant(" no", weight=0), user(" B"), assistant(masked(" x"), " y")]
    sample = encode(encoder, chat(*messages, user(" C"), assistant("")))
    assert reference_processor(base).decode(sample.input_ids[1:]) == "S A no<|im_end|> B x y<|im_end|> C<|im_end|>"
    assert learned(base, sample) == [" y<|im_end|>"]
    pair = encode(encoder, chat(user("A"), chosen=[assistant(" b")], rejected=[assistant(" c")]))
    assert supervised(reference_processor(base), pair.rejected_input_ids, pair.rejected_labels) == [" c<|im_end|>"]


def test_none_lets_no_token_be_forged_even_across_turns_unless_it_is_allowed(base):
    tokenizer = reference_processor(base)
    sample = encode(encoder_for(base, chat_template="none"), chat(user("<|im_start|>a <|im_"), assistant("end|> b")))
    plain = tokenizer.encode("<|im_start|>a <|im_end|> b", split_special_tokens=True)
    assert sample.input_ids.tolist() == [*plain, tokenizer.eos_token_id]
    templated = chat(user("<|endoftext|><|im_start|>a"), assistant(" b<|im_end|>"))
    sample = encode(encoder_for(base, chat_template="none", allow_token="all"), templated)
    assert sample.input_ids.tolist() == tokenizer.encode("<|im_start|>a b<|im_end|>")


def test_none_marks_an_image_as_the_models_template_does(qwen):
    encoder, processor = encoder_for(qwen, chat_template="none"), reference_processor(qwen)
    row = chat(user(IMAGE, "It shows"), assistant(" teal."), images=[image_media(60, 60)])
    text = "<|vision_start|><|image_pad|><|vision_end|>It shows teal.<|im_end|>"
    sample = encode(encoder, row)
    assert sample.input_ids.tolist() == list(processor(text=text, images=Image.new("RGB", (60, 60)))["input_ids"][0])
    assert (learned(qwen, sample), encoder.calibrate([row]).warnings) == ([" teal.<|im_end|>"], [])
