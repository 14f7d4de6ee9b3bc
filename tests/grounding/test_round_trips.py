"""Boxes must end where their red patch ends, in the pixels that are stored and on the scale that the model has."""

import io
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from transformers import AutoProcessor

from tests.support.boxes import (
    PATCH,
    answers,
    chat_row,
    chat_texts,
    numbers,
    red_patch,
    swift_row,
    tokenizer_of,
    typed_row,
    write_photo,
)
from tests.support.cli import read_rejected, read_rows, shard_checksums
from tests.support.rows import png
from vlmprep import convert, pack, prepare, tokenize
from vlmprep.dataset.verify import verify
from vlmprep.errors import DataError, UsageError
from vlmprep.grounding.geometry import placed
from vlmprep.records import Box, BoxScale, Media
from vlmprep.storage import Location


def seen_size(model, data, **arguments):
    """The size at which the unmodified Qwen processor sees an image."""
    images = AutoProcessor.from_pretrained(model).image_processor
    _, rows, columns = images(Image.open(io.BytesIO(data)), **arguments)["image_grid_thw"][0].tolist()
    return columns * images.patch_size, rows * images.patch_size


def codes(manifest):
    return set(manifest["note_codes"].values())


def test_boxes_that_were_written_in_pixels_are_refused_once_their_image_has_another_size(run, photo, model):
    qwen = {"model": model("qwen2_5_vl"), "processor_arg": {"max_pixels": 112 * 112}}
    for_qwen, _ = run(convert, [swift_row(photo)], box_style="qwen2.5-vl", **qwen)
    assert run(tokenize, for_qwen, **qwen)[1]["counts"]["written"] == 1
    with pytest.raises(DataError, match="wrote its boxes for an image of"):
        run(tokenize, for_qwen, **qwen | {"processor_arg": {"max_pixels": 56 * 56}})
    in_pixels, _ = run(convert, [swift_row(photo)], box_style="pixels")
    with pytest.raises(DataError, match="wrote its boxes for an image of"):
        run(convert, in_pixels, resize=100)


@given(st.integers(1, 8), st.tuples(st.integers(2, 40), st.integers(2, 40)), st.data())
def test_a_box_turns_as_pillow_turns_its_pixels(orientation, size, data):
    xs, ys = (sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in size)
    patch = [xs[0], ys[0], xs[1], ys[1]]
    image = Image.new("RGB", size, "blue")
    image.paste("red", patch)
    image.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(image)
    media = Media(size=upright.size, orientation=orientation)
    [box] = placed([Box(patch)], BoxScale("pixels"), [media], "stored", set())
    assert box.coordinates == pytest.approx(red_patch(png(upright)))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("settings", [{}, {"resize": 300}, {"resize": "model"}, {"too_long": "shrink"}], ids=str)
def test_boxes_follow_rotation_and_resizing(family, settings, run, model, tmp_path):
    photos = [write_photo(tmp_path / f"{turn}.jpg", orientation=turn) for turn in (1, 3, 6, 7)]
    rows = [make(photo) for photo in photos for make in (swift_row, typed_row)]
    limit = {"max_length": 130} if "too_long" in settings else {}
    out, manifest = run(tokenize, rows, model=model(family), boxes="pixels", box_frame="stored", **settings, **limit)
    assert manifest["counts"]["written"] == 8 and manifest["warnings"] == []
    for row, answer in zip(read_rows(out), answers(out, model(family)), strict=True):
        data = row["images"][0]["bytes"]
        assert (max(Image.open(io.BytesIO(data)).size) < 900) == bool(settings)
        width, height = seen_size(model(family), data) if family == "qwen2_5_vl" else (1000, 1000)
        found = [value / side for value, side in zip(numbers(answer), (width, height) * 2, strict=True)]
        assert found == pytest.approx(red_patch(data), abs=0.012)


