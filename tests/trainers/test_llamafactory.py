import math

import pytest
import transformers as tf

from tests.support.cli import read_manifest_json, write_jsonl
from tests.support.families import CHATML, LAYERS, build_processor, template, text_config, tiny_model, vocabulary
from tests.support.targets import build, card_recipe, doc_blocks, image, talk
from tests.support.trainers import CHATS, IMAGE_CHATS, ask, judged, loss_of_each_alone, pairs, shell

pytestmark = pytest.mark.trainers

# One that LLaMA-Factory would shrink by default, and one that it would enlarge.
ODD_SIZES = [talk("<image>And this?", "Odd.", images=[image(*size)]) for size in ((1200, 700), (29, 30))]


@pytest.fixture
def llava(tmp_path):
    path = build_processor("llava", tmp_path)
    tiny_model(path).save_pretrained(path)
    return str(path)


@pytest.fixture
def internvl(tmp_path):
    named = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    processor = tf.InternVLProcessor(
        image_processor=tf.GotOcr2ImageProcessor(size={"height": 56, "width": 56}),
        video_processor=tf.InternVLVideoProcessor(size={"height": 56, "width": 56}),
        tokenizer=vocabulary(video_token="<video>", **named),
        image_seq_length=4,
        chat_template=template({"image": "<IMG_CONTEXT>"}, **CHATML),
    )
    config = tf.InternVLConfig(
        text_config=text_config(processor, "qwen2"),
        vision_config=LAYERS | {"image_size": [56, 56], "patch_size": [14, 14]},
        image_token_id=processor.image_token_id,
        image_seq_length=4,
    )
    for part in (processor, config):
        part.save_pretrained(tmp_path / "internvl")
    tiny_model(tmp_path / "internvl").save_pretrained(tmp_path / "internvl")
    return str(tmp_path / "internvl")


def step(folder, rows, model, template, command="prepare", **settings):
    """A request to train on the whole dataset as one batch."""
    out = build(folder, rows, "llamafactory", command, model=model, max_rejected=0, **settings)
    rows = read_manifest_json(out)["splits"]["train"]["rows"]
    return {"yaml": card_recipe(out), "template": template, "per_device_train_batch_size": rows}


def test_packs_train_to_the_loss_of_each_chat_alone(tmp_path, text_model, vision_model):
    chats = IMAGE_CHATS + ODD_SIZES
    write_jsonl("data.jsonl", chats)
    command, yaml = doc_blocks("LLaMA-Factory")
    shell(command, MODEL=vision_model)
    requests = [
        step(tmp_path / "text", CHATS, text_model, "qwen", max_length=300, shard_size=6000),
        step(tmp_path / "images", chats, vision_model, "qwen2_vl", max_length=256),
        {"yaml": yaml, "template": "qwen2_vl", "model_name_or_path": vision_model},
    ]
    text, images, from_docs = ask("llamafactory", requests)
    model, tokenizer = tf.AutoModelForCausalLM.from_pretrained(text_model), tf.AutoTokenizer.from_pretrained(text_model)
    assert 1 < len(text["input_ids"]) < len(CHATS)
    assert text["loss"] == pytest.approx(loss_of_each_alone(model, tokenizer, CHATS), rel=1e-4)
    model = tf.AutoModelForImageTextToText.from_pretrained(vision_model)
    alone = loss_of_each_alone(model, tf.AutoProcessor.from_pretrained(vision_model), chats)
    assert [images["loss"], from_docs["loss"]] == pytest.approx([alone] * 2, rel=1e-4)


def test_unpacked_rows_train_a_vision_model_with_images_or_none(tmp_path, vision_model):
    datasets = {"mixed": IMAGE_CHATS, "text": CHATS}
    requests = [step(tmp_path / name, rows, vision_model, "qwen2_vl", "tokenize") for name, rows in datasets.items()]
    model = tf.AutoModelForImageTextToText.from_pretrained(vision_model)
    alone = [loss_of_each_alone(model, tf.AutoProcessor.from_pretrained(vision_model), x) for x in datasets.values()]
    assert [each["loss"] for each in ask("llamafactory", requests)] == pytest.approx(alone, rel=1e-4)


def test_internvl_gets_the_tiles_that_its_tokens_stand_for(tmp_path, internvl):
    [trained] = ask("llamafactory", [step(tmp_path, IMAGE_CHATS, internvl, "intern_vl", "tokenize")])
    model, processor = (
        tf.AutoModelForImageTextToText.from_pretrained(internvl),
        tf.AutoProcessor.from_pretrained(internvl),
    )
    assert max(ids.count(processor.image_token_id) for ids in trained["input_ids"]) > processor.image_seq_length
    assert trained["loss"] == pytest.approx(loss_of_each_alone(model, processor, IMAGE_CHATS), rel=1e-4)


def test_pairs_and_kto_rows_train(tmp_path, text_model, vision_model, llava):
    requests = [
        step(tmp_path / "dpo-text", pairs(CHATS), text_model, "qwen"),
        step(tmp_path / "dpo-images", pairs(IMAGE_CHATS), vision_model, "qwen2_vl"),
        step(tmp_path / "kto-text", judged(CHATS), text_model, "qwen"),
        # Its KTO trainer does not pass on what Qwen2-VL needs for positions.
        step(tmp_path / "kto-images", judged(IMAGE_CHATS), llava, "llava"),
    ]
    steps = ask("llamafactory", requests)
    decode = tf.AutoTokenizer.from_pretrained(text_model).decode

    def answers(labels):
        return [decode([token for token in row if token != -100][:-1]).strip() for row in labels]  # No end token.

    for dpo in steps[:2]:
        assert answers(dpo["labels"]) == ["Good."] * 8 + ["Quite bad."] * 8
        assert dpo["loss"] == pytest.approx(math.log(2), rel=1e-3)  # The model is still its own reference.
    for kto, chats in zip(steps[2:], (CHATS, IMAGE_CHATS), strict=True):
        expected = {chat["messages"][-1]["content"]: chat["label"] for chat in judged(chats)}
        own, lent = answers(kto["labels"]), answers(kto["kl_labels"])
        assert dict(zip(own, kto["kto_tags"], strict=True)) == expected
        assert sorted(lent) == sorted(own) and all(a != b for a, b in zip(own, lent, strict=True))
