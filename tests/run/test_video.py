"""Clips, frames and rates from source to batch, against transformers' own processors."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

import vlmprep
from tests.support.cli import read_manifest_json, read_rejected, read_rows, shard_checksums, write_jsonl
from tests.support.clips import decoded, numbered_pixels, numbers_in, write_numbered
from tests.support.families import shared_processor
from tests.support.reference import reference_inputs, reference_processor
from tests.support.servers import web_server
from vlmprep import Collator
from vlmprep.media.video import describe_video, read_frames

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SIZE = (96, 64)
BURST = [index / 30 for index in range(30)] + [1 + index * 0.95 for index in range(10)]  # 40 frames in 10 s.


def chat(video, **keys):
    parts = [{"type": "video", "video": video, **keys}, {"type": "text", "text": "What happens?"}]
    answer = [{"type": "text", "text": "Stripes move."}]
    return {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]}


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    write_numbered(folder / "long.mp4", 120, size=SIZE, g=25)
    write_numbered(folder / "large.mp4", 60, size=(400, 300), preset="ultrafast", qp=10)
    write_numbered(folder / "burst.webm", BURST, size=SIZE, codec="libvpx", deadline="realtime")
    write_numbered(folder / "misstated.mkv", [index / 10 for index in range(50)], fps=1000, size=SIZE)
    (folder / "frames").mkdir()
    (folder / "frames" / "notes.txt").write_text("Not a frame.")
    for index in range(12):
        Image.fromarray(numbered_pixels(index, SIZE)).save(folder / "frames" / f"frame{index}.jpg")
        Image.fromarray(numbered_pixels(index, SIZE)).save(folder / f"{index}.png")
    return folder


@pytest.fixture
def run(media, tmp_path):
    def run(command, rows, out="out", **settings):
        source = write_jsonl(tmp_path / f"{out}.jsonl", rows)
        settings = {"media_root": str(media), "workers": 1, "max_rejected": 0} | settings
        getattr(vlmprep, command)([source], tmp_path / out, **settings)
        return read_rows(tmp_path / out)

    return run


@pytest.fixture
def qwen(tmp_path_factory):
    return str(shared_processor("qwen3_vl", tmp_path_factory))


def codes(dataset):
    return set(read_manifest_json(dataset).get("note_codes", {}).values())


def pixels_of(batch):
    return batch["pixel_values_videos" if "pixel_values_videos" in batch else "pixel_values"]


def reference(model, frames, fps):
    """Return the processor's own inputs for a chat about these frames at this rate."""
    height, width = frames.shape[1:3]
    metadata = VideoMetadata(len(frames), fps, width, height, len(frames) / fps)
    messages = chat(np.ascontiguousarray(frames))["messages"]
    return reference_inputs(reference_processor(model), messages, video_metadata=[metadata], do_sample_frames=True)


def assert_as_reference(model, collator, row, frames, fps):
    batch, expected = collator([row]), reference(model, frames, fps)
    assert row["input_ids"] == expected["input_ids"][0].tolist()
    assert torch.equal(pixels_of(batch), pixels_of(expected))


@pytest.mark.parametrize(
    "name", ["qwen3_vl", *(pytest.param(name, marks=pytest.mark.slow) for name in ("Qwen3-VL", SMOLVLM2))]
)
def test_clips_frames_and_corrected_rates_give_the_processors_own_inputs(name, run, media, tmp_path, request):
    model = name
    if name == "Qwen3-VL":
        model = str(request.getfixturevalue("real_data") / "models" / "qwen3_vl")
    elif name != SMOLVLM2:
        model = str(shared_processor(name, request.getfixturevalue("tmp_path_factory")))
    long, burst, misstated = (decoded((media / x).read_bytes()) for x in ("long.mp4", "burst.webm", "misstated.mkv"))
    jpegs = np.stack([Image.open(media / "frames" / f"frame{index}.jpg") for index in range(12)])
    pngs = np.stack([numbered_pixels(index, SIZE) for index in range(12)])
    on_screen = np.searchsorted(BURST, np.arange(40) * 9.55 / 39 + 1e-6, "right") - 1
    cases = [
        (chat("long.mp4", video_start=3.1, video_end="00:00:07.4"), long[31:74], 10),
        (chat("long.mp4") | {"start": "0:09", "end": 12}, long[90:], 10),
        (chat([f"{index}.png" for index in (5, 4, 3, 2, 1)]), pngs[5:0:-1], 2),
        (chat(["0.png", "frames/frame1.jpg"], sample_fps=0.25), np.stack([pngs[0], jpegs[1]]), 0.25),
        (chat("frames", sample_fps=3), jpegs, 3),
        (chat("frames/", video_start=1, video_end=4), jpegs[2:8], 2),
        (chat("misstated.mkv"), misstated, 10),
        (chat("misstated.mkv", video_start=1, video_end=4), misstated[10:40], 10),
        (chat("burst.webm"), burst[on_screen], 40 / (9.55 + 9.55 / 39)),
    ]
    if name != "qwen3_vl":  # The published processors are slow, so they get one clip and one list of frames.
        cases = cases[0:3:2]
    rows = run("tokenize", [row | {"id": at} for at, (row, *_) in enumerate(cases)], model=model)
    assert len(rows) == len(cases)
    collator = Collator(tmp_path / "out")
    for row in rows:
        assert_as_reference(model, collator, row, *cases[int(row["id"])][1:])


