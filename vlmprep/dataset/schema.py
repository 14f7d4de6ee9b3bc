"""The columns of each stage. Those of `SHARED` are format version 2, and all others version 1."""

import json
from collections.abc import Collection

import pyarrow as pa

from vlmprep.dataset.manifest import Stage
from vlmprep.records import Kind

TOKENS = pa.list_(pa.int32())
MEDIA = pa.list_(pa.struct([("bytes", pa.binary()), ("path", pa.string())]))
MEDIA_COLUMNS = ("images", "audios", "videos")
CONTENT = pa.list_(pa.struct([("type", pa.string()), ("text", pa.string())]))
SPANS = pa.list_(pa.struct([("kind", pa.string()), ("start", pa.int32()), ("end", pa.int32())]))

_MASKABLE_CONTENT = pa.list_(pa.struct([*CONTENT.value_type, ("masked", pa.bool_())]))

# Audio and video stay encoded: `datasets` would need torchcodec to decode them, and the collator does it anyway.
_FEATURES = {
    "images": [{"_type": "Image"}],
    "audios": [{"decode": False, "_type": "Audio"}],
    "videos": [{"decode": False, "_type": "Video"}],
}


def schema(**columns: pa.DataType) -> pa.Schema:
    """Return a schema with the metadata by which `datasets` knows its media columns."""
    features = {name: feature for name, feature in _FEATURES.items() if columns.get(name) == MEDIA}
    return pa.schema(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})


_NAMES = {"id": pa.string(), "source": pa.string()}
_MEDIA = dict.fromkeys(MEDIA_COLUMNS, MEDIA)
_EXTENT = {"length": pa.int32(), **_MEDIA, "media_spans": SPANS}


def _chat(content: pa.DataType) -> pa.Schema:
    calls = pa.list_(pa.struct(dict.fromkeys(("name", "arguments", "id"), pa.string())))
    message = {
        "role": pa.string(),
        "content": content,
        "reasoning_content": pa.string(),
        "tool_calls": calls,
        "tool_call_id": pa.string(),
        "name": pa.string(),
        "weight": pa.int8(),
    }
    messages = pa.list_(pa.struct(message))
    endings = {"chosen": messages, "rejected": messages}
    return schema(
        **_NAMES, messages=messages, **_MEDIA, tools=pa.string(), **endings, label=pa.bool_(), text=pa.string()
    )


CHAT = _chat(CONTENT)
CHAT_WITH_MASKS = _chat(_MASKABLE_CONTENT)  # For a dataset in which some text is masked.
_BOX = pa.struct({"coordinates": pa.list_(pa.float64()), "image": pa.int32(), "label": pa.string(), "bare": pa.bool_()})
# The fields of a `Chat` that become a column only in a dataset where some row has one. It is null in the other rows.
OPTIONAL_CHAT_COLUMNS = {
    "grounding": pa.struct(
        {
            "boxes": pa.list_(_BOX),
            "refs": pa.list_(pa.string()),
            "written_as": pa.string(),
            "extents": pa.list_(pa.list_(pa.int32())),
        }
    ),
    "template_args": pa.string(),
}
TOKENIZED = schema(**_NAMES, input_ids=TOKENS, labels=TOKENS, **_EXTENT, plain_text=pa.bool_())
KTO = schema(**_NAMES, input_ids=TOKENS, labels=TOKENS, label=pa.bool_(), **_EXTENT)
PREFERENCE = schema(
    **_NAMES,
    chosen_input_ids=TOKENS,
    chosen_labels=TOKENS,
    rejected_input_ids=TOKENS,
    rejected_labels=TOKENS,
    **_EXTENT,
)
PACKED = schema(
    ids=pa.list_(pa.string()),
    sources=pa.list_(pa.string()),
    input_ids=TOKENS,
    labels=TOKENS,
    seq_lengths=TOKENS,
    **_MEDIA,
    image_counts=TOKENS,
    audio_counts=TOKENS,
    video_counts=TOKENS,
)
# Packs whose samples share prefixes. No token column has its usual name, so no collator takes one for a plain pack.
SHARED = schema(
    ids=pa.list_(pa.string()),
    sources=pa.list_(pa.string()),
    tail_input_ids=TOKENS,
    tail_labels=TOKENS,
    tail_lengths=TOKENS,
    **_MEDIA,
    image_counts=TOKENS,
    audio_counts=TOKENS,
    video_counts=TOKENS,
    prefix_lengths=TOKENS,
    prefix_image_counts=TOKENS,
    prefix_audio_counts=TOKENS,
    prefix_video_counts=TOKENS,
)

# No kept column may have one of these names at any stage, so that it can go through all of them.
OWN_COLUMNS = {name for columns in (CHAT, TOKENIZED, KTO, PREFERENCE, PACKED) for name in columns.names}
OWN_COLUMNS |= OPTIONAL_CHAT_COLUMNS.keys()


def chat_columns(has_masks: bool, filled: Collection[str]) -> pa.Schema:
    """Return the columns of a chat dataset, with those of the optional ones that are among `filled`."""
    columns = CHAT_WITH_MASKS if has_masks else CHAT
    for name, type in OPTIONAL_CHAT_COLUMNS.items():
        if name in filled:
            columns = columns.append(pa.field(name, type))
    return columns


def columns_of(stage: Stage, kinds: Collection[Kind]) -> pa.Schema:
    """Return the columns of a dataset of this stage whose rows are of these kinds."""
    if stage != "tokenized":
        return CHAT if stage == "chat" else PACKED
    if "preference" in kinds:
        return PREFERENCE
    return KTO if "kto" in kinds else TOKENIZED
