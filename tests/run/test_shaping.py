"""`--map`, `--where`, `--keep` and split columns, through whole runs."""

import csv
import datetime
import json
import os
from decimal import Decimal
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cli import read_rows, shard_checksums, vlmprep, write_jsonl
from tests.support.models import SMOLLM
from tests.support.reports import command
from tests.support.rows import picture
from vlmprep import Collator, VlmprepError, convert, pack, prepare, tokenize

ROWS = [
    {"question": f"q{n}", "answer": f"a{n}", "level": n % 5, "subject": ("logic", "algebra")[n % 2]} for n in range(20)
]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("a.jsonl", ROWS)


def run(source="a.jsonl", out="out", **flags):
    return convert(source, out, **{"workers": 1, "overwrite": True, **flags})


def function(body, name="fn.py"):
    Path(name).write_text("def shape(row):\n" + "".join(f"    {line}\n" for line in body.split("\n")))
    return f"{name}:shape"


def texts(split="train", turn=0):
    return [row["messages"][turn]["content"][0]["text"] for row in read_rows("out", split)]


def test_a_function_runs_before_the_layout_is_found_and_may_give_no_row_or_several():
    write_jsonl("odd.jsonl", [{"x": n} for n in range(4)])
    body = 'x = row["x"]\npair = {"prompt": f"Twice {x}?", "response": 2 * x}\nreturn [None, pair, [pair] * 2, []][x]'
    manifest = run("odd.jsonl", map=function(body))
    assert (texts(), texts(turn=1)) == (["Twice 1?", "Twice 2?", "Twice 2?"], ["2", "4", "4"])
    assert [row["id"] for row in read_rows("out")] == ["1", "2-0", "2-1"]
    assert manifest["counts"] == {"read": 3, "written": 3, "rejected": 0, "duplicates": 0, "filtered": 2}


def test_a_function_gets_real_numbers_and_those_it_hands_back_keep_their_spelling():
    Path("n.jsonl").write_text('{"question": "Price?", "answer": 1.50, "more": [0.25]}\n')
    run("n.jsonl", map=function('return [row, row | {"answer": row["answer"] + row["more"][0]}]'))
    assert texts(turn=1) == ["1.50", "1.75"]


def test_a_function_may_give_an_image():
    run(map=function('from PIL import Image\nreturn row | {"image": Image.new("RGB", (7, 5))}'), limit=1)
    assert datasets.load_dataset("out", split="train")[0]["images"][0].size == (7, 5)


def test_a_function_that_keeps_only_a_late_row_is_read():
    write_jsonl("long.jsonl", [{"n": n} for n in range(3000)])
    manifest = run("long.jsonl", map=function('return {"text": "found"} if row["n"] == 1500 else None'))
    assert (read_rows("out")[0]["text"], manifest["counts"]["filtered"]) == ("found", 2999)


@pytest.mark.parametrize(
    ("body", "words", "status"),
    [
        ("level = row['level']\nreturn row | {'x': 1 / (level - 3)}", r"a\.jsonl row 4: .*fn\.py, line 3 .*Zero", 1),
        ("import json\njson.loads('{')", r"a\.jsonl row 1: .*fn\.py, line 3 \(json\.loads", 1),
        ("raise SystemExit(0)", r"row 1: .*line 2", 1),
        ("return 'text'", r"row 1: --map must return a dict.*'text'", 1),
        ("return row | {'x': object()}", r"row 1: .*holds a object", 1),
        ("return None", "no row is left", 1),
        ("return (", r"cannot be loaded.*fn\.py, line 2", 2),
    ],
)
def test_a_failure_names_the_row_and_the_users_line(body, words, status):
    with pytest.raises(VlmprepError, match=words) as caught:
        run(map=function(body))
    assert caught.value.exit_status == status
    assert not os.path.exists("out/manifest.json")


