import gzip
import io
import json
import random
import resource
import subprocess
import sys
import tarfile
from pathlib import Path

import openpyxl
import pytest
import zstandard

from tests.support.formats import WRITERS
from tests.support.reading import numbered, pairs, rejections, texts, write
from vlmprep.errors import VlmprepError

SEEDS = 60
INSERTS = [b'"', b"\\", b"[", b"]", b"{", b"}", b",", b"\n", b"\r", b"\t", b"\0", b"\xff", b"\xff\xfe", b"9" * 12]


def damaged(data, chance):
    """Return the data after a few random edits, and the bytes that each edit took out."""
    data, removed = bytearray(data), []
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data.rstrip(b"\0")) + 1)
        size = chance.choice([0, 1, 1, 8, 200])
        same_size = chance.randbytes(size)
        removed.append(bytes(data[at : at + size]))
        data[at : at + size] = chance.choice([same_size, same_size, b"", chance.choice(INSERTS), data[:size]])
    return bytes(data), removed


def may_vanish(name, removed):
    """Return how many rows the edits may have joined to a neighbour. No edit is long enough to hold a whole row."""
    if name in ("rows.jsonl", "lines.json", "rows.csv", "rows.tsv", "rows.txt"):
        return sum(text.count(b"\n") for text in removed)
    if name.endswith((".json", ".jsonl")):
        return sum(b"}" in text for text in removed)
    return 0


@pytest.mark.parametrize("name", [*WRITERS, "rows.txt"])
def test_a_damaged_file_gives_each_row_as_a_chat_or_a_rejection_or_else_a_clear_error(name, tmp_path):
    turns = [{"role": "user", "content": 'Où, "q"\n'}, {"role": "assistant", "content": "a" * 200}]
    rows = [{"id": str(n), "messages": turns, "n": 1.5} for n in range(4)]
    whole = WRITERS.get(name, WRITERS["rows.jsonl"])(rows)
    assert len(numbered(write(tmp_path / name, whole))) == len(rows)
    for seed in range(SEEDS):
        data, removed = damaged(whole, random.Random(seed))
        try:
            found = numbered(write(tmp_path / name, data))
        except VlmprepError as error:
            assert name in str(error), seed
        else:
            assert len(found) >= len(rows) - may_vanish(name, removed), seed
            assert all(row.id is not None for _, row in found), seed


@pytest.mark.parametrize("name", sorted(WRITERS.keys() - {"columns.json"}))
def test_a_row_above_the_size_limit_is_rejected_and_its_neighbours_are_read(name, tmp_path):
    rows = pairs(5)
    rows[2]["answer"] = "x" * 20_000
    path = write(tmp_path / name, WRITERS[name](rows))
    (error,) = rejections(path, max_row_size="10KB").values()
    assert (error.id, error.reason, "--max-row-size" in error.message) == ("2", "unreadable", True)
    assert len(texts(path, max_row_size="30KB")) == 5


@pytest.mark.parametrize("name", ["rows.jsonl", "array.json", "keyed.json", "rows.tar"])
def test_a_row_above_the_nesting_limit_is_rejected(name, tmp_path):
    rows = pairs(3)
    rows[0]["wide"] = [["{["]] * 500
    rows[1]["deep"] = json.loads("[" * 100 + "]" * 100)
    path = write(tmp_path / name, WRITERS[name](rows))
    (error,) = rejections(path).values()
    assert (error.id, "--max-nesting" in error.message) == ("1", True)
    assert len(texts(path, max_nesting=101)) == 3


def endless(start, unit=b"x"):
    """Eight gigabytes that never end a row, in a few hundred kilobytes."""
    return zstandard.compress(start) + zstandard.compress(unit * (2**24 // len(unit))) * 512


def far_cell():
    book, data = openpyxl.Workbook(), io.BytesIO()
    book.active["A1"], book.active["XFD1048576"] = "text", "x"
    book.save(data)
    return data.getvalue()


def long_name():
    header = tarfile.TarInfo("././@LongLink")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 8 * 10**9
    return endless(header.tobuf())


PAST_A_LIMIT = {
    "line.jsonl.zst": (lambda: endless(b'{"text": "'), "--max-row-size"),
    "item.json.zst": (lambda: endless(b'[{"text": "'), "--max-row-size"),
    "object.json.zst": (lambda: endless(b'{"text": "'), "--max-row-size"),
    "quote.csv.zst": (lambda: endless(b'text\n"', b"x" * 999 + b"\n"), "--max-row-size"),
    "line.txt.zst": (lambda: endless(b""), "--max-row-size"),
    "deep.jsonl.gz": (lambda: gzip.compress(b'{"text": ' + b"[" * 10**7, 1), "--max-nesting"),
    "deep.json": (lambda: b"[" * 10**6 + b"]" * 10**6, "--max-nesting"),
    "cell.xlsx": (far_cell, "stray cell"),
    "name.tar.zst": (long_name, "a header claims"),
}
READ = """
import sys
from tests.support.reading import numbered
from vlmprep.errors import VlmprepError
try:
    print(*numbered(sys.argv[1]))
except VlmprepError as error:
    print(error)
"""


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


@pytest.mark.slow
@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_input_far_past_a_limit_is_refused_within_two_gigabytes(name, tmp_path):
    make, advice = PAST_A_LIMIT[name]
    command = [sys.executable, "-c", READ, write(tmp_path / name, make())]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, cwd=Path(__file__).parents[3])
    assert (result.returncode, result.stderr) == (0, "")
    assert advice in result.stdout
