"""Chats that are filled into skeletons and tokenized together must come out as they do one by one, by Jinja."""

import json
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.chats import FAST, SLOW, assistant, chat, encoder_for, masked, outcome, turn, user
from tests.support.families import vocabulary
from tests.support.thinking import THINKING, UNSTOPPED, save_tokenizer
from vlmprep.encoding.template.shapes import take_apart
from vlmprep.encoding.tokens.kernel import Kernel
from vlmprep.records import Chat, ToolCall

QWEN = (Path(find_spec("trl").origin).parent / "chat_templates" / "qwen2_5.jinja").read_text()
# It writes the system prompt last, acts on a word, and takes a call's arguments as text.
ODD = (
    "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}{{ '!' if 'ab' in m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name + call.function.arguments }}{% endfor %}<|im_end|>{% endfor %}"
    "{{ messages[0].content if messages[0].role == 'system' }}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)

# Each of these is all that is odd about its chat, so that nothing else sends the chat the slow way.
ODD_TEXTS = ["", " a\n", "ab", "é中", "<think>a</think>b", "<|eot|>", "a <|eot|>\n", "\ud800"]
ARGUMENTS = ["{}", '{"a":1e-7}', '{"a": "<|eot|>"}', '{"a": "\\u003c|eot|>"}', '"<|eot|>"', '{"a": NaN}', "{"]
TOOLS = ["[]", *(json.dumps([{"function": {"name": name}}]) for name in ("f", "<|eot|>"))]
QUESTION, ANSWER = user("Why?"), assistant("Thus.")
EXCHANGES = [
    *((user(text), ANSWER) for text in ODD_TEXTS),
    *((QUESTION, assistant(text)) for text in ODD_TEXTS),
    *((QUESTION, assistant("Thus.", reasoning_content=text)) for text in ("Hm.", "<|eot|>")),
    *((QUESTION, assistant(tool_calls=[ToolCall("f", text)]), turn("tool", "Dry"), ANSWER) for text in ARGUMENTS),
    (QUESTION, assistant(tool_calls=[ToolCall("<|eot|>", "{}")])),
    (QUESTION, assistant("Thus.", weight=0)),
    (QUESTION, assistant(masked("Thus."))),
    (QUESTION, assistant(masked("So "), "thus.")),
    (QUESTION, assistant("<|eo", "t|>")),
    (QUESTION, assistant("a", "b")),
    (turn("system", "Be brief."), QUESTION, ANSWER),
    (QUESTION,),
]
CHATS = st.builds(
    lambda exchanges, **fields: chat(*sum(exchanges, ()), **fields),
    st.lists(st.just((QUESTION, ANSWER)) | st.sampled_from(EXCHANGES), min_size=1, max_size=3),
    tools=st.none() | st.sampled_from(TOOLS),
    label=st.none() | st.booleans(),
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(2**63, 2**70) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    def made(template, **flags):
        return encoder_for(save_tokenizer(tmp_path_factory.mktemp("model"), template), **flags)

    return [
        made(QWEN),
        made(THINKING),
        made(THINKING, train_on="last"),
        made(UNSTOPPED, stop_token="<|eot|>"),
        made(ODD),
    ]


def results(encoder, rows, fast_paths):
    found = encoder.encode(rows, fast_paths, notes := Counter())
    return [(outcome(one), getattr(one, "kind", None), getattr(one, "label", None)) for one in found], notes


@settings(max_examples=25)
@given(rows=st.lists(CHATS, max_size=4))
@example(rows=[chat(*exchange, *later) for exchange in EXCHANGES for later in ((), (QUESTION, ANSWER))])
@example(rows=[chat(QUESTION, ANSWER, tools=tools) for tools in TOOLS])
def test_a_batch_gives_the_samples_errors_and_notes_of_the_reference(encoders, rows):
    for encoder in encoders:
        assert results(encoder, rows, FAST) == results(encoder, rows, SLOW)


def test_a_typed_control_token_that_ends_in_white_space_stays_text(tmp_path):
    tokenizer = vocabulary("<|endoftext|>", "<|sep|>\n")
    tokenizer.chat_template = THINKING
    tokenizer.save_pretrained(tmp_path)
    (sample,) = encoder_for(tmp_path).encode([chat(user("Why?<|sep|>\n"), ANSWER)], FAST, Counter())
    assert tokenizer.convert_tokens_to_ids("<|sep|>\n") not in sample.input_ids


@settings(max_examples=30)
@given(value=st.dictionaries(st.text(max_size=2), JSON, min_size=1, max_size=3), is_ascii=st.booleans())
def test_json_is_taken_out_as_a_template_would_write_it(value, is_ascii):
    typed = json.dumps(value, ensure_ascii=is_ascii, separators=(",", ":"))
    _, cores, _ = take_apart([assistant(tool_calls=[ToolCall("f", typed)])], f"[{typed}]", text_arguments=False)
    assert cores == [json.dumps(value, ensure_ascii=False), "f", json.dumps(value, ensure_ascii=False)]


def test_usual_chats_share_one_call_of_the_kernel_and_others_keep_their_places(encoders, monkeypatch):
    given_texts, original = [], Kernel.encode_many
    monkeypatch.setattr(
        Kernel, "encode_many", lambda self, texts, *rest: given_texts.append(texts) or original(self, texts, *rest)
    )
    call = assistant(tool_calls=[ToolCall("f", '{"a": 1}')])
    rows = [
        chat(user("Why?"), assistant("Thus.")),
        chat(user("<|eot|>"), assistant("No.")),
        Chat("1", "test", text="Plain."),
        chat(user("Rain?\n"), call, turn("tool", "Dry"), assistant("No."), tools=TOOLS[1]),
    ]
    assert results(encoders[0], rows, FAST) == results(encoders[0], rows, SLOW)
    assert [[("Why?" in text, "Rain?" in text) for text in texts] for texts in given_texts] == [
        [(True, False), (False, True)]
    ]


def test_a_wrong_batch_switches_the_kernel_off_aloud(encoders, monkeypatch):
    original = Kernel.encode_many
    monkeypatch.setattr(Kernel, "encode_many", lambda self, texts, *_: original(self, texts, [[]] * len(texts)))
    fast_paths = encoders[0].calibrate([chat(user("Why?"), assistant("Thus."))])
    assert (fast_paths.skeletons, fast_paths.kernel, len(fast_paths.warnings)) == (True, False, 1)