@pytest.mark.parametrize(
    ("spec", "words"),
    [("fn.py", "FILE.py:NAME"), ("none.py:f", "cannot read"), ("fn.py:shap", "Try shape"), ("no.where:f", "no module")],
)
def test_a_wrong_name_is_wrong_usage(spec, words):
    function("return row")
    with pytest.raises(VlmprepError, match=words) as caught:
        run(map=spec)
    assert caught.value.exit_status == 2


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["fn.py:shape", "fn:shape"])
def test_it_runs_on_workers_and_an_edit_to_its_file_or_one_that_it_imports_rebuilds(spec):
    def answers():
        done = vlmprep("convert", "a.jsonl", "b.jsonl", "-o", "out", "--map", spec, "--workers", 2, "--json")
        return json.loads(done.stdout)["up_to_date"], set(texts(turn=1))

    write_jsonl("b.jsonl", ROWS)
    Path("words.py").write_text("WORD = 'one'")
    code = "from words import WORD\ndef shape(row):\n    print('noise')\n    return row | {'answer': WORD}\n"
    Path("fn.py").write_text(code)
    assert [answers(), answers()] == [(False, {"one"}), (True, {"one"})]
    Path("fn.py").write_text(code.replace(": WORD", ": WORD + '!'"))
    assert answers() == (False, {"one!"})
    Path("words.py").write_text("WORD = 'three'")
    assert answers() == (False, {"three!"})


def test_an_edit_to_an_imported_file_counts_within_one_python_process():
    Path("fn.py").write_text("from phrases import WORD\ndef shape(row):\n    return row | {'answer': WORD}\n")
    for word in ("one", "three", "eleven"):
        Path("phrases.py").write_text(f"WORD = {word!r}")
        run(map="fn.py:shape", overwrite=False)
        assert set(texts(turn=1)) == {word}


@pytest.mark.parametrize(
    "code",
    [
        "WORD = open('word.txt').read()\ndef shape(row):\n    return row | {'answer': WORD}",
        "import functools, pathlib\nword = functools.cache(lambda: pathlib.Path('word.txt').read_text())\n"
        "def shape(row):\n    import wave\n    return row | {'answer': word()}",
    ],
)
def test_an_edit_to_a_file_that_it_opens_rebuilds(code):
    def answers():
        done = vlmprep("convert", "a.jsonl", "b.jsonl", "-o", "out", "--map", "fn.py:shape", "--workers", 2, "--json")
        return json.loads(done.stdout)["up_to_date"], set(texts(turn=1))

    write_jsonl("b.jsonl", ROWS)
    Path("fn.py").write_text(code)
    Path("word.txt").write_text("one")
    assert [answers(), answers()] == [(False, {"one"}), (True, {"one"})]
    Path("word.txt").write_text("two")
    assert answers() == (False, {"two"})


def test_each_of_many_files_that_it_opens_is_watched():
    Path("fn.py").write_text("def shape(row):\n    return row | {'answer': open(row['answer']).read()}")
    source = write_jsonl("many.jsonl", [{"question": "Which?", "answer": f"{number}.txt"} for number in range(150)])
    for number in range(150):
        Path(f"{number}.txt").write_text("old")
    convert(source, "out", map="fn.py:shape", workers=1)
    Path("149.txt").write_text("newer")
    convert(source, "out", map="fn.py:shape", workers=1)
    assert texts(turn=1).count("newer") == 1


def test_a_column_that_it_drops_is_missed_with_that_cause():
    with pytest.raises(VlmprepError, match="--map returns only 'question', 'answer'"):
        run(map=function("return {'question': 'Q', 'answer': 'A'}"), where="level > 1")


def test_a_generator_may_yield_one_dict_again_and_again():
    run(map=function("for n in 'xyz':\n    row['answer'] = n\n    yield row"), limit=3)
    assert texts(turn=1) == list("xyz")


def test_a_function_of_two_arguments_is_told_so():
    Path("fn.py").write_text("def shape(row, index):\n    return row\n")
    with pytest.raises(VlmprepError, match="shape, which must take one row"):
        run(map="fn.py:shape")


def test_a_python_function_will_do_and_a_change_to_what_it_closes_over_rebuilds():
    write_jsonl("b.jsonl", ROWS)
    for word in ("one", "two"):
        convert(["a.jsonl", "b.jsonl"], "out", map=lambda row, word=word: row | {"answer": word}, workers=2)
        assert set(texts(turn=1)) == {word}


@pytest.mark.parametrize("for_one_source", [False, True])
def test_code_is_never_run_on_a_manifests_word(for_one_source):
    spec = function("open('ran', 'w').close()\nreturn row")
    run([{"path": "a.jsonl", "map": spec}]) if for_one_source else run(map=spec)
    os.remove("ran")
    with pytest.raises(VlmprepError, match="give --map yourself"):
        convert(out="again", config="out/manifest.json")
    run("out", "from-dataset")
    assert not os.path.exists("ran")
    assert convert(out="again", config="out/manifest.json", map=spec, workers=1)["counts"]["written"] == 20


