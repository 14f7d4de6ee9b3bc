import gzip
import json

import pytest

from tests.support.boxes import chat_texts, red_patch, write_photo
from tests.support.cli import read_rejected, read_rows
from tests.support.reading import chats, chunks_of, write
from vlmprep import convert
from vlmprep.errors import DataError

CATEGORIES = [{"id": 18, "name": "dog"}, {"id": 3, "name": "car"}]


def image(id, name="photo.png", width=900, height=600):
    return {"id": id, "file_name": name, "width": width, "height": height, "coco_url": f"http://localhost/{name}"}


def box(image_id, bbox=(90, 240, 540, 180), category_id=18, **more):
    return {"segmentation": [[1.5] * 2000], "image_id": image_id, "bbox": bbox, "category_id": category_id, **more}


@pytest.fixture
def coco(tmp_path):
    def coco(images, annotations, pack=str.encode):
        document = {"annotations": annotations, "images": images, "categories": CATEGORIES}
        return write(tmp_path / "instances.json", pack(json.dumps(document)))

    return coco


def test_an_image_is_a_row_with_its_boxes_by_category(run, coco, photo):
    boxes = [box(7), box(7, (0, 0, 9, 6), 3), box(7, iscrowd=1), box("7", (450, 300, 450.0, 300)), box(99)]
    out, manifest = run(convert, coco([image(7)], boxes), box_style="qwen3-vl", prompt_template="Find: {categories}")
    [[question, answer]] = chat_texts(out)
    assert (read_rows(out)[0]["id"], question, manifest["warnings"]) == ("7", "Find: dog, car", [])
    assert json.loads(answer) == [
        {"bbox_2d": [100, 400, 700, 700], "label": "dog"},
        {"bbox_2d": [500, 500, 1000, 1000], "label": "dog"},
        {"bbox_2d": [0, 0, 10, 10], "label": "car"},
    ]
    assert {code: manifest["notes"][text] for text, code in manifest["note_codes"].items()} == {
        "coco_crowd": 1,
        "coco_box_without_image": 1,
    }


@pytest.mark.parametrize("pack", [str.encode, lambda text: gzip.compress(text.encode())])
def test_each_image_gets_its_own_boxes_in_a_file_of_many_pieces(pack, coco):
    boxes = [box(n * 7 % 600, (n * 7 % 600, 0, 1, 1), segmentation=[]) for n in range(1200)]
    path = coco([image(n, f"{n}.jpg") for n in range(600)], boxes, pack)
    assert sum(len(chunk.pieces) for chunk in chunks_of(path)) == 3
    found = [(chat.id, [box.coordinates for box in chat.grounding.boxes]) for chat in chats(path)]
    assert found == [(str(n), [[n, 0, n + 1, 1]] * 2) for n in range(600)]
    assert len(chats(path, limit=3)) == 3


def test_the_stated_size_settles_the_scale_and_the_frame(run, coco, photo, tmp_path):
    write_photo(tmp_path / "turned.jpg", orientation=6)
    images = [image(1, width=1800, height=1200), image(2, "turned.jpg"), image(3, "turned.jpg", 600, 900)]
    boxes = [box(1, (180, 480, 1080, 360)), box(2), box(3, (180, 90, 180, 540))]
    out, manifest = run(convert, coco(images, boxes))
    assert manifest["counts"]["written"] == 3 and manifest["warnings"] == []
    for row in read_rows(out):
        patch = red_patch(row["images"][0]["bytes"])
        assert row["grounding"]["boxes"][0]["coordinates"] == pytest.approx(patch, abs=0.005)


def test_images_with_no_boxes_or_bad_ones_are_rejected(run, coco, photo):
    images = [*map(image, range(5)), image(5, width=600, height=900)]
    path = coco(images, [box(0), box(2, category_id=5), box(3, (9, 9, -5, 5)), box(4, ()), box(5)])
    out, _ = run(convert, path, max_rejected=1)
    causes = ["box_count > 0", "category_id 5", "inverted", "the bbox []", "600 x 900 pixels, but the file has 900"]
    for number, (cause, rejection) in enumerate(zip(causes, read_rejected(out), strict=True), 1):
        assert cause in rejection["message"] and rejection["id"] == str(number)
    counts = run(convert, coco(images[:2], [box(0)]), where="box_count > 0")[1]["counts"]
    assert (counts["written"], counts["rejected"], counts["filtered"]) == (1, 0, 1)


def test_a_broken_annotation_is_named(run, coco, photo):
    with pytest.raises(DataError, match=r"instances.json: an item of `annotations`.*image_id.*--json-key annotations"):
        run(convert, coco([image(1)], [box(1), {"bbox": [1, 2, 3, 4], "category_id": 3}]))
