"""The inputs and models that vlmprep and a peer both get."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import transformers as tf
import trl
from tokenizers import Tokenizer

from scripts import vocabularies
from scripts.bench import inputs

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEMPLATES = Path(trl.__file__).parent / "chat_templates"


@dataclass(frozen=True)
class Case:
    title: str
    peer: str
    source: Callable[[], Path]
    model: Callable[[], str]
    rows: int
    peer_rows: int  # The reference processor gets the first rows only: all of them would take it most of an hour.
    max_length: int  # Enough for every row.


def cases(data: Path, work: Path, scale: float) -> dict[str, Case]:
    def text(title: str, name: str, read: Callable, rows: int, model: Callable[[], str], max_length: int) -> Case:
        rows = int(rows * scale)
        file = work / f"{name}-{rows}.jsonl"
        chats = read(data / f"llamafactory/{name}_demo.json")
        return Case(
            title, "trl", lambda: inputs.written(file, inputs.grown_chats(chats, rows)), model, rows, rows, max_length
        )

    def english(title: str, build: Callable[[], Tokenizer], template: str, bos: str, eos: str) -> Case:
        model = partial(_text_model, work / build.__name__, build, template, bos_token=bos, eos_token=eos)
        return text(title, "alpaca_en", inputs.alpaca, 100_000, model, 4096)

    def images(title: str, model: Callable[[], str], peer_rows: int, max_length: int) -> Case:
        rows = int(30 * 1014 * scale)
        problems = inputs.grown_problems(data / "mathv/problems.jsonl", work / "pictures", rows)
        file = work / f"mathv-{rows}.jsonl"
        return Case(
            title, "reference", lambda: inputs.written(file, problems), model, rows, int(peer_rows * scale), max_length
        )

    return {
        "english": text("English chats", "alpaca_en", inputs.alpaca, 250_000, lambda: _fetched(SMOLLM), 4096),
        "chinese": text("Chinese chats", "alpaca_zh", inputs.alpaca, 150_000, lambda: _fetched(SMOLLM), 4096),
        "tools": text(
            "Tool-call chats", "glaive_toolcall_en", inputs.tool_calls, 45_000, lambda: _with_tools(work), 16384
        ),
        "sentencepiece": english("English, SentencePiece", vocabularies.mistral, "mistral_v2", "<s>", "</s>"),
        "tekken": english("English, Tekken", vocabularies.tekken, "mistral_v2", "<s>", "</s>"),
        "o200k": english("English, o200k", vocabularies.llama4, "gptoss", "<|startoftext|>", "<|return|>"),
        "smolvlm": images("Images, SmolVLM", lambda: _fetched(SMOLVLM), 1014, 4096),
        "qwen2-vl": images("Images, Qwen2-VL", lambda: _qwen2_vl(work), 3 * 1014, 8192),
    }


def _fetched(model: str) -> str:
    tf.AutoProcessor.from_pretrained(model)
    tf.AutoConfig.from_pretrained(model)
    return model


def _with_tools(work: Path) -> str:
    """SmolLM2's tokenizer with Qwen2.5's template, as its own ignores tools."""
    tokenizer = tf.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.chat_template = (TEMPLATES / "qwen2_5.jinja").read_text()
    tokenizer.save_pretrained(work / "with-tools")
    return str(work / "with-tools")


def _text_model(folder: Path, build: Callable[[], Tokenizer], template: str, **special_tokens: str) -> str:
    """A real vocabulary with a published chat template, unless an earlier run saved it."""
    if not (folder / "tokenizer.json").exists():
        tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=build(), **special_tokens)
        tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
        tokenizer.save_pretrained(folder)
    return str(folder)


def _qwen2_vl(work: Path) -> str:
    """The reference processor class at its default sizes, over SmolLM2's vocabulary."""
    tokenizer = tf.AutoTokenizer.from_pretrained(SMOLLM, chat_template=None)
    tokenizer.add_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"], special_tokens=True)
    tf.Qwen2VLProcessor(
        image_processor=tf.Qwen2VLImageProcessor(),
        video_processor=tf.Qwen2VLVideoProcessor(),
        tokenizer=tokenizer,
        chat_template=(TEMPLATES / "qwen2_5_vl.jinja").read_text(),
    ).save_pretrained(work / "qwen2-vl")
    return str(work / "qwen2-vl")