def test_a_condition_gives_the_same_rows_from_csv_as_from_json():
    with open("a.csv", "w", newline="") as file:
        table = [["Question", "ANSWER", "Level", "Subject"], [], *(row.values() for row in ROWS)]
        csv.writer(file, delimiter=";").writerows(table)
    expected = [row["question"] for row in ROWS if row["level"] >= 3 and row["subject"] != "logic"]
    for source in ("a.jsonl", "a.csv"):
        counts = run(source, where='level >= 3 and subject != "logic"', keep="subject")["counts"]
        assert (texts(), counts["read"], counts["filtered"]) == (expected, 4, 16)
        assert {row["subject"] for row in read_rows("out")} == {"algebra"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"where": "levle > 1"}, "Did you mean 'level'"),
        ({"where": "subject == logic"}, 'put it in quotes: "logic"'),
        ({"where": "subject > 1"}, r"a\.jsonl row 1: .*'logic' is not a number"),
        ({"where": "level > 9"}, "no row is left"),
        ({"keep": "levle"}, "Did you mean 'level'"),
        ({"keep": "level,subject"}, "once for each column"),
        ({"keep": "labels=level"}, "--keep my_labels=labels"),
        ({"column": "split=nothing"}, "not a column"),
    ],
)
def test_a_mistake_is_named_with_its_fix(flags, words):
    with pytest.raises(VlmprepError, match=words):
        run(**flags)


def test_the_layout_is_that_of_the_rows_that_pass_however_late_they_come():
    write_jsonl("a.jsonl", [{"kind": "doc", "text": "t"}] * 300 + [{"kind": "qa", "text": "t", **ROWS[0]}])
    run(where='kind == "qa"')
    assert texts() == ["q0"]


def test_a_misspelt_key_is_named_like_a_misspelt_column():
    write_jsonl("a.jsonl", [row | {"meta": {"year": 2020}} for row in ROWS])
    with pytest.raises(VlmprepError, match=r"Did you mean 'meta\.year'"):
        run(where="meta.yaer != 2020")


def test_a_source_that_is_filtered_to_nothing_is_named():
    write_jsonl("b.jsonl", ROWS)
    [warning] = run([{"path": "a.jsonl", "where": "level > 99"}, "b.jsonl"])["warnings"]
    assert warning.startswith("a.jsonl: its source gives no training rows")


def test_the_condition_comes_after_the_function_and_each_source_has_its_own():
    mapped = {
        "path": "a.jsonl",
        "name": "m",
        "map": function("return row | {'n': row['level'] * 10}"),
        "where": "n > 30",
    }
    manifest = run([mapped, {"path": "a.jsonl", "name": "w", "where": "level < 2"}])
    assert {name: own["samples"] for name, own in manifest["statistics"]["sources"].items()} == {"m": 4, "w": 8}


@settings(max_examples=25)
@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 2), st.sampled_from(["train", "test"])), min_size=1), min_size=1, max_size=3
    ),
    st.integers(1, 6),
    st.booleans(),
)
def test_a_limit_counts_the_rows_that_are_left_in_each_split(tmp_path_factory, files, limit, by_column):
    folder = tmp_path_factory.mktemp("files")
    expected = {"train": [], "test": []}
    for number, rows in enumerate(files):
        rows = [(1, "train"), *rows]
        raw = [{"q": f"{number}.{n}", "times": times, "split": split} for n, (times, split) in enumerate(rows)]
        write_jsonl(folder / f"{number}.jsonl", raw)
        for row in raw:
            expected[row["split"] if by_column else "train"] += [row["q"]] * row["times"]
    spec = function("return [{'question': row['q'], 'answer': 'a', 'split': row['split']}] * row['times']")
    run(folder, map=spec, limit=limit, column={} if by_column else {"split": ""})
    assert {split: texts(split) for split in expected} == {split: own[:limit] for split, own in expected.items()}


def test_a_limit_finds_rows_far_down_a_file():
    write_jsonl("long.jsonl", [{"question": f"q{n}", "answer": "a", "n": n} for n in range(5000)])
    assert run("long.jsonl", where="n >= 4500", limit=2)["counts"]["filtered"] == 4500
    assert texts() == ["q4500", "q4501"]


