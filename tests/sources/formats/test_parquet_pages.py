import io
import random
import subprocess
import sys
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.formats import parquet
from tests.support.reading import chunks_of, numbered, source_of, write
from vlmprep.errors import DataError
from vlmprep.sources.formats import ReadContext, parquet_pages
from vlmprep.sources.formats import parquet as reader


@pytest.fixture
def replaced(monkeypatch):
    """Pages of 20 kB count as oversized. The list has, for each column that was tried, whether it was streamed."""
    outcomes, real = [], parquet_pages.PlaceholderFile.replace
    monkeypatch.setattr(parquet_pages, "LARGE_PAGE", 20_000)
    monkeypatch.setattr(reader, "_HUGE_PAGE", 20_000)
    monkeypatch.setattr(
        parquet_pages.PlaceholderFile, "replace", lambda *given: outcomes.append(real(*given)) or outcomes[-1]
    )
    return outcomes


def mixed_rows(count=60):
    rng = random.Random(0)
    blobs = [rng.randbytes(size) * 2 for size in (0, 3, 500, 40_000, *range(2000, 2040))]
    return [
        {
            "question": f"q{n}",
            "answer": "a",
            "image": None if n % 7 == 0 else {"bytes": blobs[n % len(blobs)], "path": None},
            "frames": None if n % 9 == 0 else [rng.choice([None, *blobs]) for _ in range(n % 4)],
            "encoded": "é" + rng.randbytes(1500).hex(),
        }
        for n in range(count)
    ]


def raw_rows(path):
    source = source_of(path)
    context = ReadContext(source.files[0], source.settings, Counter())
    return [row for _, row in reader.rows(context, list(reader.pieces(context)))]


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip", "brotli"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dictionary": False, "write_page_checksum": True},
        {"use_dictionary": False, "data_page_version": "2.0", "row_group_size": 35},
        {"dictionary_pagesize_limit": 1, "data_page_size": 1, "write_batch_size": 16, "write_page_index": True},
    ],
)
def test_streamed_pages_give_the_rows_that_were_written(compression, options, replaced, tmp_path):
    rows = mixed_rows()
    assert raw_rows(write(tmp_path / "a.parquet", parquet(rows, compression=compression, **options))) == rows
    assert len(replaced) >= 2
    assert all(replaced)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 70_000), st.integers(1, 4)), min_size=1, max_size=6))
def test_snappy_in_parts_gives_what_was_compressed(runs):
    plain = b"".join(random.Random(seed).randbytes(size) * times for seed, size, times in runs)
    stored = io.BufferedReader(io.BytesIO(pa.compress(plain, "snappy", asbytes=True)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet_pages, "BLOCK", 61)
        assert b"".join(parquet_pages._snappy_blocks(stored)) == plain


def test_a_damaged_page_is_still_noticed(replaced, tmp_path):
    data = bytearray(parquet(mixed_rows(), compression="none", write_page_checksum=True))
    data[30_000] ^= 1
    with pytest.raises(DataError, match="damaged"):
        raw_rows(write(tmp_path / "a.parquet", bytes(data)))
    assert False in replaced


def test_a_page_that_cannot_be_streamed_goes_to_one_worker_with_a_warning(replaced, tmp_path):
    rows = [{"question": "q", "answer": "a", "image": random.Random(n).randbytes(2000)} for n in range(600)]
    path, notes = write(tmp_path / "a.parquet", parquet(rows, compression="lz4")), Counter()
    assert len(chunks_of(path)) == 1
    assert [chat.images[0].data for _, chat in numbered(path, notes)] == [row["image"] for row in rows]
    assert [(count, "row_group_size" in note.advice) for note, count in notes.items()] == [(1, True)]


READ = """
import sys
from collections import Counter
from tests.support.reading import chunks_of
from tests.support.reading import read
for _, chat in read(chunks_of(sys.argv[1])[-1], 0, Counter()):
    last = chat.images[0].data[-4:].decode()
print(last, next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.slow
@pytest.mark.parametrize("distinct", [300, 2])
def test_a_row_group_of_images_is_read_in_less_memory_than_it_holds(distinct, tmp_path):
    """It is written as pyarrow does by default: as one page, or as a dictionary of the images that repeat."""
    noise = random.Random(0).randbytes(10**6)
    images = pa.array([noise + b"%04d" % n for n in range(distinct)])
    column = pa.DictionaryArray.from_arrays([n % distinct for n in range(300)], images)
    table = pa.table({"question": ["q"] * 300, "answer": ["a"] * 300, "image": column})
    pq.write_table(table, tmp_path / "a.parquet", store_schema=False)
    last, kilobytes = subprocess.check_output([sys.executable, "-c", READ, tmp_path / "a.parquet"], text=True).split()
    assert int(last) == 299 % distinct
    assert int(kilobytes) < 300_000
