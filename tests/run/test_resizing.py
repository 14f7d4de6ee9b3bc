"""Tests `--resize`, `--image-format` and `--too-long shrink` against Pillow and the unmodified processors."""

import io
import json
import re
import sys

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from transformers import AutoProcessor

from tests.support.cli import read_rejected, read_rows, shard_checksums, write_jsonl
from tests.support.families import FAMILIES, shared_processor
from tests.support.photos import album, difference, photo, scene, stored_images
from tests.support.reports import command
from vlmprep import Collator, convert, pack, prepare, tokenize
from vlmprep.errors import UsageError
from vlmprep.media import images
from vlmprep.media.recent import Recent
from vlmprep.model.loading import load_model
from vlmprep.report.advice import advise

QUICK = ("smolvlm", "qwen2_5_vl", "llava_next")
WITH_IMAGES = [name for name in FAMILIES if name != "qwen2_audio"]


@pytest.fixture
def qwen(tmp_path_factory):
    """A model that sees at most 160 cells of 28 x 28 pixels, with a token for each."""
    return shared_processor("qwen2_5_vl", tmp_path_factory)


@pytest.fixture
def rewrites(monkeypatch):
    """The size at which each image that was rewritten had been decoded. Nothing is remembered from earlier tests."""
    decoded, rewrite = [], images._rewrite

    def watched(image, *arguments):
        rewritten = rewrite(image, *arguments)
        decoded.append(image.size)
        return rewritten

    monkeypatch.setattr(images, "_rewrites", Recent(10**8, images._footprint))
    monkeypatch.setattr(images, "_rewrite", watched)
    return decoded


def upright(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def codes(manifest):
    return {code: manifest["notes"][text] for text, code in manifest["note_codes"].items()}


def remedies(figures):
    return [option.flags for advice in advise(figures) if advice.topic == "image_size" for option in advice.options]


def processed(processor, pictures):
    parts = [*({"type": "image"} for _ in pictures), {"type": "text", "text": "Why?"}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}])
    return processor(text=[text], images=[pictures], return_tensors="np")


SIDES = st.integers(40, 1300)
PHOTOS = st.tuples(st.tuples(SIDES, SIDES), st.integers(1, 8), st.sampled_from(["JPEG", "JPEG", "PNG"]))


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in WITH_IMAGES]
)
def test_resizing_for_a_model_keeps_its_tokens_and_nearly_its_pixels(family, tmp_path_factory):
    model = shared_processor(family, tmp_path_factory)
    chats = []

    @settings(max_examples=10, suppress_health_check=list(HealthCheck))
    @given(st.lists(PHOTOS, min_size=1, max_size=2))
    @example([((1280, 960), 6, "JPEG")])
    def draw(photos):
        chats.append([photo(size, turn, len(chats), format) for size, turn, format in photos])

    draw()  # The examples go through one run, as each run loads the model.
    files = {f"{row}-{at}.img": data for row, chat in enumerate(chats) for at, data in enumerate(chat)}
    folder = tmp_path_factory.mktemp("album")
    source = album(folder, files, [[f"{row}-{at}.img" for at in range(len(chat))] for row, chat in enumerate(chats)])
    manifest = tokenize(source, folder / "out", model=model, resize="model", max_rejected=0.5, workers=1)
    if rejected := read_rejected(folder / "out"):  # A model may refuse a very thin image, but then at any size.
        tokenize(source, folder / "full", model=model, max_rejected=0.5, workers=1)
        assert rejected == read_rejected(folder / "full")
        chats = [chat for number, chat in enumerate(chats, 1) if number not in {line["row"] for line in rejected}]
    processor, rows = AutoProcessor.from_pretrained(model), read_rows(folder / "out")
    for chat, row in zip(chats, rows, strict=True):
        full = processed(processor, [upright(data) for data in chat])
        small = processed(processor, [Image.open(io.BytesIO(item["bytes"])) for item in row["images"]])
        assert small["input_ids"].tolist() == full["input_ids"].tolist()
        end = row["media_spans"][-1]["end"]
        assert row["input_ids"][:end] == full["input_ids"][0, :end].tolist()
        assert difference(small["pixel_values"], full["pixel_values"]) < 0.08 * full["pixel_values"].std()
    if load_model(model, {}).seen_size(960, 1280):
        assert max(stored_images(folder / "out")[0].size) < 640
    else:
        assert codes(manifest)["image_not_resized"] == len(files) and manifest["warnings"]