TYPED = {
    "small": pa.array([1, None, 3], pa.int32()),
    "ratio": pa.array([0.1, 2.5, None], pa.float32()),
    "flag": pa.array([True, False, None]),
    "price": pa.array([Decimal("12345678901234567.89"), None, Decimal("0.10")], pa.decimal128(20, 2)),
    "day": pa.array([datetime.date(2020, 2, 29), None, datetime.date(1999, 1, 1)]),
    "moment": pa.array([1_600_000_000_123_456_789, None, 0], pa.timestamp("ns", "UTC")),
    "tests": pa.array([["a", "b"], [], None]),
    "meta": pa.array([{"n": 1, "v": [0.5]}, None, {"n": None, "v": []}]),
    "blob": pa.array([b"\xff\0", b"", None]),
}


@pytest.mark.slow
def test_kept_columns_keep_their_types_and_values_through_every_stage():
    source = pa.table({"question": ["a", "b", "c"], "answer": ["x", "y", "z"], **TYPED})
    pq.write_table(source, "typed.parquet")
    expected = pq.read_table("typed.parquet").select(list(TYPED))
    vlmprep("convert", "typed.parquet", "-o", "chats", *(f"--keep={name}" for name in TYPED))
    tokenize("chats", "tokens", model=SMOLLM, workers=1)
    packed = pack("tokens", "packs", workers=1)
    for stage in ("chats", "tokens"):
        assert pq.read_table(f"{stage}/train").select(list(TYPED)) == expected
    table = pq.read_table("packs/train")
    order = pa.array(list(map(int, table["ids"][0].as_py())))
    assert pa.table({name: table[name][0].values for name in TYPED}) == expected.take(order)
    at_once = prepare("typed.parquet", "direct", model=SMOLLM, keep=list(TYPED), workers=1)
    assert shard_checksums(at_once) == shard_checksums(packed)
    for stage in ("chats", "tokens", "packs"):
        command("inspect", stage, "--verify")
        assert "kept columns: small, ratio" in command("inspect", stage).stdout
    rows = list(datasets.load_dataset("packs", split="train"))
    assert Collator("packs")(rows).keys().isdisjoint(TYPED)


def test_a_column_is_null_where_a_source_lacks_it_and_its_type_holds_all_sources_values():
    write_jsonl("b.jsonl", [{"question": "b", "answer": "b", "level": 0.5, "source": "web", "meta": {"b": {}}}])
    write_jsonl("c.jsonl", [{"question": "c", "answer": "c", "meta": {"c": 1}}])
    run(["a.jsonl", "b.jsonl", "c.jsonl"], keep=["level", "origin=source", "meta"], limit=1)
    found = {row["source"]: (row["level"], row["origin"], row["meta"]) for row in read_rows("out")}
    assert found == {
        "a.jsonl": (0.0, None, None),
        "b.jsonl": (0.5, "web", {"b": None, "c": None}),
        "c.jsonl": (None, None, {"b": None, "c": 1}),
    }


@pytest.mark.parametrize("odd", ["hard", True, [1]])
def test_values_of_no_one_type_end_the_run_at_their_row(odd):
    write_jsonl("b.jsonl", [ROWS[0] | {"level": 0.5}, ROWS[1] | {"level": odd}])
    with pytest.raises(VlmprepError, match=r"b\.jsonl row 2: the kept column 'level' has no one type.*--map"):
        run("b.jsonl", keep="level")
    write_jsonl("b.jsonl", [ROWS[1] | {"level": odd}])
    with pytest.raises(VlmprepError, match=r"b\.jsonl: the kept column 'level' has no one type"):
        run(["a.jsonl", "b.jsonl"], keep="level")


def with_splits(*values, name="Split", file="in.jsonl"):
    return write_jsonl(file, [{"question": f"q{n}", "answer": "a", name: value} for n, value in enumerate(values)])


def splits(*arguments, **flags):
    return {name: texts(name) for name in run(*arguments, **flags)["splits"]}


def test_each_row_goes_to_its_own_split_and_flags_choose_among_them():
    source = with_splits("train", "TEST", "dev", None, "test")
    assert splits(source) == {"train": ["q0", "q3"], "validation": ["q2"], "test": ["q1", "q4"]}
    assert splits(source, split="test") == {"test": ["q1", "q4"]}
    assert splits(source, split="test", as_split="train") == {"train": ["q1", "q4"]}
    assert splits(source, split="train") == {"train": ["q0", "q3"]}
    everything = {"train": [f"q{n}" for n in range(5)]}
    assert splits(source, as_split="train") == splits(source, column="split=") == everything
    weighted = splits([{"path": source, "weight": 2}])
    assert (sorted(weighted["train"]), weighted["test"]) == (["q0", "q0", "q3", "q3"], ["q1", "q4"])
    with pytest.raises(VlmprepError, match=r"no row is left.*--split"):
        run(source, split="other")