def test_a_video_that_was_stored_with_no_timeline_is_read_by_its_header(run, media, tmp_path, qwen):
    data = (media / "burst.webm").read_bytes()
    run("tokenize", [chat("long.mp4")], model=qwen)
    ids = reference(qwen, decoded(data), 10)["input_ids"][0].tolist()
    row = {"input_ids": ids, "labels": ids, "images": [], "audios": [], "videos": [{"bytes": data, "path": None}]}
    assert_as_reference(qwen, Collator(tmp_path / "out"), row, decoded(data), 10)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("qwen3_vl", {}), ("smolvlm", {}), ("gemma4", {"num_frames": 4})],
)
def test_resizing_for_the_model_keeps_the_tokens_and_little_else(name, arguments, run, tmp_path, tmp_path_factory):
    settings = {"model": str(shared_processor(name, tmp_path_factory)), "processor_arg": arguments}
    rows = [chat("large.mp4", video_start=0.5)]
    (full,), (small,) = run("tokenize", rows, "full", **settings), run("tokenize", rows, resize="model", **settings)
    assert small["input_ids"] == full["input_ids"]
    stored = small["videos"][0]["bytes"]
    assert len(stored) < len(full["videos"][0]["bytes"]) / 20
    assert (len(decoded(stored)) <= 11, decoded(stored).shape[2] < 160) == (True, True)
    ours, theirs = Collator(tmp_path / "out")([small]), Collator(tmp_path / "full")([full])
    assert (pixels_of(ours) - pixels_of(theirs)).abs().mean() < 0.05 * pixels_of(theirs).std()
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs if "grid" in key)


def test_convert_then_tokenize_equals_tokenize_and_warns_of_other_settings(run, tmp_path, qwen):
    rows = [chat("large.mp4", video_end=3), chat("burst.webm")]
    at_once = run("tokenize", rows, model=qwen, resize="model")
    run("convert", rows, "chats", model=qwen, resize="model")
    for out, arguments in (("later", {}), ("denser", {"fps": 5})):
        vlmprep.tokenize([tmp_path / "chats"], tmp_path / out, model=qwen, processor_arg=arguments, workers=1)
    later = read_rows(tmp_path / "later")
    assert [(row["input_ids"], row["videos"]) for row in later] == [(x["input_ids"], x["videos"]) for x in at_once]
    assert "video_frames_lacking" in codes(tmp_path / "denser") - codes(tmp_path / "later")


def test_a_longest_side_shrinks_frames_and_keeps_their_times(run, media):
    rows = run("convert", [chat("large.mp4") | {"id": 0}, chat("long.mp4") | {"id": 1}], resize=101)
    large, small = (row["videos"][0]["bytes"] for row in sorted(rows, key=lambda row: row["id"]))
    assert describe_video(large) == (60, 10, 101, 76)
    assert numbers_in(decoded(large)) == list(range(60))
    assert small == (media / "long.mp4").read_bytes()


def test_a_trainer_gets_files_with_only_the_clips_frames_at_one_rate(media, tmp_path):
    from transformers.video_utils import load_video

    rows = [chat("long.mp4", video_start=3.1, video_end=7.4), chat("burst.webm", video_start=0.9, video_end=2.9)]
    source = write_jsonl(tmp_path / "a.jsonl", [*rows, chat("frames", sample_fps=3), chat("misstated.mkv")])
    vlmprep.convert([source], tmp_path / "out", target="jsonl", media_root=str(media), workers=1)
    files = [str(file) for file in (tmp_path / "out" / "train").rglob("*.mp4")]
    loaded = [load_video(file, backend="pyav") for file in files]
    assert sorted((numbers_in(frames), round(about.fps, 1)) for frames, about in loaded) == [
        (list(range(12)), 3),
        ([27, 30, 30, 31, 31], 2.5),
        (list(range(31, 74)), 10),
    ]
    assert "video_rate_misstated" in codes(tmp_path / "out")


def test_only_whole_files_with_the_right_rate_are_linked(run, media):
    rows = [chat("long.mp4", video_end=12), chat("long.mp4", video_end=2), chat("frames"), chat("misstated.mkv")]
    stored = {row["videos"][0]["path"]: bool(row["videos"][0]["bytes"]) for row in run("convert", rows, media="link")}
    assert stored == {str(media / "long.mp4"): False, "long_0-2.mp4": True, "frames.mp4": True, "misstated.mkv": True}


