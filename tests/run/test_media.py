import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import pytest

import vlmprep
from tests.support.cli import read_rejected, read_rows, write_jsonl
from tests.support.clips import compressed_sound, sound_file, tone
from tests.support.families import shared_processor
from tests.support.rows import picture
from vlmprep.media import fetch


@pytest.fixture
def convert(tmp_path):
    (tmp_path / "good.png").write_bytes(picture())

    def convert(*images, **settings):
        rows = [{"question": "What?", "answer": "That.", "image": image} for image in ("good.png", *images)]
        source = write_jsonl(tmp_path / "a.jsonl", rows)
        vlmprep.convert([source], tmp_path / "out", max_rejected=1, overwrite=True, **settings)
        return [row["images"][0] for row in read_rows(tmp_path / "out")], read_rejected(tmp_path / "out")

    return convert


@pytest.fixture
def server():
    asked, released = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("?")[0].strip("/")
            asked.append(name)
            if name == "silent":
                released.wait(30)
                return
            self.send_response(404 if name == "gone" else 503 if name == "flaky" and asked.count(name) < 3 else 200)
            if name == "short":
                self.send_header("Content-Length", "1000")
            self.end_headers()
            self.wfile.write(bytes(20_000) if name == "huge" else picture(colour="blue"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", asked
        released.set()
        http.shutdown()


def test_link_stores_paths_but_embeds_what_had_to_be_corrected(convert, tmp_path):
    (tmp_path / "clear.png").write_bytes(picture(colour=(0, 0, 0, 0), mode="RGBA"))
    (linked, corrected), _ = convert("clear.png", media="link")
    assert linked == {"bytes": None, "path": str(tmp_path / "good.png")}
    assert corrected["bytes"]
    images = datasets.load_dataset(str(tmp_path / "out"))["train"]["images"]
    assert [each[0].getpixel((0, 0)) for each in images] == [(255, 0, 0), (255, 255, 255)]


def test_a_path_that_is_not_media_never_reaches_the_dataset(convert, tmp_path):
    (tmp_path / "key.txt").write_text("hunter2")
    os.mkfifo(tmp_path / "pipe.png")
    kept, lines = convert("key.txt", "pipe.png", "none.png", str(tmp_path))
    assert kept == [{"bytes": picture(), "path": "good.png"}]
    assert [line["reason"] for line in lines] == ["bad_media", "missing_media", "missing_media", "missing_media"]
    assert lines[2]["message"].startswith("image none.png: No such file")
    assert "hunter2" not in str(lines)


def test_urls_are_not_fetched_without_the_flag(convert, server):
    url, asked = server
    _, [line] = convert(f"{url}/a.png")
    assert "--fetch-media" in line["message"]
    assert asked == []


@pytest.mark.slow
def test_downloads_are_retried_capped_and_timed_out(convert, server, monkeypatch):
    url, asked = server
    monkeypatch.setattr(fetch, "_SILENCE_SECONDS", 0.5)
    names = ("flaky", "gone", "huge", "short", "silent")
    kept, lines = convert(
        *(f"{url}/{name}?signature=hunter2" for name in names), fetch_media=True, max_media_size="10kB"
    )
    assert kept[1:] == [{"bytes": picture(colour="blue"), "path": "flaky"}]
    assert [line["reason"] for line in lines] == ["missing_media", "bad_media", "missing_media", "missing_media"]
    assert (asked.count("gone"), asked.count("short")) == (1, 3)
    assert "hunter2" not in str(lines)


def test_clips_that_the_processor_cuts_are_counted(tmp_path, tmp_path_factory):
    for seconds in (1, 40):
        (tmp_path / f"{seconds}.wav").write_bytes(sound_file(tone(16_000 * seconds)))
    rows = [{"question": "What is said?", "answer": "Nothing.", "audio": name} for name in ("1.wav", "40.wav")]
    model = shared_processor("qwen2_audio", tmp_path_factory)
    notes = vlmprep.tokenize([write_jsonl(tmp_path / "a.jsonl", rows)], tmp_path / "out", model=model)["notes"]
    assert [count for note, count in notes.items() if "hears nothing past" in note] == [1]


@pytest.mark.slow
def test_m4a_and_webm_clips_reach_the_collator(tmp_path, tmp_path_factory):
    clips = {"a.m4a": ("ipod", "aac"), "a.webm": ("webm", "libopus")}
    for name, kind in clips.items():
        (tmp_path / name).write_bytes(compressed_sound([tone(48_000)], 48_000, *kind))
    rows = [{"question": "What is said?", "answer": "Nothing.", "audio": name} for name in clips]
    model = shared_processor("qwen2_audio", tmp_path_factory)
    vlmprep.tokenize([write_jsonl(tmp_path / "a.jsonl", rows)], tmp_path / "out", model=model, workers=1)
    batch = vlmprep.Collator(tmp_path / "out")(list(datasets.load_dataset(str(tmp_path / "out"))["train"]))
    assert batch["feature_attention_mask"].sum(1).tolist() == pytest.approx([100, 100], abs=2)  # A frame is 10 ms.