def test_typed_pixels_are_rescaled_to_what_qwen_2_5_sees_and_else_warned_of(run, model, photo):
    settings = {"model": model("qwen2_5_vl"), "processor_arg": {"max_pixels": 50176}}
    out, manifest = run(tokenize, [typed_row(photo)], boxes="pixels", **settings)
    # The model sees 252 x 168 of the 900 x 600 pixels.
    assert answers(out, settings["model"]) == ['[{"bbox_2d": [25, 67, 176, 118], "label": "patch"}]']
    assert manifest["warnings"] == []
    out, manifest = run(tokenize, [typed_row(photo)], **settings)
    assert numbers(answers(out, settings["model"])[0]) == PATCH
    [warning] = manifest["warnings"]
    assert "--boxes pixels" in warning and "--boxes as-typed" in warning
    assert run(tokenize, [typed_row(photo)], boxes="as-typed", **settings)[1]["warnings"] == []


@pytest.mark.parametrize(
    ("family", "size", "boxes", "code"),
    [
        ("qwen2_5_vl", (280, 168), [[10, 10, 200, 100]], None),
        ("qwen2_5_vl", (280, 168), [[10, 10, 900, 900]], "typed_boxes_off_scale"),
        ("qwen3_vl", (1400, 900), [[10, 10, 1300, 800]], "typed_boxes_off_scale"),
        ("qwen3_vl", (640, 480), [[0.1, 0.1, 0.5, 0.5]], "typed_boxes_off_scale"),
        ("qwen3_vl", (640, 480), [[10, 10, 600, 400]], "typed_boxes_may_be_pixels"),
        ("qwen3_vl", (640, 480), [[10, 10, 600, 400], [10, 10, 900, 900], [10, 10, 20, 20]], None),
        ("qwen3_vl", (1400, 1200), [[10, 10, 600, 400]], None),
        ("llava", (640, 480), [[10, 10, 600, 400]], None),
    ],
)
def test_typed_boxes_get_a_warning_only_where_they_would_mislead(family, size, boxes, code, run, model, tmp_path):
    photo = write_photo(tmp_path / "a.jpg", size)
    _, manifest = run(tokenize, [typed_row(photo, box) for box in boxes], model=model(family))
    assert len(manifest["warnings"]) == bool(code) and (code is None or code in codes(manifest))


def test_convert_warns_of_typed_boxes_on_an_image_that_it_changes(run, photo, tmp_path):
    turned = write_photo(tmp_path / "turned.jpg", orientation=6)
    assert run(convert, [typed_row(photo)])[1]["warnings"] == []
    assert "typed_boxes_moved" in codes(run(convert, [typed_row(turned)])[1])
    assert "typed_boxes_moved" in codes(run(convert, [typed_row(photo)], resize=300)[1])


def test_the_frame_of_a_turned_image_is_asked_for_and_can_be_the_upright_one(run, tmp_path):
    photo = write_photo(tmp_path / "turned.jpg", orientation=6)
    [warning] = run(convert, [swift_row(photo)])[1]["warnings"]
    assert "--box-frame upright" in warning
    upright = [swift_row(photo, [180, 90, 360, 630]), swift_row(photo, [0, 0, 500, 880])]
    out, manifest = run(convert, upright, box_frame="upright")
    row = read_rows(out)[0]
    assert row["grounding"]["boxes"][0]["coordinates"] == pytest.approx(red_patch(row["images"][0]["bytes"]), abs=0.005)
    assert manifest["warnings"] == []
    out, _ = run(convert, upright, max_rejected=1)
    assert "--box-frame upright" in read_rejected(out)[-1]["message"]


