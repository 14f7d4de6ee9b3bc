"""The rows of `--exclude` as a worker holds them, and the rule by which a training row matches one.

A worker holds each row's questions and a sketch of each image. The images themselves stay in work files, and are read
only to confirm a match. So memory grows with the benchmark's rows, and not with its images or the training data.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Literal

import msgspec
import numpy as np
import xxhash

from vlmprep.grounding.marks import with_phrases
from vlmprep.records import Chat, Grounding, Media
from vlmprep.run.exclusion import pictures
from vlmprep.run.exclusion.questions import QuestionIndex, asks_alike
from vlmprep.run.exclusion.words import RUN_WORDS
from vlmprep.storage import Location

ROWS_FILE = "rows"

_MOST_COMPARED = 8  # Of the look-alike images that have a matching question, only so many are compared closely.
_MOST_REWORDED = 8  # Of the closest images, so many are tried for a question that is asked with other words around it.
_SAME_SHAPE = 0.02


class StoredImage(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A benchmark's image, and where its bytes lie."""

    sketch: bytes
    size: tuple[int, int]
    file: str
    start: int
    length: int


class BenchmarkRow(msgspec.Struct, array_like=True, gc=False):
    source: str  # Its file.
    row: int
    id: str
    questions: list[str]
    images: list[StoredImage]
    recordings: list[bytes]


@dataclass(frozen=True)
class Match:
    """The benchmark's row that a chat matches, and by what. By `image` alone is no reason to leave the chat out."""

    row: BenchmarkRow
    by: Literal["question", "question and image", "question and recording", "image"]
    own_question: str = ""
    question: str = ""
    own_image: Media | None = None
    image: StoredImage | None = None
    is_doubtful: bool = False  # The question is short, and only one of the two rows has media.


def questions_of(chat: Chat) -> list[str]:
    """Return the text of each user turn. Plain text is its own question."""
    if chat.text is not None:
        return [chat.text]
    texts = [" ".join([part.text or "" for part in turn.content]) for turn in chat.messages if turn.role == "user"]
    return [_with_boxes(text, chat.grounding) for text in texts] if chat.grounding else texts


def _with_boxes(text: str, grounding: Grounding) -> str:
    """Fill in the marks, since two questions on one image may differ only in the phrase or the box that they ask of."""
    for number, box in enumerate(grounding.boxes):
        text = text.replace(f"<bbox_{number}>", str([round(100 * fraction) for fraction in box.coordinates]))
    return with_phrases(text, grounding)


def recordings_of(chat: Chat) -> list[bytes]:
    """Return a digest of each audio clip and video. These match only where they are, or are cut from, the same file."""
    return [
        item.origin.encode() if item.origin else xxhash.xxh3_128_digest(item.data or b"")
        for item in (*chat.audios, *chat.videos)
    ]


