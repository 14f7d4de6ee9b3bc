"""What moves through a run: a `Chat` becomes a `Sample`, and either can become a `Rejection`.

The fields of `Chat` and its parts carry the names of the `chat` stage's columns, so `msgspec.convert` and
`msgspec.to_builtins` translate between a stored row and a record.
"""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field

from vlmprep.installed import transformers_is_before, transformers_version

MASKED = -100

MediaKind = Literal["image", "audio", "video"]
MEDIA_KINDS: tuple[MediaKind, ...] = ("image", "audio", "video")

# What a row teaches. It decides the columns of a tokenized dataset, and whether the row can be packed.
Kind = Literal["chat", "text", "preference", "kto"]

# Why a model is packed only by `--pack always`. vlmprep/run/pack_choice.py says what each kind needs.
PackingRisk = Literal["hybrid", "unproven", "unproven_hybrid"]

# A one-dimensional int32 NumPy array. Not spelled so, as start-up must not import NumPy.
Tokens = Any

# The values of the columns that `--keep` carries along, by name. It is unset where a row has none.
KeptValues = dict[str, Any] | UnsetType


class Reason(StrEnum):
    UNREADABLE = "unreadable"
    BAD_CONVERSATION = "bad_conversation"
    MEDIA_MISMATCH = "media_mismatch"
    MISSING_MEDIA = "missing_media"
    BAD_MEDIA = "bad_media"
    BAD_BOX = "bad_box"
    UNSUPPORTED_CONTENT = "unsupported_content"
    TOO_LONG = "too_long"
    NO_LABELS = "no_labels"
    DUPLICATE = "duplicate"
    EXCLUDED = "excluded"


class ShownRow(Struct, gc=False):
    """An excluded row, or the benchmark's row that it matches, as the report shows it."""

    source: str
    row: int
    id: str
    question: str
    image: str | None  # A small JPEG, in base64.


class Rejection(Struct, gc=False):
    """A line of `rejected.jsonl`. `row` is the line number where the file has lines, else a position from 0."""

    source: str
    row: int
    id: str
    reason: Reason
    message: str
    pair: tuple[ShownRow, ShownRow] | UnsetType = UNSET  # For a few excluded rows, and only in a spill.


class VideoSpec(Struct, gc=False):
    """How a row wants a video made: cut to a span of time, joined from frames, or both."""

    start: float | None = None  # In seconds.
    end: float | None = None
    frames: "list[Media] | None" = None
    fps: float | None = None  # The rate of `frames`, or of the frames in a folder.


class Media(Struct, gc=False):
    """An encoded image, clip or video. Without `data`, `path` is an absolute path or a URL; with it, only a name."""

    data: bytes | None = field(default=None, name="bytes")
    path: str | None = None
    size: tuple[int, int] | None = None  # An image's upright width and height, once it is checked. Never stored.
    linked: bool = False  # `data` was read from `path` only to be checked and counted, and is not to be stored.
    # The EXIF orientation that an image had in its source: 1 is upright, and 5 to 8 swap the sides. Never stored.
    orientation: int = 1
    original: bytes | None = None  # The source's bytes of an image that is corrected already and is yet to be resized.
    spec: VideoSpec | UnsetType = UNSET  # Set only until the video is made.
    origin: str | UnsetType = UNSET  # Once loaded, the same for a video and all clips of it. It has no column.
    sketch: bytes | UnsetType = UNSET  # An image in a few grey pixels, for `--exclude`. Never stored.


class Part(Struct, gc=False):
    """Text, or the place of the chat's next image, audio or video."""

    type: Literal["text", "image", "audio", "video"]
    text: str | None = None
    masked: bool | UnsetType = UNSET  # True switches the labels of this text off. Unset, it takes no room in a spill.


