"""What each target makes of kept columns, and of a masked part of an answer."""

import datetime
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers as tf
from datasets import load_from_disk

from tests.support.families import shared_processor
from tests.support.targets import build, read_lines, refusal, talk
from vlmprep import convert

TYPES = {
    "level": pa.int8(),
    "rate": pa.float32(),
    "code": pa.string(),
    "day": pa.date32(),
    "meta": pa.struct({"tags": pa.list_(pa.string()), "good": pa.bool_()}),
}
KEPT = {"level": 3, "rate": 0.5, "code": "007", "day": datetime.date(2020, 1, 2), "meta": {"tags": ["a"], "good": True}}
MASKED = talk("Q", {"content": [{"type": "text", "text": "Hm.", "loss": False}, {"type": "text", "text": " Yes"}]})


def with_kept(folder, target):
    columns = pa.schema({"question": pa.string(), "answer": pa.string(), **TYPES})
    rows = [{"question": "Q", "answer": "A", **own} for own in (KEPT, {})]
    pq.write_table(pa.Table.from_pylist(rows, columns), folder / "rows.parquet")
    convert(folder / "rows.parquet", folder / "out", target=target, keep=list(TYPES), workers=1)
    return folder / "out"


def tar_rows(out):
    with tarfile.open(next(out.glob("train/*.tar"))) as tar:
        return [json.load(tar.extractfile(member)) for member in tar]


@pytest.mark.parametrize("target", ["trl", "verl-sft", "verl-rl"])
def test_kept_columns_keep_their_types_in_parquet(tmp_path, target):
    table = pq.read_table(with_kept(tmp_path, target) / "train")
    table = (pa.Table.from_struct_array(table["extra_info"]) if target == "verl-rl" else table).select(list(TYPES))
    assert table.schema.types == list(TYPES.values()) and table.to_pylist() == [KEPT, dict.fromkeys(KEPT)]


@pytest.mark.parametrize(("target", "read"), [("jsonl", read_lines), ("webdataset", tar_rows)])
def test_kept_columns_keep_their_types_in_json(tmp_path, target, read):
    found = [{name: row.get(name) for name in KEPT} for row in read(with_kept(tmp_path, target))]
    assert json.dumps(found) == json.dumps([KEPT | {"day": "2020-01-02"}, dict.fromkeys(KEPT)])


@pytest.mark.parametrize("target", ["trl", "verl-sft", "verl-rl", "jsonl"])
def test_a_masked_part_is_rejected_where_it_would_be_learned(tmp_path, target):
    said = refusal(tmp_path, MASKED, target)
    assert said.startswith("unsupported_content: part of") and "is masked" in said


def test_a_masked_part_is_marked_in_webdataset(tmp_path):
    [row] = tar_rows(build(tmp_path, [MASKED], "webdataset"))
    assert [part.get("masked") for part in row["conversations"][1]["value"]] == [True, None]


def test_a_masked_part_has_no_labels_for_llamafactory(tmp_path, tmp_path_factory):
    model = shared_processor("qwen2_vl", tmp_path_factory)
    [row] = load_from_disk(build(tmp_path, [MASKED], "llamafactory", "tokenize", model=model))["train"]
    decode = tf.AutoTokenizer.from_pretrained(model).decode
    assert "Hm. Yes" in decode(row["input_ids"])
    assert decode([label for label in row["labels"] if label != -100]) == " Yes<|im_end|>"