@pytest.mark.parametrize("target", ["chat", "jsonl"])
def test_convert_then_tokenize_then_pack_equals_prepare(target, run, model, photo, tmp_path):
    turned = write_photo(tmp_path / "turned.jpg", orientation=8)
    plain = chat_row(photo, "<image>Is a <bbox></bbox> tag text?", "Yes.")
    rows = [plain, swift_row(photo), swift_row(turned, [70, 30]), typed_row(turned), swift_row(photo, [1, 2, 903, 9])]
    reading, encoding = {"boxes": "pixels", "resize": 400}, {"model": model("qwen2_5_vl")}
    whole, at_once = run(prepare, rows, **reading, **encoding)
    chats, _ = run(convert, rows, target=target, **reading)
    assert verify(Location(str(chats))) == []
    packed, apart = run(pack, run(tokenize, chats, boxes="pixels", **encoding)[0])
    assert [row["input_ids"] for row in read_rows(packed)] == [row["input_ids"] for row in read_rows(whole)]
    assert target != "chat" or shard_checksums(apart) == shard_checksums(at_once)


def test_the_column_is_there_only_where_there_are_boxes(run, photo):
    plain = chat_row(photo, "<image>What?", "A patch.")
    assert "grounding" not in read_rows(run(convert, [plain], boxes="pixels")[0])[0]
    out, manifest = run(convert, [plain, swift_row(photo)])
    box = {"coordinates": [0.1, 0.4, 0.7, 0.7], "image": 0, "label": "patch", "bare": False}
    grounding = {"boxes": [box], "refs": ["patch"], "written_as": None, "extents": None}
    assert [row["grounding"] for row in read_rows(out)] == [None, grounding]
    assert manifest["format_version"] == 1


def test_a_file_of_a_chat_dataset_keeps_its_boxes_away_from_its_manifest(run, photo, tmp_path):
    chats, _ = run(convert, [chat_row(photo, "<image>What?", "A patch."), swift_row(photo)])
    out, _ = run(convert, shutil.copy(chats / "train/part-00000.parquet", tmp_path), box_style="pixels")
    assert chat_texts(out)[1] == ["Where is the patch?", '[{"bbox_2d": [90, 240, 630, 420], "label": "patch"}]']


def test_a_mark_that_was_left_with_no_box_rejects_its_row(run, photo):
    row = chat_row(photo, "<image>Where?", "<bbox_1>", grounding={"boxes": [{"coordinates": [0, 1]}], "refs": []})
    with pytest.raises(DataError, match=r"bad_box.*<bbox_1>"):
        run(convert, [row], target="jsonl")


def test_boxes_that_convert_wrote_as_text_are_not_scaled_again(run, model, photo):
    settings = {"boxes": "pixels", "box_style": "qwen3-vl"}
    chats, _ = run(convert, [typed_row(photo)], **settings)
    out, manifest = run(tokenize, chats, model=model("qwen3_vl"), **settings)
    assert numbers(answers(out, model("qwen3_vl"))[0]) == [100, 400, 700, 700] and manifest["warnings"] == []
    assert "boxes_in_other_style" in codes(run(tokenize, chats, model=model("qwen2_5_vl"))[1])


def test_rows_that_differ_only_in_their_boxes_are_no_duplicates(run, photo):
    rows = [swift_row(photo), swift_row(photo, [1, 2, 30, 40]), swift_row(photo, ref=["other"]), swift_row(photo)]
    for dedup in ("exact", "normalized"):
        assert run(convert, rows, dedup=dedup)[1]["counts"]["duplicates"] == 1


def test_a_model_with_no_known_convention_asks_for_a_style(run, model, photo):
    with pytest.raises(UsageError, match=r"row 1 has boxes, but it is not known how .*llava writes them.*--box-style"):
        run(tokenize, [swift_row(photo)], model=model("llava"))
    out, _ = run(tokenize, [swift_row(photo)], model=model("llava"), box_style="norm1")
    assert '[{"bbox_2d": [0.1, 0.4, 0.7, 0.7], "label": "patch"}]' in answers(out, model("llava"))[0]


@pytest.mark.parametrize("target", ["trl", "verl-sft", "verl-rl", "webdataset"])
def test_a_target_that_cannot_hold_boxes_says_so_and_takes_them_as_text(target, run, photo):
    with pytest.raises(UsageError, match=f"--target {target} has no place for them.*--box-style"):
        run(convert, [swift_row(photo)], target=target)
    out, _ = run(convert, [swift_row(photo)], target=target, box_style="internvl")
    written = (out / "train/part-00000-000.tar").read_bytes() if target == "webdataset" else read_rows(out)
    assert "<box>[[100, 400, 700, 700]]</box>" in str(written) and "<bbox" not in str(written)


