"""Small chats and images, and encoders that share one loaded model."""

from collections import Counter
from functools import cache
from unittest import mock

from tests.support.rows import picture
from vlmprep.config.model import ModelSettings
from vlmprep.encoding.encoder import Encoder
from vlmprep.encoding.fast_paths import FastPaths
from vlmprep.model.loading import load_model
from vlmprep.records import Chat, Media, Message, Part

FAST = FastPaths(skeletons=True, kernel=True, sized_media=["image"])
SLOW = FastPaths()
IMAGE = Part("image")


def turn(role, *parts, **fields):
    return Message(role, [Part("text", part) if isinstance(part, str) else part for part in parts], **fields)


def masked(text):
    return Part("text", text, masked=True)


def user(*parts):
    return turn("user", *parts)


def assistant(*parts, **fields):
    return turn("assistant", *parts, **fields)


def chat(*messages, **fields):
    return Chat("7", "test", list(messages), **fields)


def as_dicts(messages):
    """For the oracle: text-only messages with string content."""
    return [{"role": message.role, "content": "".join(part.text for part in message.content)} for message in messages]


def image_media(width=40, height=30):
    return Media(picture((width, height), "teal"), "picture.png", (width, height))


@cache
def _loaded(name, arguments):
    return load_model(name, dict(arguments))


def encoder_for(model, **settings):
    with mock.patch("vlmprep.encoding.encoder.load_model", lambda name, args: _loaded(name, tuple(args.items()))):
        return Encoder(ModelSettings(model=str(model), **settings))


def outcome(result):
    if isinstance(result, Exception):
        return result.reason
    arrays = (result.input_ids, result.labels, result.rejected_input_ids, result.rejected_labels)
    return [array.tolist() for array in arrays if array is not None], list(result.media_spans)


def encode(encoder, row, notes=None):
    """The sample or the error, which must be the same with every fast path on and with all off."""
    fast_notes, slow_notes = Counter(), Counter()
    (fast,), (slow,) = encoder.encode([row], FAST, fast_notes), encoder.encode([row], SLOW, slow_notes)
    assert (outcome(fast), fast_notes) == (outcome(slow), slow_notes)
    if notes is not None:
        notes.update(fast_notes)
    return fast