def test_splits_are_read_as_people_spell_them():
    found = splits(with_splits("Training set", "Test-Set", "nan", "N/A"))
    assert found == {"train": ["q0", "q2", "q3"], "test": ["q1"]}


def test_a_column_that_marks_only_late_rows_holds_them_out():
    assert splits(with_splits(*[None] * 300, "test"))["test"] == ["q300"]


def test_a_column_that_only_late_rows_have_is_a_warning_that_either_flag_settles():
    write_jsonl("a.jsonl", [ROWS[0]] * 300 + [ROWS[1] | {"split": "test"}])
    assert "--column split=" in run()["warnings"][0]
    assert run(column="split=")["warnings"] == []
    assert splits(column="split=split")["test"] == ["q1"]


def test_a_function_that_drops_the_column_does_not_bring_test_rows_into_train():
    shape = function("return {'question': row['question'], 'answer': 'b'}")
    assert splits(with_splits("train", "test"), map=shape) == {"train": ["q0"], "test": ["q1"]}


def test_subjects_are_no_splits_though_one_has_test_in_its_name():
    assert splits(with_splits("math", "unit_test", name="subset")) == {"train": ["q0", "q1"]}


@pytest.mark.parametrize(("template", "answer"), [("{answer:letters}", "B"), ("{choices[answer]}", "y")])
def test_an_index_that_pandas_made_a_float_is_an_index_and_the_options_stay(template, answer):
    pq.write_table(pa.table({"question": ["q"], "choices": [["x", "y"]], "answer": [1.0]}), "a.parquet")
    with pytest.raises(VlmprepError, match="seems to be an index"):
        run("a.parquet")
    run("a.parquet", response_template=template)
    assert (texts(), texts(turn=1)) == (["q\nA. x\nB. y"], [answer])


def test_an_id_that_pandas_made_a_float_names_its_image():
    Path("7.png").write_bytes(picture())
    Path("a.csv").write_text("question,answer,image_id\nq,a,7.0\n")
    assert run("a.csv", column="images={image_id}.png")["counts"]["written"] == 1


def test_a_file_that_is_held_out_by_its_name_stays_so():
    assert splits(with_splits("train", "train", file="test.jsonl")) == {"test": ["q0", "q1"]}


def test_a_split_column_of_unknown_values_is_a_warning_that_either_flag_settles():
    source = with_splits("one", "two")
    [warning] = run(source)["warnings"]
    assert "--column split=Split" in warning
    assert run(source, column="split=")["warnings"] == []
    assert splits(source, column="split=split") == {"one": ["q0"], "two": ["q1"]}
    assert "no row to `train`" in run(source, column="split=split")["warnings"][0]
    assert run(with_splits("one", "two", name="subset"))["warnings"] == []


def test_a_column_of_too_many_values_is_no_split():
    with pytest.raises(VlmprepError, match="over 100 different values"):
        run(with_splits(*range(200)), column="split=split")


def test_a_warning_ends_the_run_and_is_shown_again_wherever_the_dataset_is():
    source = with_splits("<b>one\x1b", "two")
    arguments = ("convert", source, "-o", "out", "--workers", 1)
    messages = command(*arguments).stderr
    assert messages.count("looks like a split") == 2
    assert "--column split=" in messages.splitlines()[-1]
    assert "looks like a split" in command(*arguments).stderr
    assert "looks like a split" in command("inspect", "out").stdout
    command("inspect", "out", "--html", "report.html")
    page = Path("report.html").read_text()
    assert "looks like a split" in page and "<b>one" not in page and "\x1b" not in messages


def test_a_dry_run_estimates_filters_and_splits():
    rows = [{"question": f"q{n}", "answer": "a", "n": n, "split": "train" if n % 4 else "test"} for n in range(40_000)]
    source = [{"path": write_jsonl("big.jsonl", rows), "weight": 2}]
    expected = prepare(source, model=SMOLLM, where="n % 3 > 0", keep="n", dry_run=True)
    found = [expected["counts"]["filtered"], *(expected["splits"][name]["samples"] for name in ("train", "test"))]
    assert found == pytest.approx([13_334, 40_000, 6_666], rel=0.08)
