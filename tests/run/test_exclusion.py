"""`--exclude`: which training rows go, which stay, and what is said of them."""

import json
import random
import re
from pathlib import Path

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

import vlmprep
from tests.support.cli import read_rejected, read_rows, write_jsonl
from tests.support.clips import write_video
from tests.support.models import SMOLLM
from tests.support.rows import noise_image, questions
from tests.support.runs import checksums
from vlmprep.dataset.verify import verify
from vlmprep.run.exclusion.questions import QuestionIndex
from vlmprep.sources import demo
from vlmprep.storage import Location

TRAIN = "A train leaves the station at noon and travels north at sixty miles an hour. How far has it gone by three?"
CHINESE = "小明有三个苹果，小红又给了他五个苹果，他现在一共有多少个苹果？"
ADVICE = "Read the following question with care, think step by step, and end your reply with the final answer. "


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def excluded(training, benchmark, **options):
    """The positions of the training rows that go. One row that matches nothing is added."""
    write_jsonl("a.jsonl", [{"answer": "Ours."} | row for row in [*training, {"question": "Is this one kept?"}]])
    write_jsonl("bench.jsonl", benchmark)
    manifest = vlmprep.convert("a.jsonl", "out", exclude="bench.jsonl", workers=1, **options)
    lines = read_rejected("out")
    assert [line["reason"] for line in lines] == ["excluded"] * manifest["counts"]["duplicates"]
    return [line["row"] - 1 for line in lines], manifest


def save_copy(image, path, scale=0.6, resample=Image.Resampling.BICUBIC, quality=75):
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    image.convert("RGB").resize(size, resample).save(path, "JPEG", quality=quality)
    return str(path)


def triangle(label):
    image = Image.new("RGB", (480, 360), "white")
    draw = ImageDraw.Draw(image)
    draw.polygon([(40, 300), (440, 300), (200, 40)], outline="black", width=2)
    draw.text((90, 260), label, fill="black", font=ImageFont.load_default(18))
    return image


@pytest.mark.parametrize(
    ("question", "training", "goes"),
    [
        ("Who wrote Hamlet?", "  who WROTE  the “Hamlet”", True),
        ("Who wrote Hamlet?", "Ｗｈｏ wrote Hamlet", True),
        ("Who wrote Hamlet?", "Who wrote Macbeth?", False),
        ("What is 1.5 + 2?", "What is 1.5+2", True),
        ("What is 1.5 + 2?", "What is 15 + 2?", False),
        ("What is 5 + 2?", "What is -5 + 2?", False),
        ("What is 5 + 2?", "What is 5 * 2?", False),
        (TRAIN, f"{ADVICE}{TRAIN} Be brief.", True),
        (TRAIN, TRAIN.replace("three", "four"), True),
        (f"{TRAIN} {ADVICE * 2} Choose one of these four distances, in miles, and give its letter.", TRAIN, True),
        (TRAIN, "A train leaves the station at noon and travels north to Leeds, where the driver has lunch.", False),
        ("Who wrote Hamlet?", "Be brief.\nWho wrote Hamlet?", True),
        ("Write a poem.", "Write a poem.\nIt is about cats.", False),
        ("Who wrote Hamlet?\nA. Bacon\nB. Marlowe", "Who wrote Hamlet?", True),
        ("Who wrote Hamlet?\nA. Bacon\nB. Marlowe", "Who wrote Hamlet?\n(A) Marlowe\n(B) Bacon\nPick one.", True),
        ("Which is true?\nA. Ice is hot.\nB. Fire is hot.", "Which is true?\nA. One is two.\nB. Two is two.", False),
        (f"{TRAIN}\nA. {ADVICE}\nB. {CHINESE}", f"{ADVICE[:40]} Question: {TRAIN}", True),
        (CHINESE, f"请回答：{CHINESE}", True),
        (CHINESE, "小明有三个苹果，他吃了一个，还剩几个？", False),
    ],
)
def test_a_question_matches_once_normalized_or_by_long_runs_of_words(question, training, goes):
    assert excluded([{"question": training}], [{"question": question}])[0] == [0] * goes


def test_a_question_on_a_passage_is_found_with_the_passage_before_it():
    benchmark = [{"question": f"Who is {n}?", "context": TRAIN} for n in range(6)]
    assert excluded([{"question": f"{TRAIN}\nWho is {n}?"} for n in (5, 6)], benchmark)[0] == [0]