def test_convert_needs_the_model_for_pixels_as_it_sees_them(run, model, photo):
    settings = {"target": "verl-rl", "box_style": "qwen2.5-vl"}
    with pytest.raises(UsageError, match="-m MODEL"):
        run(convert, [swift_row(photo)], **settings)
    out, _ = run(
        convert, [swift_row(photo)], model=model("qwen2_5_vl"), processor_arg={"max_pixels": 50176}, **settings
    )
    truth = read_rows(out)[0]["reward_model"]["ground_truth"]
    assert json.loads(truth) == [{"bbox_2d": [25, 67, 176, 118], "label": "patch"}]


def test_a_structured_ground_truth_of_verl_is_rewritten_too(run, photo):
    reward = {"style": "rule", "ground_truth": {"bbox_2d": PATCH}}
    row = {"prompt": [{"role": "user", "content": "<image>Where?"}], "images": [photo], "reward_model": reward}
    out, _ = run(convert, [row], target="verl-rl", boxes="pixels", box_style="qwen3-vl")
    assert read_rows(out)[0]["reward_model"]["ground_truth"] == {"bbox_2d": [100, 400, 700, 700]}


def test_a_row_of_verl_keeps_objects_that_no_mark_takes(run, photo):
    objects, reward = {"ref": ["patch"], "bbox": [PATCH]}, {"style": "rule", "ground_truth": "Red."}
    row = {"prompt": [{"role": "user", "content": "<image>Which colour?"}], "images": [photo], "reward_model": reward}
    assert read_rows(run(convert, [row | {"objects": objects}], target="verl-rl")[0])[0]["objects"] == objects


def test_each_side_of_a_pair_has_its_own_box(run, model, photo):
    objects = {"ref": ["patch"], "bbox": [PATCH, [0, 0, 90, 60]]}
    pair = {"prompt": "<image><ref-object>?", "chosen": "<bbox>", "rejected": "<bbox>", "image": photo}
    out, _ = run(convert, [pair | {"objects": objects}], target="trl", box_style="qwen3-vl")
    [row] = read_rows(out)
    assert "[100, 400, 700, 700]" in str(row["chosen"]) and "[0, 0, 100, 100]" in str(row["rejected"])
    with pytest.raises(UsageError, match="--box-style"):
        run(convert, [pair | {"objects": objects}], target="jsonl")


def test_a_dry_run_writes_boxes_too(run, model, photo):
    runs = [run(prepare, [swift_row(photo)], model=model("qwen3_vl"), dry_run=dry)[1] for dry in (True, False)]
    assert runs[0]["statistics"]["tokens"] == runs[1]["statistics"]["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "answer", "tokens"),
    [
        ("qwen2_vl", "<|box_start|>(100,400),(700,700)<|box_end|>", ["<|box_start|>", "<|object_ref_start|>"]),
        ("qwen2_5_vl", '[{"bbox_2d": [90, 235, 627, 412], "label": "patch"}]', []),
        ("qwen3_5", '[{"bbox_2d": [100, 400, 700, 700], "label": "patch"}]', []),
        ("glm4v", "<|begin_of_box|>[[100,400,700,700]]<|end_of_box|>", ["<|begin_of_box|>"]),
        ("gemma4", '[{"box_2d": [400, 100, 700, 700], "label": "patch"}]', []),
    ],
)
def test_published_models_get_their_own_form(name, answer, tokens, run, photo, real_data):
    model = str(real_data / "models" / name)
    out, _ = run(tokenize, [swift_row(photo)], model=model)
    assert answer in answers(out, model)[0]
    assert set(tokens) <= set(tokenizer_of(model).convert_ids_to_tokens(read_rows(out)[0]["input_ids"]))
