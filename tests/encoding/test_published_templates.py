"""Labels on the templates and tokenizers that Qwen3.5, Gemma 4, GLM-4V and Qwen2.5-Omni are published with."""

import json
from collections import Counter
from functools import cache

import pytest
from transformers import AutoTokenizer

from tests.support.chats import FAST, assistant, chat, encode, encoder_for, turn, user
from tests.support.reference import reference_ids, supervised
from vlmprep.records import ToolCall

pytestmark = pytest.mark.slow

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": PARAMETERS}}]
MESSAGES = [
    user("Rain?"),
    assistant(reasoning_content="Ask.", tool_calls=[ToolCall("weather", '{"city": "Oslo"}')]),
    turn("tool", "Dry", name="weather"),
    assistant("No.", reasoning_content="It is dry."),
    user("Sure?"),
    assistant("Yes.", reasoning_content="I looked."),
]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
DICTS = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [CALL]},
    {"role": "tool", "content": "Dry", "name": "weather"},
    {"role": "assistant", "content": "No.", "reasoning_content": "It is dry."},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Yes.", "reasoning_content": "I looked."},
]
ROW = chat(*MESSAGES, tools=json.dumps(TOOLS))
QWEN_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call><|im_end|>"
GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>'
SPELLED_CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'

tokenizer_of = cache(AutoTokenizer.from_pretrained)


@pytest.fixture(scope="module")
def models(real_data):
    return real_data / "models"


def learned(folder, sample):
    return supervised(tokenizer_of(folder), sample.input_ids, sample.labels)


def advice(encoder, row):
    encode(encoder, row, notes := Counter())
    return " ".join(note.advice for note in notes)


@pytest.mark.parametrize(
    ("name", "whole", "by_turn"),
    [
        (
            "qwen3_5",
            [QWEN_CALL, "No.<|im_end|>", "I looked.\n</think>\n\nYes.<|im_end|>"],
            [
                f"Ask.\n</think>\n\n{QWEN_CALL}",
                "It is dry.\n</think>\n\nNo.<|im_end|>",
                "I looked.\n</think>\n\nYes.<|im_end|>",
            ],
        ),
        (
            "gemma4",
            [GEMMA_CALL, "No.<turn|>", "Yes.<turn|>"],
            [f"<|channel>thought\nAsk.\n<channel|>{GEMMA_CALL}", "No.<turn|>", "Yes.<turn|>"],
        ),
    ],
)
def test_a_thinking_model_learns_each_turn_after_the_prompt_that_inference_sends(models, name, whole, by_turn):
    folder, options = models / name, {"tools": TOOLS, "enable_thinking": True}
    encoder, tokenizer = encoder_for(folder, template_arg="enable_thinking=true"), tokenizer_of(folder)
    sample = encode(encoder, ROW)
    assert (sample.input_ids.tolist(), learned(folder, sample)) == (reference_ids(tokenizer, DICTS, **options), whole)
    assert "--train-on each" in advice(encoder, ROW)
    samples = encoder.encode_turns(ROW, FAST, Counter())
    assert [learned(folder, sample) for sample in samples] == [[text] for text in by_turn]
    for at, sample in zip((1, 3, 5), samples, strict=True):
        assert sample.input_ids.tolist() == reference_ids(tokenizer, DICTS[: at + 1], **options)
        prompt = reference_ids(tokenizer, DICTS[:at], add_generation_prompt=True, **options)
        assert sample.input_ids[: (sample.labels != -100).argmax()].tolist() == prompt


def test_qwen3_5_masks_the_empty_think_block_unless_the_row_thinks_and_reads_inline_reasoning(models):
    folder = models / "qwen3_5"
    encoder, plain = encoder_for(folder), [user("Rain?"), assistant("No.")]
    assert learned(folder, encode(encoder, chat(*plain))) == ["No.<|im_end|>"]
    thinking = chat(*plain, template_args='{"enable_thinking": true}')
    assert learned(folder, encode(encoder, thinking)) == ["\n\n</think>\n\nNo.<|im_end|>"]
    inline = chat(plain[0], assistant("<think>Dry.</think>No."), *plain)
    assert "--train-on each" in advice(encoder, inline)
    samples = encoder.encode_turns(inline, FAST, Counter())
    assert [learned(folder, sample) for sample in samples] == [["Dry.\n</think>\n\nNo.<|im_end|>"], ["No.<|im_end|>"]]


