import json

import pytest

from tests.support.reading import chats, source_of


def test_each_llamafactory_set_gives_the_same_chats_by_name_and_by_path(real_data):
    folder = real_data / "llamafactory"
    info = folder / "dataset_info.json"
    names = {name: folder / entry.get("file_name", "-") for name, entry in json.loads(info.read_text()).items()}
    local = {name: path for name, path in names.items() if path.is_file()}
    assert len(local) >= 11
    for name, path in local.items():
        text = path.read_text(encoding="utf-8")
        by_name = chats(name, dataset_info=info)
        assert by_name == chats(path), name
        assert len(by_name) == len(json.loads(text) if path.suffix == ".json" else text.strip().split("\n")), name
        assert source_of(name, dataset_info=folder).watched == [str(info), str(path)]


@pytest.mark.parametrize(("name", "count"), [("mathv", 1014), ("geometry3k", 10)])
def test_a_folder_of_problems_is_read_whole_with_its_images(name, count, real_data):
    assert [len(chat.images) for chat in chats(real_data / name)] == [1] * count
