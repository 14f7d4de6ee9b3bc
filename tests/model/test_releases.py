"""What vlmprep does on other releases of its libraries, with the one that is installed standing in for them.

`make test-package` runs the oldest releases themselves.
"""

import sys
from types import ModuleType

import huggingface_hub
import pytest
import transformers as tf
from transformers.utils import chat_template_utils

import vlmprep
from tests.support.batches import build, write_chats
from tests.support.cli import read_manifest_json
from tests.support.families import save_text_model, shared_processor
from tests.support.models import SMOLLM
from vlmprep import installed
from vlmprep.encoding.template.tracing import Tracer
from vlmprep.errors import UsageError
from vlmprep.model.files import find_files


@pytest.fixture
def pretend(monkeypatch):
    """A function that makes vlmprep take a given release of transformers for the installed one."""

    def pretend(release):
        monkeypatch.setattr("importlib.metadata.version", lambda name: release)
        installed.transformers_version.cache_clear()

    yield pretend
    installed.transformers_version.cache_clear()


@pytest.mark.parametrize(("release", "is_before"), [("5.9.0", True), ("5.27.1", False), ("5.100.0.dev0", False)])
def test_releases_are_compared_by_their_numbers(pretend, release, is_before):
    pretend(release)
    assert installed.transformers_is_before("5.27.1") == is_before


def test_an_architecture_is_not_packed_or_collated_in_packs_on_a_release_where_it_leaks(pretend, tmp_path):
    model, source = save_text_model(tmp_path / "model", tf.GptOssConfig()), write_chats(tmp_path, [[]] * 3)[0]
    pretend("5.27.1")
    [pack] = build("prepare", source, tmp_path / "packed", model)
    assert "check_min_version('5.27.1')" in (tmp_path / "packed/README.md").read_text()
    pretend("5.27.0")
    with pytest.raises(UsageError, match=r"transformers 5\.27\.0 lets .* see each other \(5\.27\.1 and later"):
        vlmprep.Collator(tmp_path / "packed")([pack])
    rows = build("prepare", source, tmp_path / "unpacked", model, pack="always")
    assert read_manifest_json(tmp_path / "unpacked")["stage"] == "tokenized"
    assert len(vlmprep.Collator(tmp_path / "unpacked", flash_attention=True)(rows)["input_ids"]) == 3
    with pytest.raises(UsageError, match="see each other"):
        vlmprep.pack(tmp_path / "unpacked", out=tmp_path / "later", workers=1)
    pretend("5.27.1")  # The refusal belongs to the release, and does not stay with the dataset.
    vlmprep.pack(tmp_path / "unpacked", out=tmp_path / "later", workers=1)
    assert read_manifest_json(tmp_path / "later")["splits"]["train"]["rows"] == 1


def test_other_architectures_are_packed_on_the_oldest_release(pretend, tmp_path):
    pretend("5.10.1")
    model = save_text_model(tmp_path / "model", tf.LlamaConfig())
    assert len(build("prepare", write_chats(tmp_path, [[]] * 3)[0], tmp_path / "out", model)) == 1
    assert "packs_need_transformers" not in read_manifest_json(tmp_path / "out")["model"]


def test_smolvlms_videos_are_refused_on_a_release_that_gets_them_wrong(pretend, tmp_path, tmp_path_factory):
    model = shared_processor("smolvlm", tmp_path_factory)
    pretend("5.24.1")
    assert build("tokenize", write_chats(tmp_path, [["image"]])[0], tmp_path / "images", model)
    with pytest.raises(UsageError, match=r"videos need transformers 5\.25\.1"):
        build("tokenize", write_chats(tmp_path, [["video"]])[0], tmp_path / "videos", model)


def hide(monkeypatch, module, name):
    """Take a name from those who import it from now on. The module's own functions still have it."""
    stand_in = ModuleType(module.__name__)
    vars(stand_in).update({key: value for key, value in vars(module).items() if key != name})
    monkeypatch.setitem(sys.modules, module.__name__, stand_in)


def test_a_run_needs_no_private_name_to_render_templates(tmp_path, monkeypatch):
    model, source = save_text_model(tmp_path / "model"), write_chats(tmp_path, [[]] * 3)[0]
    expected = build("tokenize", source, tmp_path / "with", model)
    assert Tracer("text").trace()
    hide(monkeypatch, chat_template_utils, "_compile_jinja_template")
    assert not Tracer("text").trace()
    assert build("tokenize", source, tmp_path / "without", model) == expected


@pytest.mark.parametrize("family", ["gemma4", "internvl"])
def test_a_run_needs_no_private_name_to_count_an_images_tokens(family, tmp_path, tmp_path_factory, monkeypatch):
    model, source = shared_processor(family, tmp_path_factory), write_chats(tmp_path, [["image"], ["image"] * 2])[0]
    expected = build("tokenize", source, tmp_path / "with", model)
    monkeypatch.delattr(type(tf.AutoProcessor.from_pretrained(model)), "_get_num_multimodal_tokens")
    assert build("tokenize", source, tmp_path / "without", model) == expected


def test_a_mistral_tokenizer_that_hides_its_file_gives_way_to_the_datasets_own(tmp_path):
    rows = build("tokenize", write_chats(tmp_path, [[]])[0], tmp_path / "out", save_text_model(tmp_path / "model"))
    collator = vlmprep.Collator(tmp_path / "out", type("MistralCommonBackend", (), {})())
    assert collator(rows)["input_ids"].tolist() == [rows[0]["input_ids"]]


def test_a_hub_client_that_keeps_no_listing_finds_the_same_files(monkeypatch):
    expected = find_files(SMOLLM)
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", None, raising=False)
    assert find_files(SMOLLM) == expected
