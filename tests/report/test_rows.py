import json
import shutil

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.support.cli import read_rows, write_jsonl
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.reference import supervised
from tests.support.reports import HOSTILE, command, manifest_of, marked, sums
from vlmprep import convert, tokenize
from vlmprep.errors import UsageError, VlmprepError
from vlmprep.report.samples.decoding import Decoder
from vlmprep.report.samples.views import Block, Piece, View
from vlmprep.report.screen import Screen
from vlmprep.report.transcript import transcript


def with_model(dataset, folder, **changes):
    manifest = manifest_of(shutil.copytree(dataset, folder))
    manifest["model"] |= changes
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def test_a_pack_shows_each_sample_with_its_labels_marked_and_its_image_folded(mixed):
    number, row = next(
        (n, row) for n, row in enumerate(read_rows(mixed)) if row["images"] and HOSTILE not in row["ids"]
    )
    output = command("inspect", mixed, "--row", number).stdout
    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM)
    assert marked(output) == "".join(supervised(tokenizer, row["input_ids"], row["labels"]))
    assert all(f"id {id} from {source}" in output for id, source in zip(row["ids"], row["sources"], strict=True))
    assert len(row["images"]) == 1 and row["images"][0]["path"] in output
    assert f"<image> x {row['input_ids'].count(49190):,}, and" in marked(output, "media")
    assert output.count("<image>") == 1


def test_the_json_of_a_row_holds_its_text_unchanged(mixed):
    split, number = next(
        (split, number)
        for split in ("train", "validation")
        for number, row in enumerate(read_rows(mixed, split))
        if HOSTILE in row["ids"]
    )
    shown = json.loads(command("inspect", mixed, "--row", number, "--split", split, "--json").stdout)
    [[block]] = [sample["blocks"] for sample in shown["samples"] if sample["id"] == HOSTILE]
    assert [piece["text"] for piece in block["pieces"] if piece["supervised"]] == [" " + HOSTILE, "<end_of_utterance>"]


TEXTS = st.lists(st.sampled_from([*HOSTILE.split(" "), " ", "\n", "\t", "\x85", "宽", "x" * 50]), max_size=12).map(
    "".join
)


@given(st.lists(st.tuples(TEXTS, TEXTS), max_size=3), TEXTS, st.none() | st.integers(30, 90), st.booleans())
def test_no_text_can_forge_the_margin_or_reach_the_terminal(turns, name, width, unicode):
    """Masked text is in lower case here, and all supervised text is Z."""
    pieces = [piece for text, other in turns for piece in (Piece(text), Piece("Z" * len(other), supervised=True))]
    view = View(name, name, [Block(name, pieces)], [], tokens=1)
    screen = Screen(width, encoding="utf-8" if unicode else "ascii")
    output = "\n".join(transcript(view, "sample", screen))
    assert marked(output) == "Z" * sum(len(other) for _, other in turns)
    for line in output.split("\n"):
        assert line.isprintable() and line[:6].strip() in ("", "sample", "masked", "LEARN")
        assert (unicode or line.isascii()) and (width is None or cell_len(line) < width)


def test_wrapping_loses_no_character():
    text = "two  spaces, 宽字符" * 9 + "x" * 70 + " end \n\n last "
    view = View("0", "s", [Block("", [Piece(text, supervised=True)])], [], tokens=1)
    assert marked("\n".join(transcript(view, "sample", Screen(40)))) == text


def test_a_sentencepiece_answer_keeps_its_first_space():
    backend = Tokenizer(models.WordLevel({"<s>": 0, "▁Say": 1, "▁yes": 2}, unk_token="<s>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    decoder = Decoder([], PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>"))
    assert decoder.pieces([1, 2], [-100, 2]) == [Piece("Say"), Piece(" yes", supervised=True)]


def test_folding_hides_neither_words_nor_labels():
    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM)
    ids = tokenizer.encode("<image><row_1_col_2>\n<image> or<image><end_of_utterance><image><image>")
    labels = [-100] * (len(ids) - 3) + [ids[-3], -100, ids[-1]]
    assert Decoder([ids[0]], tokenizer).pieces(ids, labels) == [
        Piece("<image> x 2, and 2 tokens between them", "media"),
        Piece(" or"),
        Piece("<image> x 1", "media"),
        Piece("<end_of_utterance>", "control", supervised=True),
        Piece("<image> x 1", "media"),
        Piece("<image>", "control", supervised=True),
    ]


def test_a_row_is_found_in_any_file_and_only_that_file_is_opened(many_files, tmp_path):
    opened = []
    (tmp_path / "store.yaml").write_text("storage_options: {watched: {region: north}}")

    class Watched(LocalFileSystem):
        protocol = "watched"

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("watched://")

        def _open(self, path, *arguments, **options):
            assert self.storage_options["region"] == "north"
            opened.append(path.rpartition("/")[2])
            return super()._open(path, *arguments, **options)

    fsspec.register_implementation("watched", Watched, clobber=True)
    files = manifest_of(many_files)["splits"]["train"]["files"]
    for row, file in ((files[0]["rows"] - 1, 0), (files[0]["rows"], 1), (1999, len(files) - 1)):
        opened.clear()
        output = command("inspect", f"watched://{many_files}", "--row", row, "-c", tmp_path / "store.yaml").stdout
        assert marked(output) == f"It is {2 * row}.<|im_end|>"
        assert opened == ["manifest.json", f"part-{file:05}.parquet"]


def test_a_row_is_found_in_a_later_row_group(tmp_path):
    convert(write_jsonl(tmp_path / "sums.jsonl", sums(8200)), tmp_path / "out", workers=1)
    for row in (8191, 8192):
        assert f"What is {row} + {row}?" in command("inspect", tmp_path / "out", "--row", row).stdout


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:60] + bytes(40) + data[100:]])
def test_a_damaged_file_is_named(many_files, tmp_path, damage):
    file = shutil.copytree(many_files, tmp_path / "copy") / "train" / "part-00000.parquet"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(VlmprepError, match=r"part-00000\.parquet"):
        command("inspect", tmp_path / "copy", "--row", 0)


def test_without_the_model_ids_stand_in_until_a_copy_is_named(many_files, tmp_path):
    dataset = with_model(many_files, tmp_path / "copy", name=str(tmp_path / "moved"))
    result = command("inspect", dataset, "--row", 0)
    assert "out of reach" in result.stderr
    assert marked(result.stdout).split() == [str(label) for label in read_rows(dataset)[0]["labels"] if label != -100]
    result = command("inspect", dataset, "--row", 0, "-m", SMOLLM)
    assert (marked(result.stdout), result.stderr) == ("It is 0.<|im_end|>", "")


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


def test_a_layout_that_is_not_parquet_still_has_its_overview_and_page(tmp_path):
    convert(write_jsonl(tmp_path / "sums.jsonl", sums(3)), tmp_path / "out", target="webdataset", workers=1)
    assert "in the webdataset layout" in command("inspect", tmp_path / "out").stdout
    assert "not parquet" in command("inspect", tmp_path / "out", "--html", tmp_path / "page.html").stderr
    assert "of 3 rows read" in (tmp_path / "page.html").read_text()
    with pytest.raises(UsageError, match="not parquet"):
        command("inspect", tmp_path / "out", "--row", 0)
