"""The conventions in which models write boxes: making text of a chat's boxes, and reading boxes back from text."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from vlmprep.grounding.marks import MARK, TextPlace, rewritten, texts_in
from vlmprep.grounding.typed import KEY, NUMBER, numbers_in
from vlmprep.records import Box, Chat

PixelSize = tuple[int, int]
SeenSize = Callable[[int, int], PixelSize | None]  # From an image's size to that at which a model sees it.


@dataclass(frozen=True)
class BoxStyle:
    """One way of writing boxes. A style with no tags writes JSON."""

    name: str
    unit: Literal["norm1000", "norm1", "pixels", "seen_pixels"] = "norm1000"
    ref_tags: tuple[str, str] = ("", "")
    box_tags: tuple[str, str] | None = None
    has_corners: bool = False  # It writes `(x1,y1),(x2,y2)`, with tags around each box and not around a list of them.
    comma: str = ", "
    keys: tuple[str, str] = ("bbox_2d", "point_2d")
    y_first: bool = False

    def extent(self, size: PixelSize, seen_size: SeenSize | None) -> PixelSize | None:
        """Return the coordinates of an image's bottom right corner, or None if they depend on an unknown model."""
        if self.unit == "seen_pixels":
            return seen_size(*size) if seen_size else None
        return {"norm1000": (1000, 1000), "norm1": (1, 1), "pixels": size}[self.unit]


STYLES = {
    style.name: style
    for style in (
        BoxStyle(
            "qwen2-vl",
            ref_tags=("<|object_ref_start|>", "<|object_ref_end|>"),
            box_tags=("<|box_start|>", "<|box_end|>"),
            has_corners=True,
        ),
        BoxStyle("qwen2.5-vl", "seen_pixels"),
        BoxStyle("qwen3-vl"),
        BoxStyle("internvl", ref_tags=("<ref>", "</ref>"), box_tags=("<box>", "</box>")),
        BoxStyle("glm-v", box_tags=("<|begin_of_box|>", "<|end_of_box|>"), comma=","),
        BoxStyle("gemma4", keys=("box_2d", "point"), y_first=True),
        BoxStyle("norm1000"),
        BoxStyle("norm1", "norm1"),
        BoxStyle("pixels", "pixels"),
    )
}
_MODEL_TYPES = {
    "qwen2-vl": "qwen2_vl",
    "qwen2.5-vl": "qwen2_5_vl qwen2_5_omni qwen2_5_omni_thinker",
    "qwen3-vl": "qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe qwen3_omni_moe qwen3_omni_moe_thinker",
    "internvl": "internvl",
    "glm-v": "glm4v glm4v_moe glm46v",
    "gemma4": "gemma4 gemma4_unified",
}

_RUN = re.compile(r"(?:<bbox_[0-9]{1,9}>)+|<ref_[0-9]{1,9}>")
_QUOTED_MARK = re.compile(r'"(<bbox_([0-9]{1,9})>)"')
_ONLY_MARKS = re.compile(r"(?:(?:<ref_[0-9]+>[\s:]*+)?<bbox_[0-9]+>[\s,;]*+)++")
_KEY_OF_MARK = re.compile(rf"""{KEY}(?=[\\"'\[\s]*<bbox_)""")

_CORNERS = re.compile(rf"<\|box_start\|>\s*(\({NUMBER}, ?{NUMBER}\)(?:, ?\({NUMBER}, ?{NUMBER}\))?)")
_LIST = re.compile(rf"(\[\s*(?>{NUMBER})(?:\s*,\s*(?>{NUMBER}))++\s*\])")
_OPENING = re.compile(r"""(?:(bbox_2d|point_2d|box_2d|point)\\*["']?\s*[:=]|<box>|<\|begin_of_box\|>)[\\"'\s\[]*\Z""")
_LABEL = re.compile(r'"label"\s*:\s*"((?:[^"\\]|\\.)*)"')
_NEAR = 200  # How many characters from a box its key or label is looked for.


def chosen_style(name: str | None, family: Any) -> BoxStyle | None:
    """Return the style of this name, or else the one that a model's `Family` was trained on, if that is known."""
    if name or family is None:
        return STYLES.get(name or "")
    model_type = family.config.get("model_type") or family.model_type
    return next((STYLES[name] for name, types in _MODEL_TYPES.items() if model_type in types.split()), None)


def written(chat: Chat, style: BoxStyle, extent_of: Callable[[int], PixelSize]) -> Chat:
    """Return the chat with text in place of its marks. `extent_of` gives an image's extent from its position."""
    if style.y_first and _asks_for_x_first(chat):
        style = STYLES["norm1000"]
    return rewritten(chat, _Writer(chat, style, extent_of).text)


def _asks_for_x_first(chat: Chat) -> bool:
    """Tell whether a prompt or a tool names `bbox_2d` or `point_2d`, so that the answers must keep that form."""
    texts = [chat.tools or ""]
    for message in chat.turns:
        texts += [call.arguments for call in message.tool_calls or ()]
        if message.role != "assistant":
            texts += [_KEY_OF_MARK.sub("", text) for text in texts_in(message)]
    return any("bbox_2d" in text or "point_2d" in text for text in texts)


