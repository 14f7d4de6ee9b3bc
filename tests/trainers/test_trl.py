"""TRL's and transformers' trainers take a step by each recipe, as the card and the docs give it."""

import math
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
import trl

from tests.support.cli import read_rows, write_jsonl
from tests.support.targets import build, card_recipe, doc_blocks, tool_talk
from tests.support.trainers import CHATS, IMAGE_CHATS, judged, loss_of_each_alone, pairs, shell

pytestmark = pytest.mark.slow


@pytest.fixture
def train(monkeypatch):
    """Runs a recipe for one step on the CPU. Gives the batch that was trained on, and the loss."""
    quick = {"max_steps": 1, "use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": "none"}
    for module, name in ((tf, "TrainingArguments"), (trl, "SFTConfig"), (trl, "DPOConfig"), (trl, "KTOConfig")):
        original = getattr(module, name).__init__
        monkeypatch.setattr(getattr(module, name), "__init__", lambda *a, _init=original, **k: _init(*a, **k | quick))
    seen, step = SimpleNamespace(), tf.Trainer.training_step

    def watched(trainer, model, inputs, *more):
        seen.batch, seen.decode = dict(inputs), trainer.processing_class and trainer.processing_class.decode
        seen.loss = float(loss := step(trainer, model, inputs, *more))
        seen.learned = any(weights.grad is not None and weights.grad.any() for weights in model.parameters())
        return loss

    monkeypatch.setattr(tf.Trainer, "training_step", watched)

    def run(recipe, model):
        exec(recipe, {"MODEL": model})
        assert math.isfinite(seen.loss) and seen.learned
        return seen

    return run


def from_docs(heading, rows, model):
    command, recipe = doc_blocks(heading)
    write_jsonl("data.jsonl", rows)
    shell(f"{command.strip()} --workers 1", MODEL=model)
    return recipe


def text_loss(model):
    return loss_of_each_alone(
        tf.AutoModelForCausalLM.from_pretrained(model), tf.AutoTokenizer.from_pretrained(model), CHATS
    )


def test_sft_on_tokenized_text_has_the_loss_of_the_answers(tmp_path, train, text_model):
    step = train(card_recipe(build(tmp_path, CHATS, None, "tokenize", model=text_model)), text_model)
    assert step.loss == pytest.approx(text_loss(text_model), rel=1e-4)


def test_sft_on_packed_text_gets_our_labels_and_restarted_positions(tmp_path, train, text_model):
    out = build(tmp_path, CHATS, None, "prepare", model=text_model, max_length=300)
    step, packs = train(card_recipe(out), text_model), read_rows(out)
    assert 1 < len(packs) == len(step.batch["input_ids"]) < len(CHATS) and "attention_mask" not in step.batch
    for pack in packs:
        size = len(pack["input_ids"])
        row = step.batch["input_ids"][:, :size].tolist().index(pack["input_ids"])
        assert step.batch["labels"][row].tolist() == pack["labels"] + [-100] * (step.batch["labels"].shape[1] - size)
        assert step.batch["position_ids"][row, :size].tolist() == [
            n for each in pack["seq_lengths"] for n in range(each)
        ]
    assert step.loss == pytest.approx(text_loss(text_model), rel=1e-4)


def test_the_docs_recipe_for_packed_text_keeps_samples_apart(train, text_model):
    step = train(from_docs("Tokenized text", CHATS, text_model), text_model)
    assert step.loss == pytest.approx(text_loss(text_model), rel=1e-4)


@pytest.mark.parametrize("source", ["card", "docs"])
def test_packed_images_train_with_the_collator(tmp_path, train, vision_model, source):
    if source == "card":
        recipe = card_recipe(build(tmp_path, IMAGE_CHATS, None, "prepare", model=vision_model))
    else:
        recipe = from_docs("transformers", IMAGE_CHATS, vision_model)
    model, processor = (
        tf.AutoModelForImageTextToText.from_pretrained(vision_model),
        tf.AutoProcessor.from_pretrained(vision_model),
    )
    assert train(recipe, vision_model).loss == pytest.approx(
        loss_of_each_alone(model, processor, IMAGE_CHATS), rel=1e-4
    )


@pytest.mark.parametrize("images", [False, True])
@pytest.mark.parametrize(("shape", "sequences"), [(list, 8), (pairs, 16), (judged, 8)])
def test_sft_dpo_and_kto_take_a_step_on_chats(tmp_path, train, text_model, vision_model, shape, sequences, images):
    out = build(tmp_path, shape(IMAGE_CHATS if images else CHATS), "trl")
    step = train(card_recipe(out), vision_model if images else text_model)
    texts = [step.decode(ids) for ids in step.batch["input_ids"]]
    assert len(texts) == sequences and sum("What is 4 and 4?<|im_end|>" in text for text in texts) == sequences // 8
    if images:
        assert len(step.batch["image_grid_thw"]) == sum("<|image_pad|>" in text for text in texts) == sequences * 6 // 8
    if shape is pairs:
        assert ["assistant\nGood." in text for text in texts] == [True] * 8 + [False] * 8
    if shape is judged:
        labels = dict(zip(texts, map(bool, step.batch["label"]), strict=True))
        assert all(label == (int(re.search(r"What is \D*(\d)", text)[1]) % 2 == 0) for text, label in labels.items())


def test_the_docs_recipe_for_chats_runs(train, text_model):
    assert len(train(from_docs("Chats", pairs(CHATS), text_model), text_model).batch["input_ids"]) == 16


def test_tool_calls_reach_the_model_as_the_template_writes_them(tmp_path, train, text_model):
    rows = [tool_talk("weather", city="Oslo"), tool_talk("convert", rate=0.3), CHATS[0]]
    step = train(card_recipe(build(tmp_path, rows, "trl")), text_model)
    render = partial(tf.AutoTokenizer.from_pretrained(text_model).apply_chat_template, tokenize=False)
    batch = zip(step.batch["input_ids"], step.batch["attention_mask"].bool(), strict=True)
    assert {step.decode(ids[real]) for ids, real in batch} == {render(r["messages"], r.get("tools")) for r in rows}


def test_the_recipe_for_tokenized_pairs_gives_the_chosen_first(tmp_path, text_model):
    exec(card_recipe(build(tmp_path, pairs(CHATS), None, "prepare", model=text_model)), scope := {})
    decode = tf.AutoTokenizer.from_pretrained(text_model).decode
    answers = [decode(torch.masked_select(row, row != -100)) for row in next(iter(scope["batches"]))["labels"]]
    assert answers == ["Good.<|im_end|>"] * 4 + ["Quite bad.<|im_end|>"] * 4


@pytest.mark.parametrize(
    ("rows", "model"),
    [(CHATS, "text_model"), (pairs(CHATS), "text_model"), (judged(CHATS), "text_model"), (IMAGE_CHATS, "vision_model")],
)
def test_kept_columns_do_not_disturb_the_trainers(request, tmp_path, train, rows, model):
    rows = [row | {"level": n, "meta": {"tags": ["a"]} if n % 2 else None} for n, row in enumerate(rows)]
    step = train(card_recipe(build(tmp_path, rows, "trl", keep=["level", "meta"])), request.getfixturevalue(model))
    assert not step.batch.keys() & {"level", "meta"}