def test_on_the_same_image_each_side_may_add_words_of_its_own():
    noise_image(40, 40).save("a.png")
    asked = ["Question What is it? Answer in one word.", "What is it?\nA. Dog\nGive a letter.", "Find x. Be brief."]
    asked += ["What is it for?\nA. Cat\nB. Dog", "Find y.\nA. Cat\nB. Dog"]
    benchmark = [{"question": text, "image": "a.png", "choices": ["Cat", "Dog"]} for text in ("What is it?", "Find x.")]
    assert excluded([{"question": text, "image": "a.png"} for text in asked], benchmark)[0] == [0, 1, 2]


def test_a_benchmark_that_is_read_as_captions_is_a_warning_and_its_texts_are_compared():
    noise_image(40, 40).save("a.png")
    training = [{"question": text, "image": "a.png"} for text in ("What is it?", "Where is it?")]
    gone, manifest = excluded(training, [{"text": "What is it?\nAnswer in one word.", "image": "a.png"}])
    assert gone == [0] and "has no column of questions" in manifest["warnings"][0]


def test_the_flag_adds_to_the_config_files_benchmarks():
    write_jsonl("other.jsonl", questions(1))
    Path("c.yaml").write_text("exclude: other.jsonl")
    assert excluded(questions(3), questions(3)[2:], config="c.yaml")[0] == [0, 2]


def test_an_instruction_that_all_questions_share_is_no_match():
    benchmark = [{"question": f"{ADVICE}What is {n} squared?"} for n in range(6)]
    training = [{"question": f"{ADVICE}What is {n} squared?"} for n in (5, 6)]
    assert excluded(training, benchmark)[0] == [0]


@given(st.lists(st.lists(st.sampled_from("bcd"), max_size=14), min_size=1, max_size=4), st.data())
def test_the_index_finds_what_plain_sets_of_words_find(benchmark, data):
    pieces = st.one_of(st.sampled_from(benchmark), st.lists(st.sampled_from("bcd"), max_size=9))
    texts = [one + other for one, other in data.draw(st.lists(st.tuples(pieces, pieces), max_size=5))]

    def is_match(text, question):
        own, other = ({tuple(words[n : n + 8]) for n in range(len(words) - 7)} for words in (text, question))
        shared = len(own & other)
        return text == question or 2 * shared >= len(other) > 0 or shared >= max(5, 0.8 * (len(text) - 7))

    index = QuestionIndex([", ".join(words) for words in benchmark], [False] * len(benchmark))
    expected = {
        (at, number)
        for at, text in enumerate(texts)
        for number, question in zip(index.numbers, benchmark, strict=True)
        if is_match(text, question)
    }
    assert set(index.matches([" ".join(words).upper() for words in texts])) == expected


def test_a_row_with_an_image_goes_only_if_that_is_a_copy_too():
    for label in ("35°", "36°"):
        triangle(label).save(f"{label}.png")
    training = [
        {"question": "Find x.", "image": "35°.png"},
        {"question": "Find x.\nAnswer with a number.", "image": "35°.png"},
        {"question": "Find x."},
        {"question": "Find x.", "image": "36°.png"},
        {"question": "Find x + y.", "image": "35°.png"},
    ]
    gone, manifest = excluded(training, [{"question": "find x", "image": save_copy(triangle("35°"), "copy.jpg", 0.8)}])
    assert gone == [0, 1, 2]
    assert [manifest["notes"][text] for text, code in manifest["note_codes"].items() if code == "benchmark_image"] == [
        1
    ]
    assert read_rejected("out")[0]["message"] == "it has the question and image of bench.jsonl row 1 (id 0)"


@pytest.mark.parametrize("options", [{}, {"resize": 32}])
def test_a_turned_photo_matches_its_upright_copy_and_another_colour_does_not(options):
    photo, exif = noise_image(300, 200), Image.Exif()
    exif[0x0112] = 6
    photo.rotate(90, expand=True).save("turned.jpg", exif=exif)
    for name, colour in (("red.png", (200, 0, 0)), ("green.png", (0, 102, 0))):  # They are equally bright.
        Image.new("RGB", (40, 40), colour).save(name)
    training = [{"question": "What is this?", "image": name} for name in ("turned.jpg", "green.png", "red.png")]
    benchmark = [{"question": "What is this?", "image": name} for name in (save_copy(photo, "b.jpg"), "red.png")]
    assert excluded(training, benchmark, **options)[0] == [0, 2]


