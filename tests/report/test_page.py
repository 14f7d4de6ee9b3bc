"""Tests the page in real Chromium. `opened` fails any test whose page makes a request or logs an error."""

import re
import shutil

import pytest
from transformers import AutoTokenizer

from tests.support.browser import chromium, opened
from tests.support.cli import read_manifest_json, read_rejected, read_rows, write_jsonl
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.reference import supervised
from tests.support.reports import command
from tests.support.rows import picture, questions
from vlmprep import convert, prepare, tokenize

pytestmark = pytest.mark.slow

BOXES = "nodes => nodes.map(node => node.getBoundingClientRect().toJSON())"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def report(mixed, tmp_path_factory):
    return written(mixed, tmp_path_factory.mktemp("page"))


@pytest.fixture
def page(browser, report):
    with opened(browser, report) as page:
        yield page


def written(dataset, folder, *flags):
    command("inspect", dataset, "--html", folder / "report.html", *flags)
    return folder / "report.html"


def test_pictures_are_drawn_and_enlarge_by_keyboard(page):
    widths = page.locator("article img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(widths) == 8 and min(widths) > 100
    small = page.locator("article img").first.bounding_box()
    page.locator("article button").first.press("Enter")
    page.locator("dialog img").evaluate("image => image.decode()")
    assert page.locator("dialog img").bounding_box()["width"] > small["width"]
    page.keyboard.press("Escape")
    assert not page.locator("dialog").is_visible()


def test_an_excluded_row_stands_beside_the_row_that_it_matches(browser, tmp_path):
    (tmp_path / "a.png").write_bytes(picture((80, 60)))
    (tmp_path / "b.jpg").write_bytes(picture((40, 30), format="JPEG"))
    rows = [{"question": "Is <b> red?", "answer": "Yes.", "image": "a.png"}, *questions(2)]
    benchmark = write_jsonl(tmp_path / "bench.jsonl", [{"id": "q7", "question": "IS <B> RED", "image": "b.jpg"}])
    convert(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", exclude=benchmark, workers=1)
    with opened(browser, written(tmp_path / "out", tmp_path)) as page:
        assert [text.strip() for text in page.locator(".pair .text").all_inner_texts()] == ["Is <b> red?", "IS <B> RED"]
        assert "bench.jsonl, row 1, id q7" in page.locator(".pair figcaption").last.inner_text()
        left, right = page.locator(".pair img").evaluate_all(BOXES)
        assert left["right"] < right["left"] and (left["width"], right["width"]) == (82, 42)


def test_plots_are_drawn_to_scale(page, mixed):
    counts = [
        bar["samples"] for bar in read_manifest_json(mixed)["statistics"]["lengths"]["histogram"] if bar["samples"]
    ]
    heights = [box["height"] for box in page.locator(".histogram i").evaluate_all(BOXES)]
    assert max(heights) > 80 and heights == pytest.approx([max(heights) * n / max(counts) for n in counts], abs=1)
    packs = read_rows(mixed) + read_rows(mixed, "validation")
    for bar, pack in zip(page.locator(".packs li").all(), packs, strict=True):
        widths, full = [box["width"] for box in bar.locator("a").evaluate_all(BOXES)], bar.bounding_box()["width"]
        assert widths == pytest.approx([full * length / 2000 for length in pack["seq_lengths"]], abs=1)


def test_a_shared_prefix_is_drawn_once_and_each_sample_is_shown_whole(browser, tmp_path):
    rows = [{"system": "Be brief. " * 40, **row} for row in questions(3)]
    prepare(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", model=SMOLLM, max_length=400, share_prefix=True)
    [pack] = read_rows(tmp_path / "out")
    with opened(browser, written(tmp_path / "out", tmp_path)) as page:
        full = page.locator(".packs li").bounding_box()["width"]
        widths = [box["width"] for box in page.locator(".packs a").evaluate_all(BOXES)]
        assert widths == pytest.approx([full * length / 400 for length in pack["tail_lengths"]], abs=1)
        assert [text.count("Be brief.") for text in page.locator("article .text").all_inner_texts()] == [40] * 3
        assert page.locator("article header", has_text=" shared").count() == 2
        assert "of the tokens are saved" in page.locator(".tiles").inner_text()


def test_the_marked_text_is_the_supervised_text(page, mixed):
    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM)
    packs = read_rows(mixed) + read_rows(mixed, "validation")
    answers = [text for pack in packs for text in supervised(tokenizer, pack["input_ids"], pack["labels"])]
    marks = page.locator("article mark").all_text_contents()
    assert sorted(text for text in marks if "script" not in text) == sorted(a for a in answers if "script" not in a)
    assert "underline" in page.locator("article mark").first.evaluate("mark => getComputedStyle(mark).textDecoration")


def test_markup_in_samples_ids_sources_and_messages_shows_as_text(page):
    card = page.locator("article", has_text="alert(1)")
    for shown in (card.locator("h3"), card.locator("mark")):
        assert "</script><script>alert(1)</script><img src='pixel.png'>{{ 7 * 7 }}[red]\\x1b[31m" in shown.inner_text()
    assert "<img src=x onerror=alert(2)>" in page.locator("#left-out").inner_text()
    assert page.locator("script").count() == 1 and page.locator("img:not([src^='data:'])").count() == 0
    page.select_option("#samples [name=source]", index=1)
    assert page.locator("article:visible h3").all_inner_texts() == [card.locator("h3").inner_text()]


def test_samples_filter_by_source_split_and_words(page, mixed):
    visible = page.locator("article:visible")
    assert visible.count() == 29
    page.select_option("#samples [name=source]", "questions")
    assert (visible.count(), page.locator("#samples output").inner_text()) == (20, "20 of 29 shown")
    page.select_option("#samples [name=split]", "validation")
    assert visible.count() == sum(pack["sources"].count("questions") for pack in read_rows(mixed, "validation"))
    page.select_option("#samples [name=split]", "")
    page.fill("#samples input", "WHAT is 14?")
    assert visible.locator("mark").all_text_contents() == [" number 14<end_of_utterance>"]
    page.locator(".packs a[href]").first.click()
    assert page.locator("article:target").is_visible()


def test_rejected_rows_filter_by_reason_and_file_from_the_keyboard(page, mixed):
    reasons = page.locator("#left-out li:visible .reason")
    assert sorted(reasons.all_inner_texts()) == sorted(row["reason"] for row in read_rejected(mixed))
    page.locator("#left-out [name=reason]").press("ArrowDown")
    assert reasons.all_inner_texts() == ["duplicate"] * 2
    for key in ("ArrowUp", "Tab", "ArrowDown"):
        page.keyboard.press(key)
    assert sorted(reasons.all_inner_texts()) == ["missing_media", "too_long"]


@pytest.mark.parametrize(("width", "scheme"), [(340, "light"), (375, "dark"), (1280, "light"), (1280, "dark")])
def test_it_fits_the_screen_and_all_text_has_contrast(browser, report, width, scheme):
    colours = """() => [...document.querySelectorAll('body *')]
        .filter(node => node.checkVisibility() && [...node.childNodes].some(child => child.data?.trim()))
        .map(node => {
            let under = node;
            while (getComputedStyle(under).backgroundColor === 'rgba(0, 0, 0, 0)') under = under.parentElement;
            return [getComputedStyle(node).color, getComputedStyle(under).backgroundColor];
        })"""
    with opened(browser, report, viewport={"width": width, "height": 800}, color_scheme=scheme) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == width
        for pair in set(map(tuple, page.evaluate(colours))):
            ink, paper = map(luminance, pair)
            assert (ink > paper) == (scheme == "dark")
            assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) >= 4.5, pair


def luminance(colour):
    """Return the relative luminance of a CSS colour, as WCAG defines it."""
    channels = [int(value) / 255 for value in re.findall(r"\d+", colour)[:3]]
    linear = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def test_linked_clips_play_and_a_lost_one_costs_only_itself(browser, real_data, tmp_path):
    shutil.copytree(real_data / "llamafactory" / "mllm_demo_data", tmp_path / "mllm_demo_data")
    sources = [real_data / "llamafactory" / name for name in ("mllm_video_audio_demo.json", "mllm_demo.json")]
    convert(sources, tmp_path / "out", media="link", media_root=tmp_path, limit=1, workers=1)
    (tmp_path / "mllm_demo_data" / "1.jpg").unlink()
    with opened(browser, written(tmp_path / "out", tmp_path)) as page:
        duration = "clip => new Promise(done => { clip.onloadedmetadata = () => done(clip.duration); clip.load(); })"
        assert page.locator("audio").evaluate(duration) > 1
        assert page.locator(".video img").evaluate("image => image.naturalWidth") > 100
        assert "not shown: No such file" in page.locator("figure.image").first.inner_text()


def test_both_sides_of_a_long_pair_are_in_sight(browser, tmp_path):
    pair = {"prompt": "Talk.", "chosen": "Gladly.\n" * 200, "rejected": "No."}
    tokenize(write_jsonl(tmp_path / "pair.jsonl", [pair]), tmp_path / "out", model=SMOLLM, workers=1)
    with opened(browser, written(tmp_path / "out", tmp_path)) as page:
        assert page.locator("h4").all_inner_texts() == ["chosen", "rejected"]
        card, answer = page.locator("article").bounding_box(), page.locator("article mark").last.bounding_box()
        assert answer["y"] < card["y"] + card["height"] < card["y"] + 720


def test_the_seed_picks_the_samples_from_all_over_the_dataset(many_files, tmp_path):
    first, again, other = (written(many_files, tmp_path, "--seed", seed).read_text() for seed in (0, 0, 1))
    rows, others = ([int(row) for row in re.findall(r"What is (\d+)\?", page)] for page in (first, other))
    assert first == again and set(rows) != set(others)
    assert len(set(rows)) == 48 and {row // 500 for row in rows} == {0, 1, 2, 3}


def test_a_rare_source_is_shown_and_a_long_text_is_cut_aloud(tmp_path):
    rare = write_jsonl(tmp_path / "rare.jsonl", [{"question": "Rare?", "answer": "start " + "word " * 10**5 + "end"}])
    convert([write_jsonl(tmp_path / "questions.jsonl", questions(3000)), rare], tmp_path / "out", workers=1)
    page = written(tmp_path / "out", tmp_path).read_text()
    assert "Rare?" in page and "492,009 characters more" in page and "word end" in page and len(page) < 200_000


def test_a_linked_picture_is_read_with_the_storage_options(watched_store, tmp_path):
    (tmp_path / "red.png").write_bytes(picture())
    row = {"question": "What is it?", "answer": "Red.", "image": f"watched://{tmp_path}/red.png"}
    source, config = write_jsonl(tmp_path / "row.jsonl", [row]), tmp_path / "store.yaml"
    convert(source, tmp_path / "out", media="link", fetch_media=True, config=config, workers=1)
    watched_store.clear()
    assert "data:image/webp" in written(tmp_path / "out", tmp_path, "-c", config).read_text()
    assert watched_store == ["red.png"]
