"""Tokenizes and collates a few chats for every family, so that two environments can be compared.

As a program it is the oldest environment's side: it tokenizes the chats, and collates what the newest one made.
"""

import pickle
import sys
from pathlib import Path

import transformers as tf

import vlmprep
from tests.support.batches import write_chats
from tests.support.cli import read_manifest_json, read_rows, write_jsonl
from tests.support.families import FAMILIES, build_processor, save_text_model

# Each case has a model's folder, the kinds of media in each of its chats, and its --processor-arg.
CASES = {name: (name, [["image", "image"], []], {}) for name in FAMILIES} | {
    "qwen2_audio": ("qwen2_audio", [["audio", "audio"], []], {}),
    "qwen2_5_vl video": ("qwen2_5_vl", [["video", "image"]], {"num_frames": 4}),
    "qwen3_vl video": ("qwen3_vl", [["video", "image", "video"]], {"max_pixels": 5000}),
    "gemma3 crops": ("gemma3", [["image"]], {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
    "idefics3 length": ("idefics3", [["image"]], {"image_seq_len": 9}),
    "internvl one tile": ("internvl", [["image"]], {"crop_to_patches": False}),
    "wrong tokenizer class": ("byte_level_llama", [[]], {}),
}


def write_inputs(folder):
    """Save the models' files and the chats. Only the newest transformers knows every family's config."""
    for name in FAMILIES:
        build_processor(name, folder)
    config = Path(save_text_model(folder / "byte_level_llama", tf.LlamaConfig())) / "tokenizer_config.json"
    config.write_text(config.read_text().replace("GPT2Tokenizer", "LlamaTokenizerFast"))
    for case, (_, shapes, _) in CASES.items():
        (folder / "chats" / case).mkdir(parents=True)
        write_chats(folder / "chats" / case, shapes)
    write_jsonl(folder / "marks.jsonl", [{"question": "यह क्या है?", "answer": "यह बिल्ली है। e\u0301!"}])


def tokenize(folder, side):
    """Return each case's fingerprint, tokens and labels."""
    made = {}
    for case, (name, _, arguments) in CASES.items():
        sources, out = [folder / "chats" / case / "chats.jsonl", folder / "marks.jsonl"], folder / side / case
        vlmprep.tokenize(sources, out=out, model=folder / name, processor_arg=arguments, workers=1, max_rejected=0)
        tokens = [(row["input_ids"], row["labels"]) for row in read_rows(out)]
        made[case] = read_manifest_json(out)["model"]["fingerprint"], tokens
    return made


def collate(folder, side):
    """Return the batch of each dataset that a side made, with a processor that is loaded as a trainer would load it."""
    batches = {}
    for case, (name, _, _) in CASES.items():
        collator = vlmprep.Collator(folder / side / case, tf.AutoProcessor.from_pretrained(folder / name))
        batches[case] = dict(collator(read_rows(folder / side / case)))
    return batches


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "oldest.pickle").write_bytes(pickle.dumps((tokenize(folder, "oldest"), collate(folder, "newest"))))
