"""Loss weights and source ids, alone and with `Trainer`, on one process and on two."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers as tf

import vlmprep
from tests.support.batches import build, gradients, largest_gap, media_part, samples_of, tiny_text_model, write_chats
from tests.support.cli import read_manifest_json, read_rows, write_jsonl
from tests.support.families import save_text_model, shared_processor, tiny_model
from tests.support.reference import reference_inputs, reference_processor
from vlmprep import Collator, WeightedTrainer
from vlmprep.errors import DataError, UsageError
from vlmprep.targets import loading_lines

ROOT = Path(__file__).parents[2]
TOLERANCE = 1e-4


class Mix:
    """Four packs of two sources, for a tiny Qwen3.5: long answers about images, and short ones to text alone."""

    def __init__(self, work, folder):
        self.folder, self.out, self.inputs = folder, work / "out", {}
        self.sources = {"image": str(work / "image.jsonl"), "text": str(work / "text.jsonl")}
        for kind, count in (("image", 2), ("text", 4)):
            write_jsonl(self.sources[kind], [self._row(kind, number, work) for number in range(count)])
        self.longest = max(one["input_ids"].shape[1] for one in self.inputs.values())
        self.prepare(self.out)
        self.rows = list(datasets.load_dataset(str(self.out), split="train", cache_dir=str(work / "cache")))
        assert sorted((len(row["images"]), len(row["ids"])) for row in self.rows) == [(0, 2), (0, 2), (1, 1), (1, 1)]
        self.labels = samples_of([torch.tensor(row["labels"]) for row in self.rows], self.rows)

    def _row(self, kind, number, work):
        answer = "It is " + "very " * (number + (22 if kind == "image" else 0)) + "odd."
        row, parts = {"id": f"{kind}-{number}", "question": "What?", "answer": answer}, []
        if kind == "image":
            row["image"], part = media_part("image", number, work)
            parts.append(part)
        turns = {"user": [*parts, {"type": "text", "text": "What?"}], "assistant": [{"type": "text", "text": answer}]}
        chat = [{"role": role, "content": content} for role, content in turns.items()]
        self.inputs[row["id"]] = reference_inputs(reference_processor(self.folder), chat)
        return row

    def prepare(self, out, **settings):
        settings = {"model": self.folder, "max_length": self.longest, "pack": "always", "workers": 1} | settings
        return vlmprep.prepare([{"path": path, "name": path} for path in self.sources.values()], out=out, **settings)

    def collator(self, **options):
        return Collator(self.out, reference_processor(self.folder), **options)

    def unpacked_loss(self, model, power, kind=""):
        """The mean of the model's own losses at one sample a batch, where one of n labels counts for n ** power."""
        names = [name for name in self.inputs if name.startswith(kind)]
        losses = torch.stack([model(**self.inputs[name], labels=self.labels[name][None]).loss for name in names])
        shares = torch.stack([(self.labels[name] != -100).sum() for name in names]) ** float(power)
        return (losses * shares).sum() / shares.sum()

    def assert_step(self, weights, log, power):
        """Check the weights after a step of SGD at a rate of 1 on all the packs, and the losses that were logged."""
        model = tiny_model(self.folder)
        moves = {name: weight.detach() - weights[name] for name, weight in model.named_parameters()}
        loss = self.unpacked_loss(model, power)
        assert largest_gap(moves, gradients(model, loss)) < TOLERANCE
        assert largest_gap(moves, gradients(model, self.unpacked_loss(model, power + 0.5))) > 100 * TOLERANCE
        assert log["loss"] == pytest.approx(loss.item(), abs=TOLERANCE)
        for kind, source in self.sources.items():
            assert log[f"loss/{source}"] == pytest.approx(self.unpacked_loss(model, power, kind).item(), abs=TOLERANCE)


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    return Mix(tmp_path_factory.mktemp("mix"), shared_processor("qwen3_5", tmp_path_factory))


def arguments(folder, **options):
    plain = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"use_cpu": True, "save_strategy": "no", "logging_steps": 1, "prediction_loss_only": True}
    return tf.TrainingArguments(folder, max_steps=1, remove_unused_columns=False, **plain, **quiet, **options)


