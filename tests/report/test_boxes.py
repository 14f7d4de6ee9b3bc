"""Boxes on the page, judged by the pixels that Chromium shows."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.support.boxes import PATCH, chat_row, swift_row, typed_row, write_photo
from tests.support.browser import chromium, opened
from tests.support.cli import write_jsonl
from tests.support.families import shared_processor
from tests.support.reports import command
from vlmprep import convert, pack, tokenize

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def extent(mask):
    ys, xs = np.nonzero(mask)
    return [xs.min(), ys.min(), xs.max(), ys.max()]


def patch_and_outline(picture):
    """Return where a screenshot of the picture is red, and where it has the green of a drawn box."""
    red, green, blue = (
        np.asarray(Image.open(io.BytesIO(picture.screenshot())).convert("RGB")).astype(int).transpose(2, 0, 1)
    )
    return extent((red > 180) & (green < 70) & (blue < 70)), extent((green > 190) & (red < 70) & (blue < 150))


def report(dataset):
    command("inspect", dataset, "--html", dataset.parent / "report.html")
    return dataset.parent / "report.html"


@pytest.mark.parametrize(
    ("family", "style"), [("qwen2_5_vl", None), ("qwen2_vl", None), ("llava", "gemma4"), (None, None)]
)
def test_a_box_is_drawn_over_its_patch(family, style, browser, tmp_path, tmp_path_factory):
    wide, tall = write_photo(tmp_path / "wide.jpg"), write_photo(tmp_path / "tall.jpg", orientation=6)
    source, out = write_jsonl(tmp_path / "rows.jsonl", [swift_row(wide), typed_row(tall)]), tmp_path / "out"
    settings = {"boxes": "pixels", "box_frame": "stored", "resize": 500, "box_style": style, "workers": 1}
    if family:
        tokenize(source, tmp_path / "tokens", model=shared_processor(family, tmp_path_factory), **settings)
        pack(tmp_path / "tokens", out, workers=1)
    else:
        convert(source, out, **settings)
    with opened(browser, report(out)) as page:
        assert page.locator("article rect").count() == 2
        for button in page.locator("article button").all():
            patch, outline = patch_and_outline(button)
            assert outline == pytest.approx(patch, abs=4)
            button.click()
            page.locator("dialog img").evaluate("image => image.decode()")
            patch, outline = patch_and_outline(page.locator("dialog .picture"))
            assert outline == pytest.approx(patch, abs=5) and patch[3] - patch[1] > 80
            page.keyboard.press("Escape")


def test_a_wrong_scale_shows_and_a_label_is_only_text(browser, tmp_path, tmp_path_factory):
    photo = write_photo(tmp_path / "photo.jpg")
    rows = [
        typed_row(photo) | {"id": "pixels"},
        chat_row(photo, "<image>Where?", '{"point_2d": [9, 9], "label": "<img src=x>"}', id="point"),
        chat_row([photo, photo], "Where?", '{"bbox_2d": [9, 9, 50, 50]}', id="two"),
        chat_row(photo, "<image>Which interval?", f"[0, 1], not {PATCH[::-1]}", id="none"),
    ]
    model = shared_processor("qwen2_5_vl", tmp_path_factory)
    tokenize(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out", model=model, workers=1)
    with opened(browser, report(tmp_path / "out")) as page:
        cards = {card.locator("h3 bdi").inner_text(): card for card in page.locator("article").all()}
        assert cards["pixels"].locator("figcaption").inner_text() == "900 × 600, 1 box, 1 outside the picture"
        assert cards["point"].locator("svg circle + text").text_content() == "<img src=x>"
        assert cards["two"].locator("svg.uncertain rect").count() == 2 and cards["none"].locator("svg").count() == 0
