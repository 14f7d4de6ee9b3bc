"""Tests decoding tokens, and showing each kind of stored row."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.support.cli import read_manifest_json, read_rows, write_jsonl
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.reports import command, marked
from vlmprep import convert, tokenize
from vlmprep.report.samples import Decoder, Fragment


def with_model(dataset, folder, **changes):
    manifest = read_manifest_json(shutil.copytree(dataset, folder))
    manifest["model"] |= changes
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def test_a_sentencepiece_answer_keeps_its_first_space():
    backend = Tokenizer(models.WordLevel({"<s>": 0, "▁Say": 1, "▁yes": 2}, unk_token="<s>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    decoder = Decoder([], PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>"))
    assert decoder.fragments([1, 2], [-100, 2]) == [Fragment("Say"), Fragment(" yes", supervised=True)]


def test_folding_hides_neither_words_nor_labels():
    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM)
    ids = tokenizer.encode("<image><row_1_col_2>\n<image> or<image><end_of_utterance><image><image>")
    labels = [-100] * (len(ids) - 3) + [ids[-3], -100, ids[-1]]
    assert Decoder([ids[0]], tokenizer).fragments(ids, labels) == [
        Fragment("<image> x 2, and 2 tokens between them", "media"),
        Fragment(" or"),
        Fragment("<image> x 1", "media"),
        Fragment("<end_of_utterance>", "control", supervised=True),
        Fragment("<image> x 1", "media"),
        Fragment("<image>", "control", supervised=True),
    ]


def test_without_the_model_ids_stand_in_until_a_copy_is_named(many_files, tmp_path):
    dataset = with_model(many_files, tmp_path / "copy", name=str(tmp_path / "moved"))
    result = command("inspect", dataset, "--row", 0)
    assert "out of reach" in result.stderr
    assert marked(result.stdout).split() == [str(label) for label in read_rows(dataset)[0]["labels"] if label != -100]
    result = command("inspect", dataset, "--row", 0, "-m", SMOLLM)
    assert (marked(result.stdout), result.stderr) == ("number 0<|im_end|>", "")


def test_another_tokenizer_is_warned_of(many_files):
    assert "not the one that this dataset" in command("inspect", many_files, "--row", 0, "-m", SMOLVLM).stderr


@pytest.mark.parametrize(
    ("row", "titles", "learned"),
    [
        ({"prompt": "Hi", "chosen": "Hello", "rejected": "Go"}, ["chosen", "rejected"], "Hello<|im_end|>Go<|im_end|>"),
        ({"prompt": "Hi", "completion": "Go", "label": False}, ["undesirable"], "Go<|im_end|>"),
        ({"text": "One two\nthree"}, [], " two\nthree<|im_end|>"),
    ],
)
def test_pairs_judged_answers_and_plain_text_are_shown(tmp_path, row, titles, learned):
    tokenize(write_jsonl(tmp_path / "row.jsonl", [row]), tmp_path / "out", model=SMOLLM, workers=1)
    output = command("inspect", tmp_path / "out", "--row", 0).stdout
    assert [line.strip() for line in output.splitlines() if line.startswith(" " * 9)] == titles
    assert marked(output) == learned


def test_a_chat_shows_reasoning_calls_and_turns_that_are_off(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "", "reasoning_content": "Use the tool.", "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "Two.", "weight": 0},
    ]
    convert(write_jsonl(tmp_path / "chat.jsonl", [{"messages": messages}]), tmp_path / "out", workers=1)
    lines = [line[9:] for line in command("inspect", tmp_path / "out", "--row", 0).stdout.splitlines()[3:]]
    assert lines == [
        *("user", "Add.", "assistant, reasoning", "Use the tool.", "assistant, calling add", '{"a": 1}'),
        *("tool", "2", "assistant (weight 0)", "Two."),
    ]


@pytest.mark.parametrize("target", ["verl-rl", "verl-sft", "trl"])
def test_a_trainers_parquet_is_shown_by_column(tmp_path, target):
    convert("demo", tmp_path / "out", target=target, limit=2, workers=1)
    output = command("inspect", tmp_path / "out", "--row", 1).stdout
    assert "         user\n" in output and "Answer:" in output and ".png (" in output