def test_grounding_questions_on_one_image_differ_by_their_phrases():
    noise_image(40, 40).save("a.png")

    def ask(phrase):
        objects = {"ref": [phrase], "bbox": [[1, 1, 9, 9]]}
        return {"question": "Find the <ref-object>.", "answer": "<bbox>", "image": "a.png", "objects": objects}

    assert excluded([ask("cat"), ask("dog")], [ask("dog")])[0] == [1]


def test_excluding_most_rows_is_a_warning():
    assert "leaves out 30 of the 31 rows" in excluded(questions(30), questions(30))[1]["warnings"][0]


def test_a_generic_question_on_another_video_stays():
    write_video("a.mp4", 4)
    write_video("b.mp4", 5)
    training = [{"question": "Describe this video.", "video": name} for name in ("a.mp4", "b.mp4")]
    training.append(training[1] | {"video_start": 0, "video_end": 0.2})
    assert excluded(training, [{"caption": "Noise.", "video": "b.mp4"}])[0] == [1, 2]


def test_a_short_question_of_a_benchmark_without_images_is_a_warning():
    noise_image(20, 20).save("a.png")
    gone, manifest = excluded([{"question": "Find x.", "image": "a.png"}], [{"question": "Find x.", "pic_no": 3}])
    assert gone == [0] and "excluded by a short question alone" in manifest["warnings"][0]


def test_later_turns_and_plain_text_are_searched_but_held_out_rows_stay():
    def chat(*asked):
        turns = [[{"role": "user", "content": text}, {"role": "assistant", "content": "So."}] for text in asked]
        return {"messages": [turn for pair in turns for turn in pair]}

    write_jsonl("train.jsonl", [chat("Hello.", TRAIN), chat("Hello.", "Why?")])
    write_jsonl("test.jsonl", [chat(TRAIN, "Why?")])
    write_jsonl("book.jsonl", [{"text": f"Chapter one. {TRAIN} The end."}])
    manifest = vlmprep.convert(["train.jsonl", "test.jsonl", "book.jsonl"], "out", exclude="test.jsonl", workers=1)
    assert [(line["source"], line["row"]) for line in read_rejected("out")] == [("train.jsonl", 1), ("book.jsonl", 1)]
    assert manifest["counts"] == {"read": 4, "written": 2, "rejected": 0, "duplicates": 2, "excluded": 2}


def test_benchmarks_have_their_own_settings_and_may_be_datasets():
    write_jsonl("a.jsonl", questions(9))
    write_jsonl("odd.jsonl", [{"ask": f"What is {n}?", "gold": n, "hard": n > 1} for n in range(4)])
    benchmarks = [
        {"path": "odd.jsonl", "column": {"prompt": "ask"}, "where": "hard"},
        Dataset.from_list([{"question": "What is 9?", "choices": ["x", "y"], "answer": 1}, {"question": "What is 4?"}]),
    ]
    vlmprep.convert("a.jsonl", "out", exclude=benchmarks, limit=8, workers=1)
    assert [row["id"] for row in read_rows("out")] == list("01567")
    with pytest.raises(vlmprep.VlmprepError, match=r"(?s)--exclude: odd.jsonl.*column: \{prompt: NAME\}"):
        vlmprep.convert("a.jsonl", "other", exclude="odd.jsonl", workers=1)


def test_a_benchmark_whose_images_are_missing_ends_the_run():
    with pytest.raises(vlmprep.VlmprepError, match=r"1 of the 1 rows of --exclude bench.jsonl .* row 1: image"):
        excluded(questions(2), [{"question": "What is 1?", "image": "gone.png"}])


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_changed_image_of_the_benchmark_is_noticed(is_resumed):
    for number in range(2):
        noise_image(40, 40, number).save(f"{number}.png")
    write_jsonl("a.jsonl", [{"question": "What?", "answer": "It.", "image": f"{n}.png"} for n in range(3)])
    write_jsonl("bench.jsonl", [{"question": "What?", "image": "b.jpg"}])
    save_copy(noise_image(40, 40, 0), "b.jpg", quality=95)
    if is_resumed:
        with pytest.raises(vlmprep.VlmprepError, match="--max-rejected"):
            vlmprep.convert("a.jsonl", "out", exclude="bench.jsonl", workers=1)
    else:
        vlmprep.convert("a.jsonl", "out", exclude="bench.jsonl", max_rejected=1, workers=1)
    save_copy(noise_image(40, 40, 1), "b.jpg", quality=95)
    vlmprep.convert("a.jsonl", "out", exclude="bench.jsonl", max_rejected=1, workers=1)
    assert [row["id"] for row in read_rows("out")] == ["0"]


