import pytest

from tests.support.cli import write_jsonl
from tests.support.clips import sound_file, tone, write_video
from tests.support.targets import build, card_recipe, doc_blocks, image, talk
from tests.support.trainers import IMAGE_CHATS, ask, shell

pytestmark = pytest.mark.trainers


def test_the_docs_recipe_iterates_the_training_split():
    command, prepare, recipe = doc_blocks("Megatron-Energon")
    write_jsonl("data.jsonl", IMAGE_CHATS)
    shell(command)
    shell(prepare, "energon")
    train, held_out = ask("energon", recipe), ask("energon", recipe.replace('"train"', '"val"'))
    assert len(held_out) == 4 and sorted(int(sample["id"]) for sample in train + held_out) == list(range(8))


def test_every_sample_of_every_shard_comes_with_its_media(tmp_path):
    (tmp_path / "a.flac").write_bytes(sound_file(tone(8000), format="FLAC"))
    write_video(tmp_path / "v.mp4", 5)
    media = {"images": [image(40, 30), image(50, 30)], "audios": ["a.flac"], "videos": ["v.mp4"]}
    rows = [*IMAGE_CHATS, talk("<image><audio><image><video>", "All of it.", **media)]
    shell(card_recipe(build(tmp_path, rows, "webdataset", shard_size="20KB")), "energon")
    samples = sorted(ask("energon", doc_blocks("Megatron-Energon")[2]), key=lambda sample: sample["id"])
    assert len(list(tmp_path.glob("out/train/*.tar"))) > 2
    assert [[turn["value"] for turn in sample["turns"]] for sample in samples] == [
        [turn["content"] for turn in row["messages"]] for row in rows
    ]
    *pictures, last = samples
    assert [sample["sizes"] for sample in pictures] == [[[60 + 30 * n, 60]] * bool(n % 4) for n in range(8)]
    assert (last["sizes"], last["sounds"], last["frames"]) == ([[40, 30], [50, 30]], [8000], [5])
