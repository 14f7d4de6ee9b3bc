"""From a file of chats to a batch, each of the newer families gives what transformers gives for the same chats.

The processors are the published ones where the real data has them, and otherwise small ones of the real classes.
"""

import json

import numpy as np
import pytest
import torch

from tests.support.batches import build, media_part
from tests.support.families import shared_processor
from tests.support.reference import reference_inputs, reference_processor, supervised
from tests.support.rows import noise_image
from vlmprep import Collator

pytestmark = pytest.mark.slow

# Each model's kinds of media in one chat, beside the chats that have only images.
PUBLISHED = {
    "qwen3_5": ["video", "image", "video"],
    "gemma4": ["audio", "image", "video", "audio"],
    "glm4v": ["video", "video"],
    "qwen2_5_omni": ["audio", "video", "image"],
}
SMALL = {"internvl": ["video", "image"], "llava_onevision": ["image", "video"], "lfm2_vl_large": [], "mistral3": []}
ANSWERS = {"qwen3_5": "{}<|im_end|>", "gemma4": "{}<turn|>", "glm4v": "{}"}
SIZES = [(28, 28), (3, 3), (150, 9), (448, 448), (1300, 1000)]
SIZES += np.geomspace(16, 600, 999)[np.random.default_rng(1).integers(999, size=(55, 2))].astype(int).tolist()


def write_rows(folder, mixed):
    """Write a chat for each size, one with three images, and one with the `mixed` kinds. Gives the chats by id."""
    items = []
    for number, size in enumerate(SIZES):
        image = noise_image(*size, number)
        image.save(path := folder / f"size-{number}.png", compress_level=0)
        items.append([(str(path), {"type": "image", "image": image})])
    items.append([item for (item,) in items[5:8]])
    items.append([media_part(kind, number, folder) for number, kind in enumerate(mixed, 1)])
    lines, chats = [], {}
    for number, own in enumerate(items):
        question, answer = {"type": "text", "text": "What is this?"}, f"Thing {number}."
        typed = [{"type": part["type"], part["type"]: path} for path, part in own]
        turns = [{"role": "user", "content": [*typed, question]}, {"role": "assistant", "content": answer}]
        lines.append(json.dumps({"id": str(number), "messages": turns}))
        chats[str(number)] = [{"role": "user", "content": [*(part for _, part in own), question]}, turns[1]]
    (folder / "chats.jsonl").write_text("\n".join(lines))
    return chats


@pytest.mark.parametrize("name", [*PUBLISHED, *SMALL])
def test_ids_labels_and_batches_equal_the_references_on_60_sizes_and_on_several_media(
    name, request, tmp_path, tmp_path_factory
):
    if name in PUBLISHED:
        folder = str(request.getfixturevalue("real_data") / "models" / name)
    else:
        folder = shared_processor(name, tmp_path_factory)
    chats = write_rows(tmp_path, (PUBLISHED | SMALL)[name])
    # By default, Gemma 4 takes 32 frames, and Omni all of them.
    settings = {"gemma4": {"num_frames": 3}, "qwen2_5_omni": {"fps": 1}}.get(name, {})
    rows = build("tokenize", tmp_path / "chats.jsonl", tmp_path / "out", folder, processor_arg=settings)
    processor = reference_processor(folder)
    collator = Collator(tmp_path / "out", processor)
    assert [row["id"] for row in rows] == list(chats)
    for row in rows:
        has_video = settings and row["videos"]
        expected = reference_inputs(processor, chats[row["id"]], **settings if has_video else {})
        batch = collator([row])
        assert batch.keys() - {"labels"} == expected.keys() - {"video_metadata"}
        for key in batch.keys() - {"labels"}:
            assert torch.equal(batch[key], torch.as_tensor(expected[key]).to(batch[key].dtype)), (row["id"], key)
        (answer,) = supervised(processor.tokenizer, batch["input_ids"][0], batch["labels"][0])
        assert answer == ANSWERS.get(name, "{}<|im_end|>").format(chats[row["id"]][1]["content"])