def test_phone_photos_are_advised_on_and_then_become_small_with_the_same_tokens(tmp_path, qwen, rewrites):
    files = {f"{n}.jpg": photo((2016, 1512), 6 if n else 1, n) for n in range(3)}
    source = album(tmp_path, files, [[name] for _ in range(3) for name in files])
    flags = [source, "-m", qwen, "--workers", 1]
    dry_run = json.loads(command("prepare", *flags, "--dry-run", "--json").stdout)
    assert "--resize model" in [option["flags"] for advice in dry_run["advice"] for option in advice["options"]]
    assert "--resize model" in command("prepare", *flags, "-o", tmp_path / "full").output
    rewrites.clear()
    manifest = prepare(source, tmp_path / "small", model=qwen, resize="model", workers=1)
    assert rewrites == [(504, 378)] * 3  # Each was decoded once for its three rows, at a quarter of its size.
    assert (codes(manifest), remedies(manifest)) == ({"image_resized": 9}, [])
    full, small = read_rows(tmp_path / "full"), read_rows(tmp_path / "small")
    assert [{**row, "images": None} for row in small] == [{**row, "images": None} for row in full]
    assert {(image.format, image.size) for image in stored_images(tmp_path / "small")} == {
        ("JPEG", (392, 280)),
        ("JPEG", (280, 392)),
    }
    sizes = [(tmp_path / name / "train/part-00000.parquet").stat().st_size for name in ("full", "small")]
    assert sizes[0] > 20 * sizes[1]
    batches = Collator(tmp_path / "full")(full), Collator(tmp_path / "small")(small)
    assert difference(*(batch["pixel_values"] for batch in batches)) < 0.03


def test_a_jpeg_is_stored_at_half_its_size_if_that_is_nearly_what_the_model_sees(tmp_path, tmp_path_factory):
    source = album(tmp_path, {"a.jpg": photo((440, 330)), "b.png": photo((440, 330), format="PNG")})
    convert(source, tmp_path / "out", model=shared_processor("smolvlm", tmp_path_factory), resize="model", workers=1)
    assert [image.size for image in stored_images(tmp_path / "out")] == [(220, 165), (224, 168)]


def test_heavy_corrected_images_are_advised_on_without_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr("vlmprep.report.advice._HEAVY_IMAGE_BYTES", 50_000)
    turned = album(tmp_path / "turned", {"a.jpg": photo((640, 480), 6)})
    assert remedies(convert(turned, tmp_path / "png", workers=1)) == ["--image-format jpeg", "--resize 2048"]
    assert remedies(convert(turned, tmp_path / "jpeg", image_format="jpeg", workers=1)) == []
    assert remedies(convert(album(tmp_path, {"a.jpg": photo((64, 48), 6)}), tmp_path / "small", workers=1)) == []


@pytest.mark.parametrize(("format", "mode"), [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "RGBA")])
def test_a_longest_side_applies_to_the_upright_image(tmp_path, format, mode):
    files = {f"{turn}.img": photo((803, 501), turn, turn, format, mode) for turn in range(1, 9)}
    convert(album(tmp_path, files), tmp_path / "out", resize=100, workers=1)
    for turn, (data, image) in enumerate(zip(files.values(), stored_images(tmp_path / "out"), strict=True), 1):
        assert (image.format, image.mode, image.size) == (format, "RGB", (100, 62) if turn < 5 else (62, 100))
        assert difference(image, upright(data).resize(image.size)) < 2


@pytest.mark.parametrize("resize", [100, 1000, None])
@pytest.mark.parametrize(("name", "format"), [("png", "PNG"), ("jpeg", "JPEG"), ("webp:95", "WEBP")])
def test_a_rewritten_image_has_the_format_that_is_asked_for_and_no_metadata(tmp_path, name, format, resize):
    files = {"a.jpeg": photo((300, 200), 6), "b.webp": photo((300, 200), 8, format="WEBP")}
    convert(album(tmp_path, files), tmp_path / "out", resize=resize, image_format=name, workers=1)
    for data, row in zip(files.values(), read_rows(tmp_path / "out"), strict=True):
        [item] = row["images"]
        image = Image.open(io.BytesIO(item["bytes"]))
        assert (image.format, Image.registered_extensions()[item["path"][1:]]) == (format, format)
        assert b"Secret" in data and b"Secret" not in item["bytes"]
        assert not image.getexif() and not {"exif", "icc_profile", "xmp", "comment"} & image.info.keys()
        assert difference(image, upright(data).resize(image.size)) < 2


