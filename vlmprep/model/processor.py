"""Loads a processor as a `Model`, which knows the text that the processor writes for each media item."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from PIL import Image

from vlmprep.errors import RowError, UsageError, VlmprepError
from vlmprep.media.audio import count_samples
from vlmprep.media.fetch import media_bytes
from vlmprep.media.video import VideoShape, describe_video
from vlmprep.model import reference
from vlmprep.model.families import FAMILIES, family_of
from vlmprep.model.files import ModelFiles, find_files, first_sentence
from vlmprep.model.lengths import length_limits
from vlmprep.model.settings import (
    apply_arguments,
    check_tokenizer_takes,
    fingerprint,
    settings_error,
    tokenizer_arguments,
)
from vlmprep.model.torchless import Sidecar, has_torch, quiet, skip_torch, tokenizer_warnings
from vlmprep.records import Chat, Media, MediaKind, ModelInfo, Reason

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
        self.family = family_of(processor)(processor, config)
        self.chat_template = self.family.chat_template(template)
        self.placeholders = self.family.placeholders()
        self.kinds = tuple(self.placeholders)
        self._image_text = lru_cache(_CACHED_SIZES)(self.family.image_text)
        self._blank_texts = lru_cache(_CACHED_SIZES)(self._expand_blanks)
        with self._as_settings_error():
            if "image" in self.kinds:
                self._image_text(*_PROBE_SIZE)
            image_caps = self.family.image_caps()
        if processor_args:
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
            unpackable=self.family.unpackable(),
            **length_limits(config),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, self._arguments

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
        return Sidecar(self.info.name, self.processor_args) if hasattr(self.processor, "lacks_video") else None

    def _decode(self, kind: MediaKind, items: list[Media]) -> list[Any]:
        return [reference.decode(self.processor, kind, item) for item in items]

    def _expand(self, kind: MediaKind, decoded: list[Any]) -> list[str]:
        return reference.expansions(self.processor, self.placeholders[kind], kind, decoded)

    def _expand_blanks(self, sizes: tuple[Any, ...]) -> list[str]:
        return self._expand("image", [Image.new("RGB", size) for size in sizes])

    def _expand_by_size(self, kind: MediaKind, items: list[Media]) -> list[str] | None:
        if kind == "image":
            sizes = tuple(item.size or reference.decode(self.processor, kind, item).size for item in items)
            texts = [self._image_text(*size) for size in sizes]
            return list(self._blank_texts(sizes)) if None in texts else texts  # type: ignore[return-value]
        if kind == "audio":
            rate = reference.sampling_rate(self.processor)
            texts = [self.family.audio_text(count_samples(media_bytes(item), rate)) for item in items]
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


def load_model(name: str, processor_args: dict[str, Any]) -> Model:
    """Load a Hub id's or a folder's processor, with no weights and no remote code."""
    files = find_files(name)
    sets_video = any(word in key for key in processor_args for word in ("video", "frame", "fps"))
    if files.is_text_only or (files.processor_class in FAMILIES and not sets_video):
        skip_torch()
    import transformers  # noqa: F401  (It sets up its logger on import, which must come before `quiet`.)

    with tokenizer_warnings() as warnings:
        processor = _load_processor(name, files, tokenizer_arguments(processor_args))
    with quiet():
        processor = apply_arguments(processor, processor_args)
        model = Model(name, processor, processor_args, files.read("config.json"), files.paths())
    model.warnings += map(_with_advice, warnings)
    return model


def _with_advice(warning: str) -> str:
    advice = " Give --processor-arg fix_mistral_regex=true, or =false to keep these tokens."
    return f"transformers warns: {warning}{advice if 'fix_mistral_regex' in warning else ''}"


def wrap_processor(processor: Any, processor_args: dict[str, Any]) -> Model:
    """Wrap a processor or tokenizer that the user loaded, and leave the user's object as it is."""
    tokenizer = getattr(processor, "tokenizer", processor)
    for part in (processor, tokenizer):
        if type(part).__name__ == "MistralCommonBackend":  # It has no template to compare, so its folder is loaded.
            return load_model(os.path.dirname(os.path.abspath(part._tokenizer_path)), processor_args)
    name = tokenizer.name_or_path
    try:
        config = find_files(name).read("config.json")
    except UsageError:
        config = {}  # The processor was built in memory, or its folder is gone.
    with quiet():
        return Model(name, apply_arguments(processor, processor_args), processor_args, config, [])


def _load_processor(name: str, files: ModelFiles, tokenizer_args: dict[str, bool]) -> Any:
    import transformers

    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True, **tokenizer_args}
    # Where mistral-common is installed, transformers would prefer its tokenizer, which has no chat template or offsets.
    options["mistral_format"] = False
    if files.commit:
        options["revision"] = files.commit
    try:
        if files.is_text_only:
            processor = transformers.AutoTokenizer.from_pretrained(name, **options)
        elif has_torch():
            processor = transformers.AutoProcessor.from_pretrained(name, **options)
        else:
            processor = _load_without_video(getattr(transformers, str(files.processor_class)), name, options)
    except Exception as error:  # transformers raises all sorts on files that it cannot use.
        raise UsageError(_load_error(name, error)) from None
    tokenizer = getattr(processor, "tokenizer", processor)
    if not hasattr(tokenizer, "get_vocab") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{name} has no tokenizer. Give a chat model, or save its tokenizer in the same folder.")
    check_tokenizer_takes(tokenizer, tokenizer_args)
    return processor


def _load_without_video(cls: Any, name: str, options: dict[str, Any]) -> Any:
    """Load a processor without its video component, which is the only one that needs torch."""
    kept = [part for part in cls.get_attributes() if part != "video_processor"]
    if kept == cls.get_attributes():
        return cls.from_pretrained(name, **options)
    subclass: Any = type(cls.__name__, (cls,), {"get_attributes": classmethod(lambda _: kept), "lacks_video": True})
    return subclass.from_pretrained(name, video_processor=None, **options)


def _load_error(name: str, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return f"{name} needs code of its own, which vlmprep never runs. Use a version that transformers supports."
    fix = "Install what it names" if isinstance(error, ImportError) else "Check its files, or upgrade transformers"
    return f"Cannot load the processor of {name}: {first_sentence(error)}. {fix}."
