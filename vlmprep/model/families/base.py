"""Defines `Family`, the rules for a processor's media, and lists the architectures whose samples can be packed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vlmprep.errors import DataError, RowError
from vlmprep.model.masks import TwoWay
from vlmprep.model.releases import call_settings
from vlmprep.notes import Note
from vlmprep.records import ImageCap, MediaKind, Reason, Tokens

# Restarted positions keep packed samples apart only where every layer is attention whose mask is built from them.
# Recurrent and convolutional layers, ALiBi and older mask code all let one sample see the last, with no error.
# So only these architectures, which the tests prove, are packed. One with sliding windows is also listed in masks.py.
TEXT_MODELS = frozenset(
    """apertus arcee cohere cohere2 deepseek_v3 ernie4_5 exaone4 gemma gemma2 gemma3_text gemma4_text glm glm4 glm4_moe
    gpt2 gpt_neox gpt_oss granite granitemoe helium llama llama4_text ministral ministral3 mistral mixtral nemotron olmo
    olmo2 olmo3 olmoe phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe seed_oss smollm3 stablelm starcoder2""".split()  # noqa: SIM905
)
# These wrap a text model, which must be proven too: one of the above, or their own, named TYPE_text.
MEDIA_MODELS = frozenset(
    """gemma3 gemma4 gemma4_unified glm46v glm4v glm4v_moe idefics3 internvl llava llava_next llava_onevision mistral3
    qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_vl qwen3_vl qwen3_vl_moe smolvlm""".split()  # noqa: SIM905
)
# These are other names for parts of the architectures above.
_ALIASES = {"qwen2_5_omni_thinker": "qwen2_5_omni"}
_BORROWED_TEXT_MODELS = {"glm46v": "glm4v_text"}
# Flash attention's sequence lengths describe the text, and must reach the text model's attention and nothing else.
_DROP_LENGTHS = frozenset({"nemotron", "stablelm"})
_GIVE_LENGTHS_TO_TOWER = frozenset({"llava"})

# The control tokens of Qwen, Llama, LLaVA and Gemma that NeMo Automodel never supervises.
SKIPPED_TOKENS = frozenset(
    """<|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>
    <|begin_of_text|> <|end_of_text|> <|finetune_right_pad_id|> <|step_id|> <|start_header_id|> <|end_header_id|>
    <|eom_id|> <|eot_id|> <|python_tag|> <|image|> <image> <pad> <image_soft_token>""".split()  # noqa: SIM905
)

# The attributes that show that a processor takes each kind of media.
_COMPONENTS: dict[MediaKind, tuple[str, ...]] = {
    "image": ("image_processor",),
    "audio": ("feature_extractor", "audio_processor"),
    "video": ("video_processor", "lacks_video"),
}
# Each component of a processor, and the attribute that holds what the processor passes to it on every call.
CALL_SETTINGS = {
    "image_processor": "images_kwargs",
    "video_processor": "videos_kwargs",
    "feature_extractor": "audio_kwargs",
}

_FRAMES_NOT_CAPPED = Note(
    "frames_not_capped",
    "rows have a video, and on this model max_pixels reaches only images",
    "Give --processor-arg video_processor.max_pixels=N to cap each frame, or write image_processor.max_pixels=N.",
)

# One sample's media: PIL images, mono waveforms, and pairs of sampled frames and their metadata.
DecodedMedia = dict[MediaKind, list[Any]]


@dataclass
class Segment:
    """One sample with its decoded media, and the row of the batch that it sits in."""

    id: str
    row: int
    input_ids: Tokens  # None for a part of a sample, whose tokens the family checks itself.
    media: DecodedMedia

    def part(self, **media: list[Any]) -> "Segment":
        """Return a part of the sample that has only these media, given by kind."""
        only: Any = {"image": [], "audio": [], "video": []} | media
        return Segment(self.id, self.row, None, only)

    def mismatch(self, stored: str, made: str) -> DataError:
        return DataError(
            f"Sample {self.id} has tokens for {stored}, but its media give {made}. Its media or the processor "
            "changed since it was tokenized: pass rows as they are stored, or prepare the dataset again."
        )


# A function that returns the processor's tensors for some samples' media, after checking them against their tokens.
Featurize = Callable[[list[Segment]], dict[str, Any]]


def effective_settings(processor: Any, name: str) -> dict[str, Any]:
    """Return a component's own settings, overruled by those that its processor passes on every call."""
    component = getattr(processor, name)
    keys = getattr(getattr(component, "valid_kwargs", None), "__annotations__", {})
    return {key: getattr(component, key, None) for key in keys} | call_settings(processor, CALL_SETTINGS[name])