def test_the_quality_is_used_and_an_image_too_long_for_its_format_is_a_png(tmp_path):
    source = album(tmp_path, {"a.jpg": photo((300, 200), 3), "long.jpg": photo((17_000, 8), 3)})
    sizes = []
    for quality in (20, 95):
        convert(source, tmp_path / f"{quality}", image_format=f"webp:{quality}", workers=1)
        assert [image.format for image in stored_images(tmp_path / f"{quality}")] == ["WEBP", "PNG"]
        sizes.append(len(read_rows(tmp_path / f"{quality}")[0]["images"][0]["bytes"]))
    assert 2 * sizes[0] < sizes[1]


@pytest.mark.parametrize("resize", [300, "model"])
def test_an_image_that_needs_nothing_keeps_its_bytes_and_its_link(tmp_path, qwen, resize):
    files = {"a.jpg": photo((300, 200)), "b.png": photo((30, 20), format="PNG"), "large.jpg": photo((900, 600))}
    source = album(tmp_path, files)
    options = {"resize": resize, "image_format": "webp", "workers": 1, "model": qwen if resize == "model" else None}
    convert(source, tmp_path / "embed", **options)
    convert(source, tmp_path / "link", media="link", **options)
    embedded, linked = ([row["images"][0] for row in read_rows(tmp_path / name)] for name in ("embed", "link"))
    assert [item["bytes"] for item in embedded[:2]] == [files["a.jpg"], files["b.png"]]
    assert linked == [*({"bytes": None, "path": str(tmp_path / name)} for name in ("a.jpg", "b.png")), embedded[2]]
    assert embedded[2]["path"] == "large.webp"


def test_each_source_has_its_own_size(tmp_path):
    source = str(album(tmp_path, {"a.jpg": photo((300, 200))}))
    sources = [{"path": source, "name": "a"}, {"path": source, "name": "b", "resize": None}]
    (tmp_path / "c.yaml").write_text(json.dumps({"resize": 30, "sources": [*sources, {"path": source, "resize": 60}]}))
    convert(config=tmp_path / "c.yaml", out=tmp_path / "out", workers=1)
    assert sorted(image.width for image in stored_images(tmp_path / "out")) == [30, 60, 300]


def test_only_so_many_bytes_of_rewritten_images_are_remembered(tmp_path, rewrites, monkeypatch):
    monkeypatch.setattr(images, "_rewrites", Recent(5000, images._footprint))  # Two of these.
    files = {f"{name}.jpg": photo((80, 80), seed=seed) for seed, name in enumerate("abc")}
    convert(album(tmp_path, files, [[f"{name}.jpg"] for name in "abacab"]), tmp_path / "out", resize=20, workers=1)
    assert len(rewrites) == 4


@pytest.mark.parametrize("size", [(200, 100), (900, 600)])
def test_a_damaged_photo_is_rejected_whether_or_not_it_needs_resizing(tmp_path, size):
    files = {"good.jpg": photo(size), "cut.jpg": photo(size)[:-600], "huge.jpg": photo((1100, 1000))}
    convert(album(tmp_path, files), tmp_path / "out", resize=300, max_pixels=10**6, max_rejected=1, workers=1)
    cut, huge = read_rejected(tmp_path / "out")
    assert cut["reason"] == "bad_media" and "cut.jpg: it does not decode" in cut["message"]
    assert "over --max-pixels" in huge["message"]


