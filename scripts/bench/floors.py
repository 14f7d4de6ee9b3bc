"""CPU seconds for a row, for the parts of the job that no tool can leave out, each done with its usual library."""

import io
import json
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow.parquet as pq
from PIL import Image
from transformers import AutoTokenizer


def bare_tokenizer(source: Path, model: str) -> float:
    """`tokenizers` on chats that are rendered already, with no offsets."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [
        tokenizer.apply_chat_template(row["messages"], tools=json.loads(row.get("tools", "[]")) or None, tokenize=False)
        for row in map(json.loads, source.read_bytes().splitlines())
    ]
    return _cpu(lambda: tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)) / len(texts)


def bare_decoding(source: Path, *, draft: bool) -> float:
    """Pillow on bytes in memory: in full, or as the smallest draft that still reads every byte."""
    files = [(source.parent / json.loads(line)["image"]).read_bytes() for line in source.read_bytes().splitlines()]

    def decode() -> None:
        for data in files:
            image = Image.open(io.BytesIO(data))
            if draft:
                image.draft("L", (1, 1))
            image.load()

    return _cpu(decode) / len(files)


def bare_write(dataset: Path) -> float:
    """pyarrow with its defaults, writing one of the dataset's finished tables again."""
    table = pq.read_table(dataset / "train/part-00000.parquet")
    samples = len(table["seq_lengths"].combine_chunks().flatten())
    return _cpu(lambda: pq.write_table(table, dataset.parent / "floor.parquet")) / samples


def _cpu(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start
