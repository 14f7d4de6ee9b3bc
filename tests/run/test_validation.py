"""`--val-size` and `--val-by`: what stays on one side of the split."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vlmprep
from tests.support.cli import read_rows, shard_checksums, write_jsonl
from tests.support.rows import noise_image, png, questions


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for number in range(40):
        (folder / f"{number}.png").write_bytes(png(noise_image(8, 8, number)))
    return [str(folder / f"{number}.png") for number in range(40)]


def sides(folder, rows, key):
    """The keys of the source's rows that are in `train`, and those in `validation`."""
    ids = [[int(row["id"]) for row in read_rows(folder, split)] for split in ("train", "validation")]
    assert sorted(ids[0] + ids[1]) == list(range(len(rows)))
    return [{value for id in own for value in key(rows[id])} for own in ids]


def five_questions_each(images):
    return [row | {"images": [images[number % 10]]} for number, row in enumerate(questions(50))]


def test_questions_on_one_image_stay_on_one_side_unless_split_by_row(tmp_path, images):
    source = write_jsonl(tmp_path / "a.jsonl", rows := five_questions_each(images))
    manifest = vlmprep.convert(source, tmp_path / "media", val_size=0.2, workers=1)
    train, held = sides(tmp_path / "media", rows, lambda row: row["images"])
    assert (len(train), len(held), manifest["splits"]["validation"]["rows"], manifest["warnings"]) == (8, 2, 10, [])
    vlmprep.convert(source, tmp_path / "row", val_size=0.2, val_by="row", workers=1)
    train, held = sides(tmp_path / "row", rows, lambda row: row["images"])
    assert train & held


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.lists(st.integers(0, 39), max_size=2), st.integers(0, 12)), min_size=8, max_size=40),
    st.sampled_from(["media", "patient"]),
    st.sampled_from([0.1, 0.3, 3]),
)
def test_no_media_item_or_group_is_on_both_sides(tmp_path_factory, images, shapes, val_by, val_size):
    folder = tmp_path_factory.mktemp("split")
    rows = [
        row | {"images": [images[number] for number in own], "patient": patient}
        for row, (own, patient) in zip(questions(len(shapes)), shapes, strict=True)
    ]
    rows += [{"question": f"Alone {n}?", "answer": "Yes.", "images": [], "patient": 20 + n} for n in range(4)]
    source = write_jsonl(folder / "a.jsonl", rows)
    vlmprep.convert(source, folder / "out", val_size=val_size, val_by=val_by, workers=1)
    train, held = sides(folder / "out", rows, lambda row: row["images"] if val_by == "media" else [row["patient"]])
    assert not train & held
    assert read_rows(folder / "out", "validation")


def test_a_chain_of_shared_images_is_one_group_across_files(tmp_path, images):
    chain = [row | {"images": images[n : n + 2]} for n, row in enumerate(questions(30))]
    for number in range(3):
        write_jsonl(tmp_path / f"{number}.jsonl", chain[number::3][::-1])
    with pytest.raises(vlmprep.VlmprepError, match=r"30 of the 30 training rows share a media item.*--val-by row"):
        vlmprep.convert(f"{tmp_path}/*.jsonl", tmp_path / "out", val_size=0.2, workers=1)


def test_lists_of_frames_that_overlap_stay_on_one_side(tmp_path, images):
    starts = [8 * video + offset for video in range(5) for offset in range(4)]
    rows = [row | {"videos": [images[at : at + 3]]} for row, at in zip(questions(20), starts, strict=True)]
    vlmprep.convert(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", val_size=0.2, workers=1)
    train, held = sides(tmp_path / "out", rows, lambda row: row["videos"][0])
    assert held and not train & held


def test_a_placeholder_in_most_rows_is_a_warning(tmp_path, images):
    rows = [row | {"images": [images[max(0, number - 34)]]} for number, row in enumerate(questions(40))]
    manifest = vlmprep.convert(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", val_size=4, workers=1)
    [warning] = manifest["warnings"]
    assert "35 of the 40 training rows share" in warning and "--val-by row" in warning


def test_rows_that_share_no_media_split_as_they_do_by_row(tmp_path, images):
    source = write_jsonl(tmp_path / "a.jsonl", [row | {"images": [images[n]]} for n, row in enumerate(questions(40))])
    by_media, by_row = (
        shard_checksums(vlmprep.convert(source, tmp_path / name, val_size=0.2, val_by=name, workers=1))
        for name in ("media", "row")
    )
    assert by_media == by_row


def test_a_column_groups_the_rows_that_a_function_makes_and_reads_numbers_as_text(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"doc": number, "asks": ["Who?", "When?"]} for number in range(20)])
    (tmp_path / "b.csv").write_text("Doc,question,answer\n" + "".join(f"{n}.0,Why?,{n}\n" for n in range(20)))

    def spread(row):
        return [{"doc": row["doc"], "question": ask, "answer": str(row["doc"])} for ask in row["asks"]]

    sources = [{"path": tmp_path / "a.jsonl", "map": spread}, tmp_path / "b.csv"]
    vlmprep.convert(sources, tmp_path / "out", val_size="25%", val_by="doc", workers=1)
    train, held = (
        [row["messages"][1]["content"][0]["text"] for row in read_rows(tmp_path / "out", split)]
        for split in ("train", "validation")
    )
    assert len(held) == 15 and not set(train) & set(held)