class Family:
    """The rules that hold for any processor. A subclass overrides what it can do faster, or must do otherwise."""

    model_type: str | None = None  # The usual model, assumed where a processor comes with no config.json.
    takes_meta_video = False  # Whether the video processor runs on meta tensors, which have only a shape.
    has_tested_count = False  # Whether the tests show that the processor's own size-to-tokens method is right.
    fixes_several_images = False  # Whether all images get one text, whatever their sizes, where a chat has several.
    caps_frames_apart = False  # Whether frames have a `max_pixels` of their own, which `cap_frames` applies.

    def __init__(self, processor: Any, config: dict[str, Any], processor_args: dict[str, Any] | None = None) -> None:
        self.processor = processor
        self.config = config
        self._processor_args = processor_args or {}

    def is_given(self, component: str, *keys: str) -> bool:
        """Tell whether the user gave a component one of these settings."""
        return any(key in self._processor_args or f"{component}.{key}" in self._processor_args for key in keys)

    @classmethod
    def video_settings(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Return the user's settings for the video processor, with those that they imply."""
        implied = {"do_sample_frames": True} if given.get("fps") or given.get("num_frames") else {}
        return implied | given

    @classmethod
    def cap_frames(cls, processor: Any, pixels: int) -> dict[str, Any]:
        """Return the video processor's settings that leave each frame at most this many pixels."""
        return {"max_pixels": pixels}

    @classmethod
    def read_from_call(cls, component: str, given: dict[str, Any]) -> dict[str, Any]:
        """Return those of a component's settings that the processor reads only from the arguments of a call."""
        return {}

    def unpackable(self) -> str | None:
        """Return the reason why samples cannot share a row, or None if they can."""
        # With no config, the family's usual model is assumed. A tokenizer alone says nothing of its model.
        assumed = self.model_type or (type(self.processor).__name__ if self.placeholders() else None)
        outer = self._outer_type() or assumed
        text = self.config.get("text_config") or self.config
        if text.get("use_bidirectional_attention") in (True, "all"):
            return f"in this {outer}, all text attends in both directions"
        inner = (self.config.get("text_config") or {}).get("model_type", outer)
        own = {outer, f"{outer}_text", _BORROWED_TEXT_MODELS.get(str(outer))}
        if outer is None or (outer in TEXT_MODELS | MEDIA_MODELS and inner in TEXT_MODELS | own):
            return None
        name = inner if outer in MEDIA_MODELS else outer
        return f"{name} is not among the architectures that are proven to keep packed samples apart"

    def takes_lengths(self, has_media: bool) -> bool:
        """Tell whether flash attention's sequence lengths keep the samples of such a batch apart."""
        outer = self._outer_type() or self.model_type
        if (self.config.get("text_config") or {}).get("model_type", outer) in _DROP_LENGTHS:
            return False
        return not has_media or outer in MEDIA_MODELS - _GIVE_LENGTHS_TO_TOWER

    def _outer_type(self) -> str | None:
        name = self.config.get("model_type")
        return _ALIASES.get(str(name), name)

    def chat_template(self, own: str | None) -> str | None:
        """Return the template that the processor applies, given the one in the model's files."""
        return own

    def placeholders(self) -> dict[MediaKind, str]:
        """Return the text that a rendered template holds for one item, for each kind that the model takes."""
        return {
            kind: str(token)
            for kind, names in _COMPONENTS.items()
            if any(hasattr(self.processor, name) for name in names)
            and (token := getattr(self.processor, f"{kind}_token", None))
        }

    def media_token_ids(self) -> list[int]:
        """Return the tokens whose embeddings the model replaces with features."""
        found = set()
        for kind in self.placeholders():
            declared = [token for token in getattr(self.processor, f"{kind}_token_ids") if token is not None]
            added = self.processor.tokenizer.get_added_vocab().get(str(getattr(self.processor, f"{kind}_token")))
            found.update(declared or [added])
        return sorted(token for token in found if token is not None)

    def image_text(self, width: int, height: int) -> str | None:
        """Return what the processor writes for an image of this size, or None to ask the processor itself."""
        return None

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        """Return the width and height to which the processor scales such an image, or None if that is not known.

        It is the size of the whole image at its most detailed, before it is cut into tiles, cropped or padded.
        """
        return None

    def audio_text(self, samples: int) -> str | None:
        """Return what the processor writes for a clip of this length, or None to run it on the clip."""
        return None

    def heard_samples(self) -> int | None:
        """Return the length at which the processor cuts a clip, if it does and `audio_text` knows of it."""
        return None

    def check_expansion(self, kind: MediaKind, text: str) -> None:
        """Raise a `RowError` for an item that the processor takes but the model cannot."""
        if kind == "audio" and self.heard_samples() and self.processor.audio_token not in text:
            raise RowError(Reason.BAD_MEDIA, "the clip is too short to get a token; use one of 0.1 s or more")

    def notes(self, expansions: dict[MediaKind, list[str]]) -> list[Note]:
        """Return the notes on a row whose media expand to these texts."""
        notes = []
        if "audio" in expansions and (most := self.heard_samples()) and self.audio_text(most) in expansions["audio"]:
            seconds = most / self.processor.feature_extractor.sampling_rate
            text = f"rows have a clip that reaches {seconds:g} s, and the model hears nothing past that"
            notes.append(Note("audio_truncated", text))
        if "video" in expansions and self.caps_frames_apart and "max_pixels" in self._processor_args:
            is_capped = self.is_given("video_processor", "size", "max_video_tokens")
            if not is_capped and "video_processor.max_pixels" not in self._processor_args:
                notes.append(_FRAMES_NOT_CAPPED)
        return notes

    def image_caps(self) -> list[ImageCap]:
        """Return the settings that make images cheaper, the mildest first."""
        return []

    def features(self, segments: list[Segment], input_ids: Any, featurize: Featurize) -> dict[str, Any]:
        """Return the batch's media inputs. `segments` are the samples that have media, in the order of `input_ids`."""
        return featurize(segments)

    def separation(self, batch: dict[str, Any], lengths: list[list[int]]) -> dict[str, Any]:
        """Return the inputs that keep a packed batch's samples apart, given the lengths of those in each row.

        transformers masks between samples where positions restart, but only with no mask and no cache.
        """
        import torch

        positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths])
        return {"position_ids": positions, "use_cache": False}

    def two_way(self, batch: dict[str, Any]) -> TwoWay | None:
        """Return the batch's tokens that attend in both directions within their image, if the model has such."""
        return None

    def shared_positions(self, text: Any, batch: dict[str, Any], samples: list[Any]) -> Any:
        """Return the `position_ids` of a batch of shared packs. `text` has each token's place in its sample.

        For each sample, `samples` has the places of all its tokens in the batch's rows, laid end to end.
        """
        return text
