"""Qwen2-Audio: Whisper's frames, halved twice."""

from vlmprep.errors import RowError
from vlmprep.model.families.base import Family
from vlmprep.records import MediaKind, Reason


class Qwen2Audio(Family):
    model_type = "qwen2_audio"

    def audio_text(self, samples: int) -> str | None:
        extractor = self.processor.feature_extractor
        frames = min(-(-samples // extractor.hop_length), extractor.n_samples // extractor.hop_length)
        return str(self.processor.audio_token) * ((frames + 1) // 4)

    def remarks(self, expansions: dict[MediaKind, list[str]]) -> list[str]:
        extractor = self.processor.feature_extractor
        if self.audio_text(extractor.n_samples) not in expansions.get("audio", ()):
            return []
        return [f"rows have a clip that reaches {extractor.chunk_length} s, and the model hears nothing past that"]

    def check_expansion(self, kind: MediaKind, text: str) -> None:
        # The model takes a lone audio token for one that it has yet to expand, and rewrites the whole batch.
        if text.count(self.processor.audio_token) < 2:
            raise RowError(Reason.BAD_MEDIA, "the clip is too short for Qwen2-Audio; use one of 0.1 s or more")
