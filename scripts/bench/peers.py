"""The peers, each run as a process of its own: python -m scripts.bench.peers trl|reference SOURCE MODEL OUT MAX_LENGTH

Each leaves Arrow files with `input_ids` and `seq_lengths`, and OUT/files.json, which names them.
"""

import json
import sys
from pathlib import Path


def trl(source: Path, model: str, out: Path, max_length: int) -> list[str]:
    """What `SFTTrainer` does to a dataset before its first step, with a model too small to cost anything."""
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    trainer = SFTTrainer(
        transformers.LlamaForCausalLM(config),
        SFTConfig(str(out), packing=True, max_length=max_length, use_cpu=True, report_to="none"),
        train_dataset=datasets.load_dataset("json", data_files=str(source), split="train", cache_dir=str(out)),
        processing_class=tokenizer,
    )
    return [file["filename"] for file in trainer.train_dataset.cache_files]


def reference(source: Path, model: str, out: Path, max_length: int) -> list[str]:
    """The processor on each row. It is spared the labels, the packing, and the writing of pixels or pictures."""
    import pyarrow as pa
    import torchvision  # noqa: F401  Its absence would silently select the slower PIL back end.
    from PIL import Image
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(model)
    samples = []
    for row in map(json.loads, source.read_bytes().splitlines()):
        chat = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]},
            {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]},
        ]
        text, image = processor.apply_chat_template(chat, tokenize=False), Image.open(source.parent / row["image"])
        batch = processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt")
        samples.append(batch["input_ids"][0].int().numpy())
    table = pa.table({"input_ids": samples, "seq_lengths": [[len(ids)] for ids in samples]})
    with pa.ipc.new_stream(str(out / "ids.arrow"), table.schema) as writer:
        writer.write_table(table)
    return [str(out / "ids.arrow")]


if __name__ == "__main__":
    peer, source, model, out, max_length = sys.argv[1:]
    Path(out).mkdir(parents=True)
    files = {"trl": trl, "reference": reference}[peer](Path(source), model, Path(out), int(max_length))
    Path(out, "files.json").write_text(json.dumps(files))
