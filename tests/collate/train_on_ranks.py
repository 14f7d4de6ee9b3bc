"""Trains on the CPU in two processes: `python train_on_ranks.py DATASET MODEL FOLDER`.

The ranks meet through a file, and talk over the loopback interface. Each prints to FOLDER/RANK.txt.
"""

import json
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import datasets
import torch
import transformers as tf

from tests.support.families import tiny_model
from vlmprep import Collator, WeightedTrainer

dataset, folder, work = sys.argv[1], sys.argv[2], Path(sys.argv[3])
child = os.fork()  # After the imports, which are most of the cost.
rank = 0 if child else 1
os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
sys.stdout = sys.stderr = (work / f"{rank}.txt").open("w", buffering=1)
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", f"file://{work}/meeting", timedelta(seconds=300), 2, rank)
rows = datasets.load_dataset(dataset, split="train", cache_dir=str(work / f"cache-{rank}"))


def one_step_with_trainer():
    """All the packs make one step of plain SGD at a rate of 1, so each weight moves by its gradient."""
    collator = Collator(dataset, dummy_media=True, loss_weights="sample", source_ids=True)
    model = collator.adapt(tiny_model(folder))
    arguments = tf.TrainingArguments(
        work / "checkpoints", use_cpu=True, ddp_backend="gloo", ddp_find_unused_parameters=False,
        remove_unused_columns=False, per_device_train_batch_size=1, gradient_accumulation_steps=len(rows) // 2,
        max_steps=1, optim="sgd", learning_rate=1.0, lr_scheduler_type="constant", max_grad_norm=0,
        logging_steps=1, save_strategy="no",
    )  # fmt: skip
    trainer = WeightedTrainer(model, arguments, collator, rows)
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    torch.save(model.state_dict(), work / f"weights-{rank}.pt")
    (work / f"log-{rank}.json").write_text(json.dumps(trainer.state.log_history[0]))


def two_steps_by_hand(dummy_media):
    """Rank 0 gets only text, and rank 1 only images."""
    collator = Collator(dataset, dummy_media=dummy_media)
    model = collator.adapt(torch.nn.parallel.DistributedDataParallel(tiny_model(folder).train()))
    row = next(row for row in rows if bool(row["images"]) == bool(rank))
    for _ in range(2):
        model(**collator([row])).loss.backward()
    print(f"Trained with dummy_media={dummy_media}", flush=True)


one_step_with_trainer()
two_steps_by_hand(True)
try:
    two_steps_by_hand(False)
except RuntimeError:
    traceback.print_exc()
os._exit(0)  # The other rank may be waiting for this one, and must see it go.
