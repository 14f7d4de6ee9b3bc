"""A loaded processor, and the text that it writes for media."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from PIL import Image

from vlmprep.errors import RowError, VlmprepError
from vlmprep.media.audio import count_samples
from vlmprep.media.loading import media_bytes
from vlmprep.media.video import VideoShape, describe_video
from vlmprep.model import stock
from vlmprep.model.arguments import bad_values
from vlmprep.model.families import Decoded, family_of
from vlmprep.model.fingerprint import fingerprint
from vlmprep.model.sidecar import Sidecar
from vlmprep.records import Chat, Media, MediaKind, ModelInfo, Reason

_REMEMBERED_SIZES = 2048
_PLAIN_SIZE = (448, 112)
_PLAIN_VIDEO = VideoShape(9000, 30.0, *_PLAIN_SIZE)


class Model:
    """`processor` is the stock one, or the tokenizer itself for a text-only model."""

    def __init__(
        self, name: str, processor: Any, processor_args: dict[str, Any], config: dict[str, Any], files: list[str]
    ) -> None:
        self._made_from = (name, processor, processor_args, config, files)
        self.processor = processor
        self.processor_args = processor_args
        self.files = files
        self.tokenizer = getattr(processor, "tokenizer", processor)
        template = processor.chat_template or self.tokenizer.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        self.family = family_of(processor)(processor, config)
        self.chat_template = self.family.chat_template(template)
        self.placeholders = self.family.placeholders()
        self.kinds = tuple(self.placeholders)
        self._image_text = lru_cache(_REMEMBERED_SIZES)(self.family.image_text)
        self._blank_texts = lru_cache(_REMEMBERED_SIZES)(self._expand_blanks)
        with self._blaming_settings():
            if "image" in self.kinds:
                self._image_text(*_PLAIN_SIZE)
            image_caps = self.family.image_caps()
        if processor_args:
            self._try_plain_media()
        self.info = ModelInfo(
            name=name,
            fingerprint=fingerprint(processor, self.tokenizer, template),
            processor=type(processor).__name__,
            pad_token_id=_pad_token_id(self.tokenizer),
            media_token_ids=self.family.media_token_ids(),
            image_caps=image_caps,
            unpackable=self.family.unpackable(),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, self._made_from

    def expand(self, kind: MediaKind, items: list[Media], fast: bool) -> list[str]:
        """The text that the stock processor puts in place of each placeholder of one chat.

        `fast` works from sizes and lengths; otherwise the media themselves go through the processor.
        """
        if kind == "video" and self._sidecar:
            return list(self._sidecar.call("expand", kind, items, fast))
        with self._blaming_row(kind):
            texts = self._expand_by_size(kind, items) if fast else None
            texts = texts or self._expand(kind, [stock.decode(self.processor, kind, item) for item in items])
        for text in texts:
            self.family.check_expansion(kind, text)
        return texts

    def reference_ids(self, text: str, chat: Chat) -> list[int]:
        """The stock processor's ids for a rendered chat and its media."""
        if self.processor is self.tokenizer:
            return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        if chat.videos and self._sidecar:
            return list(self._sidecar.call("reference_ids", text, chat))
        media = chat.media
        bos = self.tokenizer.bos_token
        options = {"add_special_tokens": False} if bos and text.startswith(bos) else {}
        with self._blaming_row("media"):
            decoded: Decoded = {kind: [stock.decode(self.processor, kind, m) for m in media[kind]] for kind in media}
            return [int(token) for token in stock.run(self.processor, [text], [decoded], **options)["input_ids"][0]]

    @cached_property
    def _sidecar(self) -> Sidecar | None:
        return Sidecar(self.info.name, self.processor_args) if hasattr(self.processor, "lacks_video") else None

    def _expand(self, kind: MediaKind, decoded: list[Any]) -> list[str]:
        return stock.expansions(self.processor, self.placeholders[kind], kind, decoded)

    def _expand_blanks(self, sizes: tuple[Any, ...]) -> list[str]:
        return self._expand("image", [Image.new("RGB", size) for size in sizes])

    def _expand_by_size(self, kind: MediaKind, items: list[Media]) -> list[str] | None:
        if kind == "image":
            sizes = tuple(item.size or stock.decode(self.processor, kind, item).size for item in items)
            texts = [self._image_text(*size) for size in sizes]
            return list(self._blank_texts(sizes)) if None in texts else texts  # type: ignore[return-value]
        if kind == "audio":
            rate = stock.audio_part(self.processor).sampling_rate
            texts = [self.family.audio_text(count_samples(media_bytes(item), rate)) for item in items]
            return None if None in texts else texts  # type: ignore[return-value]
        if self.family.takes_hollow_video:
            return self._expand(kind, [self._hollow_video(item) for item in items])
        return None

    def _hollow_video(self, item: Media) -> tuple[Any, Any]:
        """Frames that have a shape and no pixels."""
        import torch

        metadata = stock.plan_frames(self.processor, describe_video(media_bytes(item)))
        shape = (len(metadata.frames_indices), 3, metadata.height, metadata.width)
        return torch.empty(shape, dtype=torch.uint8, device="meta"), metadata

    @contextmanager
    def _blaming_row(self, kind: str) -> Iterator[None]:
        """A processor's error is the row's fault only if plain media get through."""
        try:
            yield
        except (RowError, VlmprepError):
            raise
        except Exception as error:
            self._try_plain_media()
            cause = " ".join(str(error).split()).rstrip(".")
            raise RowError(
                Reason.BAD_MEDIA, f"{self.info.processor} cannot take this {kind} ({cause}); resize or replace it"
            ) from None

    def _try_plain_media(self) -> None:
        with self._blaming_settings():
            if "image" in self.kinds:
                self._blank_texts((_PLAIN_SIZE,))
            if "video" in self.kinds and hasattr(self.processor, "video_processor"):
                stock.plan_frames(self.processor, _PLAIN_VIDEO)
            if "audio" in self.kinds:
                self._expand("audio", [np.zeros(stock.audio_part(self.processor).sampling_rate, np.float32)])

    @contextmanager
    def _blaming_settings(self) -> Iterator[None]:
        try:
            yield
        except VlmprepError:
            raise
        except Exception as error:
            raise bad_values(self.processor_args, error) from None


def _pad_token_id(tokenizer: Any) -> int:
    """Padding is never attended to or supervised, so any text token will do where there is none for it."""
    return next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)
