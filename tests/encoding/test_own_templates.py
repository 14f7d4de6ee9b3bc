"""Templates given with --chat-template: odd ones that can be labelled, and ones that stop the run."""

from collections import Counter

import pytest

from tests.support.chats import IMAGE, assistant, chat, encode, encoder_for, image_media, turn, user
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.reference import reference_processor, supervised
from vlmprep.errors import UsageError
from vlmprep.notes import Note
from vlmprep.records import ToolCall

TWO_TURNS = [user("France?"), assistant("Paris."), user("Spain?"), assistant("Madrid.")]
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


@pytest.fixture
def with_template(tmp_path):
    def build(source, model=SMOLLM):
        (path := tmp_path / "own.jinja").write_text(source)
        return encoder_for(model, chat_template=path)

    return build


def learned(sample):
    return supervised(reference_processor(SMOLLM), sample.input_ids, sample.labels)


def test_the_template_file_is_among_the_models_files(with_template, tmp_path):
    assert str(tmp_path / "own.jinja") in with_template(CHATML).files


def test_a_template_with_no_generation_prompt_still_masks_its_headers(with_template):
    assert learned(encode(with_template(CHATML), chat(*TWO_TURNS))) == ["Paris.<|im_end|>", "Madrid.<|im_end|>"]


def test_a_template_with_no_stop_token_supervises_the_text_and_says_so(with_template):
    notes = Counter()
    source = "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
    sample = encode(with_template(source), chat(user("### assistant:\nHa"), *TWO_TURNS[1:]), notes)
    assert learned(sample) == ["Paris.", "Madrid."]
    assert [(note.code, note.text, bool(note.advice), count) for note, count in notes.items()] == [
        ("no_stop_token", "chats have a turn with no stop token, as the template writes none", True, 1)
    ]


def test_a_stop_that_is_no_token_does_not_end_an_answer_that_quotes_it(with_template):
    source = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}\n</{{ m.role }}>\n{% endfor %}"
    sample = encode(with_template(source), chat(TWO_TURNS[0], assistant("A\n</assistant>\nB")))
    assert learned(sample) == ["A\n</assistant>\nB\n</assistant>"]


def test_results_become_one_user_turn_where_the_template_has_no_tool_role(with_template):
    source = CHATML.replace("in messages", "in messages if m.role != 'tool'")
    calls = [ToolCall("f", "{}"), ToolCall("g", "{}")]
    messages = [user("Go."), assistant(tool_calls=calls), turn("tool", "One"), turn("tool", "Two"), assistant("Done.")]
    sample = encode(with_template(source), chat(*messages))
    results = "user\n<tool_response>One</tool_response>\n<tool_response>Two</tool_response><|im_end|>"
    assert results in reference_processor(SMOLLM).decode(sample.input_ids)
    assert learned(sample)[1:] == ["Done.<|im_end|>"]


def test_an_empty_result_is_not_supervised_where_answers_have_no_header(with_template):
    turns = "{{ m.content ~ '<|im_end|>' if m.role == 'assistant' else '[IN]\n' ~ m.content ~ '\n[/IN]\n' }}"
    messages = [*TWO_TURNS[:2], turn("tool", "One"), turn("tool", ""), assistant("Done.")]
    sample = encode(with_template("{% for m in messages %}" + turns + "{% endfor %}"), chat(*messages))
    assert learned(sample) == ["Paris.<|im_end|>", "Done.<|im_end|>"]


def test_a_dropped_system_prompt_is_reported_and_a_dropped_question_rejects_the_row(with_template):
    notes = Counter()
    encoder = with_template(CHATML.replace("in messages", "in messages[-4:] if m.role != 'system'"))
    encode(encoder, chat(turn("system", "Be brief."), *TWO_TURNS[:2]), notes)
    assert notes == {Note("system_prompt_dropped", "chats lost a system prompt, as the template drops it"): 1}
    assert encode(encoder, chat(*TWO_TURNS, *TWO_TURNS)).reason == "unsupported_content"


def test_a_chat_that_the_template_refuses_is_rejected_in_the_templates_words(with_template):
    guard = "{{ raise_exception('No system turns.') if messages[0].role == 'system' }}"
    error = encode(with_template(guard + CHATML), chat(turn("system", "Hi."), *TWO_TURNS))
    assert error.reason == "bad_conversation" and "No system turns." in error.message


def test_a_row_whose_wording_steers_the_template_is_rejected_rather_than_guessed(with_template):
    encoder = with_template(
        CHATML.replace("{{ m.content }}", "{{ m.content }}{{ '!' if m.content.endswith('/loud') }}")
    )
    assert encode(encoder, chat(user("Hi /loud"), TWO_TURNS[1])).reason == "unsupported_content"
    assert learned(encode(encoder, chat(user("Hi /loud now"), TWO_TURNS[1]))) == ["Paris.<|im_end|>"]


def test_a_system_prompt_that_steers_only_the_generation_prompt_decides_where_answers_start(with_template):
    turns = CHATML.replace("{{ m.content }}", "{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}")
    prompt = "<|im_start|>assistant\n{{ '<think></think>' if 'quick' in messages[0].content }}"
    encoder = with_template(turns + "{% if add_generation_prompt %}" + prompt + "{% endif %}")
    quick, slow = (chat(turn("system", text), user("2+2?"), assistant("4")) for text in ("Be quick.", "Be slow."))
    assert learned(encode(encoder, quick)) == ["4<|im_end|>"]
    assert learned(encode(encoder, slow)) == ["<think></think>4<|im_end|>"]


def test_an_image_that_the_template_ignores_is_rejected(with_template):
    encoder = with_template(CHATML.replace("m.content", "m.content | map(attribute='text') | join"), SMOLVLM)
    error = encode(encoder, chat(user(IMAGE, "Where?"), TWO_TURNS[1], images=[image_media()]))
    assert error.reason == "unsupported_content" and "0 of this chat's 1 image" in error.message


def test_a_template_that_writes_the_date_is_warned_of(with_template):
    assert "today's date" in with_template("{{ strftime_now('%Y') }}" + CHATML).calibrate([]).warnings[0]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (" ", "is empty"),
        ("{% for m in messages %}", "does not render"),
        (CHATML.replace("in messages", "in messages if m.role == 'user'"), "leaves some of the text out"),
        (CHATML + "{{ '<|im_start|>model\n' if add_generation_prompt }}", "cannot be labelled safely"),
        (CHATML + "{{ '<|bot|>' if add_generation_prompt }}", "cannot be labelled safely"),
        (CHATML.replace("m.content", "m.content[:12]"), "cannot be labelled safely"),
    ],
)
def test_a_template_that_cannot_be_labelled_stops_the_run_with_the_reason(with_template, source, reason):
    with pytest.raises(UsageError, match=reason):
        with_template(source)


def test_a_missing_template_file_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match="Cannot read --chat-template"):
        encoder_for(SMOLLM, chat_template=tmp_path / "absent.jinja")
