import json
import tarfile

import pytest

from tests.support.cli import read_manifest_json, read_rows
from tests.support.clips import sound_file, tone, write_video
from tests.support.rows import noise_image, png
from tests.support.targets import build, image, talk, tool_talk
from vlmprep import convert


def members(path):
    with tarfile.open(path) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def media_row(folder):
    (folder / "a.png").write_bytes(png(noise_image(30, 20)))
    (folder / "a.flac").write_bytes(sound_file(tone(800), format="FLAC"))
    write_video(folder / "v.mp4", 2)
    media = {"images": ["a.png", image(seed=1)], "audios": ["a.flac"], "videos": ["v.mp4"]}
    return talk("<image><audio> and <image><video>", "A", id="x.1", **media)


def test_a_sample_is_its_json_and_the_members_that_it_names(tmp_path):
    [shard] = (build(tmp_path, [media_row(tmp_path)], "webdataset") / "train").iterdir()
    files = members(shard)
    row = json.loads(files.pop("train_000000000.json"))
    assert row["conversations"] == [
        {"from": "human", "value": "<image><audio> and <image><video>"},
        {"from": "gpt", "value": "A"},
    ]
    names = [*row["images"], *row["audios"], *row["videos"]]
    assert names == list(files)
    assert [name.partition(".")[2] for name in names] == ["img", "image_1.img", "audio_0.flac", "video_0.mp4"]
    originals = [(tmp_path / name).read_bytes() for name in ("a.png", "a.flac", "v.mp4")]
    assert list(files.values()) == [originals[0], png(noise_image(64, 48, 1)), *originals[1:]]


@pytest.mark.parametrize("limit", [3000, 20_000])
def test_shards_keep_to_the_size_with_tars_overhead_counted(tmp_path, limit):
    out = build(tmp_path, [talk(f"Q{n}", "A") for n in range(60)], "webdataset", shard_size=limit, val_size=5)
    splits = read_manifest_json(out)["splits"]
    keys, ids = [], []
    for file in splits["train"]["files"] + splits["validation"]["files"]:
        samples = members(out / file["path"])
        assert (out / file["path"]).stat().st_size <= limit and len(samples) == file["rows"]
        keys += samples
        ids += [int(json.loads(data)["id"]) for data in samples.values()]
    assert len(set(keys)) == 60 and sorted(ids) == list(range(60)) and ids[:55] == sorted(ids[:55])


def test_a_sample_over_the_size_gets_a_shard_of_its_own(tmp_path):
    out = build(tmp_path, [talk("Q", "A"), talk("Q" * 9000, "A"), talk("R", "A")], "webdataset", shard_size=4000)
    assert [file["rows"] for file in read_manifest_json(out)["splits"]["train"]["files"]] == [1, 1, 1]


def test_the_shards_read_back_without_their_manifest(tmp_path):
    literal = talk({"content": [{"type": "text", "text": "An <image> tag?"}]}, {"content": "<image>", "weight": 0})
    rows = [media_row(tmp_path), tool_talk("convert", rate=0.3), literal]
    expected = read_rows(build(tmp_path, rows, "chat"))
    convert(f"{build(tmp_path, rows, 'webdataset')}/train/*.tar", tmp_path / "back", workers=1)
    for before, after in zip(expected, read_rows(tmp_path / "back"), strict=True):
        for name in ("images", "audios", "videos"):
            assert [item["bytes"] for item in after.pop(name)] == [item["bytes"] for item in before.pop(name)]
        assert after | {"source": ""} == before | {"source": ""}


def test_a_rebuild_leaves_no_index_of_the_old_shards(tmp_path):
    [shard] = (build(tmp_path, [talk("Q", "A")], "webdataset") / "train").iterdir()
    shard.with_suffix(".tar.idx").write_bytes(bytes(16))  # Where `energon prepare` keeps byte offsets.
    assert list((build(tmp_path, [talk("Q" * 999, "A")], "webdataset") / "train").iterdir()) == [shard]
