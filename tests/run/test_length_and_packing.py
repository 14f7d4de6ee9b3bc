import shlex

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import vlmprep
from tests.support.cli import read_rejected, read_rows, write_jsonl
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.reference import reference_processor
from tests.support.rows import picture, questions
from vlmprep.run import packs as packing
from vlmprep.run.recipe import Recipe


@pytest.fixture
def prepare(tmp_path):
    (tmp_path / "a.png").write_bytes(picture((600, 600)))

    def prepare(rows, model=SMOLVLM, **settings):
        source = write_jsonl(tmp_path / "rows.jsonl", rows)
        settings = {"max_rejected": 1, "overwrite": True, "workers": 1} | settings
        manifest = vlmprep.prepare([source], tmp_path / "out", model=model, **settings)
        return manifest, read_rows(tmp_path / "out"), read_rejected(tmp_path / "out")

    return prepare


def turns(*texts, images):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"messages": messages, "images": ["a.png"] * images}


@pytest.mark.slow
def test_length_is_judged_after_images_expand_and_the_advice_works(prepare):
    rows = [turns("<image>" + "word " * 20, "Yes.", images=1), turns("Hi", "Hello", images=0)]
    _, _, [line] = prepare(rows, max_length=512)
    assert (line["reason"], line["row"], line["id"]) == ("too_long", 1, "0")
    assert int(line["message"].split()[0]) > 1100
    setting = shlex.split(line["message"].split("--processor-arg ")[1])[0]
    assert prepare(rows, max_length=512, processor_arg=[setting])[2] == []


@pytest.mark.slow
def test_truncation_drops_a_cut_image_whole_and_rejects_what_has_no_label(prepare):
    rows = [turns("<image>One?", "Red.", "<image>Two?", "Red too.", images=2), turns("<image><image>?", "No", images=2)]
    _, [whole], _ = prepare(rows[:1])
    _, [cut], [line] = prepare(rows, max_length=1500, too_long="truncate")
    tokenizer = reference_processor(SMOLVLM).tokenizer
    assert cut["input_ids"] == whole["input_ids"][: len(cut["input_ids"])]
    assert tokenizer.decode(cut["input_ids"]).endswith("Red.<end_of_utterance>\nUser:")
    image = tokenizer.convert_tokens_to_ids("<image>")
    assert 2 * cut["input_ids"].count(image) == whole["input_ids"].count(image)
    assert (len(cut["images"]), cut["image_counts"]) == (1, [1])
    assert (line["id"], line["reason"]) == ("1", "no_labels")


def test_a_sorted_file_gets_one_plan_and_shuffled_packs(prepare):
    rows = questions(3000, lambda n: 1 + n // 45)
    manifest, packs, _ = prepare(rows, SMOLLM, max_length=512)
    assert manifest["packing"]["fill"] > 0.98
    assert sorted(int(id) for pack in packs for id in pack["ids"]) == list(range(3000))
    assert all(sum(pack["seq_lengths"]) == len(pack["input_ids"]) == len(pack["labels"]) <= 512 for pack in packs)
    assert abs(np.corrcoef(range(len(packs)), [max(pack["seq_lengths"]) for pack in packs])[0, 1]) < 0.1
    assert [pack["ids"] for pack in prepare(rows, SMOLLM, max_length=512, seed=1)[1]] != [pack["ids"] for pack in packs]


def test_the_limit_on_images_holds(prepare):
    rows = [turns("Look.", "Red.", images=1 + n % 4) for n in range(40)]
    _, packs, rejected = prepare(rows, max_images_per_pack=3, processor_arg={"do_image_splitting": False})
    assert [len(pack["images"]) for pack in packs] == [sum(pack["image_counts"]) for pack in packs] == [3] * 20
    assert [line["reason"] for line in rejected] == ["too_long"] * 10


@pytest.mark.parametrize("words", [64, 65, 200])
def test_a_long_text_is_split_and_loses_no_token(prepare, words):
    text = " word" * words
    manifest, packs, _ = prepare([{"text": text}], SMOLLM, max_length=32)
    tokenizer = reference_processor(SMOLLM)
    assert sorted(id for pack in packs for id in pack["input_ids"]) == sorted([*tokenizer.encode(text), 2])
    assert all(length > 1 for pack in packs for length in pack["seq_lengths"])
    train = manifest["splits"]["train"]
    assert (manifest["counts"]["written"], train["tokens"] - train["supervised_tokens"]) == (1, train["samples"])


def test_files_row_groups_and_packs_are_bounded_in_bytes(prepare, tmp_path, monkeypatch):
    monkeypatch.setitem(vars(Recipe.row_groups), "bytes", 100_000)
    monkeypatch.setattr(packing, "_PACK_BYTES", 70_000)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (100, 100, 3), np.uint8)).save(tmp_path / "a.png")
    rows = [turns("Look.", "Noise.", images=1)] * 30
    manifest, packs, _ = prepare(rows, shard_size="300kB", processor_arg=["do_image_splitting=false"])
    assert sum(len(pack["images"]) for pack in packs) == 30
    assert max(len(pack["images"]) for pack in packs) == 2
    for file in manifest["splits"]["train"]["files"]:
        metadata = pq.read_metadata(tmp_path / "out" / file["path"])
        assert file["bytes"] <= 300_000
        assert all(metadata.row_group(n).total_byte_size <= 100_000 for n in range(metadata.num_row_groups))
