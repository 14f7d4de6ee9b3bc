"""Settings for reading. Each can be given for the whole run, or for one source in the YAML."""

import re
from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, field_serializer, model_validator

from vlmprep.config.fields import (
    FractionOrCount,
    PathOrUrl,
    SettingsGroup,
    Share,
    Size,
    added_setting,
    listed,
    pairs,
    setting,
)
from vlmprep.storage import redact

MOST_WEIGHT = 1000
EVERY_ENTRY = "(all of --dataset-info)"  # The path of the source that stands in where none is named.

ColumnField = Literal[
    "id", "prompt", "query", "response", "reasoning", "history", "messages", "system", "tools",
    "images", "audios", "videos", "chosen", "rejected", "kto_tag", "text", "options", "split", "objects",
    "video_start", "video_end", "clip", "sample_fps", "chat_template_kwargs", "enable_thinking",
]  # fmt: skip

FormatName = Literal["json", "jsonl", "csv", "tsv", "excel", "parquet", "arrow", "text", "webdataset"]


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("give a text encoding such as utf-8, cp1252, gbk or shift_jis") from None
    return name


def _delimiter(text: str) -> str:
    text = "\t" if text in ("tab", "\\t") else text
    if len(text) != 1 or text in '"\r\n':
        raise ValueError("give one character, such as ';', or the word tab")
    return text


def _resize(value: object) -> object:
    if value == "model":
        return value
    if not re.fullmatch("[0-9]+", str(value)) or not int(str(value)):
        raise ValueError("give the word model, or the longest side in pixels, such as 1024")
    return int(str(value))


def _image_format(text: str) -> str:
    text = text.lower().replace("jpg", "jpeg")
    if not re.fullmatch(r"png|(jpeg|webp)(:([1-9][0-9]?|100))?", text):
        raise ValueError("give png, jpeg or webp; the last two take a quality from 1 to 100, as in jpeg:85")
    return text


