"""Ground truths, rows in verl's own layout, kept columns and long prompts."""

import datetime
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cli import read_manifest_json, read_rejected, read_rows, write_jsonl
from tests.support.families import shared_processor
from tests.support.rows import noise_image
from tests.support.targets import build, image, refusal, talk, verl_row
from vlmprep import convert
from vlmprep.errors import DataError, UsageError
from vlmprep.run.steps.rl import last_box

MATH = "DigitalLearningGmbH/MATH-lighteval"
HAMLET = {"question": "Who wrote Hamlet?", "answers": ["the Bard", "Shakespeare", "Shakespeare"]}


def truths(out):
    return [row["reward_model"]["ground_truth"] for row in read_rows(out)]


def without_names(rows):
    return [{name: value for name, value in row.items() if name not in ("id", "source")} for row in rows]


@pytest.mark.parametrize("truth", ["4", ["4", "four"], {"target": ["4"], "tolerance": 0.25}])
@pytest.mark.parametrize("way", ["jsonl", "parquet", "map", "again"])
def test_a_row_in_verls_layout_passes_through_whole(tmp_path, way, truth):
    info = {"index": "9a-b", "need_tools_kwargs": True, "tools_kwargs": {"run": {"create_kwargs": {"limit": 1.5}}}}
    odd = {"question": "Another?", "options": ["a", "b"], "context": "Unread.", "label": True, "uid": 7}
    rows = [verl_row(truth, data_source=name, extra_info=info, agent_name="tool_agent", **odd) for name in (MATH, "b")]
    rows[1]["reward_model"]["style"] = "rule-v2"
    source, settings = write_jsonl(tmp_path / "rows.jsonl", rows), {"target": "verl-rl", "workers": 1}
    if way == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), source := tmp_path / "rows.parquet")
    elif way == "map":
        source = write_jsonl(tmp_path / "rows.jsonl", [{"inner": row} for row in rows])
        (tmp_path / "shape.py").write_text("def inner(row): return row['inner']")
        settings["map"] = f"{tmp_path}/shape.py:inner"
    elif way == "again":
        source = build(tmp_path / "first", rows, "verl-rl")
    manifest = convert(source, tmp_path / "out", **settings)
    assert without_names(read_rows(tmp_path / "out")) == rows and manifest["warnings"] == []


def test_the_types_of_a_parquet_file_stay(tmp_path):
    info = pa.struct({"index": pa.int32(), "rate": pa.float32(), "day": pa.date32(), "unset": pa.list_(pa.int8())})
    cell = {"index": 5, "rate": 0.5, "day": datetime.date(2020, 1, 2), "unset": None}
    table = pa.Table.from_pylist([verl_row(id=9)]).append_column("extra_info", pa.array([cell], info))
    pq.write_table(table, tmp_path / "rows.parquet")
    convert(tmp_path / "rows.parquet", tmp_path / "out", target="verl-rl", workers=1)
    written = pq.read_table(tmp_path / "out/train")
    assert written.schema.field("extra_info").type == info
    assert written.select(["id", "extra_info"]).to_pylist() == [{"id": 9, "extra_info": cell}]


def test_flags_win_over_a_rows_own_columns(tmp_path):
    flags = {"data_source": MATH, "ability": "sums", "instruction": "Box it."}
    [row] = read_rows(build(tmp_path, [verl_row(r"It is \boxed{4}.")], "verl-rl", **flags))
    assert (row["data_source"], row["ability"], row["prompt"][0]["content"]) == (MATH, "sums", "2 + 2? Box it.")
    assert row["reward_model"]["ground_truth"] == "4" and row["extra_info"] == {"split": "train", "index": 0}
    assert truths(build(tmp_path, [verl_row(["4"], short="5")], "verl-rl", column={"response": "short"})) == ["5"]
    assert truths(build(tmp_path, [verl_row(r"\boxed{4}", data_source=MATH)], "verl-rl")) == [r"\boxed{4}"]


def test_verls_rows_and_others_share_a_file(tmp_path):
    rows = [verl_row(4.5, extra_info={"index": "a"}, agent_name="tool_agent"), {"question": "Q", "answer": "A"}]
    own, other = read_rows(build(tmp_path, rows, "verl-rl"))
    assert own["extra_info"] == {"split": None, "index": "a", "answer": None, "question": None}
    assert other["extra_info"] == {"split": "train", "index": "1", "answer": "A", "question": "Q"}
    assert truths(tmp_path / "out") == ["4.5", "A"] and other["agent_name"] == "single_turn_agent"


