import json

import pytest

from tests.support.layouts import convert, turns
from vlmprep.config.sources import SourceSettings
from vlmprep.errors import UsageError
from vlmprep.sources.finding import dataset_info


def lookup(settings):
    return dataset_info.lookup(settings, dataset_info.locate_index(settings.dataset_info, None))


@pytest.fixture
def look(tmp_path):
    def look(entry, **settings):
        (tmp_path / "dataset_info.json").write_text(json.dumps({"set": entry}), encoding="utf-8-sig")
        return lookup(SourceSettings(**{"path": "set", "dataset_info": tmp_path / "dataset_info.json", **settings}))

    return look


def read_as(settings, row):
    return convert(row, **settings.model_dump(exclude={"path"}))


def test_other_sources_are_left_alone(look):
    assert look({"file_name": "a.json"}, path="other") is None


def test_a_file_and_its_media_are_found_from_the_folder_of_the_list(look, tmp_path):
    found = look({"file_name": "sub/a.json", "num_samples": 5, "split": "train"}, dataset_info=tmp_path)
    assert (found.path, found.media_root) == (f"{tmp_path}/sub/a.json", str(tmp_path))
    assert (found.name, found.limit, found.split) == ("set", 5, None)


def test_a_hub_entry_brings_its_subset_and_reads_train_unless_told(look):
    found = look({"hf_hub_url": "a/b", "ms_hub_url": "c/d", "subset": "en"})
    assert (found.path, found.subset, found.split, found.media_root) == ("a/b", "en", "train", None)
    assert look({"hf_hub_url": "a/b", "split": "train_sft"}).split == "train_sft"
    assert look({"hf_hub_url": "a/b", "folder": "python"}).path == "hf://datasets/a/b/python"


def test_the_users_own_settings_win(look):
    entry = {"hf_hub_url": "a/b", "split": "x", "num_samples": 5, "columns": {"prompt": "p", "response": "r"}}
    found = look(entry, split="y", limit=2, name="mine", column=["response=s"], prompt_template="{p}?")
    assert (found.split, found.limit, found.name) == ("y", 2, "mine")
    assert turns(read_as(found, {"p": "Q", "r": "no", "s": "A"}).messages) == [("user", "Q?"), ("assistant", "A")]


ROW = {"instruction": "I", "question": "Q", "output": "O", "answer": "A", "chosen": "C", "rejected": "R", "label": 1}


@pytest.mark.parametrize(
    ("entry", "kind", "texts"),
    [
        ({}, "chat", ["I", "O"]),
        ({"columns": {"prompt": "question", "system": None}}, "chat", ["Q", "O"]),
        ({"ranking": True}, "preference", ["I"]),
        ({"columns": {"kto_tag": "label"}}, "kto", ["I", "O"]),
    ],
)
def test_an_entry_settles_what_the_columns_alone_leave_open(look, entry, kind, texts):
    chat = read_as(look({"file_name": "a.json", **entry}), ROW)
    assert (chat.kind, [text for _, text in turns(chat.messages)]) == (kind, texts)


def test_a_prompt_with_no_response_is_pretraining_text(look):
    assert read_as(look({"file_name": "a", "columns": {"prompt": "completion"}}), {"completion": "T"}).text == "T"


def test_tags_name_the_keys_and_roles(look):
    tags = {"role_tag": "r", "content_tag": "c", "user_tag": "u", "assistant_tag": "a"}
    found = look({"file_name": "a.json", "formatting": "sharegpt", "tags": tags})
    chat = read_as(found, {"conversations": [{"r": "u", "c": "Q"}, {"r": "a", "c": "A"}]})
    assert turns(chat.messages) == [("user", "Q"), ("assistant", "A")]


@pytest.mark.parametrize(
    ("entry", "why"),
    [
        ({"script_url": "belle"}, "runs no dataset's code"),
        ({"ms_hub_url": "a/b"}, "only on ModelScope"),
        ({"hf_hub_url": "wiki_qa"}, "without its owner"),
        ({}, "no file_name"),
        ("a.json", "must be an object"),
        ({"file_name": "a", "formatting": "odd"}, "formatting 'odd'"),
        ({"file_name": "a", "columns": {"promt": "p"}}, "column 'promt'"),
        ({"file_name": "a", "num_samples": "many"}, "limit"),
    ],
)
def test_an_entry_that_cannot_be_served_says_why(look, entry, why):
    with pytest.raises(UsageError, match=f"'set' in .*dataset_info.json.*{why}"):
        look(entry)


@pytest.mark.parametrize(("text", "why"), [(None, "no file"), ("{", "is not JSON"), ("[]", "must hold an object")])
def test_a_broken_list_is_a_usage_error(tmp_path, text, why):
    if text:
        (tmp_path / "info.json").write_text(text)
    with pytest.raises(UsageError, match=why):
        lookup(SourceSettings(path="set", dataset_info=tmp_path / "info.json"))


def test_all_but_two_of_llama_factorys_own_entries_are_served(real_data):
    info = real_data / "llamafactory" / "dataset_info.json"
    refused = []
    for name in json.loads(info.read_text()):
        try:
            assert lookup(SourceSettings(path=name, dataset_info=info)).name == name
        except UsageError:
            refused.append(name)
    assert refused == ["wikiqa", "deepctrl"]
