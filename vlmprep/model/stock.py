"""Running the stock processor on decoded media."""

import copy
from typing import Any

from vlmprep.errors import VlmprepError
from vlmprep.media.audio import read_audio
from vlmprep.media.images import open_image
from vlmprep.media.loading import media_bytes
from vlmprep.media.video import VideoShape, describe_video, read_frames
from vlmprep.model.families import Decoded, effective_settings
from vlmprep.model.process import quiet
from vlmprep.records import Media, MediaKind

_FENCE = "(vlmprep item)"


def audio_part(processor: Any) -> Any:
    return getattr(processor, "feature_extractor", None) or getattr(processor, "audio_processor", None)


def decode(processor: Any, kind: MediaKind, media: Media) -> Any:
    data = media_bytes(media)
    if kind == "image":
        return open_image(data)
    if kind == "audio":
        return read_audio(data, audio_part(processor).sampling_rate)
    metadata = plan_frames(processor, describe_video(data))
    return read_frames(data, [int(index) for index in metadata.frames_indices]), metadata


def plan_frames(processor: Any, video: VideoShape) -> Any:
    """A video's metadata, with the frames that the processor's own sampling picks."""
    from transformers.video_utils import VideoMetadata

    metadata = VideoMetadata(video.frames, video.fps, video.width, video.height, video.frames / video.fps, "pyav")
    settings = effective_settings(processor.video_processor, getattr(processor, "videos_kwargs", {}))
    indices = range(video.frames)
    if settings.get("do_sample_frames"):
        with quiet():
            indices = processor.video_processor.sample_frames(metadata=metadata, **settings)
    # Rounding can make a sampler name the frame after the last, which transformers' own reader passes over too.
    metadata.frames_indices = [int(index) for index in indices if index < video.frames]
    return metadata


def run(processor: Any, texts: list[str], chats: list[Decoded], **options: Any) -> Any:
    """Call the processor the way its `apply_chat_template` does."""
    if any(chat["image"] for chat in chats):
        options["images"] = [chat["image"] for chat in chats]
    if audios := [audio for chat in chats for audio in chat["audio"]]:
        options.update(audio=audios, sampling_rate=audio_part(processor).sampling_rate)
    if videos := [video for chat in chats for video in chat["video"]]:
        frames, metadata = zip(*videos, strict=True)
        options.update(videos=list(frames), video_metadata=copy.deepcopy(list(metadata)), do_sample_frames=False)
    with quiet():
        return processor(text=texts, **options)


def expansions(processor: Any, placeholder: str, kind: MediaKind, items: list[Any]) -> list[str]:
    """What any processor writes for each item: fence the placeholders, and see what reaches the tokenizer."""
    spy = copy.copy(processor)
    spy.tokenizer = listener = _Listener(processor.tokenizer)
    chat: Decoded = {"image": [], "audio": [], "video": [], kind: items}
    run(spy, [_FENCE + (placeholder + _FENCE) * len(items)], [chat])
    pieces = listener.heard.split(_FENCE)[1:-1]
    if len(pieces) != len(items):
        raise VlmprepError(
            f"{type(processor).__name__} does not expand {kind} placeholders in the text, so vlmprep cannot place "
            "labels around them. Use `vlmprep convert` and let the trainer tokenize."
        )
    return pieces


class _Listener:
    """A tokenizer that remembers the fenced text that it is given."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.heard = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: Any, *args: Any, **kwargs: Any) -> Any:
        first = text if isinstance(text, str) else text[0]
        if _FENCE in first:
            self.heard = first
        return self._tokenizer(text, *args, **kwargs)
