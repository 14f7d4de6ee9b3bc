"""Fine-tune SmolVLM for a few steps on the packed demo, with transformers' Trainer.

    python scripts/finetune_smolvlm.py out/finetune

It prints the loss on held-out problems before and after, and saves the model in OUT/model.
"""

import argparse
from pathlib import Path

import datasets
import torch
from transformers import AutoModelForImageTextToText, Trainer, TrainingArguments

from vlmprep import Collator, prepare

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def finetune(out: Path, steps: int, rows: int, layers: int) -> tuple[float, float]:
    """The held-out loss before and after training."""
    data = str(out / "data")
    # One tile an image in place of up to 17 lets a CPU do this. The collator reads the setting from the dataset.
    settings = {"do_image_splitting": False}
    prepare(["demo"], out=data, model=MODEL, max_length=384, limit=rows, val_size=0.25, processor_arg=settings)
    dataset = datasets.load_dataset(data)
    collator = Collator(data)

    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    model.requires_grad_(False)
    model.model.text_model.layers[-layers:].requires_grad_(True)

    arguments = TrainingArguments(
        output_dir=str(out / "model"),
        remove_unused_columns=False,  # The collator needs the media and the samples' lengths.
        max_steps=steps,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        learning_rate=2e-4,
        logging_steps=1,
        prediction_loss_only=True,
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    trainer = Trainer(
        model,
        arguments,
        data_collator=collator,
        train_dataset=dataset["train"],
        eval_dataset=dataset["validation"],
        processing_class=collator.processor,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    return before, after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--steps", type=int, default=8, help="packs to train on (default: 8)")
    parser.add_argument("--rows", type=int, default=32, help="demo problems; a quarter is held out (default: 32)")
    parser.add_argument("--layers", type=int, default=6, help="top text layers to train (default: 6)")
    before, after = finetune(**vars(parser.parse_args()))
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