class _Writer:
    """Writes the marks of one chat in one style."""

    def __init__(self, chat: Chat, style: BoxStyle, extent_of: Callable[[int], PixelSize]) -> None:
        assert chat.grounding
        self._boxes, self._refs = chat.grounding.boxes, chat.grounding.refs
        self._style = style
        self._extent_of = extent_of

    def text(self, text: str, place: TextPlace) -> str:
        if not MARK.search(text):
            return text
        if place.is_arguments:
            text = _QUOTED_MARK.sub(lambda mark: mark[1] if self._boxes[int(mark[2])].bare else mark[0], text)
        elif self._style.y_first:
            text = _KEY_OF_MARK.sub(lambda key: self._style.keys[key["key"] == "point"] + key["assignment"], text)
        is_json = place.is_arguments or text.startswith(("[", "{")) or any(box.bare for box in self._marked_boxes(text))
        answer = ""
        if not (self._style.box_tags or is_json) and (start := _start_of_listing(text, place)) is not None:
            text, answer = text[:start], self._listing(self._marked_boxes(text[start:]))
        return _RUN.sub(lambda run: self._run(run, is_json, place), text) + answer

    def _marked_boxes(self, text: str) -> list[Box]:
        return [self._boxes[int(number)] for kind, number in MARK.findall(text) if kind == "bbox"]

    def _run(self, run: re.Match[str], is_json: bool, place: TextPlace) -> str:
        """Return the text for one phrase, or for boxes that follow each other."""
        style, boxes = self._style, self._marked_boxes(run[0])
        if not boxes:
            ref = self._refs[int(run[0][len("<ref_") : -1])]
            is_in_string = place.is_arguments or (is_json and run.string.count('"', 0, run.start()) % 2)
            return json.dumps(ref, ensure_ascii=False)[1:-1] if is_in_string else ref.join(style.ref_tags)
        numbers = list(map(self._numbers, boxes))
        if not style.box_tags or place.is_arguments or boxes[0].bare:
            return ", ".join(map(json.dumps, numbers))
        if style.has_corners:
            corners = (",".join(f"({x},{y})" for x, y in zip(one[::2], one[1::2], strict=True)) for one in numbers)
            return "".join(text.join(style.box_tags) for text in corners)
        return json.dumps(numbers, separators=(style.comma, ":")).join(style.box_tags)

    def _listing(self, boxes: list[Box]) -> str:
        entries = [
            {self._style.keys[len(box.coordinates) == 2]: self._numbers(box)}
            | ({} if box.label is None else {"label": box.label})
            for box in boxes
        ]
        return json.dumps(entries, ensure_ascii=False)

    def _numbers(self, box: Box) -> list[float]:
        extent, digits = self._extent_of(box.image), 3 if self._style.unit == "norm1" else None
        numbers = [round(value * extent[at % 2], digits) for at, value in enumerate(box.coordinates)]
        return _swapped(numbers) if self._style.y_first else numbers


def _start_of_listing(text: str, place: TextPlace) -> int | None:
    """Return where an answer starts, after any reasoning, if it is nothing but boxes and their phrases."""
    message = place.message
    if message.role != "assistant" or len(message.content) != 1 or text != message.content[0].text:
        return None
    start = len(text) - len(text.rpartition("</think>")[2].lstrip())
    return start if _ONLY_MARKS.fullmatch(text, start) else None


def _swapped(numbers: list[float]) -> list[float]:
    return [value for x, y in zip(numbers[::2], numbers[1::2], strict=True) for value in (y, x)]


def read_boxes(text: str, style: BoxStyle) -> Iterator[Box]:
    """Yield the boxes and points that a model of this style would find in a text, x first and in the style's unit.

    A list with no key or tag before it counts only if it could be a box, since a pair of numbers can be anything.
    """
    for found in sorted([*_CORNERS.finditer(text), *_LIST.finditer(text)], key=re.Match.start):
        numbers, before = numbers_in(found[1]), text[max(0, found.start() - _NEAR) : found.start()]
        opening = _OPENING.search(before)
        is_box = len(numbers) == 4 and numbers[0] < numbers[2] and numbers[1] < numbers[3]
        if len(numbers) in (2, 4) and (is_box or opening or found.re is _CORNERS):
            is_swapped = style.y_first and not (opening and opening[1] in ("bbox_2d", "point_2d"))
            label = _label(before, text[found.end() : found.end() + _NEAR], style)
            yield Box(_swapped(numbers) if is_swapped else numbers, label=label)


def _label(before: str, after: str, style: BoxStyle) -> str | None:
    """Return the label in the JSON object around a box, or else the tagged phrase just before it."""
    if before.rfind("{") > before.rfind("}"):
        label = _LABEL.search(before.rpartition("{")[2] + after.partition("}")[0])
        return label[1] if label else None
    opening, closing = style.ref_tags
    if not (opening and opening in before):
        return None
    phrase, _, between = before.rpartition(opening)[2].partition(closing)
    return None if re.search(r"[^\W\d_]", re.sub("<[^<>]*>", "", between)) else phrase
