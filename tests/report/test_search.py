"""Tests `inspect --id`, `--grep`, `--row` and `--html` on each target."""

import json
import re
import shutil
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

import vlmprep
from tests.support.cli import read_manifest_json, read_rows, write_jsonl
from tests.support.families import shared_processor
from tests.support.reports import HOSTILE, command, marked
from tests.support.rows import noise_image, questions
from tests.support.targets import build, talk, tool_talk, verl_row
from vlmprep.errors import DataError, UsageError

ROWS = 12
SIDE = 420  # Such a picture of noise takes half a megabyte.
FORMS = {
    **{name: (vlmprep.convert, name) for name in ("chat", "trl", "verl-rl", "verl-sft", "webdataset", "jsonl")},
    "tokenized": (vlmprep.tokenize, "parquet"),
    "packed": (vlmprep.prepare, "parquet"),
    "llamafactory": (vlmprep.tokenize, "llamafactory"),
    "llamafactory packs": (vlmprep.prepare, "llamafactory"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return shared_processor("qwen2_vl", tmp_path_factory)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for number in range(ROWS):
        noise_image(SIDE, SIDE, number).save(folder / f"{number}.png", compress_level=0)
    rows = [
        {"id": f"p{n}", "question": f"Is número {n} a Zebra?", "answer": f"No, it is cat {n}.", "image": f"{n}.png"}
        for n in range(ROWS + 1)  # The last one's picture is missing.
    ]
    return write_jsonl(folder / "rows.jsonl", rows)


@pytest.fixture(scope="module", params=FORMS)
def built(request, source, model, tmp_path_factory):
    run, target = FORMS[request.param]
    settings = {} if run is vlmprep.convert else {"model": model, "max_length": 600}
    out = tmp_path_factory.mktemp("built") / "out"
    run(source, out, target=target, val_size=3, shard_size="2MB", workers=1, **settings)
    return out


@pytest.fixture
def fetched():
    """The sizes of the ranges that `metered://` has served. It fetches 50 MB ahead unless told not to, as s3fs does."""
    sizes = []

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            with open(self.path, "rb") as file:
                file.seek(start)
                data = file.read(end - start)
            sizes.append(0 if "/processor/" in self.path else len(data))
            return data

    class Metered(LocalFileSystem):
        protocol = "metered"

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("metered://")

        def _open(self, path, mode="rb", block_size=None, **options):
            return File(self, path, mode, block_size or 50 * 10**6)

    fsspec.register_implementation("metered", Metered, clobber=True)
    return sizes


def inspected(dataset, **settings):
    """Return what `inspect --json` prints with these flags."""
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in settings.items()]
    return json.loads(command("inspect", dataset, "--json", *flags).stdout)


def text_of(sample):
    return "".join(piece["text"] for block in sample["blocks"] for piece in block["pieces"])


def has_ids(dataset):
    return read_manifest_json(dataset)["settings"]["target"] != "llamafactory"


def test_every_sample_is_found_by_its_text_where_row_shows_it_with_its_own_picture(built):
    matches = inspected(built, grep="a Zebra?", limit=ROWS)["matches"]
    numbers = [int(text_of(match).split("número ")[1].split()[0]) for match in matches]
    assert sorted(numbers) == list(range(ROWS)) and {match["split"] for match in matches} == {"train", "validation"}
    for number, match in list(zip(numbers, matches, strict=True))[::4]:
        shown = inspected(built, split=match["split"], row=match["row"])["samples"][match["sample"]]
        assert shown.items() <= match.items() and f"cat {number}." in text_of(shown)
        assert shown["id"] == (f"p{number}" if has_ids(built) else "")
        [picture] = shown["media"]
        if (built / picture["path"]).exists():
            assert (built / picture["path"]).stat().st_size > SIDE * SIDE
        else:
            assert picture["path"] == f"{number}.png"


def test_a_search_fetches_no_media_but_those_beside_a_match(built, fetched):
    size = ROWS * 3 * SIDE * SIDE
    if not has_ids(built):
        pytest.skip("LLaMA-Factory's Arrow streams can only be read a whole batch at a time")
    assert inspected(f"metered://{built}", grep="nowhere")["matches"] == []
    assert 0 < sum(fetched) < size / 5
    fetched.clear()
    [match] = inspected(f"metered://{built}", id="p7")["matches"]
    assert "cat 7." in text_of(match) and sum(fetched) < size / 2


def test_an_id_that_was_rejected_says_why(built):
    result = command("inspect", built, "--id", f"p{ROWS}")
    assert result.stdout.splitlines() == [
        f"left out id p{ROWS} from rows.jsonl row {ROWS + 1}",
        f"         missing_media: {json.loads((built / 'rejected.jsonl').read_text())['message']}",
    ]
    assert ("stores no ids" in result.stderr) != has_ids(built)


def test_a_damaged_shard_is_named(built, tmp_path):
    copy = shutil.copytree(built, tmp_path / "copy")
    file = copy / read_manifest_json(copy)["splits"]["train"]["files"][0]["path"]
    data = file.read_bytes()
    file.write_bytes(bytes(len(data)))
    with pytest.raises(DataError, match=file.name):
        inspected(copy, grep="nowhere")


def test_an_id_reads_one_column_and_a_text_only_the_tokens(mixed, monkeypatch):
    import pyarrow.parquet as pq

    columns, read = set(), pq.ParquetFile.read_row_group
    monkeypatch.setattr(pq.ParquetFile, "read_row_group", lambda *a, **k: columns.update(a[2]) or read(*a, **k))
    assert "No sample matches" in command("inspect", mixed, "--id", "nobody").stderr and columns == {"ids"}
    columns.clear()
    assert command("inspect", mixed, "--grep", "nowhere").stdout == "" and columns == {"input_ids", "seq_lengths"}


def test_a_match_is_headed_by_the_flags_that_show_its_row_and_stays_text(mixed):
    output = command("inspect", mixed, "--grep", "\x1b[31m", "--id", HOSTILE).stdout
    assert all(line.isprintable() for line in output.split("\n")) and marked(output).count("forged") == 2
    _, split, _, row = output.splitlines()[0].partition(":")[0].split()
    assert HOSTILE in read_rows(mixed, split)[int(row)]["ids"]
    assert "[red]\\x1b[31m" in output.splitlines()[1]


def test_text_is_found_across_labels_and_only_as_it_is_typed(tmp_path, model):
    out = build(tmp_path, questions(20), None, "prepare", model=model)

    def ids(text, **options):
        return [match["id"] for match in inspected(out, grep=text, **options)["matches"]]

    assert ids("is 19?<|im_end|>\n<|im_start|>assistant\nnumber") == ["19"]
    assert (ids("WHAT IS 7?"), ids("WHAT IS 7?", ignore_case=True), ids("is .")) == ([], ["7"], [])


def test_a_search_stops_at_its_limit(many_files, tmp_path, watched_store):
    flags = "--grep", "What is", "--limit", 3, "-c", tmp_path / "store.yaml", "--json"
    result = command("inspect", f"watched://{many_files}", *flags)
    found = json.loads(result.stdout)
    assert ([match["row"] for match in found["matches"]], found["more"]) == ([0, 1, 2], True)
    assert watched_store == ["manifest.json", "part-00000.parquet"] and "Raise --limit" in result.stderr


def test_without_the_model_an_id_is_found_and_a_text_is_refused(many_files, tmp_path):
    manifest = read_manifest_json(shutil.copytree(many_files, tmp_path / "copy"))
    manifest["model"]["name"] = str(tmp_path / "moved")
    (tmp_path / "copy/manifest.json").write_text(json.dumps(manifest))
    assert [match["row"] for match in inspected(tmp_path / "copy", id=5)["matches"]] == [5]
    with pytest.raises(UsageError, match="-m MODEL"):
        inspected(tmp_path / "copy", grep="5")


@pytest.mark.parametrize("target", ["chat", "trl", "webdataset", "jsonl"])
def test_calls_and_kept_columns_are_shown_and_searched(tmp_path, target):
    out = build(tmp_path, [talk("Hi", "Hello"), tool_talk("weather", city="Oslo") | {"by": "Ada"}], target, keep="by")
    assert [[match["row"] for match in inspected(out, grep=x)["matches"]] for x in ("Oslo", "Ada")] == [[1], [1]]
    assert ", calling weather\n" in command("inspect", out, "--row", 1).stdout


def test_a_number_that_is_a_verl_rows_own_id_is_found(tmp_path):
    out = build(tmp_path, [verl_row(id=40), verl_row("5", id=41)], "verl-rl")
    assert [match["row"] for match in inspected(out, id=41)["matches"]] == [1]


@pytest.mark.parametrize(
    ("row", "titles"),
    [
        ({"prompt": "Hi", "chosen": "Hello", "rejected": "Go"}, ["chosen", "rejected"]),
        ({"prompt": "Hi", "completion": "Go", "label": False}, ["undesirable"]),
    ],
)
def test_llamafactorys_pairs_and_judged_answers_are_shown(tmp_path, model, row, titles):
    [match] = inspected(build(tmp_path, [row], "llamafactory", "tokenize", model=model), grep="Go")["matches"]
    assert [block["title"] for block in match["blocks"]] == titles


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--id 1 --row 0", "only one"),
        ("--split train", "--row, --id or --grep"),
        ("--id 1 --split test", "train, validation"),
        ("--id 1 --limit 0", "1 or more"),
        ("--id 1 -i", "--grep TEXT"),
        ("--grep=", "empty"),
        ("--id 1 --html a.html", "its own samples"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(mixed, flags, message):
    with pytest.raises(UsageError, match=message):
        command("inspect", mixed, *flags.split())


@pytest.fixture(scope="module")
def shared(source, model, tmp_path_factory):
    """One pack of three questions on each of two pictures, behind one system prompt."""
    rows = [
        {"id": f"{n}{topic}", "question": f"Which {topic}?", "answer": f"Some {topic}.", "image": f"{n}.png"}
        for n in range(2)
        for topic in ("colour", "shape", "size")
    ]
    out = tmp_path_factory.mktemp("shared") / "out"
    settings = {"model": model, "system": "Mind the gap.", "share_prefix": True, "workers": 1}
    assert vlmprep.prepare(write_jsonl(source.parent / "topics.jsonl", rows), out, **settings)["sharing"]["images"] == 4
    return out


def test_a_match_in_a_shared_prefix_belongs_to_every_sample_that_has_it(shared):
    matches = inspected(shared, grep="Mind the gap")["matches"]
    assert sorted(match["id"] for match in matches) == sorted(read_rows(shared)[0]["ids"]) and len(matches) == 6
    assert all([item["path"] for item in match["media"]] == [f"{match['id'][0]}.png"] for match in matches)
    across = inspected(shared, grep="<|vision_end|>Which size")["matches"]
    assert sorted(match["id"] for match in across) == ["0size", "1size"]
    last = read_rows(shared)[0]["ids"][-1]
    assert "Mind the gap." in marked(command("inspect", shared, "--id", last).stdout, "masked")


def test_a_row_marks_a_shared_prefix_and_does_not_repeat_it(shared):
    [pack], output = read_rows(shared), command("inspect", shared, "--row", 0).stdout
    lengths = [length for length in pack["prefix_lengths"] if length]
    assert re.findall(r"^shared ┆ the first (\d+) tokens", output, re.M) == list(map(str, lengths))
    assert marked(output, "media").count("<|image_pad|>") == 2
    assert marked(output) == "".join(f"Some {id[1:]}.<|im_end|>" for id in pack["ids"])
    assert f"6 samples and {len(pack['tail_input_ids']):,} tokens" in output.splitlines()[0]
    samples = inspected(shared, row=0)["samples"]
    assert [sample["prefix_length"] for sample in samples] == pack["prefix_lengths"]
    assert all("Mind the gap." in text_of(sample) for sample in samples)


@pytest.mark.parametrize("target", ["chat", "webdataset"])
def test_a_search_on_a_store(source, store, target):
    vlmprep.convert(source, f"{store.url}/out", target=target, limit=3, workers=1)
    [match] = inspected(f"{store.url}/out", id="p2", grep="cat 2.")["matches"]
    assert (match["row"], match["media"]) == (2, [{"kind": "image", "path": "2.png"}])


@pytest.mark.parametrize("stage", ["chat", "tokenized", "packed"])
def test_a_dataset_of_the_first_release_is_searched(stage):
    folder = Path(__file__).parents[1] / "fixtures/format-1" / stage
    row = read_rows(folder)[-1]
    id = row["ids"][-1] if stage == "packed" else row["id"]
    assert len(read_rows(folder)) - 1 in [match["row"] for match in inspected(folder, id=id)["matches"]]


def test_the_page_of_any_target_shows_each_sample_once_with_its_picture(built, tmp_path):
    command("inspect", built, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    asked = [int(re.search(r"Is número (\d+) a Zebra", card)[1]) for card in page.split("<article")[1:]]
    assert sorted(asked) == list(range(ROWS))
    assert page.count('<img src="data:image/webp') == ROWS
