"""Runs the whole check, and decides from its findings whether the dataset passes."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import msgspec
import torch
import transformers

from vlmprep.check import models
from vlmprep.check.logits import Comparer, Comparison, ModelError, Rows, shares_a_row, without_separation
from vlmprep.check.prompts import PromptFindings, check_prompts
from vlmprep.check.rows import choose_rows, media_kinds, read_text_samples
from vlmprep.collate.batch import Batch
from vlmprep.collate.collator import Collator
from vlmprep.collate.hybrids import must_be_adapted
from vlmprep.collate.masks import NO_FLASH_ATTENTION
from vlmprep.collate.matching import MatchedDataset, match_dataset
from vlmprep.config.local_paths import ELSEWHERE
from vlmprep.dataset.manifest import Manifest
from vlmprep.dataset.processor import local_processor
from vlmprep.dataset.rows import sequences
from vlmprep.errors import DataError, UsageError, VlmprepError
from vlmprep.model.files import find_files
from vlmprep.model.torchless import quiet
from vlmprep.records import MEDIA_KINDS, MediaKind, ModelInfo
from vlmprep.report.text import counted
from vlmprep.storage import Location

# The largest gap that rounding explains. On a CPU, SmolLM2-135M's own weights gave 5e-6 in float32, 0.0003 in float16
# and 0.003 in bfloat16. Shrunken models gave at most 1e-6 in float32, and 0.7 to 1.4 in the control.
_TOLERANCES = {"float32": 1e-3, "float16": 0.01, "bfloat16": 0.05}
_SHRUNKEN_TOLERANCES = _TOLERANCES | {"float32": 1e-4}  # Few layers add up little rounding.
_JOINED = " with flash_attention=True"


class _Trial(NamedTuple):
    """A batch to compare, with its description and the rows that it was made of."""

    name: str
    batch: Batch
    rows: Rows


@dataclass
class Findings:
    """What the check ran and what it found. `--json` prints it."""

    model: str
    model_type: str
    weights: bool
    attention: str
    dtype: str
    device: str
    versions: dict[str, str]
    samples: list[str]
    tokens: int
    shared_tokens: int  # Those of `tokens` that a sample takes from the one before it.
    media: list[MediaKind]
    tolerance: float
    batches: list[Comparison]
    control: Comparison | None  # There is none where no batch has two samples in one row.
    needs_adapt: bool
    prompts: PromptFindings
    warnings: list[str]

    def agrees(self, comparison: Comparison) -> bool:
        return comparison.gap is not None and comparison.gap <= self.tolerance

    def faults(self) -> list[str]:
        """Return what is wrong, each with its fix. The dataset passes if there is nothing."""
        faults = []
        if wrong := [each for each in self.batches if not self.agrees(each)]:
            faults.append(self._wrong_logits(wrong))
        elif self.control and (self.control.error or self.agrees(self.control)):
            cause = "did not run" if self.control.error else "shows no difference"
            other = "--dtype float32" if self.dtype != "float32" else "no --weights" if self.weights else "--weights"
            faults.append(f"The control {cause}, so a leak could go unseen. Run the check with {other}.")
        for each in self.prompts.mismatches:
            faults.append(f"Inference would prompt {counted(each.turns, 'supervised turn')} otherwise. {each.fix}")
        return faults

    def _wrong_logits(self, wrong: list[Comparison]) -> str:
        if all(each.error for each in wrong):
            return f"The model cannot run the collator's batch on {self.attention} attention. Try another --attention."
        fallback = "prepare the dataset with --pack never" if self.control else "train with a batch size of 1"
        if self.shared_tokens:
            fallback = "prepare the dataset without --share-prefix"
        if all(each.batch.endswith(_JOINED) for each in wrong):
            fallback = "leave out the collator's flash_attention=True"
        fixes = f"Try another --attention or version of transformers, or {fallback}."
        rounding = "" if self.dtype == "float32" else " --dtype float32 tells rounding from a leak."
        return f"Samples do not get their own logits in a batch, which would harm training. {fixes}{rounding}"


def check_dataset(
    folder: Location,
    manifest: Manifest,
    *,
    model: str | None = None,
    attention: str | None = None,
    weights: bool = False,
    dtype: str | None = None,
) -> Findings:
    """Run the check. `model` names a copy of the dataset's model, and the other arguments are the command's flags."""
    is_packed, is_shared = manifest["stage"] == "packed", "sharing" in manifest
    is_flash = "flash" in (attention or "")
    if is_shared and is_flash:  # Training would stop too, so the dataset has failed the check.
        raise DataError(f"{folder} cannot be trained on with {attention}. {NO_FLASH_ATTENTION}")
    dataset = match_dataset(folder, manifest, model, "name it with -m")
    if not (rows := choose_rows(folder, manifest)):
        raise DataError(f"{folder} has no rows to check.")
    samples = [sample for row in rows for sample in row]
    lengths = [len(ids) for sample in samples for ids, _ in sequences(sample).values()]
    name = model or msgspec.convert(manifest["model"], ModelInfo).pinned_name
    # A copy of a dataset does not know where the model's folder is, but has its config beside the processor.
    uses_own = name.startswith(ELSEWHERE) and not weights
    with quiet(), local_processor(folder, manifest) if uses_own else nullcontext() as own:
        files = find_files(own or name)
        config = models.read_config(files)
        device = models.choose_device(attention, prefers_gpu=weights or dataset.risk == "hybrid")
        dtype = dtype or models.choose_dtype(config, device)
        # A shared batch has no padding mask, so its sources tell its samples' tokens from padding.
        make_collator = partial(Collator, dataset, dtype=None if dtype == "float32" else dtype, source_ids=is_shared)
        collators = {False: make_collator()}
        if is_flash or not is_packed:
            collators[True] = make_collator(dtype=dtype, flash_attention=True)
        warnings = models.nest_text_settings(files, config)
        warnings += models.match_token_ids(files, config, dataset.model.processor, weights)
        models.attend_to_whole_samples(config, max(lengths))
        options = {"attn_implementation": attention, "dtype": getattr(torch, dtype)}
        network = models.make_model(files, config, len(dataset.model.tokenizer), weights, device, options)
        batches, control, needs_adapt = _compare(network, collators, rows, dataset, weights)
    media = [kind for kind in MEDIA_KINDS if any(sample[f"{kind}s"] for sample in samples)]
    if unseen := [kind for kind in media_kinds(manifest) if kind not in media]:
        warnings.append(f"No {' or '.join(unseen)} was among the rows that were searched, so none is checked.")
    shared_tokens = sum(sample["prefix_length"] for sample in samples) if is_shared else 0
    if is_shared and not shared_tokens:
        warnings.append("No sample with a prefix was among the rows that were searched, so none is checked.")
    prompts, prompt_warnings = check_prompts(dataset.model, manifest, read_text_samples(folder, manifest))
    return Findings(
        model=files.name,
        model_type=config.model_type,
        weights=weights,
        attention=getattr(network.config.get_text_config(), "_attn_implementation", attention or "the default"),
        dtype=dtype,
        device=device,
        versions={"transformers": transformers.__version__, "torch": str(torch.__version__)},
        samples=[str(sample["id"]) for sample in samples],
        tokens=sum(lengths),
        shared_tokens=shared_tokens,
        media=media,
        tolerance=(_TOLERANCES if weights else _SHRUNKEN_TOLERANCES)[dtype],
        batches=batches,
        control=control,
        needs_adapt=needs_adapt,
        prompts=prompts,
        warnings=warnings + prompt_warnings,
    )


def _compare(
    network: Any, collators: dict[bool, Collator], rows: Rows, dataset: MatchedDataset, weights: bool
) -> tuple[list[Comparison], Comparison | None, bool]:
    """Return how each batch and the control compare, and whether the model runs the batches only once it is adapted.

    `collators` has one for each value of `flash_attention` that is to be checked.
    """
    is_packed, is_hybrid = dataset.manifest["stage"] == "packed", dataset.risk == "hybrid"
    adapts_first = is_hybrid and must_be_adapted()  # With such a transformers, the collator gives no batch until then.
    try:
        for collator in collators.values() if adapts_first else ():
            collator.adapt(network)
        comparer = Comparer(network, collators[False], rows, is_packed)
        trials = list(_trials(comparer, collators, rows, is_packed, network.config))
    except UsageError as error:  # Training would stop here too, so the dataset has failed the check.
        raise DataError(f"The collator refuses the dataset's rows. {error}") from None
    except ModelError as error:
        fix = "Try another --attention" + ("." if weights else ", or the real model with --weights.")
        raise VlmprepError(f"The model cannot run even one sample alone ({error}). {fix}") from None
    crowded = [trial for trial in trials if shares_a_row(trial.batch, trial.rows)]
    control = None
    if crowded:
        smallest = min(crowded, key=lambda trial: trial.batch["input_ids"].numel())
        control = comparer.compare("without the separation", without_separation(smallest.batch), smallest.rows)
    batches = [comparer.compare(*trial) for trial in trials]
    if adapts_first or not is_hybrid:
        return [replace(each, adapted=adapts_first) for each in batches], control, adapts_first
    # A hybrid whose kernels are absent may refuse a batch until it is adapted. It may never give wrong logits.
    ran = [each for each in batches if not each.error]
    collators[False].adapt(network)
    adapted = [replace(comparer.compare(*trial), adapted=True) for trial in trials]
    return ran + adapted, control, len(ran) < len(batches)


def _trials(
    comparer: Comparer, collators: dict[bool, Collator], rows: Rows, is_packed: bool, config: Any
) -> Iterator[_Trial]:
    """Yield the batches that training would meet: all rows together, and each pack by itself.

    A pack by itself is reversed, so that every sample has stood behind another. A shared one must keep its order.
    """
    groups = [rows if len(rows) > 1 else rows * 2]
    if getattr(config.get_text_config(), "cross_attention_layers", None):
        # As in the processor's own batch, Mllama's text attends to the images with which a row is padded.
        counts = sorted({len(row[0]["images"]) for row in rows})
        groups = [[row for row in rows if len(row[0]["images"]) == count] for count in counts]
    for group, (joins, collator) in product(groups, collators.items()):
        name = f"a batch of {counted(len(group), 'pack' if is_packed else 'row')}"
        batch = comparer.collate(collator, group)
        if not joins or len(batch["input_ids"]) == 1 < len(group):  # Otherwise the setting has changed nothing.
            yield _Trial(name + (_JOINED if joins else ""), batch, group)
    for row in (row for row in rows if len(row) > 1):
        pack = [row if "prefix_length" in row[0] else row[::-1]]
        yield _Trial("a batch of 1 pack", comparer.collate(collators[False], pack), pack)
