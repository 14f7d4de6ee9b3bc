"""Samples that share a prefix get the logits and the gradient that they get alone, as transformers prepares them."""

import copy
import json
import pickle
from collections import Counter

import pytest
import torch
import transformers as tf

from tests.collate.test_separation import (
    FLASH,
    IS_OLDER,
    SHAPES,
    TOLERANCE,
    attentions,
    skip_if_refused,
    small_omni_frames,  # noqa: F401  (It is a fixture.)
    switch,
)
from tests.collate.test_training import arguments
from tests.support.batches import (
    LONG_SYSTEM,
    build,
    gradients,
    largest_gap,
    logits,
    tiny_text_model,
    use_attention,
    without,
    write_questions,
)
from tests.support.cli import read_rows
from tests.support.families import save_text_model, shared_processor, tiny_model
from tests.support.models import SMOLVLM
from tests.support.reference import reference_inputs, reference_processor
from vlmprep import Collator, WeightedTrainer
from vlmprep.dataset.rows import as_pack, split_pack
from vlmprep.errors import DataError, UsageError
from vlmprep.installed import transformers_is_before
from vlmprep.model import reference
from vlmprep.model.families.base import MEDIA_MODELS, TEXT_MODELS

# For each kind: a shared item before each sample's own, and another item behind the same opening tokens.
ITEMS = {
    "image": [["image 2", "image 3"], ["image 2", "image 4"], ["image 1"]],
    "video": [["video 1", "video 101"], ["video 1", "video 201"], ["video 2"]],
    "audio": [["audio 1", "audio 2"], ["audio 1", "audio 3"], ["audio 2"]],
}
WINDOW = {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 2}  # It is shorter than the prefixes.


class Case:
    """Shared packs, with transformers' own inputs for each of their chats."""

    def __init__(self, work, folder, shapes, processor=None, system=LONG_SYSTEM, **settings):
        source, chats = write_questions(work, shapes, system)
        self.folder, self.out, self.processor = folder, work / "out", processor or reference_processor(folder)
        self.rows = build("prepare", source, self.out, folder, share_prefix=True, **settings)
        self.inputs = {key: dict(reference_inputs(self.processor, chat)) for key, chat in chats.items()}
        for sample in (sample for row in self.rows for sample in split_pack(row)):
            assert sample["input_ids"] == self.inputs[sample["id"]]["input_ids"][0].tolist()
            self.inputs[sample["id"]]["labels"] = torch.tensor([sample["labels"]])

    def collator(self, processor=None, **options):
        return Collator(self.out, processor or self.processor, **options)

    def alone(self, model, rows=None, power=1):
        """Each sample's own logits, and the loss and gradient of all, where one of n labels counts for n ** power."""
        counts = Counter(name for row in rows or self.rows for name in row["ids"])
        outputs = {name: model(**self.inputs[name]) for name in counts}
        shares = {name: counts[name] * (self.inputs[name]["labels"] != -100).sum() ** power for name in counts}
        loss = sum(outputs[name].loss * shares[name] for name in counts) / sum(shares.values())
        return {name: one.logits[0].detach() for name, one in outputs.items()}, loss.item(), gradients(model, loss)


def gap(lines, batch, rows, alone):
    """The largest gap of any sample, over all its tokens. A prefix's logits are those of the sample before."""
    gaps = []
    for row, line, sources in zip(rows, lines.detach(), batch["source_ids"], strict=True):
        tails = line[sources >= 0].split(row["tail_lengths"])
        whole = line[:0]
        for name, prefix, tail in zip(row["ids"], row["prefix_lengths"], tails, strict=True):
            whole = torch.cat([whole[:prefix], tail])
            gaps.append((whole - alone[name]).abs().max())
    return torch.stack(gaps).max().item()


def assert_same_as_alone(model, batch, rows, alone):
    own_logits, own_loss, own_gradients = alone
    outputs = model(**without(batch, "source_ids"))
    assert gap(outputs.logits, batch, rows, own_logits) < TOLERANCE
    assert outputs.loss.item() == pytest.approx(own_loss, abs=TOLERANCE)
    found = gradients(model, outputs.loss)
    assert largest_gap(found, dict.fromkeys(found, 0) | own_gradients) < TOLERANCE  # Dummy media give zeros.


