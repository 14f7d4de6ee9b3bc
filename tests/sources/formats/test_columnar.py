import datetime
import decimal
import json

import datasets
import pyarrow as pa
import pytest

from tests.support.formats import WRITERS, parquet
from tests.support.reading import chats, chunks_of, pairs, source_of, texts, texts_of, turns, write
from tests.support.rows import picture


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "stream.arrow"])
def test_tool_arguments_gain_no_keys_from_other_rows(name, tmp_path):
    arguments = [{"city": "Paris"}, {"x": 1, "y": 2.5}]
    calls = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": a}}]} for a in arguments]
    rows = [{"messages": [{"role": "user", "content": "q"}, call]} for call in calls]
    found = chats(write(tmp_path / name, WRITERS[name](rows)))
    assert [chat.messages[1].tool_calls[0].arguments for chat in found] == list(map(json.dumps, arguments))


@pytest.mark.parametrize(
    ("cells", "text"),
    [
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([12]), "12"),
        (pa.array([decimal.Decimal("1.50")]), "1.50"),
        (pa.array([datetime.date(2024, 2, 1)]), "2024-02-01"),
        (pa.array([10**9 + 1], pa.timestamp("ns")), "1970-01-01 00:00:01.000000001"),
        (pa.array(["a"]).dictionary_encode(), "a"),
        (pa.array([[("k", 1.5)]], pa.map_(pa.string(), pa.float64())), '{"k": 1.5}'),
        (pa.array(['{"k": 1.50}'], pa.json_()), '{"k": 1.50}'),
    ],
)
def test_typed_cells_become_their_usual_text(cells, text, tmp_path):
    path = write(tmp_path / "a.parquet", parquet(pa.table({"question": ["q"], "output": cells})))
    assert texts(path, response_template="{output}") == [("q", text)]


def test_one_huge_row_group_is_shared_but_not_decoded_over_and_over(tmp_path):
    rows = [row | {"image": "a.png"} for row in pairs(8000)]
    assert [chunk.rows for chunk in chunks_of(write(tmp_path / "a.parquet", parquet(rows)))] == [1000] * 8


def test_a_save_to_disk_folder_keeps_its_splits_images_and_class_names(tmp_path):
    features = datasets.Features(
        question=datasets.Value("string"), answer=datasets.ClassLabel(names=["cat", "dog"]), image=datasets.Image()
    )
    rows = [
        {"question": "What?", "answer": n % 2, "image": {"bytes": picture(colour=(n, 0, 0)), "path": None}}
        for n in range(4)
    ]
    whole = datasets.Dataset.from_list(rows, features)
    datasets.DatasetDict(train=whole, val=whole.select([3])).save_to_disk(tmp_path, num_shards={"train": 2, "val": 1})
    assert [file.split for file in source_of(tmp_path).files] == ["train", "train", "validation"]
    assert [(turns(chat)[1], chat.images[0].data) for chat in chats(tmp_path)] == [
        (["cat", "dog"][n % 2], picture(colour=(n, 0, 0))) for n in (0, 1, 2, 3, 3)
    ]


def test_a_saved_dataset_is_read_without_the_cache_files_beside_it(tmp_path):
    datasets.Dataset.from_list(pairs(3)).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"answer": "changed"})
    assert len(list(tmp_path.glob("*.arrow"))) == 2
    assert texts(tmp_path) == texts_of(pairs(3))
