import pytest
from datasets import load_dataset

from tests.support.cli import read_manifest_json
from tests.support.targets import build, card_recipe, image, talk
from vlmprep.targets import loading_lines

TARGETS = ["chat", "verl-rl", "verl-sft", "trl"]


@pytest.mark.parametrize("target", TARGETS)
def test_datasets_opens_every_split_and_shard_with_its_images(tmp_path, target):
    rows = [talk(f"<image>Q{n}", "A", images=[image(seed=n)]) if n % 2 else talk(f"Q{n}", "A") for n in range(12)]
    out = build(tmp_path, rows, target, val_size=2, shard_size=6000)
    assert len(read_manifest_json(out)["splits"]["train"]["files"]) > 1
    dataset = load_dataset(str(out))
    assert {name: len(split) for name, split in dataset.items()} == {"train": 10, "validation": 2}
    sizes = {row["id"]: [each.size for each in row["images"]] for split in dataset.values() for row in split}
    assert sizes == {str(n): [(64, 48)] * (n % 2) for n in range(12)}


def test_neither_a_rebuild_nor_a_namesake_is_served_from_the_cache(tmp_path):
    for folder, answer in (("a", "one"), ("a", "two"), ("b", "six")):
        out = build(tmp_path / folder, [talk("Q", answer)], "trl")
        assert load_dataset(str(out))["train"][0]["messages"][1]["content"] == answer


def test_the_cards_recipe_loads_chats(tmp_path):
    exec(card_recipe(build(tmp_path, [talk("Q", "A")], "chat")), scope := {})
    assert scope["dataset"]["train"]["id"] == ["0"]


def test_the_recipe_for_a_remote_dataset_loads_it(tmp_path):
    import fsspec

    out, url = build(tmp_path, [talk("Q", "A")] * 3, "chat", val_size=0), f"memory:/{tmp_path}/it's here"
    fsspec.filesystem("memory").put(str(out), url, recursive=True)
    exec(loading_lines(read_manifest_json(out), url), scope := {})
    assert len(scope["dataset"]["train"]) == 3
