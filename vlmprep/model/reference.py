"""Runs the unmodified transformers processor on decoded media. The fast paths are checked against its results."""

import copy
from typing import Any

from vlmprep.errors import VlmprepError
from vlmprep.media.audio import read_audio
from vlmprep.media.fetch import media_bytes
from vlmprep.media.images import open_image
from vlmprep.media.video import VideoShape, describe_video, read_frames
from vlmprep.model import releases
from vlmprep.model.families.base import DecodedMedia, effective_settings
from vlmprep.model.torchless import quiet
from vlmprep.records import Media, MediaKind

_SEPARATOR = "(vlmprep item)"  # Stands between placeholders, to tell their expansions apart.


def sampling_rate(processor: Any) -> int:
    return int((getattr(processor, "feature_extractor", None) or processor.audio_processor).sampling_rate)


def decode(processor: Any, kind: MediaKind, media: Media) -> Any:
    """Return a PIL image, a mono waveform, or a video's sampled frames with their metadata."""
    data = media_bytes(media)
    if kind == "image":
        return open_image(data)
    if kind == "audio":
        return read_audio(data, sampling_rate(processor))
    metadata = plan_frames(processor, describe_video(data))
    return read_frames(data, [int(index) for index in metadata.frames_indices]), metadata


def plan_frames(processor: Any, video: VideoShape) -> Any:
    """Return a video's metadata, with the frames that the processor's own sampling picks."""
    from transformers.video_utils import VideoMetadata

    metadata = VideoMetadata(video.frames, video.fps, video.width, video.height, video.frames / video.fps, "pyav")
    settings = effective_settings(processor, "video_processor")
    indices = range(video.frames)
    if settings.get("do_sample_frames"):
        with quiet():
            indices = processor.video_processor.sample_frames(metadata=metadata, **settings)
    # Rounding can make a sampler name the frame after the last, which transformers' own reader passes over too.
    metadata.frames_indices = [int(index) for index in indices if index < video.frames]
    return metadata


def run(processor: Any, texts: list[str], chats: list[DecodedMedia], **options: Any) -> Any:
    """Call the processor the way its `apply_chat_template` does."""
    if any(chat["image"] for chat in chats):
        options["images"] = [chat["image"] for chat in chats]
    if audios := [audio for chat in chats for audio in chat["audio"]]:
        options.update(audio=audios, sampling_rate=sampling_rate(processor))
    if videos := [video for chat in chats for video in chat["video"]]:
        frames, metadata = zip(*videos, strict=True)
        options.update(videos=list(frames), video_metadata=copy.deepcopy(list(metadata)), do_sample_frames=False)
        texts = releases.texts_for_videos(processor, texts)
    with quiet():
        return processor(text=texts, **releases.unread_call_settings(processor, options), **options)


def expansions(processor: Any, placeholder: str, kind: MediaKind, items: list[Any]) -> list[str]:
    """Return the text that a processor writes for each item, by recording what it passes to its tokenizer."""
    watched = copy.copy(processor)
    watched.tokenizer = recorder = _RecordingTokenizer(processor.tokenizer)
    chat: DecodedMedia = {"image": [], "audio": [], "video": [], kind: items}
    run(watched, [_SEPARATOR + (placeholder + _SEPARATOR) * len(items)], [chat])
    texts = recorder.recorded.split(_SEPARATOR)[1:-1]
    if len(texts) != len(items):
        raise VlmprepError(
            f"{type(processor).__name__} does not expand {kind} placeholders in the text, so vlmprep cannot place "
            "labels around them. Use `vlmprep convert` and let the trainer tokenize."
        )
    return texts


class _RecordingTokenizer:
    """A tokenizer that records the text with separators that it is given."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.recorded = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: Any, *args: Any, **kwargs: Any) -> Any:
        first = text if isinstance(text, str) else text[0]
        if _SEPARATOR in first:
            self.recorded = first
        return self._tokenizer(text, *args, **kwargs)