@settings(max_examples=15)
@given(st.lists(st.integers(0, 12), max_size=30), st.sets(st.integers(2, 12), min_size=1), st.booleans())
def test_each_row_is_written_or_listed_exactly_once(tmp_path_factory, numbers, tested, dedups):
    folder, pool = tmp_path_factory.mktemp("rows"), [*questions(12), {"question": "<image>", "answer": "None."}]
    write_jsonl(folder / "a.jsonl", [pool[number] for number in (0, 1, *numbers)])
    write_jsonl(folder / "bench.jsonl", [{"question": f"what is {number}"} for number in tested])
    options = {"dedup": "exact" if dedups else "off", "val_size": 1, "max_rejected": 1, "workers": 1}
    counts = vlmprep.convert(folder / "a.jsonl", folder / "out", exclude=folder / "bench.jsonl", **options)["counts"]
    written = [int(row["id"]) for split in ("train", "validation") for row in read_rows(folder / "out", split)]
    listed = read_rejected(folder / "out")
    assert sorted(written + [line["row"] - 1 for line in listed]) == list(range(counts["read"]))
    assert counts["read"] == len(numbers) + 2 == counts["written"] + counts["rejected"] + counts["duplicates"]
    gone = [at for at, number in enumerate(numbers, 2) if number in tested - {12}]
    assert [line["row"] - 1 for line in listed if line["reason"] == "excluded"] == gone
    assert verify(Location(folder / "out")) == []


@pytest.mark.slow
def test_workers_and_the_dry_run_agree_with_one_process():
    for number in range(3):
        write_jsonl(f"a{number}.jsonl", questions(60)[number::3])
    write_jsonl("bench.jsonl", questions(60)[::5])
    options = {"model": SMOLLM, "exclude": "bench.jsonl", "val_size": 5, "total_tokens": 5000, "min_shards": 2}
    options |= {"max_length": 256, "packs_multiple_of": 4}
    for workers in (1, 2):
        assert vlmprep.prepare("a*.jsonl", f"out{workers}", workers=workers, **options)["counts"]["excluded"] == 12
    assert checksums("out1") == checksums("out2")
    assert vlmprep.prepare("a*.jsonl", dry_run=True, **options)["counts"]["excluded"] == 12


@pytest.mark.slow
def test_a_tenth_of_mathv_is_found_in_resized_copies_and_no_other_row(real_data):
    rows = [json.loads(line) for line in (real_data / "mathv/problems.jsonl").read_text().splitlines()]
    chance = random.Random(0)
    benchmark = []
    for row in rows[::10]:
        how = chance.uniform(0.4, 1.2), chance.choice([Image.BICUBIC, Image.BILINEAR, Image.LANCZOS])
        copy = save_copy(
            Image.open(real_data / "mathv" / row["image"]), f"{row['id']}.jpg", *how, chance.randint(50, 95)
        )
        benchmark.append(row | {"image": copy, "answer": "Another.", "solution": None})
    vlmprep.convert(real_data / "mathv/problems.jsonl", "out", exclude=write_jsonl("b.jsonl", benchmark), workers=1)
    gone = {line["id"]: re.search(r"\(id (.*)\)", line["message"])[1] for line in read_rejected("out")}
    found = [id for id, matched in gone.items() if id == matched]
    print(len(found), len(benchmark), len(gone))
    assert len(found) >= 0.97 * len(benchmark)
    assert len(gone) - len(found) <= 0.003 * (len(rows) - len(benchmark))


@pytest.mark.slow
def test_none_of_the_demos_look_alike_diagrams_is_lost():
    """Every row gets the same question, so that the diagrams alone must tell them apart."""
    rows = []
    for row in demo.rows(0, demo.ROWS):
        with open(f"{row['id']}.png", "wb") as file:
            file.write(row["image"]["bytes"])
        rows.append({"question": "Find x.", "image": file.name})
    copies = [row | {"image": save_copy(Image.open(row["image"]), f"{row['image']}.jpg")} for row in rows[::3]]
    assert excluded(rows, copies)[0] == list(range(0, demo.ROWS, 3))
