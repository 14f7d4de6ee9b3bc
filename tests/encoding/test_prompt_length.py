"""The length of a chat as a prompt, against the reference's."""

import pytest

from tests.support.chats import FAST, IMAGE, SLOW, as_dicts, assistant, chat, encoder_for, image_media, turn, user
from tests.support.families import build_processor
from tests.support.models import SMOLLM
from tests.support.reference import reference_ids, reference_processor
from vlmprep.encoding.fast_paths import FastPaths
from vlmprep.errors import RowError


@pytest.mark.parametrize(
    "messages",
    [
        [user("2+2?")],
        [turn("system", "Be brief."), user("2+2?"), assistant("4"), user("Why?")],
        [user("End with <|im_end|>.")],
    ],
)
def test_a_text_prompt_is_as_long_as_the_references(messages):
    expected = len(reference_ids(reference_processor(SMOLLM), as_dicts(messages), add_generation_prompt=True))
    assert [encoder_for(SMOLLM).prompt_length(chat(*messages), paths) for paths in (FAST, SLOW)] == [expected] * 2


@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3", "idefics3"])
def test_a_prompt_counts_its_images(tmp_path, family):
    folder, images = build_processor(family, tmp_path), [image_media(200, 90), image_media(60, 60)]
    content = [{"type": "image"}, {"type": "text", "text": "Same?"}, {"type": "image"}]
    messages, data = [{"role": "user", "content": content}], [image.data for image in images]
    expected = len(reference_ids(reference_processor(folder), messages, data, add_generation_prompt=True))
    row, encoder = chat(user(IMAGE, "Same?", IMAGE), images=images), encoder_for(folder)
    for paths in (FAST, SLOW, FastPaths(reference_media=["image"])):
        assert encoder.prompt_length(row, paths) == expected


@pytest.mark.parametrize(
    ("row", "reason"),
    [(chat(user(IMAGE, "What?"), images=[image_media()]), "unsupported_content"), (chat(user("\ud800")), "unreadable")],
)
def test_a_prompt_that_the_model_cannot_take_is_an_error_of_its_row(row, reason):
    with pytest.raises(RowError) as raised:
        encoder_for(SMOLLM).prompt_length(row, FAST)
    assert (raised.value.reason, raised.value.id) == (reason, "7")
