"""Defines `Model`: a loaded processor, with the text that it writes for each media item."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from tokenizers import AddedToken

from vlmprep.errors import RowError, UsageError, VlmprepError
from vlmprep.media.audio import count_samples
from vlmprep.media.fetch import media_bytes
from vlmprep.media.video import VideoShape, describe_video
from vlmprep.model import reference
from vlmprep.model.counting import ImageCounter
from vlmprep.model.families import family_of
from vlmprep.model.families.base import Family
from vlmprep.model.lengths import length_limits
from vlmprep.model.packing_risks import packing_rules
from vlmprep.model.releases import first_safe_release
from vlmprep.model.settings import (
    fingerprint,
    settings_error,
)
from vlmprep.model.torchless import Sidecar
from vlmprep.model.video_sizes import SeenVideo, seen_video
from vlmprep.records import Chat, Media, MediaKind, ModelInfo, Reason

_Result = TypeVar("_Result")

_CACHED_SIZES = 2048
_PROBE_SIZE = (448, 112)
_PROBE_VIDEO = VideoShape(9000, 30.0, *_PROBE_SIZE)


class Model:
    """A loaded processor with its family's rules. For a text-only model, `processor` is the tokenizer itself."""

    def __init__(
        self, name: str, processor: Any, processor_args: dict[str, Any], config: dict[str, Any], files: list[str]
    ) -> None:
        self._arguments = (name, processor, processor_args, config, files)
        self.processor = processor
        self.processor_args = processor_args
        self.files = files
        self.warnings: list[str] = []  # What the user should hear about its tokens.
        self.tokenizer = getattr(processor, "tokenizer", processor)
        template = processor.chat_template or self.tokenizer.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        self._own_template = template
        self.family = family_of(processor)(processor, config, processor_args)
        self.chat_template = self.family.chat_template(template)
        self.placeholders = self.family.placeholders()
        self.kinds = tuple(self.placeholders)
        self._image_text = lru_cache(_CACHED_SIZES)(self._count_image)
        self._blank_texts = lru_cache(_CACHED_SIZES)(self._expand_blanks)
        self._counter = ImageCounter(processor, self._expand_blank, self.family.has_tested_count)
        with self._as_settings_error():
            has_formula = "image" in self.kinds and type(self.family).image_text is not Family.image_text
            formula_fails = has_formula and not self._if_it_fits(self.family.image_text, *_PROBE_SIZE)
            image_caps = self._if_it_fits(self.family.image_caps) or []
        if processor_args or formula_fails:
            self._probe_media()
        # Padding is never attended to or supervised, so any text token will do where there is none for it.
        pad_ids = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        self.info = ModelInfo(
            name=name,
            fingerprint=fingerprint(processor, self.tokenizer, template),
            processor=type(processor).__name__,
            pad_token_id=next(token for token in pad_ids if token is not None),
            media_token_ids=self.family.media_token_ids(),
            image_caps=image_caps,
            **packing_rules(self.family),
            packs_need_transformers=first_safe_release(config),
            **length_limits(config),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, self._arguments

    def add_tokens(self, tokens: list[str]) -> None:
        """Make each of these one token. They are not special, so decoding never skips them."""
        known = self.tokenizer.get_added_vocab()
        self.tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in known])
        for token in tokens:
            # A byte-level decoder takes letters such as é for bytes, even in an added token.
            if "\ufffd" in self.tokenizer.decode([self.tokenizer.convert_tokens_to_ids(token)]).replace(token, ""):
                raise UsageError(
                    f"--add-token: this tokenizer would garble {token!r} whenever the model writes it. Spell it "
                    "without accents, or leave it out."
                )
        self.info.added_tokens = list(dict.fromkeys(tokens))
        self.info.vocab_size = max(self.tokenizer.get_vocab().values()) + 1
        self.info.fingerprint = fingerprint(self.processor, self.tokenizer, self._own_template)

    def expand(self, kind: MediaKind, items: list[Media], fast: bool) -> list[str]:
        """Return the text that the processor puts in place of each placeholder of one chat.

        `fast` works from sizes and lengths; otherwise the media themselves go through the processor.
        """
        if kind == "video" and self._sidecar:
            return list(self._sidecar.call("expand", kind, items, fast))
        with self._as_row_error(kind):
            texts = self._expand_by_size(kind, items) if fast else None
            texts = texts or self._expand(kind, self._decode(kind, items))
        for text in texts:
            self.family.check_expansion(kind, text)
        return texts

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        """Return the width and height at which the model sees such an image, or None if that is not known.

        The size may be larger than the image's, or have other proportions. An image of that size may get other tokens.
        """
        if "image" not in self.kinds:
            return None
        with self._as_row_error("image"):
            return self._if_it_fits(self.family.seen_size, width, height)

    def counts_by_size(self, kind: MediaKind) -> bool:
        """Tell whether several items of this kind are counted without the processor's work on pixels or samples."""
        if kind == "video":
            return self.family.takes_meta_video
        if kind == "image":
            return self._image_texts((_PROBE_SIZE, _PROBE_SIZE)) is not None
        return self._if_it_fits(self.family.audio_text, 16_000) is not None

    def seen_video(self, video: VideoShape) -> SeenVideo:
        """Return the frames that the model sees of such a video, and the smallest size that gives the same tokens."""
        if self._sidecar:
            return SeenVideo(*self._sidecar.call("seen_video", video))
        with self._as_row_error("video"):
            return seen_video(self.family, video)

    def reference_ids(self, text: str, chat: Chat) -> list[int]:
        """Return the unmodified processor's ids for a rendered chat and its media."""
        if self.processor is self.tokenizer:
            return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        if chat.videos and self._sidecar:
            return list(self._sidecar.call("reference_ids", text, chat))
        bos = self.tokenizer.bos_token
        options = {"add_special_tokens": False} if bos and text.startswith(bos) else {}
        with self._as_row_error("media"):
            decoded = {kind: self._decode(kind, items) for kind, items in chat.media.items()}
            ids = reference.run(self.processor, [text], [decoded], **options)["input_ids"][0]
            return [int(token) for token in ids]

    @cached_property
    def _sidecar(self) -> Sidecar | None:
        if not hasattr(self.processor, "lacks_video"):
            return None
        sidecar = Sidecar(self.info.pinned_name, self.processor_args)
        if self.info.added_tokens:
            sidecar.call("add_tokens", self.info.added_tokens)
        return sidecar

    def _decode(self, kind: MediaKind, items: list[Media]) -> list[Any]:
        return [reference.decode(self.processor, kind, item) for item in items]

    def _expand(self, kind: MediaKind, decoded: list[Any]) -> list[str]:
        return reference.expansions(self.processor, self.placeholders[kind], kind, decoded)

    def _expand_blanks(self, sizes: tuple[Any, ...]) -> list[str]:
        return self._expand("image", [Image.new("RGB", size) for size in sizes])

    def _expand_blank(self, width: int, height: int) -> str:
        return self._blank_texts(((width, height),))[0]

    def _if_it_fits(self, method: Callable[..., _Result], *args: Any) -> _Result | None:
        """Call one of the family's fast paths, or return None if it relies on what this transformers does not have."""
        try:
            return method(*args)
        except (AttributeError, ImportError, KeyError, NotImplementedError, TypeError):
            return None

    def _count_image(self, width: int, height: int) -> str | None:
        return self._if_it_fits(self.family.image_text, width, height) or self._counter.text(width, height)

    def _image_texts(self, sizes: tuple[Any, ...]) -> list[str] | None:
        """Return the texts for one chat's images without running the processor, or None if that cannot be done."""
        if len(sizes) > 1 and type(self.family) is Family:
            return None  # A processor that is not known may treat several images in its own way.
        if len(sizes) > 1 and self.family.fixes_several_images:
            return self._blank_texts((_PROBE_SIZE, _PROBE_SIZE))[:1] * len(sizes)
        texts = [self._image_text(*size) for size in sizes]
        return None if None in texts else texts  # type: ignore[return-value]

    def _expand_by_size(self, kind: MediaKind, items: list[Media]) -> list[str] | None:
        if kind == "image":
            sizes = tuple(item.size or reference.decode(self.processor, kind, item).size for item in items)
            return self._image_texts(sizes) or list(self._blank_texts(sizes))
        if kind == "audio":
            rate = reference.sampling_rate(self.processor)
            lengths = [count_samples(media_bytes(item), rate) for item in items]
            texts = [self._if_it_fits(self.family.audio_text, length) for length in lengths]
            return None if None in texts else texts  # type: ignore[return-value]
        if self.family.takes_meta_video:
            return self._expand(kind, [self._meta_video(item) for item in items])
        return None

    def _meta_video(self, item: Media) -> tuple[Any, Any]:
        """Return a video's sampled frames as a meta tensor, which has a shape and no pixels, and their metadata."""
        import torch

        metadata = reference.plan_frames(self.processor, describe_video(media_bytes(item)))
        shape = (len(metadata.frames_indices), 3, metadata.height, metadata.width)
        return torch.empty(shape, dtype=torch.uint8, device="meta"), metadata

    @contextmanager
    def _as_row_error(self, kind: str) -> Iterator[None]:
        """Turn a processor's error into a `RowError`, or a `UsageError` if it also fails on ordinary probe media."""
        try:
            yield
        except (RowError, VlmprepError):
            raise
        except Exception as error:
            self._probe_media()
            cause = " ".join(str(error).split()).rstrip(".")
            message = f"{self.info.processor} cannot take this {kind} ({cause}); resize or replace it"
            raise RowError(Reason.BAD_MEDIA, message) from None

    def _probe_media(self) -> None:
        with self._as_settings_error():
            if "image" in self.kinds:
                self._blank_texts((_PROBE_SIZE,))
            if "video" in self.kinds and hasattr(self.processor, "video_processor"):
                reference.plan_frames(self.processor, _PROBE_VIDEO)
            if "audio" in self.kinds:
                self._expand("audio", [np.zeros(reference.sampling_rate(self.processor), np.float32)])

    @contextmanager
    def _as_settings_error(self) -> Iterator[None]:
        try:
            yield
        except VlmprepError:
            raise
        except Exception as error:
            raise settings_error(self.processor_args, error) from None
