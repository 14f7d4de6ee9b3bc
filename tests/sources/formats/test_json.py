import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.reading import chats, jsonl, numbered, pairs, rejections, texts, texts_of, turns, write
from vlmprep.errors import DataError, UsageError
from vlmprep.sources.formats import json_files

GOOD = '{"question": "q", "answer": "a"}'


@pytest.mark.parametrize("join", ["\n".join, lambda rows: f"[{','.join(rows)}]"])
def test_values_stay_as_they_were_typed(join, tmp_path):
    answers = ['"1.50"', '"007"', '"null"', "12", "1.50", "1e5", "123456789012345678901234567890"]
    rows = [f'{{"id": "000123", "question": "q", "answer": {answer}}}' for answer in answers]
    found = chats(write(tmp_path / "a.json", join(rows)))
    assert [(chat.id, turns(chat)[1]) for chat in found] == [("000123", answer.strip('"')) for answer in answers]


@pytest.mark.slow
@pytest.mark.parametrize("following", [0, 1000])
def test_the_first_row_with_images_may_follow_50000_without(following, tmp_path):
    rows = [*pairs(50_000), {"question": "<image>q", "answer": "a", "images": ["a.png"]}, *pairs(following)]
    found = chats(write(tmp_path / "a.jsonl", jsonl(rows)))
    assert len(found) == len(rows)
    assert [(chat.id, chat.images[0].path) for chat in found if chat.images] == [("50000", str(tmp_path / "a.png"))]


def test_a_field_may_be_a_string_in_one_row_and_a_list_in_the_next(tmp_path):
    answer = {"role": "assistant", "content": "a"}
    parts = [{"type": "image"}, {"type": "text", "text": "q"}]
    rows = [
        {"image": "a.png", "messages": [{"role": "user", "content": "<image>q"}, answer]},
        {"image": ["a.png"], "messages": [{"role": "user", "content": parts}, answer]},
    ]
    found = chats(write(tmp_path / "a.jsonl", jsonl(rows)), media_root="/media")
    assert [(turns(chat), [image.path for image in chat.images]) for chat in found] == [
        (("[image]q", "a"), ["/media/a.png"])
    ] * 2


def test_one_broken_line_is_rejected_with_its_number(tmp_path):
    lines = [GOOD] * 20_000
    lines[5] = ""
    lines[12_344] = '{"question": "q", "answer": '
    ((number, error),) = rejections(write(tmp_path / "a.jsonl", "\n".join(lines))).items()
    assert (number, error.reason, error.id) == (12_345, "unreadable", "12343")


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"question": "q",', "not valid JSON"),
        (b"// exported today", "not valid JSON"),
        (b'{"question": "\xff", "answer": "a"}', "not UTF-8"),
        (b'{"question": "\\ud83d", "answer": "a"}', "half of a character"),
        (b"null", "not a JSON object"),
        (b'{"answer": ' + b"1" * 5000 + b"}", "thousands of digits"),
    ],
)
def test_a_bad_first_line_costs_only_itself(name, line, cause, tmp_path):
    found = numbered(write(tmp_path / name, line + f"\n{GOOD}\n{GOOD}\n".encode()))
    assert cause in found[0][1].message
    assert [(number, turns(chat)) for number, chat in found[1:]] == [(2, ("q", "a")), (3, ("q", "a"))]


@pytest.mark.parametrize(
    "text",
    [
        '[{"question": "q", "answer": "a", "score": NaN, "other": -Infinity}, {"question": "q", "answer": "a"}]',
        f"[{GOOD},\n{GOOD},\n]",
        f"{GOOD}\n\ufeff{GOOD}\n",
        f"{GOOD}{GOOD}",
        '{"question": "q", "answer": "a", "tags": [1,],}\n' * 2,
        f"{GOOD},\n{GOOD},\n",
        '{"question": ["q", "q"], "answer": ["a", "a"]}',
        '{"columns": ["question", "answer"], "index": [0, 1], "data": [["q", "a"], ["q", "a"]]}',
    ],
)
def test_json_as_scripts_and_editors_leave_it_is_read(text, tmp_path):
    assert texts(write(tmp_path / "a.json", text)) == [("q", "a")] * 2


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "value",
    [
        {"question": "q", "answer": "a", "notes": [{"text": "checked"}]},
        {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}], "tools": []},
        {"messages": [{"content": [{"type": "text", "text": "q"}], "role": "user"}, {"role": "gpt", "content": "a"}]},
        [[{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]],
    ],
)
def test_a_file_may_hold_a_single_row(value, indent, tmp_path):
    assert texts(write(tmp_path / "a.json", json.dumps(value, indent=indent))) == [("q", "a")]


def test_forgiving_a_last_comma_leaves_text_alone(tmp_path):
    assert texts(write(tmp_path / "a.jsonl", '{"question": "\\",]", "answer": "[1,]",}')) == [('",]', "[1,]")]


def test_several_lists_of_rows_need_a_key(tmp_path):
    path = write(tmp_path / "a.json", json.dumps({"easy": pairs(1), "hard": pairs(3)}))
    with pytest.raises(UsageError, match=r"'easy', 'hard'.*--json-key"):
        chats(path)
    assert texts(path, json_key="hard") == texts_of(pairs(3))
    with pytest.raises(UsageError, match="no rows under 'medium'"):
        chats(path, json_key="medium")


def test_a_wrapper_on_one_line_of_a_jsonl_file_is_opened_by_its_key(tmp_path):
    assert texts(write(tmp_path / "a.jsonl", jsonl([{"data": pairs(3)}])), json_key="data") == texts_of(pairs(3))


@pytest.mark.parametrize("broken", ['{"question": "a " b"}', '{"question": "a "b" c"}', GOOD + GOOD, "", '{"a": [}'])
def test_broken_syntax_in_an_array_stops_with_its_line(broken, tmp_path):
    path = write(tmp_path / "a.json", "[\n" + ",\n".join([GOOD] * 300 + [broken] + [GOOD] * 300) + "\n]")
    with pytest.raises(DataError, match=r"a\.json, line 30[12]"):
        numbered(path)


def test_rows_after_the_end_of_an_array_are_not_dropped(tmp_path):
    with pytest.raises(DataError, match="goes on after its JSON ends"):
        chats(write(tmp_path / "a.json", json.dumps(pairs(2), indent=1) * 2))


def test_arrays_of_rows_on_several_lines_are_not_taken_for_chats(tmp_path):
    assert len(rejections(write(tmp_path / "a.jsonl", jsonl([*pairs(2), pairs(2)])))) == 1


def test_an_item_that_is_no_row_is_rejected_with_its_position(tmp_path):
    assert list(rejections(write(tmp_path / "a.json", f"[{GOOD}, null, {GOOD}, 7]"))) == [1, 3]


@given(st.lists(st.text('\\"[]{},: \nxé', max_size=12), min_size=1, max_size=8), st.integers(1, 9), st.booleans())
def test_an_array_is_split_right_wherever_its_blocks_end(tmp_path, strings, block, indent):
    rows = [{"question": f"q{text}", "answer": f"{text}a", "more": [{text: text}]} for text in strings]
    path = write(tmp_path / "a.json", json.dumps(rows, indent=indent or None))
    with mock.patch.object(json_files, "BLOCK", block):
        assert texts(path) == texts_of(rows)
