"""`-m NAME@REVISION`, on a loopback Hub. The tests run in this process, whose Hub client is pointed there."""

import json
import shutil
from pathlib import Path

import pytest
import transformers as tf
from huggingface_hub import constants
from tokenizers import Tokenizer

import vlmprep
from tests.support.cli import read_manifest_json, read_rows, write_jsonl
from tests.support.families import save_text_model
from tests.support.hub import commit_of, serve_hub
from vlmprep.config.model import ModelSettings
from vlmprep.dataset.manifest import read_manifest
from vlmprep.errors import UsageError
from vlmprep.model.loading import load_model
from vlmprep.report.samples import load_decoder
from vlmprep.run.steps.encode import load_encoder
from vlmprep.storage import Location

NAME = "some/model"
OLD, NEW = commit_of(NAME, "v1"), commit_of(NAME, "v2")


@pytest.fixture(scope="module")
def old_files(tmp_path_factory):
    folder = Path(save_text_model(tmp_path_factory.mktemp("model"), tf.LlamaConfig()))
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def requests():
    return []


@pytest.fixture
def revisions(old_files, requests, tmp_path, monkeypatch):
    """The model's revisions, which a test may change. The template of v2 starts each chat with "new"."""
    new_files = old_files | {"chat_template.jinja": b"new" + old_files["chat_template.jinja"]}
    revisions = {"v1": old_files, "v2": new_files, "main": "v1", "dev": "v1", "refs/pr/1": "v2"}
    with serve_hub({NAME: revisions}, requests) as address:
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield revisions


@pytest.fixture
def prepare(old_files, tmp_path):
    """Prepare one chat in `tmp_path/out`, and give the manifest's commit and whether the template of v2 wrote it."""
    source = write_jsonl(tmp_path / "chats.jsonl", [{"question": "What is it?", "answer": "A cat."}])

    def prepare(model, **settings):
        vlmprep.prepare(source, out=tmp_path / "out", model=model, workers=1, **settings)
        tokenizer = Tokenizer.from_buffer(old_files["tokenizer.json"])
        text = tokenizer.decode(read_rows(tmp_path / "out")[0]["input_ids"], skip_special_tokens=False)
        return read_manifest_json(tmp_path / "out")["model"]["revision"], text.startswith("new")

    return prepare


@pytest.mark.parametrize(("suffix", "commit"), [("", OLD), ("@v2", NEW), (f"@{NEW}", NEW), ("@refs/pr/1", NEW)])
def test_the_revision_makes_the_tokens_and_the_manifest_has_its_commit(revisions, prepare, tmp_path, suffix, commit):
    assert prepare(NAME + suffix) == (commit, commit == NEW)
    manifest = read_manifest_json(tmp_path / "out")
    assert (manifest["model"]["name"], manifest["settings"]["model"]) == (NAME, NAME + suffix)
    assert (f"'revision': '{commit}'" in (tmp_path / "out/README.md").read_text()) == bool(suffix)


def test_a_named_branch_is_followed_and_an_unmoved_one_is_up_to_date(revisions, prepare, tmp_path, monkeypatch):
    assert prepare(f"{NAME}@dev") == (OLD, False)
    written = (tmp_path / "out/manifest.json").stat()
    prepare(f"{NAME}@dev")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        prepare(f"{NAME}@dev")
    assert (tmp_path / "out/manifest.json").stat().st_ino == written.st_ino
    revisions["dev"] = "v2"
    assert prepare(f"{NAME}@dev") == (NEW, True)
    with pytest.raises(UsageError, match="--model 'some/model@dev', not 'some/model@v1'"):
        prepare(f"{NAME}@v1")


def test_with_no_revision_a_run_follows_the_cache(revisions, prepare, requests):
    prepare(NAME)
    revisions["main"] = "v2"
    requests.clear()
    assert (prepare(NAME), requests) == ((OLD, False), [])
    tf.AutoTokenizer.from_pretrained(NAME)  # This moves the cache on.
    assert prepare(NAME) == (NEW, True)


def test_all_who_read_a_dataset_load_its_commit_after_the_branch_has_moved(revisions, prepare, tmp_path):
    prepare(NAME)
    began_with = load_model(NAME, {}).info
    revisions["main"] = "v2"
    revisions["v2"]["config.json"] = json.dumps({"model_type": "mamba"}).encode()
    shutil.rmtree(tmp_path / "cache")  # As on another machine.
    assert load_encoder(ModelSettings(model=NAME), "a run").info.revision == NEW
    assert load_encoder(ModelSettings(model=NAME), "a run", began_with).info == began_with
    load_decoder(read_manifest(Location(tmp_path / "out")), None, pytest.fail)
    rows = read_rows(tmp_path / "out")
    for processor in (None, tf.AutoTokenizer.from_pretrained(NAME, revision=OLD)):
        batch = vlmprep.Collator(tmp_path / "out", processor)(rows)
        assert batch["input_ids"].tolist() == [rows[0]["input_ids"]]
        assert "attention_mask" not in batch  # The config of v2 would ask for one.


def test_main_stands_in_for_a_lost_commit_only_with_the_same_fingerprint(revisions, prepare, tmp_path):
    prepare(NAME)
    revisions.update(main="squashed", squashed=revisions.pop("v1"), dev="v2")
    shutil.rmtree(tmp_path / "cache")
    assert not vlmprep.Collator(tmp_path / "out").processor.chat_template.startswith("new")
    revisions["main"] = "v2"
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(UsageError, match=f"has no revision '{OLD}'"):
        vlmprep.Collator(tmp_path / "out")


def test_a_folder_may_have_an_at_sign_and_has_no_revision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_text_model(tmp_path / "model@step-100")
    source = write_jsonl("chats.jsonl", [{"question": "What is it?", "answer": "A cat."}])
    model = vlmprep.prepare(source, out="out", model="model@step-100", workers=1)["model"]
    assert (model["name"], "revision" in model) == (str(tmp_path / "model@step-100"), False)
    vlmprep.Collator("out")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{NAME}@v3", "has no revision 'v3'"),
        (f"{NAME}@", "nothing after its @"),
        ("some/other@v1", "some/other@v1 is not a folder, and the Hub did not give it"),
        ("folder@v1", "folder is a folder, and only a Hub model has revisions"),
        ("./missing@v1", "no model folder ./missing@v1"),
    ],
)
def test_a_wrong_name_is_explained(revisions, prepare, tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    with pytest.raises(UsageError, match=message):
        prepare(name)
