import json
import pickle
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.layouts import PNG, assistant, convert, layout_of, paths, row_error, turns, usage_error, user
from vlmprep.notes import Note
from vlmprep.sources.layouts import NAMES, Number

IMAGE = {"bytes": PNG, "path": None}
CHAT = [user("Q"), assistant("A")]
QA = [("user", "Q"), ("assistant", "A")]
VQA = [("user", ..., "Q"), ("assistant", "A")]
CAPTION = [("user", ..., "Describe this image."), ("assistant", "A")]

SHAPES = {
    "gsm8k": ({"question": "Q", "answer": "A"}, QA),
    "MATH": ({"problem": "Q", "level": "1", "solution": "A"}, QA),
    "MetaMathQA": ({"type": "t", "query": "Q", "original_question": "O", "response": "A"}, QA),
    "FLAN": ({"inputs": "Q", "targets": "A"}, QA),
    "input and output": ({"input": "Q", "output": "A"}, QA),
    "prompt and completion": ({"prompt": "Q", "completion": "A"}, QA),
    "TRL completions": ({"prompt": CHAT[:1], "completion": CHAT[1:]}, QA),
    "TRL completions in CSV": ({"prompt": json.dumps(CHAT[:1]), "completion": repr(CHAT[1:])}, QA),
    "Alpaca with its text": ({"instruction": "Q", "input": "", "output": "A", "text": "Below is"}, QA),
    "Dolly": ({"instruction": "Q", "context": "C", "response": "A", "category": "c"}, [("user", "Q\nC"), QA[1]]),
    "OpenOrca": ({"id": "1", "system_prompt": "S", "question": "Q", "response": "A"}, [("system", "S"), *QA]),
    "SQuAD": (
        {"title": "T", "context": "C", "question": "Q", "answers": {"text": ["A"], "answer_start": [0]}},
        [("user", "Q\nC"), QA[1]],
    ),
    "ultrachat_200k": ({"prompt": "Q", "prompt_id": "p", "messages": CHAT}, QA),
    "UltraChat": ({"id": "0", "data": ["Q", "A"]}, QA),
    "LIMA": ({"conversations": ["Q", "A"], "source": "s"}, QA),
    "Capybara": ({"conversation": [{"input": "Q", "output": "A"}]}, QA),
    "XTuner": ({"conversation": [{"system": "S", "input": "Q", "output": "A"}]}, [("system", "S"), *QA]),
    "NuminaMath": ({"problem": "P", "solution": "S", "messages": CHAT}, QA),
    "ms-swift GRPO": ({"messages": CHAT[:1], "solution": "A"}, QA),
    "a conversation under any name": ({"exchange": CHAT, "score": 3}, QA),
    "a struct of lists": ({"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}}, QA),
    "verl": ({"prompt": CHAT[:1], "ability": "math", "reward_model": {"style": "rule", "ground_truth": "A"}}, QA),
    "verl-agent": ({"prompt": [user("<image>Q")], "images": [IMAGE], "answer": "A"}, VQA),
    "RL prompts": ({"prompt": CHAT[:1], "extra_info": {"index": 0}}, QA[:1]),
    "bare prompts": ({"prompt": "Q", "prompt_id": "p"}, QA[:1]),
    "The Cauldron": ({"images": [IMAGE], "texts": [{"user": "Q", "assistant": "A", "source": "s"}]}, VQA),
    "LLaVA-Instruct": (
        {"image": "1.jpg", "conversations": [{"from": "human", "value": "<image>\nQ"}, {"from": "gpt", "value": "A"}]},
        [("user", ..., "\nQ"), QA[1]],
    ),
    "VQAv2": (
        {"multiple_choice_answer": "A", "answers": [{"answer": "B"}], "image_id": 1, "question": "Q", "image": IMAGE},
        VQA,
    ),
    "TextVQA": ({"question": "Q", "image": IMAGE, "image_width": 3, "answers": ["B", "A", "A"]}, VQA),
    "MathVista": ({"question": "Q", "image": "images/1.jpg", "decoded_image": IMAGE, "answer": "A"}, VQA),
    "Geometry3K": ({"images": [IMAGE], "problem": "<image>Q", "answer": "A"}, VQA),
    "MMMU": (
        {"question": "<image 1>Q", "options": "['x', 'y']", "image_1": IMAGE, "image_2": None, "answer": "A"},
        [("user", ..., "Q\nA. x\nB. y"), QA[1]],
    ),
    "bytes under any name": ({"scan": PNG, "question": "Q", "answer": "A"}, VQA),
    "an image folder": ({"file_name": "1.png", "text": "A"}, CAPTION),
    "an image folder with named files": ({"image_file_name": "1.png", "question": "Q", "answer": "A"}, VQA),
    "COCO": ({"image": IMAGE, "caption": ["A", "B"]}, CAPTION),
    "CC3M": ({"__key__": "1", "jpg": PNG, "txt": "A"}, CAPTION),
    "LibriSpeech": ({"file_name": "1.flac", "text": "A"}, [("user", ..., "Transcribe this audio."), QA[1]]),
    "headers in any case": ({" QUESTION": "Q", "Answer ": "A", "System Prompt": "S"}, [("system", "S"), *QA]),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_popular_shape_is_read_with_no_flag(name):
    row, expected = SHAPES[name]
    assert turns(convert(row).messages) == expected
    assert layout_of(row).warnings == []


DOUBTS = {
    "two prompts": ({"instruction": "I", "question": "Q", "answer": "A"}, "--column prompt=question", QA),
    "two answers": ({"question": "Q", "answer": "A", "response": "R"}, "--column response=answer", QA),
    "two headers that differ in case": (
        {"question": "Q", "answer": "A", "Answer": "R"},
        "--column response=answer",
        QA,
    ),
    "two conversations": ({"messages": CHAT, "conversations": CHAT[:1]}, "--column messages=messages", QA),
    "two images": (
        {"question": "Q", "answer": "A", "file_name": "a.png", "mask_file_name": "b.png"},
        "--column images=file_name",
        VQA,
    ),
    "ChartQA": ({"image": IMAGE, "query": "Q", "label": ["A"]}, "--column response=label", VQA),
    "Cosmopedia": ({"prompt": "Q", "text": "A"}, "--column response=text", QA),
    "prompts with notes": ({"prompt": "Q", "notes": "N"}, "--column response=", QA[:1]),
    "a question called text": ({"text": "Q", "answer": "A"}, "--column prompt=text", QA),
    "LLaVA-Bench": ({"image": IMAGE, "text": "Q", "answer": "A"}, "--column prompt=text", VQA),
    "summaries": ({"text": "Q", "summary": "A"}, "--column prompt=text --column response=summary", QA),
    "a header with a space": ({"question": "Q", "best reply": "A"}, "--column 'response=best reply'", QA),
    "MMLU": (
        {"question": "Q", "choices": ["B", "A"], "answer": 1},
        "'{choices[answer]}'",
        [("user", "Q\nA. B\nB. A"), ("assistant", "A")],
    ),
    "a review flag": ({"messages": CHAT, "rejected": "no"}, "--column rejected=", QA),
    "WikiQA": ({"question": "Q", "answer": "A", "label": 0}, "--column kto_tag=", QA),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_a_doubtful_shape_stops_with_its_columns_and_a_flag_that_settles_it(name):
    row, flag, expected = DOUBTS[name]
    message = usage_error(row)
    assert message.startswith("rows.jsonl: ") and f"Columns found: {', '.join(row)}." in message and flag in message
    words = shlex.split(flag)
    settings = {"column": words[1::2]} if words[0] == "--column" else {"response_template": words[0]}
    assert turns(convert(row, **settings).messages) == expected


def test_unknown_columns_stop_the_run_and_can_be_named():
    row = {"Frage": "Q", "Antwort": {"text": "A"}, "Bild": "1.png"}
    assert "--column prompt=NAME" in usage_error(row)
    chat = convert(row, column=["prompt=frage", "response=Antwort.text", "images=Bild"])
    assert (turns(chat.messages), paths(chat.images)) == (VQA, ["1.png"])


def test_the_template_offered_for_two_queries_keeps_the_prompt():
    message = usage_error({"instruction": "Q", "input": "I", "context": "C", "output": "A"})
    assert "--prompt-template '{instruction}\\n{input}\\n{context}'" in message


def test_the_manual_lists_every_usual_name():
    lines = (Path(__file__).parents[3] / "docs" / "layouts.md").read_text().splitlines()
    for field, tiers in NAMES.items():
        ranks = next(line for line in lines if line.startswith(f"| `{field}` |")).split("|")[2].split(";")
        assert [rank.replace("`", "").strip() for rank in ranks[: len(tiers)]] == list(tiers)


def test_answers_whose_questions_are_all_empty_are_not_taken_for_captions():
    assert "--prompt-template" in usage_error({"image": IMAGE, "question": "", "answer": "A"})


def test_one_turn_a_row_is_not_taken_for_plain_text():
    assert "one turn of a conversation" in usage_error({"role": "user", "content": "Q"})


def test_a_mistyped_column_gets_a_suggestion():
    assert "Did you mean 'question'?" in usage_error({"question": "Q", "answer": "A"}, column=["prompt=qeustion"])


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"column": ["text=note", "query=note"]}, "--column query=note"),
        ({"column": ["messages=messages"], "prompt_template": "{note}"}, "--prompt-template"),
        ({"column": ["text=note"], "response_template": "{note}"}, "--response-template"),
    ],
)
def test_a_flag_that_would_do_nothing_is_an_error(settings, flag):
    assert f"no use for {flag}" in usage_error({"messages": CHAT, "note": "N"}, **settings)


