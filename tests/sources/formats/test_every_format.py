import gzip
import json
import pickle
from collections import Counter

import fsspec
import pytest
import zstandard

from tests.support.formats import WRITERS, delimited
from tests.support.reading import chats, chunks_of, jsonl, pairs, read, texts, texts_of, turns, write
from vlmprep.errors import DataError

AWKWARD = [
    {"question": 'He said "hi", twice; then\tleft', "answer": "line one\n\nline two"},
    {"question": "三角形 é 🙂", "answer": "007"},
    {"question": 'ends in \\", {"a": [1', "answer": "back\\"},
    {"question": "null", "answer": "1.50"},
]


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_text_that_was_written(name, tmp_path):
    found = chats(write(tmp_path / name, WRITERS[name](AWKWARD)))
    assert list(map(turns, found)) == texts_of(AWKWARD)
    assert [chat.id for chat in found] == ["0", "1", "2", "3"]


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_conversations(name, tmp_path):
    roles = ["system", "user", "assistant", "user", "assistant"]
    rows = [
        {"id": f"00{index}", "messages": [{"role": role, "content": f'{role} "{index}"'} for role in roles]}
        for index in range(5)
    ]
    found = chats(write(tmp_path / name, WRITERS[name](rows)))
    assert [(chat.id, [message.role for message in chat.messages], turns(chat)) for chat in found] == [
        (row["id"], roles, tuple(turn["content"] for turn in row["messages"])) for row in rows
    ]


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_is_read_from_a_url_up_to_a_limit(name):
    fsspec.filesystem("memory").pipe(f"/formats/{name}", WRITERS[name](pairs(300)))
    assert texts(f"memory://formats/{name}", limit=290) == texts_of(pairs(290))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["rows.jsonl", "array.json", "wrapped.json", "keyed.json", "rows.csv", "rows.parquet", "stream.arrow"]
)
def test_a_large_file_is_cut_into_chunks_that_workers_read_in_any_order(name, tmp_path):
    rows = pairs(17_000)
    chunks = pickle.loads(pickle.dumps(chunks_of(write(tmp_path / name, WRITERS[name](rows)))))
    assert len(chunks) == 3
    assert max(chunk.rows for chunk in chunks) <= 8192
    backwards = [[turns(chat) for _, chat in read(chunk, 0, Counter())] for chunk in reversed(chunks)]
    assert [pair for part in reversed(backwards) for pair in part] == texts_of(rows)


def test_rows_with_media_make_small_chunks(tmp_path):
    rows = [row | {"image": "a.png"} for row in pairs(600)]
    assert [chunk.rows for chunk in chunks_of(write(tmp_path / "a.jsonl", jsonl(rows)))] == [256, 256, 88]


SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "zstd as pzstd writes it": lambda text: b"\x50\x2a\x4d\x18\0\0\0\0" + zstandard.compress(text.encode()),
    "gzip under a plain name": lambda text: gzip.compress(text.encode("utf-8-sig")),
}
TEXTS = {
    "a.jsonl": jsonl,
    "a.JSON": lambda rows: json.dumps(rows, indent=1, ensure_ascii=False),
    "a.csv": lambda rows: delimited(rows, lineterminator="\n"),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("name", TEXTS)
def test_text_files_are_read_however_they_were_saved(name, how, tmp_path):
    rows = [{"Question": "Où, 三?", "ANSWER": "Là 🙂"}] * 300
    assert texts(write(tmp_path / name, SAVED[how](TEXTS[name](rows)))) == [("Où, 三?", "Là 🙂")] * 300


@pytest.mark.parametrize("name", TEXTS)
def test_another_encoding_is_asked_for_and_then_read(name, tmp_path):
    path = write(tmp_path / name, TEXTS[name]([{"question": "你好", "answer": "表"}]).encode("gbk"))
    with pytest.raises(DataError, match="--encoding"):
        chats(path)
    assert texts(path, encoding="gbk") == [("你好", "表")]


LINES = {"rows.jsonl", "lines.json", "rows.csv", "rows.tsv"}  # Nothing in these says that more should follow.


@pytest.mark.parametrize("share", [0.35, 0.6, 0.9])
@pytest.mark.parametrize("name", sorted(WRITERS.keys() - LINES))
def test_a_file_that_is_cut_off_is_an_error_and_not_a_short_read(name, share, tmp_path):
    data = WRITERS[name](pairs(100))
    with pytest.raises(DataError, match=name):
        chats(write(tmp_path / name, data[: int(len(data) * share)]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rows.jsonl.gz", "array.json", "rows.csv.gz"])
def test_a_limit_does_not_read_the_rest_of_a_file(name, tmp_path):
    path = write(tmp_path / name, WRITERS[name](pairs(80_000))[:-50])
    assert texts(path, limit=3) == texts_of(pairs(3))


def test_a_file_that_shrinks_after_it_was_cut_is_an_error(tmp_path):
    (chunk,) = chunks_of(write(tmp_path / "a.jsonl", jsonl(pairs(5))))
    write(tmp_path / "a.jsonl", jsonl(pairs(4)))
    with pytest.raises(DataError, match="changed while it was read"):
        list(read(chunk, 0, Counter()))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt", "a.tar"])
def test_an_empty_file_has_no_chunks(name, tmp_path):
    assert chunks_of(write(tmp_path / name, b"")) == []


def test_text_is_not_misjudged_by_its_first_letters(tmp_path):
    assert [chat.text for chat in chats(write(tmp_path / "a.txt", "BZh is how bzip2 starts"))] == [
        "BZh is how bzip2 starts"
    ]
    quoted = "“A quote opens this line”"
    assert [chat.text for chat in chats(write(tmp_path / "b.txt", quoted.encode("utf-16-le")))] == [quoted]


def test_a_git_lfs_pointer_is_named_as_one(tmp_path):
    with pytest.raises(DataError, match="git lfs pull"):
        chats(write(tmp_path / "a.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n"))


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("line", ["one", " two", "three"]), ("paragraph", ["one\n two", "three"]), ("file", ["one\n two\n\n\nthree"])],
)
def test_plain_text_is_read_by_line_paragraph_or_file(unit, expected, tmp_path):
    path = write(tmp_path / "a.txt", "\r\none\r\n two\r\n\r\n\r\nthree\r\n")
    assert [chat.text for chat in chats(path, text_rows=unit)] == expected
