"""Decides whether a run's samples are packed, by `--pack` and the model, and words what the user is told of that."""

from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from vlmprep.errors import UsageError
from vlmprep.records import ModelInfo, PackingRisk

_TRAINING_NEEDS: dict[PackingRisk, str] = {
    "hybrid": (
        "Train on these packs with vlmprep's Collator, and call collator.adapt(model). That is slow unless the model's "
        "kernels are installed: causal-conv1d, and for Qwen flash-linear-attention too. With another trainer's "
        "collator, samples leak into each other with no error."
    ),
    "unproven": (
        "Before you train on these packs, run `vlmprep check` on them with the attention that you will use. If it "
        "fails, samples leak into each other with no error."
    ),
    "unproven_hybrid": (
        "Training on these packs needs a collator and a model that restart those layers at each of `seq_lengths`. "
        "vlmprep's Collator cannot do that for this model, and refuses them."
    ),
}


@dataclass(frozen=True)
class PackChoice:
    """Whether samples are packed. Without an obstacle, they are."""

    obstacle: str | None = None
    remedy: str = ""  # A sentence, with a space before it, on how to have them packed all the same.
    caution: str | None = None  # What training needs, where only `--pack always` has them packed.

    @property
    def warning(self) -> str | None:
        if self.obstacle:
            return f"Not packing: {self.obstacle}. Each row holds one sample.{self.remedy}"
        return self.caution


def sharing_obstacle(model: ModelInfo) -> str | None:
    """Say why this model's samples cannot share prefixes, if they cannot. `--pack always` does not overrule it."""
    return model.unpackable


def check_sharing(model: ModelInfo, kept: Iterable[str]) -> None:
    """Refuse `--share-prefix` for a model that cannot share, or with a kept column that a shared pack has itself."""
    from vlmprep.dataset.schema import SHARED  # It imports Arrow.

    if obstacle := sharing_obstacle(model):
        raise UsageError(f"{model.name} cannot share prefixes: {obstacle}. Leave out --share-prefix.")
    if taken := next((name for name in kept if name in SHARED.names), None):
        raise UsageError(f"a shared pack has a column {taken!r} of its own. Rename yours: --keep my_{taken}={taken}")


def choose_packing(
    kinds: Iterable[str], model: ModelInfo, max_length: int, longest_sample: int, always: bool, target: str = "parquet"
) -> PackChoice:
    """Decide for samples of these kinds. `always` overrules only a doubt about the architecture."""
    if {"preference", "kto"} & set(kinds):
        return PackChoice("preference and KTO trainers score each row on its own")
    if not model.packing_risk:
        return PackChoice(model.packing_obstacle(max_length, longest_sample))
    if target != "parquet":  # Its trainer has its own collator, of which nothing is proven for these models.
        return PackChoice(model.unpackable, " For vlmprep's Collator, leave out --target and give --pack always.")
    if obstacle := msgspec.structs.replace(model, unpackable=None).packing_obstacle(max_length, longest_sample):
        return PackChoice(obstacle if always else f"{model.unpackable}; and {obstacle}")
    if not always:
        return PackChoice(model.unpackable, " --pack always packs them, and says what training then needs.")
    return PackChoice(
        caution=f"Packing by --pack always, though {model.unpackable}. {_TRAINING_NEEDS[model.packing_risk]}"
    )
