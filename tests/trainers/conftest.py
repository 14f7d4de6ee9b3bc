import pytest

from tests.support.families import build_processor, tiny_model
from tests.support.trainers import build_text_model


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    path = build_processor("qwen2_vl", tmp_path_factory.mktemp("vision"))
    tiny_model(path).save_pretrained(path)
    return str(path)


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    return build_text_model(tmp_path_factory.mktemp("text"))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets-cache")
