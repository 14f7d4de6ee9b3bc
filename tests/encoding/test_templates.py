"""Every chat template that ships in the trl package, through a tokenizer that has their tags as tokens."""

import json
import random
import re
from collections import Counter
from importlib.metadata import version
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.chats import FAST, as_dicts, assistant, chat, encode, encoder_for, masked, turn, user
from tests.support.reference import reference_ids, reference_processor, supervised
from vlmprep.records import ToolCall

TEMPLATES = sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
TAGGED = [path for path in TEMPLATES if re.search(r"{%-?\s*generation\s*-?%}", path.read_text())]
TAGS = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|</?(?:think|assistant|user|s|\w+_of_\w+)>|\[/?[A-Z_]+\]")
EOS = "<|eos|>"

# How a turn ends, by the start of the template's name. The longest match counts.
STOPS = {
    "": ["<|im_end|>"],
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "glm": ["<|user|>", "<|observation|>", "Lisbon"],  # Nothing follows the last turn.
    "gptoss": ["<|end|>", "<|return|>", "<|call|>"],
    "idefics": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "llava": ["</s>"],
    "mistral": [EOS],
    "muse": ["<|eot|>"],
    "olmo": ["<|im_end|>", EOS],
    "phi3": ["<|end|>"],
    "phi4_mini": ["<|end|>"],
    "smolvlm": ["<end_of_utterance>"],
    "tinyllama": [EOS],
}
HEADERS = re.compile(r"(?i)assistant(?!>)|<\|turn>|<start_of_turn>|CHATBOT|<\|im_start|INST\]|<\|start|<｜User")

# What only the generation tags supervise (-1) and what only we do (1). The tags cover text after the stop token, where
# generation has ended, and parts of the generation prompt. They miss some reasoning, and text that follows the prompt.
DIFFERENCES = {
    0: {"": ".*"},
    -1: {
        "": r"\n",
        "phi": rf"\n?{re.escape(EOS)}",
        "laguna": r"<assistant>\n?(</?think>)?",
        "muse_spark": r"<\|start\|>assistant",
        "smollm3": r"<\|im_start\|>assistant\n",
        ("lfm2_2_5_v3", "lfm3", "nemotron", "qwen3_6_v2", "qwen3_8_v2"): r"<think>\n?",
        "gemma4_v10": r"<\|channel>thought\n",
    },
    1: {
        "mistral_v2": " ",
        "deepseekv4": "</think>",
        ("qwen3_5_think", "qwen3_6", "qwen3_8", "qwen3_thinking"): r"\n",
        ("laguna", "minicpmv4_7", "qwen3_5_nothink"): r"(<think>\n)?Recall maps\n</think>\n*",
    },
}