def marked_parts(text: str, kinds: Sequence[MediaKind]) -> list[Part]:
    """Cut text into parts at the marks, such as `<image>`, of these kinds of media. Other marks stay text."""
    pieces: list[Any] = re.split(f"<({'|'.join(kinds)})>", text) if kinds else [text]  # Text and kinds alternate.
    parts = [Part(piece) if at % 2 else Part("text", piece) for at, piece in enumerate(pieces) if piece]
    return parts or [Part("text", "")]


class ToolCall(Struct, gc=False):
    name: str
    arguments: str  # JSON text, so that rows never share or gain keys.
    id: str | None = None


class Message(Struct, gc=False):
    role: Literal["system", "user", "assistant", "tool"]
    content: list[Part]
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    weight: int = 1  # 0 switches the turn's labels off.


class RlFields(Struct, gc=False):
    """What `--target verl-rl` writes of a row besides its chat."""

    columns: dict[str, Any]  # By verl's names, such as `reward_model` and `extra_info`.
    is_whole: bool = False  # The source's row was in verl's layout, and `columns` is all the rest of it.
    answers: list[str] = []  # Every right answer, where the source lists them.
    ground_truth: str | None = None  # For a row with no `columns`, whose ground truth is text but not its whole answer.


class Box(Struct, gc=False):
    """A box `[x1, y1, x2, y2]` or a point `[x, y]` on one of a chat's images."""

    coordinates: list[float]
    image: int = 0  # A position in the chat's `images`.
    label: str | None = None
    bare: bool = False  # It stands where JSON has a value, so it is written as a plain list in every style.


class BoxScale(Struct, gc=False):
    """What a source's coordinates count."""

    unit: Literal["pixels", "norm1", "norm1000"]
    image_size: tuple[float, float] | None = None  # The width and height that the source states for its image.


class Grounding(Struct, gc=False):
    """A chat's boxes and the phrases that name them. Its texts hold the marks `<bbox_N>` and `<ref_N>` for these."""

    boxes: list[Box] = []
    refs: list[str] = []
    written_as: str | None = None  # The style in which text has been made of them. Then those lists are empty.
    extents: list[tuple[int, int]] | None = None  # For such text: where each image ended, if the style counts pixels.
    # Unset once the images are loaded, when coordinates become fractions of the upright image. Never stored.
    scale: BoxScale | UnsetType = UNSET


class Chat(Struct, gc=False):
    """One source row. The media lists hold exactly one item for each media part of `messages`, in order.

    Plain text has `text` and no messages. A preference pair has its prompt in `messages` and the two endings in
    `chosen` and `rejected`. A KTO row ends with the judged answer and has a `label`.
    """

    id: str
    source: str
    messages: list[Message] = []
    images: list[Media] = []
    audios: list[Media] = []
    videos: list[Media] = []
    tools: str | None = None  # JSON text: a list of {"type": "function", "function": {...}}.
    chosen: list[Message] | None = None
    rejected: list[Message] | None = None
    label: bool | None = None
    text: str | None = None
    grounding: Grounding | UnsetType | None = UNSET
    template_args: str | UnsetType | None = UNSET  # JSON text: the row's own variables for the chat template.
    kept: KeptValues = field(default=UNSET, name="_kept")
    rl: RlFields | UnsetType = field(default=UNSET, name="_rl")

    @property
    def media(self) -> dict[MediaKind, list[Media]]:
        return {"image": self.images, "audio": self.audios, "video": self.videos}

    @property
    def turns(self) -> list[Message]:
        """The messages, followed by both endings of a pair."""
        return [*self.messages, *(self.chosen or ()), *(self.rejected or ())]

    @property
    def kind(self) -> Kind:
        if self.text is not None:
            return "text"
        if self.chosen is not None:
            return "preference"
        return "chat" if self.label is None else "kto"


class MediaSpan(Struct, gc=False):
    """The tokens `[start, end)` that stand for one media item, its opening and closing tokens included."""

    kind: MediaKind
    start: int
    end: int