def test_resizing_changes_neither_the_duplicates_nor_the_validation_rows(tmp_path):
    kinds = [(1, "JPEG", "RGB"), (6, "JPEG", "RGB"), (1, "JPEG", "L"), (1, "PNG", "RGBA"), (1, "PNG", "RGB")]
    files = {f"{n}.img": photo((90, 60), kinds[n % 5][0], n, *kinds[n % 5][1:]) for n in range(30)}
    source = album(tmp_path, files)
    chosen = []
    for resize in (None, 1, 40):  # At one pixel, images that differ may become the same.
        out = tmp_path / f"{resize}"
        manifest = convert([source, source], out, resize=resize, dedup="exact", val_size=0.4, workers=1)
        chosen.append((manifest["counts"], [row["id"] for row in read_rows(out, "validation")]))
    assert chosen[0] == chosen[1] == chosen[2] and chosen[0][0]["duplicates"] == 30
    assert {image.format for image in stored_images(tmp_path / "40")} == {"JPEG", "PNG"}


@pytest.mark.parametrize("resize", ["model", 500])
def test_the_stages_apart_resize_as_prepare_does(tmp_path, qwen, resize):
    source = album(tmp_path, {f"{n}.jpg": photo((900 + 50 * n, 700), 1 + n, n) for n in range(6)})
    whole = prepare(source, tmp_path / "whole", model=qwen, resize=resize, max_length=512, workers=1)
    convert(source, tmp_path / "chats", model=qwen if resize == "model" else None, resize=resize, workers=1)
    # Given again, the flag finds nothing left to do.
    tokenize(tmp_path / "chats", tmp_path / "tokens", model=qwen, resize=resize, workers=1)
    assert shard_checksums(pack(tmp_path / "tokens", tmp_path / "packs", max_length=512, workers=1)) == (
        shard_checksums(whole)
    )


@pytest.mark.parametrize("resize", [None, "model"])
def test_a_long_row_is_shrunk_just_enough(tmp_path, qwen, resize):
    files = {"wide.jpg": photo((900, 600)), "tall.jpg": photo((800, 600), 6), "small.jpg": photo((84, 56))}
    source = album(tmp_path, files, [["small.jpg"], ["wide.jpg"], ["wide.jpg", "small.jpg", "tall.jpg"]])
    manifest = tokenize(
        source, tmp_path / "out", model=qwen, max_length=128, too_long="shrink", resize=resize, workers=1
    )
    assert codes(manifest)["sample_shrunk"] == 2 and manifest["warnings"] == []
    short, one, three = rows = read_rows(tmp_path / "out")
    assert short["images"][0]["bytes"] == three["images"][1]["bytes"] == files["small.jpg"]
    processor = AutoProcessor.from_pretrained(qwen)
    for row in (one, three):
        pictures = [Image.open(io.BytesIO(item["bytes"])) for item in row["images"]]
        larger = [each if each.width == 84 else each.resize((each.width + 2, each.height + 2)) for each in pictures]
        tokens = [processed(processor, each)["input_ids"].size for each in (pictures, larger)]
        assert len(row["input_ids"]) <= 128 < len(row["input_ids"]) + tokens[1] - tokens[0]
    assert Collator(tmp_path / "out")(rows)["image_grid_thw"].shape == (5, 3)  # It checks the media against the tokens.


@pytest.mark.slow
def test_an_early_turn_is_shrunk_to_fit_though_a_later_one_cannot(tmp_path, real_data):
    (tmp_path / "a.jpg").write_bytes(photo((900, 600)))
    texts = {"user": ["<image>What?", "And?"], "assistant": ["A dog.", "More. " * 300]}
    turns = [{"role": role, "content": texts[role][at]} for at in range(2) for role in texts]
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": turns, "images": ["a.jpg"]}])
    options = {"train_on": "each", "too_long": "shrink", "max_length": 300, "workers": 1}
    manifest = tokenize(source, tmp_path / "out", model=real_data / "models/qwen3_5", **options)
    [row] = read_rows(tmp_path / "out")
    assert 250 < row["length"] <= 300 and "lost the samples of some turns" in manifest["warnings"][0]