def test_the_mapping_and_the_unused_columns_are_told():
    layout = layout_of({"ID": 1, "question": "Q", "hint": "H", "options": ["x"], "answer": "A", "level": 1})
    assert layout.describe() == (
        "question and answer: id <- ID, prompt <- question, query <- hint, options <- options, response <- answer"
    )
    assert (layout.unused, layout.hints, layout.warnings) == (["level"], [], [])


@pytest.mark.parametrize("sampled", [{}, {"input": "", "system": None, "images": [], "tools": "", "history": []}])
def test_columns_that_are_empty_or_absent_in_the_sample_are_read_later(sampled):
    late = {"Input": "I", "system": "S", "images": ["a.png"], "tools": [{"name": "f"}], "history": [["q", "a"]]}
    notes = Counter()
    row = {"instruction": "Q", "output": "A", "id": "x", "extra": 1, **late}
    chat = convert(row, sample=[{"instruction": "Q", "output": "A", **sampled}], notes=notes)
    assert turns(chat.messages) == [("system", "S"), ("user", ..., "q"), ("assistant", "a"), ("user", "Q\nI"), QA[1]]
    assert (chat.id, paths(chat.images), json.loads(chat.tools)[0]["function"]) == ("x", ["a.png"], {"name": "f"})
    assert notes == {Note("unused_column", "rows had the unused column 'extra'"): 1}