def test_gemma4_is_warned_of_for_dropping_even_the_last_answers_reasoning(models):
    assert "--chat-template" in advice(encoder_for(models / "gemma4"), chat(*MESSAGES[4:]))


def test_a_turn_that_does_not_follow_the_generation_prompt_is_a_warning(models):
    encoder, plain = encoder_for(models / "qwen3_5"), [user("Rain?"), assistant("No.")]
    assert advice(encoder, chat(*plain)) == ""
    assert "--train-on each" in advice(encoder, chat(*plain, *plain))
    assert "enable_thinking=true" in advice(encoder, chat(*MESSAGES[4:]))
    assert advice(encoder, chat(*MESSAGES[4:], template_args='{"enable_thinking": true}')) == ""


def test_gemma4_is_warned_of_for_ending_the_turn_before_the_answer(models):
    call = assistant("Let me see.", tool_calls=MESSAGES[1].tool_calls)
    row = chat(MESSAGES[0], call, MESSAGES[2], assistant("No."), tools=json.dumps(TOOLS))
    assert "stop there without answering" in advice(encoder_for(models / "gemma4"), row)


def test_glm4v_is_warned_of_for_dropping_reasoning(models):
    assert "inside <think> tags" in advice(encoder_for(models / "glm4v"), chat(*MESSAGES[4:]))


def test_glm4v_learns_to_stop_only_with_a_stop_token(models):
    folder = models / "glm4v"
    answer = "<think>Look.</think><answer><|begin_of_box|>[[1,2,3,4]]<|end_of_box|></answer>"
    row, tokenizer = chat(user("Where?"), assistant(answer)), tokenizer_of(folder)
    assert "--stop-token auto" in advice(encoder_for(folder), row)
    encoder = encoder_for(folder, stop_token="auto")
    expected = reference_ids(
        tokenizer, [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": answer}]
    )
    assert encode(encoder, row).input_ids.tolist() == [*expected, tokenizer.eos_token_id]
    assert learned(folder, encode(encoder, ROW)) == [f"{SPELLED_CALL}<|user|>", "No.<|user|>", "Yes.<|endoftext|>"]


def test_qwen2_5_omni_gets_its_calls_as_text_and_one_sample(models):
    folder = models / "qwen2_5_omni"
    encoder = encoder_for(folder)
    [sample] = encoder.encode_turns(ROW, FAST, Counter())
    assert learned(folder, sample) == [f"{text}<|im_end|>" for text in (SPELLED_CALL, "No.", "Yes.")]
    assert encode(encoder, chat(*MESSAGES[4:])).input_ids.tolist() == reference_ids(tokenizer_of(folder), DICTS[4:])


def test_qwen3_vl_writes_no_line_for_the_empty_text_of_a_call(models):
    folder = models / "qwen3_vl"
    sample = encode(encoder_for(folder), ROW)
    assert sample.input_ids.tolist() == reference_ids(
        tokenizer_of(folder),
        DICTS,
        tools=TOOLS,
        chat_template=json.loads((folder / "chat_template.json").read_text())["chat_template"],
    )
    assert learned(folder, sample)[0].startswith("<tool_call>")


def test_qwen_vl_writes_a_box_with_its_own_tokens(models):
    folder, box = models / "qwen2_vl", "<|box_start|>(0,0),(9,9)<|box_end|>"
    sample = encode(encoder_for(folder), chat(user("Where?"), assistant(box)))
    assert sample.labels[sample.labels != -100].tolist() == tokenizer_of(folder).encode(f"{box}<|im_end|>")