class ReadSettings(SettingsGroup):
    column: Annotated[dict[ColumnField, str], BeforeValidator(pairs)] = setting(
        {}, "Which column holds a field, such as prompt=question. Repeatable. Else detected.", metavar="FIELD=NAME"
    )
    map: str | Callable[..., object] | None = added_setting(
        None, "Your function from a raw row to a row, a list of rows, or None.", metavar="FILE.py:NAME"
    )
    where: str | None = added_setting(
        None, 'Read only the rows for which this is true: level >= 3 and subject != "logic".', metavar="EXPR"
    )
    keep: Annotated[list[str], BeforeValidator(listed)] = added_setting(
        [], "Carry this column to the output; NEW=NAME renames it. Repeatable.", metavar="NAME"
    )
    val_by: str = added_setting(
        "media",
        "What --val-size keeps on one side: rows that share a media item, only equal rows, or a column's value.",
        metavar="media|row|COLUMN",
        min_length=1,
    )
    prompt_template: str | None = setting(
        None, 'Build the user turn from columns: "{question}\\nOptions: {options}".', metavar="TEXT"
    )
    response_template: str | None = setting(None, "Build the assistant turn from columns.", metavar="TEXT")
    system: str | None = setting(None, "System prompt for chats that have none.", metavar="TEXT")
    dataset_info: PathOrUrl | None = setting(
        None, "LLaMA-Factory's dataset_info.json or InternVL's meta file, whose names work as sources.", metavar="FILE"
    )
    limit: int | None = setting(None, "Read the first N rows of each source and split.", metavar="N", gt=0)
    subset: str | None = setting(None, "The configuration of a Hub dataset.", metavar="NAME")
    split: str | None = setting(None, "Read only this split. To hold rows out, give --val-size.", metavar="NAME")
    as_split: str | None = setting(
        None, "Put all that is read into this split, whatever the files' names say.", metavar="NAME", pattern=r"^\w+$"
    )
    revision: str | None = setting(
        None, "The branch, tag or commit of a Hub dataset. A model's goes in -m ID@REVISION.", metavar="REF"
    )
    format: FormatName | None = setting(
        None, "The sources' format. Else told by their names. The output's is --target."
    )
    encoding: Annotated[str, AfterValidator(_encoding)] | None = setting(
        None, "The encoding of text files that have no byte-order mark. Else UTF-8.", metavar="NAME"
    )
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = setting(
        None, "What separates the cells of a CSV file. Else detected.", metavar="CHAR"
    )
    quoting: Literal["auto", "cells", "none"] = added_setting(
        "auto", "Whether quotes enclose the cells of a CSV or TSV file, or are ordinary text."
    )
    sheet: str | None = setting(None, "The sheet of a workbook that holds the rows. Else detected.", metavar="NAME")
    json_key: str | None = setting(None, "The key of a JSON object that holds the rows. Else detected.", metavar="KEY")
    text_rows: Literal["line", "paragraph", "file"] = setting("line", "What makes one row of a plain text file.")
    media_root: PathOrUrl | None = setting(
        None, "Where relative media paths start. Else the source file's folder.", metavar="DIR"
    )
    fetch_media: bool = setting(False, "Download the media that rows name by http(s) URL.")
    resize: Annotated[Literal["model"] | int, BeforeValidator(_resize)] | None = added_setting(
        None, "Shrink images and videos to what the model sees, or to a longest side of N.", metavar="model|N"
    )
    image_format: Annotated[str, AfterValidator(_image_format)] | None = added_setting(
        None,
        "For images that are rewritten: png, jpeg or webp. Else png, and with --resize jpeg for a JPEG.",
        metavar="NAME[:QUALITY]",
    )
    boxes: Literal["pixels", "norm1", "norm1000", "as-typed"] | None = added_setting(
        None, "The scale of the bbox_2d and point_2d values in the text, which are then rewritten for the model."
    )
    box_frame: Literal["stored", "upright"] | None = added_setting(
        None, "Whether boxes are on the pixels as stored (the default), or on the image as its EXIF data turn it."
    )
    sample_fps: float | None = added_setting(
        None,
        "The rate of a list or folder of frames whose row gives none. Else 2. It does not thin out a video.",
        metavar="FPS",
        gt=0,
    )
    max_row_size: Size = setting(256 * 10**6, "Refuse a larger row.", metavar="SIZE", gt=0)
    max_nesting: int = setting(100, "Refuse a row that is nested deeper.", metavar="N", gt=0, le=400)
    max_media_size: Size = setting(10**9, "Refuse a larger media file or download.", metavar="SIZE", gt=0)
    max_pixels: int = setting(
        180 * 10**6,
        "Reject a larger image or frame. It scales nothing, unlike --resize and --processor-arg max_pixels=N.",
        metavar="N",
        gt=0,
    )

    @field_serializer("map")
    def _name_function(self, function: str | Callable[..., object] | None) -> str | None:
        return f"a Python function, {getattr(function, '__name__', 'with no name')}" if callable(function) else function


class RlSourceSettings(SettingsGroup):
    """What only `convert --target verl-rl` reads of a source. In a recipe, it is None for any other run."""

    ground_truth: Literal["auto", "answer", "boxed", "all"] | None = added_setting(
        None,
        r"verl-rl: the whole answer, what its last \boxed{} holds, or all that are listed. Else as its scorer needs.",
        metavar="answer|boxed|all",
    )


class MixEntry(SettingsGroup):
    """A source or a tokenized dataset, with its part in the mix."""

    path: PathOrUrl
    name: str | None = setting(None, "What the `source` column says. Else the path.")
    weight: float = setting(
        1.0, "How often each training row is used: 2 is twice, 0.5 a seeded half.", gt=0, le=MOST_WEIGHT
    )
    proportion: Share | None = added_setting(None, "Its share of the training split.", gt=0)

    @model_validator(mode="after")
    def _weight_or_proportion(self) -> Self:
        if self.proportion and self.weight != 1:
            raise ValueError("give a weight or a proportion, not both")
        return self

    @property
    def label(self) -> str:
        """What it is called in messages."""
        return redact(self.name or self.path)


class SourceSettings(MixEntry, ReadSettings, RlSourceSettings):
    """One source, with the run's reading settings filled in where it has none of its own."""

    val_size: FractionOrCount | None = added_setting(None, "Its own rows to hold out. Else it shares in --val-size.")
    tags: dict[str, str] = setting({}, "LLaMA-Factory's `tags`: the keys and role names inside a conversation.")