def test_only_a_prompt_column_may_end_with_the_start_of_an_answer(tmp_path):
    turns, reward = talk("Q", "So")["messages"], verl_row()["reward_model"]
    for column, expected in (("prompt", turns), ("messages", turns[:1])):
        [row] = read_rows(build(tmp_path, [{column: turns, "reward_model": reward}], "verl-rl"))
        assert (row["prompt"], row["reward_model"]) == (expected, reward)


def test_ground_truths_of_two_types_end_the_run(tmp_path):
    with pytest.raises(DataError, match="'reward_model' has no one type"):
        build(tmp_path, [verl_row(["4"])], "verl-rl", more=[[talk("Q", "A")]])


def test_a_missing_ground_truth_is_rejected_only_where_one_is_needed(tmp_path):
    judged = verl_row() | {"reward_model": {"style": "model"}}
    out = build(tmp_path, [verl_row(), verl_row(None), judged], "verl-rl")
    assert truths(out) == ["4", ""] and [(row["id"], row["reason"]) for row in read_rejected(out)] == [
        ("1", "no_labels")
    ]
    assert truths(build(tmp_path, [verl_row("")], "verl-rl")) == [""]


def test_dedup_tells_ground_truths_apart(tmp_path):
    rows = [verl_row(["4"]), verl_row(["5"]), verl_row(["4"])]
    assert truths(build(tmp_path, rows, "verl-rl", dedup="exact")) == [["4"], ["5"]]


@pytest.mark.parametrize(
    ("data_source", "wanted", "answer", "expected"),
    [
        (MATH, None, r"Not $\boxed{1}$. Add them: $\boxed{\frac{3}{4}}$.", r"\frac{3}{4}"),
        (MATH, None, r"So it is $\boxed 2$.", "2"),
        (MATH, None, r"\fbox{\left\{ 1 \right.}", r"\left\{ 1 \right."),
        (MATH, None, r"ab + cd \text{ square units in all}", r"ab + cd \text{ square units in all}"),
        (MATH, None, "no solution", "no solution"),
        (MATH, "answer", r"It is \boxed{4}.", r"It is \boxed{4}."),
        ("aime24", None, r"\boxed{204}", "204"),
        ("openai/gsm8k", None, "Add them.\n#### 1,200", "1200"),
        ("openai/gsm8k", "answer", "Add. #### 3", "Add. #### 3"),
        ("hiyouga/geometry3k", None, "both are the same", "both are the same"),
        ("searchR1_nq", None, "Oslo", {"target": ["Oslo"]}),
        ("searchR1_nq", None, ["Oslo", "Christiania"], {"target": ["Oslo", "Christiania"]}),
        ("mine", "boxed", r"It is \boxed {4}.", "4"),
    ],
)
def test_the_ground_truth_is_what_the_scorer_needs(tmp_path, data_source, wanted, answer, expected):
    rows = [{"problem": "Q", "solution": answer}]
    out = build(tmp_path, rows, "verl-rl", data_source=data_source, ground_truth=wanted)
    assert truths(out) == [expected] and read_manifest_json(out)["warnings"] == []


@pytest.mark.parametrize("answer", ["The answer is 4.", r"\boxed{\frac{1}{2}", r"\boxed{}"])
def test_a_solution_with_no_box_is_rejected(tmp_path, answer):
    assert r"no_labels: the answer has no closed and filled \boxed{}" in refusal(
        tmp_path, talk("Q", answer), "verl-rl", data_source=MATH
    )


@given(
    st.recursive(
        st.sampled_from(["x", r"\{", r"\}", "$", "\\\\", r"\frac"]),
        lambda inner: st.lists(inner, min_size=1, max_size=3).map(lambda items: "{" + "".join(items) + "}"),
    )
)
def test_any_balanced_content_comes_out_of_its_box(content):
    assert last_box(rf"{{ \boxed{{0}} and \boxed{{{content}}} }}") == content