def test_only_the_same_clip_is_a_duplicate(run):
    rows = [chat("long.mp4", video_start=start, video_end=end) for start, end in ((1, 2), ("0:01", "2s"), (1, 3))]
    assert len(run("convert", rows, dedup="exact")) == 2


def test_a_file_and_its_clips_stay_on_one_side_of_a_split_even_after_convert(run, tmp_path):
    for number in range(6):
        write_numbered(tmp_path / f"{number}.mp4", 20 + number)
    spans = ({}, {"video_end": 1}, {"video_start": 1})
    rows = [chat(f"{number}.mp4", **span) | {"id": number} for number in range(6) for span in spans]
    run("convert", rows, "split", media_root=str(tmp_path), val_size=0.5)
    run("convert", rows, "chats", media_root=str(tmp_path))
    vlmprep.convert([tmp_path / "chats"], tmp_path / "later", val_size=0.5, workers=1)
    for out in ("split", "later"):
        train, held_out = ({row["id"] for row in read_rows(tmp_path / out, x)} for x in ("train", "validation"))
        assert train and held_out and not train & held_out


def test_a_change_to_a_frame_a_folder_or_a_clips_file_is_noticed(media, tmp_path):
    shutil.copytree(media / "frames", tmp_path / "frames")
    write_numbered(tmp_path / "a.mp4", 20)
    source = write_jsonl(tmp_path / "a.jsonl", [chat("frames"), chat("a.mp4", video_start=1)])
    changes = [
        lambda: None,
        lambda: shutil.copy(media / "frames" / "frame0.jpg", tmp_path / "frames" / "frame12.jpg"),
        lambda: shutil.copy(media / "frames" / "frame0.jpg", tmp_path / "frames" / "frame3.jpg"),
        lambda: write_numbered(tmp_path / "a.mp4", 25),
    ]
    seen = set()
    for change in changes:
        change()
        vlmprep.convert([source], tmp_path / "out", workers=1)
        seen.add(str(shard_checksums(read_manifest_json(tmp_path / "out"))))
    assert len(seen) == len(changes)


def test_frames_get_the_first_ones_size_and_the_sources_rate(run, tmp_path):
    Image.fromarray(numbered_pixels(7, (40, 40))).convert("L").save(tmp_path / "odd.png")
    (row,) = run("convert", [chat(["1.png", str(tmp_path / "odd.png")])], sample_fps=5)
    data = row["videos"][0]["bytes"]
    assert describe_video(data) == (2, 5, *SIZE)
    assert numbers_in(read_frames(data, [0, 1])) == numbers_in(decoded(data)) == [1, 7]
    assert "frames_resized" in codes(tmp_path / "out")


def test_a_rejection_names_the_file_and_the_cause(run, tmp_path):
    (tmp_path / "empty").mkdir()
    cases = {
        "gone.mp4: No such file": chat("gone.mp4", video_start=1),
        "gone.png: No such file": chat(["0.png", "gone.png"]),
        "notes.txt: it is not an image": chat(["0.png", "frames/notes.txt"]),
        "folder with no pictures": chat(str(tmp_path / "empty")),
        "long.mp4: it is 12.00 s long": chat("long.mp4", video_start=90),
        "frames: it is 6.00 s long": chat("frames", video_start=90),
        "--fetch-media": chat("s3://bucket/frames"),
    }
    run("convert", [*cases.values(), chat("long.mp4")], max_rejected=1)
    for said, rejection in zip(cases, read_rejected(tmp_path / "out"), strict=True):
        assert said in rejection["message"]


@pytest.mark.slow
def test_a_video_on_the_web_is_downloaded_once_for_its_clips(run, media):
    asked = []
    with web_server({"a.mp4": (media / "long.mp4").read_bytes()}) as server:
        server.meddle = lambda method, path: asked.append(path)
        rows = run("convert", [chat(f"{server.url}/a.mp4", start=at, end=at + 1) for at in range(4)], fetch_media=True)
    assert sorted(numbers_in(decoded(row["videos"][0]["bytes"]))[0] for row in rows) == [0, 10, 20, 30]
    assert asked == ["/a.mp4"]


@pytest.mark.slow
def test_clips_and_folders_on_a_store_are_those_of_local_files(run, media, store):
    for file in (media / "long.mp4", *(media / "frames").iterdir()):
        store.put(str(file.relative_to(media)), file.read_bytes())
    rows = [chat("long.mp4", video_start=3.1, video_end=7.4), chat("frames")]
    remote = run("convert", [*rows, chat("gone.mp4", video_end=1)], "remote", media_root=store.url, max_rejected=1)
    assert sorted(row["videos"][0]["bytes"] for row in remote) == sorted(
        row["videos"][0]["bytes"] for row in run("convert", rows)
    )
