import datasets
import pytest
from PIL import Image
from transformers import AutoTokenizer

import vlmprep
from scripts.check_ids import check, samples
from tests.support.cli import read_rows
from tests.support.models import SMOLLM, SMOLVLM

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mathv(real_data, tmp_path_factory):
    source, out = real_data / "mathv/problems.jsonl", tmp_path_factory.mktemp("mathv") / "out"
    return source, out, vlmprep.prepare([source], out=out, model=SMOLVLM, workers=1)


def test_mathv_is_whole_and_has_the_reference_processors_ids(mathv):
    source, out, manifest = mathv
    assert manifest["counts"] == {"read": 1014, "written": 1014, "rejected": 0, "duplicates": 0}
    assert check(source, out, every=50) == (21, [])


def test_a_mathv_question_shows_its_options_before_the_answer(mathv):
    _, out, _ = mathv
    ids = next(ids for id, ids, _ in samples(out) if id == "547")
    shown = "\nA. Amy\nB. Bert\nC. Carl\nD. Doris\nE. Ernst<end_of_utterance>\nAssistant: E<end_of_utterance>"
    assert shown in AutoTokenizer.from_pretrained(SMOLVLM).decode(ids)


def test_datasets_opens_the_packs_with_their_images(mathv):
    source, out, manifest = mathv
    packs = datasets.load_dataset(str(out))["train"]
    assert len(packs) == manifest["packing"]["packs"]
    first = packs[0]
    for id, image in zip(first["ids"], first["images"], strict=True):
        assert image.tobytes() == Image.open(source.parent / f"images/{id}.jpg").tobytes()
    stored = read_rows(out)[0]
    assert stored["images"][0]["bytes"] == (source.parent / f"images/{stored['ids'][0]}.jpg").read_bytes()


@pytest.mark.parametrize("name", ["alpaca_en_demo.json", "alpaca_zh_demo.json"])
def test_alpaca_has_the_reference_tokenizers_ids_in_every_row(real_data, tmp_path, name):
    source = real_data / "llamafactory" / name
    manifest = vlmprep.prepare([source], out=tmp_path, model=SMOLLM, workers=1)
    assert check(source, tmp_path) == (manifest["counts"]["read"], [])


def test_the_check_notices_a_wrong_answer(tmp_path):
    source = tmp_path / "a.json"
    source.write_text('[{"instruction": "Capital of France?", "output": "Paris."}]')
    vlmprep.prepare([source], out=tmp_path / "out", model=SMOLLM, workers=1)
    source.write_text('[{"instruction": "Capital of France?", "output": "Rome."}]')
    assert check(source, tmp_path / "out") == (1, ["0: the ids differ", "0: supervised 'Paris.<|im_end|>'"])