@pytest.mark.parametrize(("scheme", "power", "batch_size"), [("sample", 0, 3), ("sqrt", 0.5, 2), (None, 1, 1)])
def test_a_step_over_packs_equals_one_over_lone_samples(scheme, power, batch_size, mix, tmp_path):
    collator = mix.collator(dummy_media=True, loss_weights=scheme, source_ids=True)
    model, sizes = collator.adapt(tiny_model(mix.folder)), ("per_device_train_batch_size", "per_device_eval_batch_size")
    options = dict.fromkeys(sizes, batch_size) | {"gradient_accumulation_steps": -(-4 // batch_size)}
    trainer = WeightedTrainer(model, arguments(tmp_path, **options), collator, mix.rows, mix.rows)
    held_out = trainer.evaluate()
    trainer.train()
    log = next(line for line in trainer.state.log_history if "loss" in line)
    mix.assert_step(model.state_dict(), log, power)
    for key in ("loss", *(f"loss/{source}" for source in mix.sources.values())):
        assert held_out[f"eval_{key}"] == pytest.approx(log[key], abs=TOLERANCE)


@pytest.mark.slow
def test_two_ranks_train_on_text_and_image_packs_and_fail_without_dummy_media(mix, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name("train_on_ranks.py"), mix.out, mix.folder, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, timeout=600)  # It waits for both ranks' pipes.
    outputs = [tmp_path / f"{rank}.txt" for rank in range(2)]
    assert done.returncode == 0, [done.stderr, *(output.read_text() for output in tmp_path.glob("*.txt"))]
    for rank, output in enumerate(outputs):
        assert "Trained with dummy_media=True" in (printed := output.read_text()), printed
        assert "Trained with dummy_media=False" not in printed
        log = json.loads((tmp_path / f"log-{rank}.json").read_text())
        mix.assert_step(torch.load(tmp_path / f"weights-{rank}.pt"), log, 0)
    assert "Expected to have finished reduction" in outputs[0].read_text()


def test_each_label_has_its_samples_weight_and_each_token_its_source(mix):
    collator = mix.collator(loss_weights="sqrt", source_ids=True, dtype=torch.bfloat16)
    batch = collator(mix.rows)
    assert (batch["loss_weights"].dtype, collator.sources) == (torch.float32, sorted(mix.sources.values()))
    weights, sources = (samples_of(batch[key], mix.rows) for key in ("loss_weights", "source_ids"))
    for name, labels in mix.labels.items():
        torch.testing.assert_close(weights[name], (labels != -100) / (labels != -100).sum().sqrt())
        assert {collator.sources[number] for number in sources[name]} == {mix.sources[name.split("-")[0]]}
    assert not {"loss_weights", "source_ids"} & mix.collator()(mix.rows).keys()


def test_padding_and_dummy_media_have_no_weight_and_no_source(mix, tmp_path):
    mix.prepare(tmp_path / "out", pack="never")
    rows = [row for row in read_rows(tmp_path / "out") if not row["images"]]
    batch = Collator(tmp_path / "out", dummy_media=True, loss_weights="sample", source_ids=True)(rows)
    assert "pixel_values" in batch
    torch.testing.assert_close(batch["loss_weights"].sum(1), torch.ones(4))
    for row, sources in zip(rows, batch["source_ids"].tolist(), strict=True):
        assert sources == [1] * row["length"] + [-1] * (len(sources) - row["length"])


def test_a_mixture_of_experts_keeps_its_balancing_loss(tmp_path):
    settings = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    plain, weighted = (tiny_text_model("qwen3_moe", vocab_size=4200, **settings) for _ in range(2))
    folder = save_text_model(tmp_path / "model", plain.config)
    rows = build("prepare", write_chats(tmp_path, [[]] * 2)[0], tmp_path / "out", folder)
    collator = Collator(tmp_path / "out")
    outputs = plain(**collator(rows))
    trainer = WeightedTrainer(weighted, arguments(tmp_path), collator, rows)
    assert outputs.aux_loss > 1
    assert trainer.train().training_loss == pytest.approx(outputs.loss.item(), abs=TOLERANCE)


def test_wrong_use_gets_a_clear_message(mix, tmp_path):
    with pytest.raises(UsageError, match='"sample", "sqrt" or None'):
        mix.collator(loss_weights="token")
    with pytest.raises(DataError, match="'elsewhere', which the collator's dataset lacks"):
        mix.collator(source_ids=True)([mix.rows[0] | {"sources": ["elsewhere"] * len(mix.rows[0]["ids"])}])
    model, pairs = tiny_model(mix.folder), [{"prompt": "Two and two?", "chosen": "4", "rejected": "5"}]
    with pytest.raises(UsageError, match="Leave out compute_loss_func"):
        WeightedTrainer(model, arguments(tmp_path), mix.collator(), compute_loss_func=print)
    build("tokenize", write_jsonl(tmp_path / "pairs.jsonl", pairs), tmp_path / "pairs", mix.folder)
    with pytest.raises(UsageError, match="bad answers"):
        WeightedTrainer(model, arguments(tmp_path), Collator(tmp_path / "pairs"))


@pytest.fixture
def with_weights(mix, tmp_path, monkeypatch):
    """A folder with the tiny model's weights too. What a program writes or caches goes beside it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for part in (tiny_model(mix.folder), reference_processor(mix.folder)):
        part.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.mark.slow
def test_the_example_logs_the_loss_of_each_source(mix, with_weights, monkeypatch, capsys):
    mix.prepare("out", model=with_weights, val_size=1)
    script = str(ROOT / "scripts" / "loss_by_source.py")
    monkeypatch.setattr(sys, "argv", [script, "out", with_weights, "checkpoints", "--steps=1", "--loss-weights=sqrt"])
    runpy.run_path(script, run_name="__main__")
    printed = capsys.readouterr().out
    assert all(f"'loss/{source}'" in printed for source in mix.sources.values())
    (held_out,) = read_manifest_json("out")["splits"]["validation"]["sources"]
    assert f"'eval_loss/{held_out}'" in printed


@pytest.mark.slow
def test_the_printed_recipe_trains_and_refuses_data_parallel(mix, with_weights, monkeypatch):
    recipe = loading_lines(mix.prepare("out", model=with_weights), "out")
    exec(recipe, names := {})
    assert not torch.equal(names["model"].lm_head.weight.cpu(), tiny_model(mix.folder).lm_head.weight)
    assert "pixel_values" in names["collator"]([next(row for row in mix.rows if not row["images"])])
    monkeypatch.setattr(tf.TrainingArguments, "n_gpu", 2)
    with pytest.raises(AssertionError, match="torchrun"):
        exec(recipe, {})


def test_the_recipe_for_qwen2_5_omni_loads_the_thinker(mix):
    manifest = read_manifest_json(mix.out)
    manifest["model"]["processor"] = "Qwen2_5OmniProcessor"
    assert "Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained" in loading_lines(manifest, "out")