def test_a_named_column_of_a_usual_name_may_start_after_the_sample():
    chat = convert({"messages": CHAT, "images": ["a.png"]}, sample=[{"messages": CHAT}], column=["images=images"])
    assert paths(chat.images) == ["a.png"]


def test_numbered_image_columns_may_start_after_the_sample():
    chat = convert({"messages": CHAT, "image_2": "b.png", "image_1": "a.png"}, sample=[{"messages": CHAT}])
    assert paths(chat.images) == ["a.png", "b.png"]


def test_rows_may_differ_in_what_they_call_their_images():
    rows = [{"messages": CHAT, name: f"{name}.png"} for name in ("image", "images", "image_path")]
    assert [paths(convert(row, sample=rows).images) for row in rows] == [
        ["image.png"],
        ["images.png"],
        ["image_path.png"],
    ]


def test_a_file_joined_from_several_layouts_is_read_whole():
    rows = [{"instruction": "Q", "output": "A"}, {"messages": CHAT}, {"question": "Q", "answer": "A"}]
    assert [turns(convert(row, sample=rows).messages) for row in rows] == [QA] * 3
    assert layout_of(*rows).unused == []


@pytest.mark.parametrize("stray", [{"text": "made by a script"}, {"prompt": "Q"}, {"junk": 1}, {"messages": []}])
def test_a_stray_row_is_rejected_and_does_not_change_the_layout(stray):
    error = row_error(stray, sample=[{"messages": CHAT}, stray])
    assert (error.reason, error.id) == ("bad_conversation", "7")


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ("007", "007"),
        ("null", "null"),
        (" a\n", " a\n"),
        (Number("1.50"), "1.50"),
        (12, "12"),
        (0, "0"),
        (False, "false"),
    ],
)
def test_values_and_ids_stay_as_they_were_typed(cell, text):
    chat = convert({"id": cell, "question": cell, "input": cell, "answer": cell})
    assert (chat.id, turns(chat.messages)) == (text, [("user", f"{text}\n{text}"), ("assistant", text)])
    assert type(chat.id) is type(chat.messages[1].content[0].text) is str


def test_the_system_setting_serves_only_chats_that_have_none():
    def system_of(row):
        return turns(convert(row, system="default <image>").messages)[:-2]

    assert (
        system_of({"messages": CHAT}) == system_of({"messages": CHAT, "system": ""}) == [("system", "default <image>")]
    )
    assert system_of({"messages": CHAT, "system": "own"}) == [("system", "own")]
    assert system_of({"messages": [{"role": "system", "content": "own"}, *CHAT]}) == [("system", "own")]
    assert convert({"text": "T"}, system="default").messages == []


@pytest.mark.parametrize("name", SHAPES)
def test_a_layout_can_be_sent_to_a_worker(name):
    row, expected = SHAPES[name]
    layout = pickle.loads(pickle.dumps(layout_of(row)))
    assert turns(layout.convert(row, 0, "s", "/data", Counter()).messages) == expected
    assert layout.has_media == any(... in turn for turn in expected)


def test_layouts_import_nothing_heavy():
    code = "import sys, vlmprep.sources.layouts, vlmprep.sources.finding.dataset_info; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"numpy", "pyarrow", "PIL", "datasets", "torch"}.isdisjoint(loaded)