def test_a_box_in_pixels_follows_an_image_that_is_shrunk(tmp_path, qwen):
    (tmp_path / "a.jpg").write_bytes(photo((2000, 1000)))
    box = {"ref": ["dog"], "bbox": [[1000, 500, 2000, 1000]]}
    turns = [{"role": "user", "content": "<image>Find <ref-object>."}, {"role": "assistant", "content": "<bbox>"}]
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": turns, "images": ["a.jpg"], "objects": box}])
    tokenize(source, tmp_path / "out", model=qwen, max_length=90, too_long="shrink", workers=1)
    [row], processor = read_rows(tmp_path / "out"), AutoProcessor.from_pretrained(qwen)
    _, height, width = 14 * processed(processor, stored_images(tmp_path / "out"))["image_grid_thw"][0]
    assert len(row["input_ids"]) <= 90 and width < 476  # That is what the model sees of the full image.
    numbers = re.findall(r"\d+", processor.decode(row["input_ids"]).rpartition("assistant")[2])[-4:]
    assert list(map(int, numbers)) == [width // 2, height // 2, width, height]


def test_shrinking_to_a_thumbnail_warns_and_a_row_that_cannot_fit_is_dropped(tmp_path, qwen):
    source = album(tmp_path, {"a.jpg": photo((900, 600))}, [["a.jpg"], ["a.jpg"] * 12])
    manifest = tokenize(
        source, tmp_path / "out", model=qwen, max_length=40, too_long="shrink", max_rejected=1, workers=1
    )
    assert codes(manifest)["image_shrunk_tiny"] == 1 and "--too-long drop" in manifest["warnings"][0]
    [rejection] = read_rejected(tmp_path / "out")
    assert rejection["reason"] == "too_long" and "smaller images do not save enough" in rejection["message"]


def test_a_model_that_enlarges_images_is_not_given_thumbnails_to_save_a_row_of_tiles(tmp_path, tmp_path_factory):
    model = shared_processor("smolvlm", tmp_path_factory)
    source = album(tmp_path, {"a.jpg": photo((800, 600)), "b.jpg": photo((800, 606))})  # Three rows of tiles, and four.
    tokenize(source, tmp_path / "all", model=model, workers=1)
    shorter, longer = (len(row["input_ids"]) for row in read_rows(tmp_path / "all"))
    assert shorter < longer
    tokenize(source, tmp_path / "out", model=model, max_length=shorter, too_long="shrink", max_rejected=1, workers=1)
    assert all(image.width >= 112 for image in stored_images(tmp_path / "out"))


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        (pack, {"too_long": "shrink"}, "`pack` cannot shrink"),
        (convert, {"resize": "model"}, "needs the model"),
        (convert, {"resize": "1.5"}, "the longest side in pixels"),
        (convert, {"resize": True}, "the longest side in pixels"),
        (convert, {"image_format": "png:50"}, "give png, jpeg or webp"),
        (convert, {"image_format": "jpeg:101"}, "from 1 to 100"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, run, options, message):
    with pytest.raises(UsageError, match=message):
        run("demo", tmp_path / "out", **options)


@pytest.fixture
def heic(tmp_path):
    """A source with a HEIC photo that was taken upright, and what that shows."""
    import pillow_heif

    buffer, exif = io.BytesIO(), Image.Exif()
    exif.update({0x0112: 6, 0x010F: "SecretPhone"})
    pillow_heif.from_pillow(scene((192, 128))).save(buffer, quality=90, exif=exif.tobytes())
    files = {"a.heic": buffer.getvalue(), "cut.heic": buffer.getvalue()[:-200], "b.jpg": photo((8, 8))}
    return album(tmp_path, files), scene((192, 128)).transpose(Image.Transpose.ROTATE_270)


@pytest.mark.parametrize(("resize", "format", "size"), [(None, "PNG", (128, 192)), (96, "JPEG", (64, 96))])
def test_a_heic_photo_is_stored_upright_in_a_format_that_trainers_read(tmp_path, heic, resize, format, size):
    source, shown = heic
    convert(source, tmp_path / "out", resize=resize, max_rejected=1, workers=1)
    image = stored_images(tmp_path / "out")[0]
    assert (image.format, image.size, dict(image.getexif())) == (format, size, {})
    assert difference(image, shown.resize(size)) < 3
    assert [(line["row"], line["reason"]) for line in read_rejected(tmp_path / "out")] == [(2, "bad_media")]


def test_without_the_extra_a_heic_photo_is_rejected_with_its_name(tmp_path, heic, rewrites, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    convert(heic[0], tmp_path / "out", max_rejected=1, workers=1)
    assert "pip install '.[heic]'" in read_rejected(tmp_path / "out")[0]["message"]
