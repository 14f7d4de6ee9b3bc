"""What holds for any processor. A family overrides what it can do faster, or must do otherwise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vlmprep.errors import DataError
from vlmprep.model.families.packable import why_unproven
from vlmprep.records import ImageCap, MediaKind, Tokens

# One sample's media: PIL images, mono waveforms, and pairs of sampled frames and their metadata.
Decoded = dict[MediaKind, list[Any]]


@dataclass
class Segment:
    """One sample, and the row of the batch that it sits in."""

    id: str
    row: int
    input_ids: Tokens  # None for a part of a sample, whose tokens the family checks itself.
    media: Decoded

    def mismatch(self, stored: str, made: str) -> DataError:
        return DataError(
            f"Sample {self.id} has tokens for {stored}, but its media give {made}. Its media or the processor "
            "changed since it was tokenized: pass rows as they are stored, or prepare the dataset again."
        )


# Gives the stock processor's tensors for some samples' media, once they are known to match the samples' tokens.
Featurize = Callable[[list[Segment]], dict[str, Any]]

_PARTS: dict[MediaKind, tuple[str, ...]] = {
    "image": ("image_processor",),
    "audio": ("feature_extractor", "audio_processor"),
    "video": ("video_processor", "lacks_video"),
}


def effective_settings(part: Any, passed: dict[str, Any]) -> dict[str, Any]:
    """A part's own settings, overruled by those that its processor passes on every call."""
    names = getattr(getattr(part, "valid_kwargs", None), "__annotations__", {})
    return {name: getattr(part, name, None) for name in names} | passed


class Family:
    model_type: str | None = None  # The usual model, assumed where a processor comes with no config.json.
    takes_hollow_video = False  # Whether the video processor runs on tensors that have only a shape.

    def __init__(self, processor: Any, config: dict[str, Any]) -> None:
        self.processor = processor
        self.config = config

    @property
    def image_settings(self) -> dict[str, Any]:
        return effective_settings(self.processor.image_processor, getattr(self.processor, "images_kwargs", {}))

    @classmethod
    def video_settings(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The user's settings for the video part, with those that they imply."""
        return {"do_sample_frames": True} | given if given.get("fps") or given.get("num_frames") else given

    def unpackable(self) -> str | None:
        """Why samples cannot share a row, if they cannot."""
        return why_unproven(
            self.config, self.model_type or (type(self.processor).__name__ if self.placeholders() else None)
        )

    def chat_template(self, own: str | None) -> str | None:
        """The template that the stock processor applies, given the one in the model's files."""
        return own

    def placeholders(self) -> dict[MediaKind, str]:
        """The text that a rendered template holds for one item, for each kind that the model takes."""
        return {
            kind: str(token)
            for kind, parts in _PARTS.items()
            if any(hasattr(self.processor, part) for part in parts)
            and (token := getattr(self.processor, f"{kind}_token", None))
        }

    def media_token_ids(self) -> list[int]:
        """The tokens whose embeddings the model replaces with features."""
        found = set()
        for kind in self.placeholders():
            declared = [token for token in getattr(self.processor, f"{kind}_token_ids") if token is not None]
            added = self.processor.tokenizer.get_added_vocab().get(str(getattr(self.processor, f"{kind}_token")))
            found.update(declared or [added])
        return sorted(token for token in found if token is not None)

    def image_text(self, width: int, height: int) -> str | None:
        """What the processor writes for an image of this size; None to run it on a blank one."""
        return None

    def audio_text(self, samples: int) -> str | None:
        """What the processor writes for a clip of this length; None to run it on the clip."""
        return None

    def check_expansion(self, kind: MediaKind, text: str) -> None:
        """Raise a `RowError` for an item that the processor takes but the model cannot."""

    def remarks(self, expansions: dict[MediaKind, list[str]]) -> list[str]:
        """What the summary should tell of a row whose media expand so."""
        return []

    def image_caps(self) -> list[ImageCap]:
        return []

    def features(self, segments: list[Segment], input_ids: Any, featurize: Featurize) -> dict[str, Any]:
        """The batch's media inputs. `segments` are the samples that have media, in the order of `input_ids`."""
        return featurize(segments)

    def separation(self, batch: dict[str, Any], lengths: list[list[int]]) -> dict[str, Any]:
        """The inputs that keep a packed batch's samples apart, from the lengths of those in each row.

        transformers masks between samples where positions restart, but only with no mask and no cache.
        """
        import torch

        positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths])
        return {"position_ids": positions, "use_cache": False}
