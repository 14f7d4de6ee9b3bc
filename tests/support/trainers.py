"""Tiny models, small datasets, and the trainers' own environments."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf

from tests.support.families import LAYERS, vocabulary
from tests.support.targets import image, talk

ROOT = Path(__file__).resolve().parents[2]

CHATS = [talk(f"What is {n} and {n}?", f"It is {2 * n}.", "Sure?", "Yes" + "!" * n) for n in range(8)]
IMAGE_CHATS = [
    talk(f"<image>What is in picture {n}?", f"Shape {n}.", images=[image(60 + 30 * n, 60, n)]) if n % 4 else CHATS[n]
    for n in range(8)
]


def pairs(chats):
    return [chat | {"messages": chat["messages"][:1], "chosen": "Good.", "rejected": "Quite bad."} for chat in chats]


def judged(chats):
    return [chat | {"label": n % 2 == 0} for n, chat in enumerate(chats)]


def build_text_model(folder):
    """A random Llama with Qwen2.5's template, which takes tools."""
    from trl.chat_template_utils import qwen2_5_chat_template

    tokenizer = vocabulary()
    tokenizer.chat_template = qwen2_5_chat_template
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = tf.LlamaConfig(**LAYERS, vocab_size=len(tokenizer), initializer_range=0.2, max_position_embeddings=8192)
    tf.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def shell(command, environment=None, **variables):
    """Run a recipe's command line, with the programs of vlmprep's environment or of a trainer's."""
    programs = ROOT / ".cache/trainers" / environment / "bin" if environment else Path(sys.executable).parent
    if not programs.is_dir():
        pytest.fail(f"{environment} is not installed: run `make test-trainers`")
    variables |= {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": os.path.abspath("datasets-cache"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(
        ["bash", "-ec", command], env=os.environ | variables, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


def ask(environment, request):
    """What the trainer's program under tests/trainers/programs answers, run in the trainer's environment."""
    Path("request.json").write_text(json.dumps(request))
    shell('python "$PROGRAM"', environment, PROGRAM=str(ROOT / f"tests/trainers/programs/read_with_{environment}.py"))
    return json.loads(Path("answer.json").read_text())


def loss_of_each_alone(model, processor, chats):
    """The mean loss on the answers' tokens with each chat run alone, by transformers and nothing of ours."""
    total = count = 0
    for chat in chats:
        images = iter(chat.get("images", ()))
        turns = [turn | {"content": _parts(turn["content"], images)} for turn in chat["messages"]]
        if isinstance(processor, tf.PreTrainedTokenizerBase):
            turns = chat["messages"]

        def encode(turns, **options):
            return processor.apply_chat_template(turns, tokenize=True, return_dict=True, return_tensors="pt", **options)

        batch = encode(turns)
        labels = torch.full_like(batch["input_ids"], -100)
        for at in range(1, len(turns), 2):
            start = encode(turns[:at], add_generation_prompt=True)["input_ids"].shape[1]
            end = encode(turns[: at + 1])["input_ids"].shape[1] - 1  # Not the newline after the end token.
            labels[0, start:end] = batch["input_ids"][0, start:end]
        supervised = int((labels != -100).sum())
        with torch.no_grad():
            total += float(model(**batch, labels=labels).loss) * supervised
        count += supervised
    return total / count


def _parts(text, images):
    marked = [{"type": "image", "image": next(images)}] if text.startswith("<image>") else []
    return [*marked, {"type": "text", "text": text.removeprefix("<image>")}]
