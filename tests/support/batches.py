"""Small datasets for the collator's tests, with the same chats in the form that transformers takes."""

import json

import datasets
import torch
import transformers as tf

import vlmprep
from tests.support.clips import sound_file, tone, write_video
from tests.support.rows import noise_image

SIZES = [(90, 60), (50, 170), (120, 120), (200, 64)]
LONG_SYSTEM = "Look closely, and answer in a word. " * 7  # It has just enough tokens to be shared.


def media_part(kind, number, folder):
    """A file for vlmprep, and a part of a message for transformers."""
    path = folder / f"{number}.{ {'image': 'png', 'audio': 'wav', 'video': 'mp4'}[kind] }"
    if kind == "image":
        item = noise_image(*SIZES[number % len(SIZES)], number)
        item.save(path)
    elif kind == "audio":
        item = tone(4000 + 3000 * number, pitch=200 + 90 * number)
        path.write_bytes(sound_file(item, subtype="FLOAT"))
    else:  # Videos 1, 101 and 201 have as many frames, at different rates.
        item = str(write_video(path, 8 + 2 * (number % 100), fps=4 + number // 100))
    return str(path), {"type": kind, kind: item}


def write_chats(folder, shapes):
    """One chat for each list of media kinds. Gives the file, and the chats by id."""
    lines, chats, number = [], {}, 0
    for index, kinds in enumerate(shapes):
        question, answer = f"What is {'very ' * index}odd here?", f"Thing {index} is odd."
        row, parts = {"id": str(index), "images": [], "audios": [], "videos": []}, []
        for kind in kinds:
            path, part = media_part(kind, number := number + 1, folder)
            row[f"{kind}s"].append(path)
            parts.append(part)
        marks = "".join(f"<{kind}>" for kind in kinds)
        row["messages"] = [{"role": "user", "content": marks + question}, {"role": "assistant", "content": answer}]
        lines.append(json.dumps(row))
        chats[row["id"]] = [
            {"role": "user", "content": [*parts, {"type": "text", "text": question}]},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
    (folder / "chats.jsonl").write_text("\n".join(lines))
    return str(folder / "chats.jsonl"), chats


def build(command, source, out, model, **settings):
    """Run a command, and read its rows back as a user would."""
    getattr(vlmprep, command)([str(source)], out=str(out), model=model, workers=1, max_rejected=0, **settings)
    return list(datasets.load_dataset(str(out), split="train", cache_dir=str(out.parent / "cache")))


@torch.no_grad()
def logits(model, batch):
    return model(**{key: value for key, value in batch.items() if key != "labels"}).logits


def samples_of(tensor, rows):
    """A packed batch's tensor, cut into its samples, by id."""
    if len(tensor) < len(rows):  # The rows were joined into one.
        tensor = tensor[0].split([len(row["input_ids"]) for row in rows])
    return {
        name: piece
        for row, line in zip(rows, tensor, strict=True)
        for name, piece in zip(row["ids"], line[: len(row["input_ids"])].split(row["seq_lengths"]), strict=True)
    }


def use_attention(model, name):
    """Switch all of a model's parts. This passes by the check that a GPU and flash attention's package are there."""
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = name
    return model


def largest_gap(found, expected):
    assert found.keys() == expected.keys()
    return max((found[name] - expected[name]).abs().max().item() for name in expected)


def tiny_text_model(model_type, **settings):
    small = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "head_dim": 16}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": 0}
    where_known = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"], 2)
    where_known |= dict.fromkeys(
        ["moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"], 16
    )
    where_known |= dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "v_head_dim"], 16)
    where_known |= {"n_group": 1, "topk_group": 1, "sliding_window": 9, "attention_chunk_size": 7}
    where_known |= dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "hc_lowrank"], 8)
    where_known |= dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2)
    default = tf.AutoConfig.for_model(model_type)
    small |= {key: value for key, value in where_known.items() if getattr(default, key, None)}
    torch.manual_seed(0)
    return tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(model_type, **small | settings)).eval()


def each_alone(model, inputs):
    return {key: logits(model, one)[0] for key, one in inputs.items()}


def gap(model, batch, rows, alone):
    found = samples_of(logits(model, batch), rows)
    return largest_gap(found, {key: alone[key] for key in found})


def text_inputs(rows):
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    return {key: {"input_ids": one[None]} for key, one in samples_of(ids, rows).items()}


def in_small_vocabulary(rows):
    return [row | {"input_ids": [token % 97 for token in row["input_ids"]]} for row in rows]


def without(batch, *prefixes):
    return {key: value for key, value in batch.items() if not key.startswith(prefixes)}


def gradients(model, loss):
    """The gradient of a loss for each of the model's weights that has one, by name."""
    model.zero_grad()
    loss.backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def write_questions(folder, shapes, system=LONG_SYSTEM):
    """One chat for each list of items, such as ["image 1", "video 2"], all with one system prompt.

    Gives the file, and the chats by id.
    """
    named = {name: name.split() for names in shapes for name in names}
    items = {name: media_part(kind, int(number), folder) for name, (kind, number) in named.items()}
    lines, chats = [], {}
    for index, names in enumerate(shapes):
        question, answer = (
            f"{index}: what is {'very ' * (index % 3)}odd?",
            f"Thing {index} is{' so' * (index % 4)} odd.",
        )
        texts = {"system": system.strip(), "user": question, "assistant": answer}
        chat = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in texts.items()]
        chat[1]["content"][:0] = [items[name][1] for name in names]
        texts["user"] = "".join(f"<{named[name][0]}>" for name in names) + question
        row = {"id": str(index), "messages": [{"role": role, "content": text} for role, text in texts.items()]}
        for kind in ("image", "audio", "video"):
            row[f"{kind}s"] = [items[name][0] for name in names if name.startswith(kind)]
        lines.append(json.dumps(row))
        chats[row["id"]] = chat
    (folder / "chats.jsonl").write_text("\n".join(lines))
    return str(folder / "chats.jsonl"), chats