def assert_shared_rightly(model, batch, rows, alone):
    """Check a batch on each attention that takes a mask, that it fails without the mask, and that flash refuses it."""
    *others, usual = (attention for attention in attentions(model) if attention != FLASH)
    for attention in others:
        assert gap(logits(switch(model, attention), without(batch, "source_ids")), batch, rows, alone[0]) < TOLERANCE
    assert_same_as_alone(switch(model, usual), batch, rows, alone)
    lines = logits(model, without(batch, "source_ids", "attention_mask"))
    assert gap(lines, batch, rows, alone[0]) > 100 * TOLERANCE
    use_attention(model.get_decoder(), FLASH)
    with pytest.raises(UsageError, match='attn_implementation="sdpa"'):
        logits(model, without(batch, "source_ids"))


@pytest.mark.parametrize("name", sorted(MEDIA_MODELS | {"gemma4_causal"}))
@pytest.mark.usefixtures("small_omni_frames")
def test_a_familys_shared_packs_give_each_samples_own_logits_and_gradient(name, tmp_path, tmp_path_factory):
    folder, kinds = shared_processor(name, tmp_path_factory), sorted({kind for one in SHAPES[name] for kind in one})
    skip_if_refused(tf.AutoConfig.from_pretrained(folder))
    case = Case(tmp_path, folder, [[], *(names for kind in kinds for names in ITEMS[kind])])
    (row,) = case.rows
    assert len(set(row["prefix_lengths"])) > 2  # The system prompt's lies within those that hold media.
    for kind in kinds:
        assert (1, 1) in zip(row[f"prefix_{kind}_counts"], row[f"{kind}_counts"], strict=True)
    model, rows = tiny_model(folder), case.rows
    if not name.startswith("gemma4"):  # Their packs are long, and Gemma 3 has the same masks in a batch of two.
        rows = [as_pack(split_pack(row)[:2]), row]  # The first is shorter, and so needs padding.
    assert_shared_rightly(model, case.collator(source_ids=True)(rows), rows, case.alone(model, rows))


@pytest.mark.trainers
def test_real_smolvlm_gives_each_samples_own_logits_and_gradient(tmp_path):
    # Small tiles keep the real vision tower quick.
    settings = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4}
    processor = tf.AutoProcessor.from_pretrained(SMOLVLM, **settings)
    shapes = [["image 1"], ["image 1", "image 2"], ["image 1", "image 2"]]
    case = Case(tmp_path, SMOLVLM, shapes, processor, "Look.", processor_arg=settings)
    assert sorted(case.rows[0]["prefix_image_counts"]) == [0, 1, 2]
    model = tf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    assert_shared_rightly(model, Collator(case.out, source_ids=True)(case.rows), case.rows, case.alone(model))


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """Two packs of text, whose token ids are cut down to a tiny model's."""
    work = tmp_path_factory.mktemp("texts")
    case = Case(work, save_text_model(work / "model", tf.LlamaConfig()), [[]] * 4, max_length=150)
    assert [len(row["ids"]) for row in case.rows] == [2, 2]

    def small(tokens):
        return torch.where(tokens < 0, tokens, tokens % 96 + 1)

    for row in case.rows:
        row |= {key: small(torch.tensor(row[key])).tolist() for key in ("tail_input_ids", "tail_labels")}
    case.inputs = {name: {key: small(one[key]) for key in ("input_ids", "labels")} for name, one in case.inputs.items()}
    return case


def collator_for(model, texts, folder, **options):
    tokenizer = copy.copy(texts.processor)
    tokenizer.name_or_path = str(folder)
    model.config.save_pretrained(folder)
    return texts.collator(tokenizer, **options)


