import gzip
import json

import pytest

from tests.support.reading import chats, chunks_of, numbered, turns, write

IMAGES = [{"license": 1, "file_name": f"{n}.jpg", "id": 1000 - n} for n in range(300)]
CAPTIONS = [{"image_id": 1000 - n * 7 % 300, "id": n, "caption": f"Caption {n}."} for n in range(700)]


@pytest.mark.parametrize("order", [("images", "annotations"), ("annotations", "images")])
@pytest.mark.parametrize("pack", [str.encode, lambda text: gzip.compress(text.encode())])
def test_each_caption_gets_its_image(order, pack, tmp_path):
    lists = {"images": IMAGES, "annotations": CAPTIONS}
    document = {"info": {"year": 2017}, "licenses": [{"id": 1}], **{key: lists[key] for key in order}}
    found = chats(write(tmp_path / "a.json", pack(json.dumps(document))), media_root="/photos")
    assert [(chat.id, turns(chat)[1], chat.images[0].path) for chat in found] == [
        (str(n), f"Caption {n}.", f"/photos/{n * 7 % 300}.jpg") for n in range(700)
    ]


def test_workers_share_the_file_and_a_limit_holds(tmp_path):
    path = write(tmp_path / "a.json", json.dumps({"images": IMAGES, "annotations": CAPTIONS}, indent=1))
    assert [chunk.rows for chunk in chunks_of(path)] == [256, 256, 188]
    assert len(chats(path, limit=3)) == 3


def test_a_caption_of_an_unlisted_image_is_rejected(tmp_path):
    captions = [{"image_id": "1000", "id": 5, "caption": "A."}, {"image_id": 3, "id": 6, "caption": "B."}]
    path = write(tmp_path / "a.json", json.dumps({"images": IMAGES, "annotations": captions}))
    (_, chat), (_, error) = numbered(path)
    assert chat.images[0].path == str(tmp_path / "0.jpg")
    assert (error.reason, error.id, "image_id 3" in error.message) == ("missing_media", "6", True)


def test_a_named_list_is_read_as_it_stands(tmp_path):
    path = write(tmp_path / "a.json", json.dumps({"images": IMAGES, "annotations": CAPTIONS[:1]}))
    [chat] = chats(path, json_key="annotations", column={"text": "caption"})
    assert (chat.text, chat.images) == ("Caption 0.", [])
