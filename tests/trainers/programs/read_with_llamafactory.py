"""Runs in LLaMA-Factory's environment: trains one step by each YAML, and describes the batch."""

import json
from pathlib import Path

import torch
import yaml
from llamafactory.train.tuner import run_exp
from transformers import Trainer

steps = []
training_step = Trainer.training_step


def watched(trainer, model, inputs, *more):
    batch = {name: value.tolist() for name, value in inputs.items() if torch.is_tensor(value) and value.dim() < 4}
    batch.pop("pixel_values", None)
    loss = training_step(trainer, model, inputs, *more)
    steps.append({"loss": float(loss), **batch})
    return loss


Trainer.training_step = watched
for request in json.loads(Path("request.json").read_text()):
    quick = {"do_train": True, "finetuning_type": "full", "max_steps": 1, "use_cpu": True, "report_to": "none"}
    run_exp({**quick, "output_dir": f"checkpoints/{len(steps)}", **yaml.safe_load(request.pop("yaml")), **request})
Path("answer.json").write_text(json.dumps(steps))