@pytest.mark.parametrize("model_type", sorted(TEXT_MODELS))
def test_each_text_architecture_that_is_packed_can_share(model_type, texts, tmp_path):
    """Every config asks for a window, which some architectures have in all layers, some in a few, and some ignore."""
    small = {"vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
    model = tiny_text_model(model_type, **WINDOW, **small if model_type == "gemma4_text" else {})
    skip_if_refused(model.config)
    batch = collator_for(model, texts, tmp_path, source_ids=True)(texts.rows)
    alone = texts.alone(model)
    assert_shared_rightly(model.double() if model_type == "gpt2" else model, batch, texts.rows, alone)


def test_a_mistral_config_with_layer_types_has_a_mask_for_each(texts, tmp_path):
    model = tiny_text_model("ministral", layer_types=["sliding_attention", "full_attention"] * 2)
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | {"model_type": "mistral"}))
    batch, alone = texts.collator(save_text_model(tmp_path), source_ids=True)(texts.rows), texts.alone(model)
    assert_same_as_alone(model, batch, texts.rows, alone)
    for mask in batch["attention_mask"].values():  # Neither serves both types of layer.
        lines = logits(model, without(batch, "source_ids") | {"attention_mask": mask})
        assert gap(lines, batch, texts.rows, alone[0]) > 100 * TOLERANCE


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Two packs for Gemma 3, which has a mask for each type of layer. Only one pack has images."""
    shapes = [["image 1"], ["image 1"], ["image 1", "image 2"]]
    case = Case(tmp_path_factory.mktemp("pictures"), shared_processor("gemma3", tmp_path_factory), [*shapes, [], []])
    samples = split_pack(case.rows[0])
    starts_anew = {"prefix_length": 0, "prefix_images": 0}
    groups = ([one for one in samples if bool(one["images"]) == has_images] for has_images in (True, False))
    common = min(filter(None, case.rows[0]["prefix_lengths"]))
    images, plain = groups
    plain[1] |= {"prefix_length": common}
    case.rows = [as_pack([group[0] | starts_anew, *group[1:]]) for group in (images, plain)]
    return case


def test_a_shared_image_is_decoded_and_encoded_once(pictures, monkeypatch):
    decoded, decode = [], reference.decode
    monkeypatch.setattr(reference, "decode", lambda *given: decoded.append(given) or decode(*given))
    batch = pictures.collator()(read_rows(pictures.out))  # `datasets` would decode the images itself.
    assert len(decoded) == len(batch["pixel_values"]) == 2
    assert sum(len(one.get("pixel_values", ())) for one in pictures.inputs.values()) == 4


def test_dummy_media_change_neither_logits_nor_gradient(pictures):
    model, rows = tiny_model(pictures.folder), pictures.rows[1:]
    batch = pictures.collator(dummy_media=True, source_ids=True)(rows)
    assert "pixel_values" in batch
    assert_same_as_alone(model, batch, rows, pictures.alone(model, rows))


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:_compile flag")
@pytest.mark.slow
def test_flex_attention_applies_the_mask(pictures):
    model, batch = tiny_model(pictures.folder), pictures.collator(source_ids=True)(pictures.rows)
    alone, inputs = pictures.alone(model)[0], without(batch, "source_ids")
    use_attention(model.get_decoder(), "flex_attention")
    with torch.compiler.set_stance("force_eager"):  # Compiling its kernels takes minutes.
        assert gap(logits(model, inputs), batch, pictures.rows, alone) < TOLERANCE


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("mask_type", [None, torch.bfloat16])
@pytest.mark.parametrize("model_type", [torch.bfloat16, torch.float64])
def test_the_mask_serves_a_model_of_any_precision(model_type, mask_type, attention, texts):
    model = use_attention(tiny_text_model("llama").to(model_type), attention)
    batch = texts.collator(dtype=mask_type, source_ids=True)(texts.rows)
    found = gap(logits(model, without(batch, "source_ids")), batch, texts.rows, texts.alone(model)[0])
    assert found < (0.05 if model_type == torch.bfloat16 else TOLERANCE)


def assert_step(case, before, trainer, power=1):
    """Check the loss and the weights after a step of SGD at a rate of 1 on all the packs."""
    _, loss, own = case.alone(before, power=power)
    assert trainer.train().training_loss == pytest.approx(loss, abs=TOLERANCE)
    after = dict(trainer.model.named_parameters())
    assert largest_gap({name: (before.get_parameter(name) - after[name]).detach() for name in own}, own) < TOLERANCE


def test_the_plain_trainer_takes_the_step_of_lone_samples_with_gradient_checkpointing(pictures, tmp_path):
    options = arguments(tmp_path, per_device_train_batch_size=2, gradient_checkpointing=True, dataloader_num_workers=1)
    trainer = tf.Trainer(tiny_model(pictures.folder), options, pictures.collator(), pictures.rows)
    assert_step(pictures, tiny_model(pictures.folder), trainer)


def test_the_weighted_trainer_counts_each_sample_alike(pictures, tmp_path):
    options = arguments(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=2)
    collator = pictures.collator(loss_weights="sample", source_ids=True, dummy_media=True)
    trainer = WeightedTrainer(collator.adapt(tiny_model(pictures.folder)), options, collator, pictures.rows)
    assert_step(pictures, tiny_model(pictures.folder), trainer, power=0)
    log = trainer.state.log_history[0]
    assert log[f"loss/{collator.sources[0]}"] == pytest.approx(log["loss"], abs=TOLERANCE)


@pytest.mark.skipif(transformers_is_before("5.16.1"), reason="its balancing loss raises on a mask of four dimensions")
@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_a_mixture_of_experts_balances_the_stored_tokens(model_type, texts, tmp_path):
    model = tiny_text_model(model_type, output_router_logits=True)
    skip_if_refused(model.config)
    outputs = model(**collator_for(model, texts, tmp_path)(texts.rows))
    balance = tf.models.mixtral.modeling_mixtral.load_balancing_loss_func(outputs.router_logits, 2, 2)
    assert outputs.aux_loss.item() == pytest.approx(balance.item())


def test_flash_attention_is_refused_wherever_the_batch_has_been(texts):
    model, batch = use_attention(tiny_text_model("llama"), FLASH), texts.collator()(texts.rows[:1])
    (loaded,) = torch.utils.data.DataLoader(texts.rows[:1], collate_fn=texts.collator(), num_workers=1)
    cast = batch | {"attention_mask": batch["attention_mask"].to("cpu", torch.bfloat16)}
    for moved in (loaded, cast, batch.to("cpu"), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        with pytest.raises(UsageError, match="without --share-prefix"):
            model(**moved)
    with pytest.raises(IndexError):  # As a plain tensor, the mask still stops it.
        model(**batch | {"attention_mask": batch["attention_mask"].as_subclass(torch.Tensor)})
    with pytest.raises(UsageError, match="without --share-prefix"):
        texts.collator().adapt(model)
    with pytest.raises(UsageError, match="Leave out flash_attention=True"):
        texts.collator(flash_attention=True)


@pytest.mark.parametrize("model_type", ["qwen3_next", "lfm2"])
def test_a_hybrid_is_refused(model_type, texts, tmp_path):
    model = tiny_text_model(
        model_type, **{"layer_types": ["conv", "full_attention"] * 2} if model_type == "lfm2" else {}
    )
    with pytest.raises(UsageError, match="recurrent or convolutional"):
        collator_for(model, texts, tmp_path)
    with pytest.raises(UsageError, match="recurrent or convolutional"):
        texts.collator().adapt(model)
    if not IS_OLDER:
        with pytest.raises(Exception, match=r"causal.conv1d"):  # The collator knows nothing of this model.
            model(**texts.collator()(texts.rows))


def test_a_model_whose_windows_are_not_known_is_refused(texts, tmp_path):
    with pytest.raises(UsageError, match="Give the collator the model's id or folder"):
        texts.collator(save_text_model(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "unknown"}')
    with pytest.raises(UsageError, match="cannot be read"):
        texts.collator(tmp_path)
    with pytest.raises(UsageError, match=r"this model has \{'sliding_attention': 9"):
        texts.collator().adapt(tiny_text_model("mistral"))
    with pytest.raises(UsageError, match="sage attention is not known"):
        texts.collator().adapt(use_attention(tiny_text_model("llama"), "sage"))


def test_rows_that_are_not_as_they_were_stored_are_refused(pictures, tmp_path):
    collator, row = pictures.collator(), pictures.rows[0]
    for column in ("prefix_lengths", "prefix_image_counts", "tail_labels"):
        with pytest.raises(UsageError, match=f"no {column}.*remove_unused_columns=False"):
            collator([without(row, column)])
    with pytest.raises(DataError, match="a label on its tail's first token"):
        collator([row | {"tail_labels": row["tail_input_ids"]}])
    plain = build("prepare", pictures.out.parent / "chats.jsonl", tmp_path / "out", pictures.folder)
    with pytest.raises(UsageError, match="These rows share prefixes"):
        Collator(tmp_path / "out", pictures.processor)([row])
    model = tiny_model(pictures.folder)
    for batch in (collator(plain), Collator(tmp_path / "out", pictures.processor)(plain)):  # Both take plain packs.
        assert model(**batch).loss.item() == pytest.approx(pictures.alone(model)[1], abs=TOLERANCE)
        assert batch.to("cpu")["attention_mask"].sum() == batch["input_ids"].numel()  # So TRL counts the tokens.


def test_transformers_own_collators_cannot_take_a_shared_pack(texts):
    rows, tokenizer = [without(row, "ids", "sources") for row in texts.rows[:1]], texts.processor
    for collator in (
        tf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        tf.DataCollatorForSeq2Seq(tokenizer),
        tf.DataCollatorWithPadding(tokenizer),
        tf.DataCollatorWithFlattening(),
    ):
        with pytest.raises((KeyError, ValueError), match="input_ids"):
            collator(rows)
    with pytest.raises(ValueError, match="input_ids"):
        tiny_text_model("llama")(**tf.default_data_collator(rows))
