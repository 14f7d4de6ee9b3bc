"""Train on a dataset of several sources with transformers' Trainer, and log the loss of each source.

    vlmprep prepare maths.jsonl chats.jsonl -o out -m MODEL --val-size 0.05
    python scripts/loss_by_source.py out MODEL checkpoints
    torchrun --nproc-per-node gpu scripts/loss_by_source.py out MODEL checkpoints

Each line of the log has `loss/SOURCE` for the sources that it covers, and the held-out rows give `eval_loss/SOURCE`.
"""

import argparse
from typing import Any

import datasets
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, TrainingArguments

from vlmprep import Collator, WeightedTrainer


def train(dataset: str, name: str, out: str, steps: int, accumulate: int, loss_weights: Any) -> None:
    rows = datasets.load_dataset(dataset)
    collator = Collator(dataset, dummy_media=True, loss_weights=loss_weights, source_ids=True)
    tokenizer = getattr(collator.processor, "tokenizer", collator.processor)
    auto = AutoModelForCausalLM if tokenizer is collator.processor else AutoModelForMultimodalLM
    model = collator.adapt(auto.from_pretrained(name))
    if model.get_input_embeddings().num_embeddings < len(tokenizer):  # The dataset has added tokens.
        model.resize_token_embeddings(len(tokenizer))

    arguments = TrainingArguments(
        output_dir=out,
        remove_unused_columns=False,  # The collator needs the media, and the samples' lengths and sources.
        ddp_find_unused_parameters=True,
        max_steps=steps,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=accumulate,
        logging_steps=1,
        eval_strategy="steps" if "validation" in rows else "no",
        eval_steps=steps,
        prediction_loss_only=True,
        report_to="none",
    )
    trainer = WeightedTrainer(
        model, arguments, collator, rows["train"], rows.get("validation"), processing_class=collator.processor
    )
    trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", metavar="DATASET", help="what `vlmprep prepare` wrote")
    parser.add_argument("name", metavar="MODEL", help="the model for which it was prepared")
    parser.add_argument("out", metavar="OUT", help="the folder for checkpoints")
    parser.add_argument("--steps", type=int, default=100, help="optimizer steps (default: 100)")
    parser.add_argument("--accumulate", type=int, default=4, help="packs of each rank in a step (default: 4)")
    parser.add_argument("--loss-weights", choices=["sample", "sqrt"], help="else every supervised token weighs 1")
    train(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