def test_a_column_that_no_source_has_is_an_error(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [row | {"patient": 1} for row in questions(5)])
    with pytest.raises(vlmprep.VlmprepError, match=r"--val-by names 'patients'.*Did you mean 'patient'"):
        vlmprep.convert(source, tmp_path / "out", val_size=1, val_by="patients", workers=1)


def test_rows_with_no_value_in_the_column_are_counted(tmp_path):
    rows = [row | {"patient": number if number > 2 else None} for number, row in enumerate(questions(20))]
    manifest = vlmprep.convert(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", val_size=4, val_by="patient")
    assert [(manifest["note_codes"][note], count) for note, count in manifest["notes"].items()] == [("no_group", 3)]


def test_sources_with_images_that_are_grouped_in_different_ways_get_a_warning(tmp_path, images):
    rows = [row | {"image": image, "doc": image} for row, image in zip(questions(40), images, strict=True)]
    source = write_jsonl(tmp_path / "a.jsonl", rows)
    for val_by, count in (("doc", 1), ("media", 0)):
        sources = [{"path": source, "name": "a", "val_by": val_by}, {"path": source, "name": "b"}]
        manifest = vlmprep.convert(sources, tmp_path / val_by, val_size=8, workers=1)
        assert sum("may be on both sides" in warning for warning in manifest["warnings"]) == count


def test_each_source_can_have_its_own_size(tmp_path):
    own = {"none": {"val_size": 0}, "tenth": {"val_size": 0.1}, "seven": {"val_size": 7}, "a": {}, "b": {}}
    sources = [
        {"path": write_jsonl(tmp_path / f"{name}.jsonl", questions(50)), "name": name, "system": name, **settings}
        for name, settings in own.items()
    ]
    (tmp_path / "c.yaml").write_text("val_size: 20")
    manifest = vlmprep.convert(sources, tmp_path / "out", config=tmp_path / "c.yaml", workers=1)
    held = [row["source"] for row in read_rows(tmp_path / "out", "validation")]
    assert [held.count(name) for name in ("none", "tenth", "seven")] == [0, 5, 7] and len(held) == 32
    again = vlmprep.convert(out=tmp_path / "again", config=tmp_path / "out/manifest.json", workers=1)
    assert shard_checksums(again) == shard_checksums(manifest)


def test_a_group_that_spans_sources_goes_to_one_side_and_the_miss_is_named(tmp_path, images):
    source = write_jsonl(tmp_path / "a.jsonl", five_questions_each(images))
    sources = [{"path": source, "val_size": 0.2, "system": "One."}, {"path": source, "val_size": 0, "system": "Two."}]
    manifest = vlmprep.convert(sources, tmp_path / "out", workers=1)
    assert list(manifest["splits"]) == ["train"]
    assert "holds out 0 rows, not 10" in manifest["warnings"][0]


def test_a_given_validation_split_that_shares_images_is_named(tmp_path, images):
    rows = five_questions_each(images)
    files = [write_jsonl(tmp_path / "train.jsonl", rows[:40]), write_jsonl(tmp_path / "validation.jsonl", rows[40:])]
    warning = vlmprep.convert(files, tmp_path / "out", val_size=4, workers=1)["warnings"][-1]
    assert warning.startswith("9 of the rows that the sources put in `validation` share")