class Benchmark:
    """The rows of all of `--exclude`'s sources."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._rows = rows = msgspec.msgpack.decode((folder / ROWS_FILE).read(), type=list[BenchmarkRow])
        have_media = [bool(row.images or row.recordings) for row in rows for _ in row.questions]
        self._questions = QuestionIndex([question for row in rows for question in row.questions], have_media)
        numbers = iter(self._questions.numbers.tolist())
        self._numbers = [list(islice(numbers, len(row.questions))) for row in rows]
        self._images = [(at, image) for at, row in enumerate(rows) for image in row.images]
        self._sketches = pictures.SketchIndex([image.sketch for _, image in self._images])
        # By a question's number: the first row that opens with it, and the first such row that has no media. A later
        # turn, such as "Why?", means nothing without the media that it is about.
        self._opening: dict[int, int] = {}
        self._opening_without_media: dict[int, int] = {}
        self._by_recording: dict[bytes, list[int]] = defaultdict(list)
        for at, row in enumerate(rows):
            if self._questions.word_counts[opening := self._numbers[at][0]]:
                self._opening.setdefault(opening, at)
                if not (row.images or row.recordings):
                    self._opening_without_media.setdefault(opening, at)
            for recording in row.recordings:
                self._by_recording[recording].append(at)
        self._is_copy = lru_cache(16)(self._compare)  # Rows that follow each other often share their image.

    @property
    def has_images(self) -> bool:
        return bool(self._images)

    def image_bytes(self, image: StoredImage) -> bytes:
        return (self._folder / image.file).read_range(image.start, image.length)

    def matches(self, chats: list[Chat]) -> Iterator[Match | None]:
        """Yield each chat's match, if it has one."""
        questions = list(map(questions_of, chats))
        texts = [text for own in questions for text in own]
        owners = np.repeat(np.arange(len(chats)), list(map(len, questions)))
        asked: dict[int, dict[int, str]] = defaultdict(dict)  # For a chat: its text that matches each question.
        for at, number in self._questions.matches(texts):
            asked[int(owners[at])].setdefault(number, texts[at])
        images = [image for chat in chats for image in chat.images] if self._images else []
        near = iter(self._sketches.near([image.sketch or b"" for image in images]))
        for at, chat in enumerate(chats):
            own_near = list(islice(near, len(chat.images)))
            if at in asked or own_near or chat.audios or chat.videos:
                yield self._match(chat, questions[at], asked.get(at, {}), own_near)
            else:
                yield None

    def _match(self, chat: Chat, texts: list[str], asked: dict[int, str], near: list[np.ndarray]) -> Match | None:
        for own, places in zip(chat.images, near, strict=False):
            for row, image, pair in islice(self._asked_alike(places, texts, asked), _MOST_COMPARED):
                if self._is_copy(own.data, own.size, image):
                    return Match(row, "question and image", *pair, own, image)
        for recording in recordings_of(chat) if self._by_recording else ():
            for at in self._by_recording.get(recording, ()):
                if found := self._question_pair(at, texts, asked, loosely=True):
                    return Match(self._rows[at], "question and recording", *found)
        has_media = any(chat.media.values())
        for number, text in asked.items():
            if (opening := (self._opening_without_media if has_media else self._opening).get(number)) is not None:
                row, is_short = self._rows[opening], self._questions.word_counts[number] < RUN_WORDS
                shown = next(iter(chat.images), None), next(iter(row.images), None)
                return Match(row, "question", text, row.questions[0], *shown, has_media and bool(is_short))
        return self._match_by_image(chat, near)

    def _asked_alike(
        self, places: np.ndarray, texts: list[str], asked: dict[int, str]
    ) -> Iterator[tuple[BenchmarkRow, StoredImage, tuple[str, str]]]:
        """Yield those of these images whose row has one of a chat's questions, with the two wordings."""
        for rank, place in enumerate((places if asked else places[:_MOST_REWORDED]).tolist()):
            at, image = self._images[place]
            if pair := self._question_pair(at, texts, asked, loosely=rank < _MOST_REWORDED):
                yield self._rows[at], image, pair

    def _question_pair(self, at: int, texts: list[str], asked: dict[int, str], loosely: bool) -> tuple[str, str] | None:
        """Return a chat's question and the one that it matches in the row at this position, if there are such."""
        for number, question in zip(self._numbers[at], self._rows[at].questions, strict=True):
            if number in asked:
                return asked[number], question
        pairs = ((text, question) for text in texts for question in self._rows[at].questions)
        return next((pair for pair in pairs if asks_alike(*pair)), None) if loosely else None

    def _match_by_image(self, chat: Chat, near: list[np.ndarray]) -> Match | None:
        """Such a match is only counted, so only the closest image is tried, and only if it has the same shape."""
        for own, places in zip(chat.images, near, strict=False):
            if len(places) and own.size:
                at, image = self._images[places[0]]
                has_shape = abs(own.size[0] * image.size[1] / (own.size[1] * image.size[0]) - 1) <= _SAME_SHAPE
                if has_shape and self._is_copy(own.data, own.size, image):
                    return Match(self._rows[at], "image")
        return None

    def _compare(self, data: bytes, size: tuple[int, int], image: StoredImage) -> bool:
        return pictures.is_copy(data, size, self.image_bytes(image), image.size)