PLAIN = [user("Capital of France?"), assistant("Paris"), user("And Portugal?"), assistant("Lisbon")]
THINKING = [*PLAIN[:3], assistant("Lisbon", reasoning_content="Recall maps")]
INLINE = [
    PLAIN[0],
    assistant("<think>\nSeine\n</think>\n\nParis"),
    PLAIN[2],
    assistant("<think>\nTagus\n</think>\n\nLisbon"),
]
PARAMETERS = {"type": "object", "properties": {"country": {"type": "string", "description": "Its name."}}}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "An atlas.", "parameters": PARAMETERS}}]
CALLING = [
    user("Capital of Portugal?"),
    assistant(tool_calls=[ToolCall("look_up", '{"country": "Lusitania"}', "call00001")]),
    turn("tool", "Page 12", name="look_up", tool_call_id="call00001"),
    assistant("Lisbon"),
]
CALLING_TWICE = [
    *CALLING[:3],
    assistant(tool_calls=[ToolCall("look_up", '{"country": "Iberia"}', "call00002")]),
    turn("tool", "Page 13", name="look_up", tool_call_id="call00002"),
    INLINE[3],
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One token for each byte and each tag, so that no token lies across the edge of a turn."""
    backend = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|bos|>", eos_token=EOS)
    tokenizer.add_tokens(sorted({tag for path in TEMPLATES for tag in TAGS.findall(path.read_text())}))
    path = tmp_path_factory.mktemp("tags")
    tokenizer.save_pretrained(path)
    return path


class Case:
    def __init__(self, folder, path):
        self.name, self.source = path.stem, path.read_text()
        self.tokenizer, self.encoder = reference_processor(folder), encoder_for(folder, chat_template=path)
        self.takes_system = self.name.removesuffix("_training") not in ("gemma", "mistral_v3")
        self.stops = tuple(STOPS[max(filter(self.name.startswith, STOPS), key=len)])

    def run(self, messages, tools=None):
        notes = Counter()
        sample = encode(self.encoder, chat(*messages, tools=tools and json.dumps(tools)), notes)
        assert not isinstance(sample, Exception), sample
        turns = supervised(self.tokenizer, sample.input_ids, sample.labels)
        return sample, self.tokenizer.decode(sample.input_ids), turns, {note.code for note in notes}

    def reference_messages(self, messages):
        """Content as strings, unless the template takes only parts."""
        dicts = as_dicts(messages)
        if self.name.startswith(("idefics", "llava", "smolvlm")) and "is string" not in self.source:
            dicts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in dicts]
        for message, fields in zip(messages, dicts, strict=True):
            fields |= {key: getattr(message, key) for key in ("reasoning_content", "name", "tool_call_id")}
            for call in message.tool_calls or ():
                as_text = re.fullmatch(r"deepseekv3(_v\d)?", self.name)
                function = {"name": call.name, "arguments": call.arguments if as_text else json.loads(call.arguments)}
                fields["tool_calls"] = [{"type": "function", "id": call.id, "function": function}]
        return dicts

    def expected_ids(self, messages, **options):
        return reference_ids(self.tokenizer, self.reference_messages(messages), chat_template=self.source, **options)


def cases(paths):
    """Every tenth template is also in the quick run."""
    marks = {path: [] if number % 10 == 0 else [pytest.mark.slow] for number, path in enumerate(TEMPLATES)}
    return [pytest.param(path, id=path.stem, marks=marks[path]) for path in paths]


# pytest runs a template's tests together, and so compiles it once, if it has one position in both lists.
@pytest.fixture(scope="module", params=cases(sorted(TEMPLATES, key=lambda path: path not in TAGGED)))
def case(request, folder):
    return Case(folder, request.param)


def test_the_templates_that_the_docs_count_are_those_that_are_tested():
    docs = (Path(__file__).parents[2] / "docs" / "labels.md").read_text()
    total, release = re.search(r"(\d+) chat templates of trl ([\d.]+\d)", docs).groups()
    tagged = re.search(r"(\d+) have generation tags", docs)[1]
    assert (version("trl"), len(TEMPLATES), len(TAGGED)) == (release, int(total), int(tagged))


def test_a_plain_chat_supervises_each_answer_with_its_stop_token_and_nothing_else(case):
    sample, _, turns, _ = case.run(PLAIN)
    assert sample.input_ids.tolist() == case.expected_ids(PLAIN)
    assert len(turns) == 2
    for text, answer in zip(turns, ("Paris", "Lisbon"), strict=True):
        assert text.endswith(case.stops)
        assert not HEADERS.search(text)
        assert TAGS.sub("", text).strip().removeprefix("final").removeprefix("to=user") == answer


@pytest.mark.parametrize(("messages", "thoughts"), [(THINKING, ["Recall maps"]), (INLINE, ["Seine", "Tagus"])])
def test_reasoning_is_supervised_where_the_template_keeps_it_and_reported_where_not(case, messages, thoughts):
    sample, text, turns, notes = case.run(messages)
    assert sample.input_ids.tolist() == case.expected_ids(messages)
    assert len(turns) == 2
    assert "Paris" in turns[0] and "Lisbon" in turns[1] and "?" not in "".join(turns)
    assert all(text.endswith(case.stops) for text in turns)
    assert [word in text for word in thoughts] == [word in "".join(turns) for word in thoughts]
    assert ("reasoning_dropped" in notes) == any(word not in text for word in thoughts)


@pytest.mark.parametrize("messages", [PLAIN, [*INLINE[:3], THINKING[3]]], ids=["plain", "reasoning"])
def test_by_turn_each_answer_is_learned_once_with_what_it_has_as_a_last_turn(case, messages):
    samples = case.encoder.encode_turns(chat(*messages), FAST, Counter())
    turns = [text for sample in samples for text in supervised(case.tokenizer, sample.input_ids, sample.labels)]
    assert len(turns) == 2
    for end, text, sample in zip((2, 4), turns, (samples[0], samples[-1]), strict=True):
        alone = case.tokenizer.decode(case.expected_ids(messages[:end]))
        answer = "Paris" if end == 2 else "Lisbon"
        assert answer in text and ("Seine" in text) == (end == 2 and "Seine" in alone)
        assert case.tokenizer.decode(sample.input_ids).startswith(alone[: alone.rindex(answer)])


def test_a_tool_call_is_supervised_and_its_definition_and_result_are_not(case):
    sample, text, turns, notes = case.run(CALLING, TOOLS)
    if "tools_as_text" not in notes:
        assert sample.input_ids.tolist() == case.expected_ids(CALLING, tools=TOOLS)
    assert len(turns) == 2
    assert "look_up" in turns[0] and "Lusitania" in turns[0] and "Lisbon" in turns[1]
    assert all(text.endswith(case.stops) and not HEADERS.search(text) for text in turns)
    for other in ("Portugal", "An atlas.", "Page 12"):
        assert other in text and other not in "".join(turns)


def test_a_call_that_follows_a_result_is_supervised_like_the_first(case):
    _, text, turns, _ = case.run(CALLING_TWICE, TOOLS)
    assert len(turns) == 3
    assert "Lusitania" in turns[0] and "Iberia" in turns[1] and "Lisbon" in turns[2]
    assert text.count("Page") == 2 and "Page" not in "".join(turns)


def test_supervision_starts_where_the_references_generation_prompt_ends(case):
    """This holds for each turn that the template writes after the very prompt that it would send for that turn."""
    chats = [(PLAIN, None)]
    if not case.name.startswith("diffusion_gemma"):  # It writes a header after a result, but prompts with none.
        chats.append((CALLING_TWICE, TOOLS))
    if case.takes_system:
        chats += [([turn("system", text), *PLAIN], None) for text in ("Be brief. /no_think", "/no_think")]
    for messages, tools in chats:
        sample, _, _, notes = case.run(messages, tools)
        for at, message in enumerate(messages):
            if message.role == "assistant" and "tools_as_text" not in notes:
                prompt = case.expected_ids(messages[:at], tools=tools, add_generation_prompt=True)
                if sample.input_ids[: len(prompt)].tolist() == prompt:
                    assert sample.labels[len(prompt) - 1] == -100 != sample.labels[len(prompt)], (messages, at)


def test_text_beside_a_call_is_supervised_wherever_the_template_puts_it(case):
    messages = [CALLING[0], assistant("I will look_up that", tool_calls=CALLING[1].tool_calls), *CALLING[2:]]
    _, text, turns, notes = case.run(messages, TOOLS)
    assert ("I will" in "".join(turns)) == ("I will" in text) != ("assistant_text_dropped" in notes)
    assert "Lusitania" in turns[0] and "Page 12" not in "".join(turns)


@pytest.mark.parametrize(
    "parts",
    [
        [masked(" Porto,"), " no, Lisbon", masked(" or Porto"), " it is\n"],
        [masked("<think>\nPorto\n</think>\n\n"), "Lisbon"],
        ["<think>Tagus", masked(" Porto"), "</think>Lisbon", masked(" or Porto")],
    ],
    ids=["text", "reasoning", "end"],
)
def test_masked_parts_lose_their_labels_and_nothing_else_changes(case, parts):
    answer = assistant(*parts)
    sample, _, turns, _ = case.run([PLAIN[0], answer])
    whole, _, [all_of_it], _ = case.run([PLAIN[0], assistant("".join(part.text for part in answer.content))])
    assert sample.input_ids.tolist() == whole.input_ids.tolist()
    if answer.content[-1].masked is True:
        all_of_it = all_of_it.rpartition(" or Porto")[0]
    hidden = r" ?Porto,| or Porto| Porto|(<think>\s*)?Porto\s*</think>"
    expected, found = (re.sub(r"\s", "", text) for text in (re.sub(hidden, "", all_of_it), "".join(turns)))
    assert found == expected or ("Porto" not in all_of_it and found == re.sub("</?think>", "", expected))


def test_masked_text_beside_a_call_leaves_the_call_and_its_stop_token_supervised(case):
    messages = [CALLING[0], assistant(masked("I guess"), tool_calls=CALLING[1].tool_calls), *CALLING[2:]]
    _, _, turns, _ = case.run(messages, TOOLS)
    assert "guess" not in "".join(turns) and "Lusitania" in "".join(turns)
    assert sum(text.endswith(case.stops) for text in turns) == 2


@pytest.mark.parametrize("case", cases(TAGGED), indirect=True)
def test_the_mask_of_generation_tags_differs_only_in_the_documented_ways(case):
    for messages, tools in ((PLAIN, None), (THINKING, None), (CALLING, TOOLS)):
        sample, _, _, notes = case.run(messages, tools)
        if "tools_as_text" in notes:
            continue
        theirs = case.tokenizer.apply_chat_template(
            case.reference_messages(messages), tools, chat_template=case.source, return_assistant_tokens_mask=True
        )["assistant_masks"]
        sides = [int(label != -100) - mask for label, mask in zip(sample.labels, theirs, strict=True)]
        for side, run in groupby(zip(sides, sample.input_ids, strict=True), lambda pair: pair[0]):
            text = case.tokenizer.decode([number for _, number in run])
            allowed = [pattern for names, pattern in DIFFERENCES[side].items() if case.name.startswith(names)]
            assert re.fullmatch("|".join(allowed), text, re.DOTALL), (side, text)


BITS = [
    "Zeta",
    "Zeta",
    "Zeta",
    " ",
    "\n",
    "<think>",
    "</think>",
    "<tool_response>",
    "</tool_response>",
    '"',
    "é",
    "<|im_end|>",
]


def random_chat(rng, takes_system):
    def text(owner):
        return "".join(rng.choices(BITS, k=rng.randrange(4))).replace("Zeta", owner)

    messages = [turn("system", text("Theirs"))] * (rng.random() < 0.3 and takes_system)
    calling = rng.random() < 0.4
    for _ in range(rng.randint(1, 2)):
        messages.append(user(text("Theirs") + "Theirs" + text("Theirs")))
        if calling:
            call = ToolCall("look_up", json.dumps({"country": "Ours" + text("Ours")}), "call00001")
            messages.append(assistant(text("Ours") * rng.randrange(2), tool_calls=[call]))
            messages.append(turn("tool", text("Theirs"), name="look_up", tool_call_id="call00001"))
        reasoning = text("Ours") if rng.random() < 0.3 else None
        messages.append(assistant(text("Ours") + "Ours", reasoning_content=reasoning))
    return chat(*messages, tools=json.dumps(TOOLS) if calling else None)


def test_awkward_chats_supervise_all_of_the_assistants_text_and_no_one_elses(case):
    """`encode` also holds the learned skeletons to the rendered text."""
    rng = random.Random(case.name)
    results = [encode(case.encoder, random_chat(rng, case.takes_system)) for _ in range(3)]
    samples = [result for result in results if not isinstance(result, Exception)]
    assert samples
    for sample in samples:
        learned = "".join(supervised(case.tokenizer, sample.input_ids, sample.labels))
        assert learned.count("Ours") == case.tokenizer.decode(sample.input_ids).count("Ours")
        assert "Theirs" not in learned
