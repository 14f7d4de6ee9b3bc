"""Tokenizers with real vocabularies, for the tests and the benchmarks.

Most of these models are gated on the Hub, but their makers ship the vocabularies in `mistral-common` and
`llama-models`. Each function reads one from the installed package, and gives it the steps of its `tokenizer.json`.
"""

import json
from base64 import b64decode
from importlib.resources import files

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers.convert_slow_tokenizer import bytes_to_unicode, import_protobuf
from transformers.tokenization_utils_base import generate_merges

_CONTROL = 3  # The type of SentencePiece's special tokens.


def mistral() -> Tokenizer:
    """Return Mistral 7B v0.3's tokenizer, which is SentencePiece-style BPE as Llama 2's is."""
    model = import_protobuf().ModelProto.FromString(
        (files("mistral_common") / "data/mistral_instruct_tokenizer_240323.model.v3").read_bytes()
    )
    vocabulary = {piece.piece: number for number, piece in enumerate(model.pieces)}
    merges = generate_merges(vocabulary, {piece.piece: piece.score for piece in model.pieces})
    tokenizer = Tokenizer(BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens([piece.piece for piece in model.pieces if piece.type == _CONTROL])
    return tokenizer


def gemma_style() -> Tokenizer:
    """Return Gemma's steps over Mistral's vocabulary, as no package of Google's holds Gemma's own."""
    tokenizer = mistral()
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    return tokenizer


def tekken() -> Tokenizer:
    """Return the tokenizer of Mistral NeMo and later. Its special tokens come last, where the model has them first."""
    description = json.loads((files("mistral_common") / "data/tekken_240911.json").read_bytes())
    config = description["config"]
    used = description["vocab"][: config["default_vocab_size"] - config["default_num_special_tokens"]]
    tokenizer = _byte_level([token["token_bytes"] for token in used], config["pattern"])
    tokenizer.add_special_tokens(["<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"])
    return tokenizer


def llama4() -> Tokenizer:
    """Return Llama 4's tokenizer, which has 200,000 tokens and the o200k pattern, with gpt-oss's special tokens."""
    from llama_models.llama4.tokenizer import Tokenizer as Llama4

    lines = (files("llama_models") / "llama4/tokenizer.model").read_text().splitlines()
    tokenizer = _byte_level([line.split()[0] for line in lines], Llama4.O200K_PATTERN)
    names = ("startoftext", "return", "start", "end", "message", "channel", "constrain", "call")
    tokenizer.add_special_tokens([f"<|{name}|>" for name in names])
    return tokenizer


def _byte_level(ranked: list[str], pattern: str) -> Tokenizer:
    """Return the tokenizer of a tiktoken vocabulary, whose tokens are in base64 and in the order of their ranks."""
    spelling = bytes_to_unicode()
    vocabulary = {b64decode(token).decode("latin-1").translate(spelling): rank for rank, token in enumerate(ranked)}
    tokenizer = Tokenizer(BPE(vocabulary, generate_merges(vocabulary), ignore_merges=True))
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
