"""What is written and what is refused. verl's own loaders read these layouts in tests/trainers."""

import pytest

from tests.support.cli import read_rows, vlmprep
from tests.support.clips import sound_file, tone, write_video
from tests.support.rows import noise_image
from tests.support.targets import build, image, refusal, talk, tool_talk

BOTH = ["verl-rl", "verl-sft"]
LITERAL = [{"type": "text", "text": "What is SVG's <image>?"}]


def turns(row, column):
    return [(turn["role"], turn["content"]) for turn in row[column]]


def test_the_last_answer_leaves_the_prompt_and_becomes_the_ground_truth(tmp_path):
    last = {"content": "4", "reasoning_content": "2 + 2"}
    rows = [talk("Hi", "Hello", "Count.<image>", last, images=[image()], system="Be brief."), talk("1?", "1")]
    first, second = read_rows(
        build(tmp_path, rows, "verl-rl", data_source="sums", ability="math", instruction="Box it.")
    )
    assert turns(first, "prompt") == [
        ("system", "Be brief."),
        ("user", "Hi"),
        ("assistant", "Hello"),
        ("user", "Count.<image> Box it."),
    ]
    assert (first["data_source"], first["ability"]) == ("sums", "math")
    assert first["reward_model"] == {"style": "rule", "ground_truth": "4"}
    assert first["extra_info"] == {
        "split": "train",
        "index": 0,
        "answer": "<think>\n2 + 2\n</think>\n\n4",
        "question": "Count.<image>",
    }
    assert (len(first["images"]), second["images"]) == (1, [])


def test_indexes_count_each_split_across_its_files(tmp_path):
    out = build(tmp_path, [talk(f"Q{n}", "A") for n in range(30)], "verl-rl", val_size=10, shard_size=500)
    for split, size in (("train", 20), ("validation", 10)):
        assert len(list((out / split).iterdir())) > 1
        places = [(row["extra_info"]["split"], row["extra_info"]["index"]) for row in read_rows(out, split)]
        assert places == [(split, n) for n in range(size)]


@pytest.mark.parametrize("target", BOTH)
def test_text_alone_has_no_media_column(tmp_path, target):
    [row] = read_rows(build(tmp_path, [talk("Q", "A")], target))
    assert not row.keys() & {"images", "audios", "videos"}


def test_tools_become_text_that_holds_only_the_rows_own_keys(tmp_path):
    rows = [tool_talk("weather", city="Oslo"), tool_talk("convert", rate=0.3)]
    (_, system), *rest = turns(read_rows(build(tmp_path, rows, "verl-sft"))[1], "messages")
    assert '"weather"' in system and '"convert"' in system and "null" not in system
    assert rest == [
        ("user", "Look it up."),
        ("assistant", '<tool_call>{"name": "convert", "arguments": {"rate": 0.3}}</tool_call>'),
        ("user", "<tool_response>Found.</tool_response>"),
        ("assistant", "Done."),
    ]


def swapped_results():
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "content": name, "tool_call_id": name} for name in "ba"]
    return talk("Go", {"content": "", "tool_calls": calls}, *results, {"role": "assistant", "content": "Done"})


@pytest.mark.parametrize(
    ("targets", "row", "expected"),
    [
        (BOTH, talk("Q", "A", label=True), "unsupported_content: the row has a KTO label"),
        (BOTH, talk("Q", chosen="A", rejected="B"), "unsupported_content: the row is a preference pair"),
        (BOTH, {"text": "Prose."}, "unsupported_content: a plain-text row"),
        (BOTH, talk("Q"), "no_labels"),
        (BOTH, talk("Q", " "), "no_labels"),
        (BOTH, talk({"content": LITERAL}, "A", images=[image()]), "unsupported_content: the text holds a literal"),
        (BOTH, talk("<image>", "Use <video>.", "Then?", "A", images=[image()]), "a literal <video>"),
        (BOTH, talk({"content": "Q", "name": "Ann"}, "A"), "unsupported_content: a turn names its speaker"),
        (BOTH, swapped_results(), "unsupported_content: tool results are not in the order"),
        (["verl-sft"], talk({"content": LITERAL}, "A"), "a literal <image>"),
        (["verl-sft"], talk("Q", {"content": "Bad", "weight": 0}, "Again", "Good"), "verl would train on it"),
        (["verl-rl"], talk("Q", {"content": "Bad", "weight": 0}), "no_labels"),
        (["verl-rl"], {"messages": tool_talk("weather")["messages"][:2]}, "a ground truth is text"),
        (["verl-rl"], talk({"role": "system", "content": "Be brief."}, "A"), "no prompt"),
    ],
)
def test_what_verl_cannot_express_is_rejected(tmp_path, targets, row, expected):
    for target in targets:
        assert expected in refusal(tmp_path, row, target)


def test_a_literal_mark_is_kept_where_verl_does_not_look_for_marks(tmp_path):
    rows = [talk({"content": LITERAL}, "A"), talk("<image>Which tag?", "<image>", images=[image()])]
    first, second = read_rows(build(tmp_path, rows, "verl-rl"))
    assert (first["prompt"][0]["content"], second["reward_model"]["ground_truth"]) == (LITERAL[0]["text"], "<image>")


def test_sound_and_video_are_written_only_as_links(tmp_path):
    (tmp_path / "a.wav").write_bytes(sound_file(tone(1600)))
    write_video(tmp_path / "v.mp4", 4)
    noise_image(40, 30).save(tmp_path / "i.png")
    row = talk("<image><audio><video>", "A", images=["i.png"], audios=["a.wav"], videos=["v.mp4"])
    assert "--media link" in refusal(tmp_path, row, "verl-rl")
    assert "reads no audio" in refusal(tmp_path, row, "verl-sft", media="link")
    [written] = read_rows(build(tmp_path, [row], "verl-rl", media="link"))
    assert [written[name] for name in ("images", "audios", "videos")] == [
        [{"image": f"{tmp_path}/i.png"}],
        [f"{tmp_path}/a.wav"],
        [{"video": f"{tmp_path}/v.mp4"}],
    ]


def test_a_flag_of_verl_rl_is_refused_with_another_target(tmp_path):
    said = vlmprep("convert", "demo", "-o", tmp_path / "out", "--target", "trl", "--ability", "math", status=2).stderr
    assert "--ability" in said and "only --target verl-rl" in said
