"""The kernel beside the fastest tokenizer libraries, on one thread: python -m scripts.bench.tokenizing [VOCABULARY...]

First `pip install fastokens gigatoken tokie`; one that is absent is left out. Each library is asked for ids alone,
while the kernel also makes labels from character spans.

vlmprep has its own tokenizer because labels need each token's offsets. `fastokens` and `gigatoken` are faster on some
texts, but give no offsets and cannot load every vocabulary. `tokie` gives them, but is mostly slower, and gives other
ids for 1 to 2% of texts on Tekken and Llama 4. `tiktoken` takes three to six times as long, and has no SentencePiece.
"""

import argparse
import json
import os
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from scripts import vocabularies
from scripts.bench import inputs
from scripts.bench.cases import SMOLLM
from scripts.bench.process import table
from vlmprep.encoding.tokens.kernel import load_kernel, steps_of

VOCABULARIES = {
    "smollm": lambda: AutoTokenizer.from_pretrained(SMOLLM).backend_tokenizer,
    "mistral": vocabularies.mistral,
    "tekken": vocabularies.tekken,
    "llama4": vocabularies.llama4,
}
WORKS = {
    "alpaca_en": (inputs.alpaca, 10_000),
    "alpaca_zh": (inputs.alpaca, 10_000),
    "glaive_toolcall_en": (inputs.tool_calls, 3_000),
}
_BATCH = 256
_CHECKED = 500  # Of each work's rows, and as many made-up texts.
_AWKWARD = [*"aAsS'/  \n\n\r\t\x85\xa0.<19²ſǅ中é\u0301😀", "'LL", "    ", "HTTPServer"]

# A library's call for a batch of texts, and what makes each text's ids of its result. Only the first is timed.
Calls = tuple[Callable[[list[str]], Any], Callable[[Any], Sequence[Any]]]


def _ids(encodings: list[Any]) -> list[list[int]]:
    return [encoding.ids for encoding in encodings]


def kernel(reference: Tokenizer, file: Path) -> Calls:
    encode_many = load_kernel(reference).encode_many
    return (
        lambda texts: encode_many([[text] for text in texts], [[(0, len(t) // 4, 0, len(t))] for t in texts]),
        lambda result: np.split(result[0], result[2][:-1]),
    )


def tokenizers(reference: Tokenizer, file: Path) -> Calls:
    loaded = Tokenizer.from_file(str(file))
    return lambda texts: loaded.encode_batch_fast(texts, add_special_tokens=False), _ids


def fastokens(reference: Tokenizer, file: Path) -> Calls:
    from fastokens import Tokenizer as Fastokens

    encode = Fastokens.from_file(str(file)).encode
    return lambda texts: list(map(encode, texts)), _ids


def gigatoken(reference: Tokenizer, file: Path) -> Calls:
    from gigatoken import Tokenizer as Gigatoken

    encode = Gigatoken.from_json(file.read_bytes()).encode
    return lambda texts: list(map(encode, texts)), list


def tokie(reference: Tokenizer, file: Path) -> Calls:
    from tokie import Tokenizer as Tokie

    encode = Tokie.from_json(str(file)).encode
    return lambda texts: [encode(text, add_special_tokens=False) for text in texts], _ids


def tiktoken(reference: Tokenizer, file: Path) -> Calls:
    from tiktoken import Encoding

    pattern = steps_of(reference.pre_tokenizer)[0]["pattern"]["Regex"]
    as_bytes = {ord(character): byte for byte, character in bytes_to_unicode().items()}
    ranks = {token.translate(as_bytes).encode("latin-1"): rank for token, rank in reference.get_vocab(False).items()}
    encode = Encoding("bench", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}).encode_ordinary
    return lambda texts: list(map(encode, texts)), list


def as_text(chat: dict[str, Any]) -> str:
    turns = (f"{turn['role']}\n{turn['content'] or json.dumps(turn.get('tool_calls'))}\n" for turn in chat["messages"])
    return chat.get("tools", "") + "".join(turns)


def measure(name: str, works: list[list[str]], file: Path) -> list[list[str]]:
    """Return a line of the table for each library on one vocabulary."""
    reference, chance = VOCABULARIES[name](), Random(0)
    reference.save(str(file), pretty=False)
    checked = [text for texts in works for text in texts[:_CHECKED]]
    checked += ["".join(chance.choices(_AWKWARD, k=12)) for _ in range(_CHECKED)]
    expected = _ids(reference.encode_batch_fast(checked, add_special_tokens=False))
    lines = []
    for library in (kernel, tokenizers, fastokens, gigatoken, tokie, tiktoken):
        if library is not kernel and not find_spec(library.__name__):
            continue
        start = time.process_time()
        try:
            encode, ids_of = library(reference, file)
        except (KeyError, RuntimeError, ValueError):
            lines.append([name, library.__name__, "cannot load it", *[""] * (len(works) + 1)])
            continue
        cells = [f"{time.process_time() - start:.2f} s"]
        for texts in works:
            start = time.process_time()
            for at in range(0, len(texts), _BATCH):
                encode(texts[at : at + _BATCH])
            cells.append(f"{1e6 * (time.process_time() - start) / len(texts):.0f}")
        wrong = sum(list(found) != ids for found, ids in zip(ids_of(encode(checked)), expected, strict=True))
        lines.append([name, library.__name__, *cells, f"{wrong} of {len(checked):,}"])
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="VOCABULARY", help=", ".join(VOCABULARIES))
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds llamafactory/")
    parser.add_argument("--scale", type=float, default=1, help="of the inputs' sizes")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(VOCABULARIES):
        parser.error(f"no such vocabulary: {', '.join(unknown)}")
    os.environ.update(TOKENIZERS_PARALLELISM="false", RAYON_NUM_THREADS="1")
    works = []
    for name, (read, rows) in WORKS.items():
        chats = read(arguments.data / f"llamafactory/{name}_demo.json")
        works.append(list(map(as_text, inputs.grown_chats(chats, int(rows * arguments.scale)))))
    with TemporaryDirectory() as folder:
        file = Path(folder, "tokenizer.json")
        lines = [line for name in arguments.names or VOCABULARIES for line in measure(name, works, file)]
    print(table("vocabulary|library|loading|English, µs a row|Chinese|tool calls|texts with other ids", lines))


if __name__ == "__main__":
    main()