def test_each_source_has_its_own_ground_truth(tmp_path):
    source = write_jsonl(tmp_path / "rows.jsonl", [talk("Q", r"\boxed{4}")])
    sources = [{"path": source, "ground_truth": "boxed"}, {"path": source, "name": "other"}]
    manifest = convert(sources, tmp_path / "out", target="verl-rl", workers=1)
    assert sorted(truths(tmp_path / "out")) == ["4", r"\boxed{4}"] and "--ground-truth boxed" in manifest["warnings"][0]
    with pytest.raises(UsageError, match="only --target verl-rl takes --ground-truth"):
        convert(sources, tmp_path / "other", target="trl")


def test_several_right_answers_are_all_kept_or_warned_of(tmp_path):
    out = build(tmp_path, [HAMLET], "verl-rl")
    assert truths(out) == ["Shakespeare"] and "--ground-truth all" in read_manifest_json(out)["warnings"][0]
    out = build(tmp_path, [HAMLET], "verl-rl", ground_truth="all")
    assert truths(out) == [["the Bard", "Shakespeare"]] and read_manifest_json(out)["notes"] == {}


def test_kept_columns_go_into_extra_info(tmp_path):
    rows = [{"question": "Q", "solution": "A", "label": "x", "index": 70, "tests": ["a"]}]
    [row] = read_rows(build(tmp_path, rows, "verl-rl", keep=["label", "index", "tests"]))
    own = {"label": "x", "index": 70, "tests": ["a"]}
    assert row["extra_info"] == {"split": "train", "answer": "A", "question": "Q", **own} and not row.keys() & own
    with pytest.raises(UsageError, match="verl overwrites"):
        build(tmp_path, rows, "verl-rl", keep=["num_turns=index"])


@pytest.mark.parametrize("target", ["verl-rl", "verl-sft", "chat", "jsonl"])
def test_a_prompt_is_measured_with_its_image_and_the_generation_prompt(tmp_path, tmp_path_factory, target):
    model, pixels = shared_processor("qwen2_vl", tmp_path_factory), {"max_pixels": 28 * 28 * 20}
    flags = {"instruction": "Box it."} if target == "verl-rl" else {}
    text = " ".join(["Which shape?", *flags.values()])
    turns = [
        {"role": "user", "content": [{"type": "image", "image": noise_image(300, 200)}, {"type": "text", "text": text}]}
    ]
    processor = tf.AutoProcessor.from_pretrained(model, **pixels)
    [tokens] = processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=True)
    row = talk("<image>Which shape?", "A long answer. " * 99, images=[image(300, 200)])
    flags |= {"model": model, "processor_arg": pixels}
    manifest = read_manifest_json(build(tmp_path, [row], target, max_prompt_length=len(tokens), **flags))
    assert (manifest["stage"], manifest["counts"]["written"], manifest["model"]["name"]) == ("chat", 1, None)
    said = refusal(tmp_path, row, target, max_prompt_length=len(tokens) - 1, **flags)
    assert said.startswith(f"too_long: the prompt has {len(tokens)} tokens")


def test_a_chat_template_of_the_users_counts(tmp_path, tmp_path_factory):
    (template := tmp_path / "long.jinja").write_text("{{ 'a b ' * 50 if 'long' in messages | string }}{{ messages }}")
    flags = {"model": shared_processor("qwen2_vl", tmp_path_factory), "chat_template": template}
    assert "too_long" in refusal(tmp_path, talk("long", "A"), "verl-rl", max_prompt_length=90, **flags)


@pytest.mark.parametrize("flags", [{"model": "m"}, {"max_prompt_length": 9}, {"processor_arg": ["a=1"]}])
def test_the_model_and_the_limit_come_together(tmp_path, flags):
    with pytest.raises(UsageError, match="--max-prompt-length"):
        build(tmp_path, [talk("Q", "A")], "verl-rl", **flags)


@pytest.mark.slow
def test_a_model_in_a_shared_config_is_neither_loaded_nor_stored(tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [talk("Q", "A")])
    (tmp_path / "run.yaml").write_text("sources: [rows.jsonl]\nmodel: no/such\nprocessor_arg: {a: 1}\nworkers: 1")
    code = (
        "import sys, vlmprep; vlmprep.convert(out='out', config='run.yaml'); assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert not read_manifest_json(tmp_path / "out")["settings"].keys() & {"model", "processor_arg", "ground_truth"}