class Sample(Struct, gc=False):
    """A tokenized chat. For a preference pair, `input_ids` and `labels` are the chosen side."""

    id: str
    source: str
    input_ids: Tokens
    labels: Tokens
    kind: Kind = "chat"
    # These default to tuples, as most samples have no media and each would get four new lists.
    images: Sequence[Media] = ()
    audios: Sequence[Media] = ()
    videos: Sequence[Media] = ()
    media_spans: Sequence[MediaSpan] = ()  # One for each media item, in token order.
    rejected_input_ids: Tokens = None
    rejected_labels: Tokens = None
    label: bool | None = None
    kept: KeptValues = field(default=UNSET, name="_kept")

    @property
    def media(self) -> dict[MediaKind, list[Media]]:
        return {"image": list(self.images), "audio": list(self.audios), "video": list(self.videos)}

    @property
    def plain_text(self) -> bool:
        return self.kind == "text"

    @property
    def length(self) -> int:
        """The tokens that a length limit applies to: for a pair, those of its longer side."""
        if self.rejected_input_ids is None:
            return len(self.input_ids)
        return max(len(self.input_ids), len(self.rejected_input_ids))


class Prefix(Struct, gc=False):
    """In a shared pack: how many of a sample's first tokens and media items are those of the sample before it."""

    length: int = 0
    images: int = 0
    audios: int = 0
    videos: int = 0


class ImageCap(Struct):
    """A processor setting that caps the cost of images, and the most tokens that an image then takes."""

    processor_args: list[str]  # Each as KEY=VALUE.
    image_tokens: int


class ModelInfo(Struct, kw_only=True):
    """The manifest's `model`, which is what `pack`, `inspect` and the collator know without loading it."""

    name: str
    revision: str | UnsetType = UNSET  # A Hub model's commit.
    fingerprint: str
    processor: str  # The class's name.
    pad_token_id: int
    media_token_ids: list[int] = []
    image_caps: list[ImageCap] = field(default_factory=list, name="savers")  # The mildest first.
    unpackable: str | None = None  # Why this family's samples cannot share a row, if they cannot.
    packing_risk: PackingRisk | UnsetType = UNSET  # Set where `--pack always` overrules `unpackable`.
    # Set where older releases of transformers, though vlmprep runs on them, let packed samples see each other.
    packs_need_transformers: str | UnsetType = UNSET
    max_positions: int | None = None  # The longest sequence that the model's config allows, where that is known.
    max_packed_sample: int | None = None  # A longer sample changes the rope frequencies of all that run with it.
    max_pack_length: int | None = None  # Past this place in a row, attention is scaled, whatever the positions say.
    # Both are set only where `--add-token` was given. The dataset then holds the processor.
    added_tokens: list[str] | UnsetType = UNSET
    vocab_size: int | UnsetType = UNSET  # The embeddings that the model needs, those of the added tokens included.

    @property
    def pinned_name(self) -> str:
        """The name that loads this very model: for one from the Hub, NAME@COMMIT."""
        return self.name if self.revision is UNSET else f"{self.name}@{self.revision}"

    def packing_obstacle(self, max_length: int, longest_sample: int) -> str | None:
        """Say why samples of up to `longest_sample` tokens cannot share packs of `max_length`, if they cannot."""
        if self.unpackable:
            return self.unpackable
        if self.packs_need_transformers is not UNSET and transformers_is_before(self.packs_need_transformers):
            return (
                f"transformers {transformers_version()} lets this model's packed samples see each other "
                f"({self.packs_need_transformers} and later keep them apart)"
            )
        if self.max_packed_sample and longest_sample > self.max_packed_sample:
            return (
                f"a sample has {longest_sample:,} tokens, and past {self.max_packed_sample:,} this model's rope "
                "scaling changes the positions of every sample that is packed with it "
                f"(--max-length {self.max_packed_sample} avoids that)"
            )
        if self.max_pack_length and max_length > self.max_pack_length:
            return (
                f"past {self.max_pack_length:,} tokens this model scales attention by a token's place in the pack, "
                f"not in its sample (--max-length {self.max_pack_length} avoids that)"
            )
        return None
