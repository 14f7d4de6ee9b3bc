"""The `check` command, which tests a dataset's batches on its model before training."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from vlmprep.cli.terminal import Terminal, print_json, print_lines
from vlmprep.config.loading import read_storage_options
from vlmprep.dataset.manifest import read_manifest
from vlmprep.errors import DataError
from vlmprep.report.text import counted
from vlmprep.storage import Location

if TYPE_CHECKING:
    from vlmprep.check.logits import Comparison
    from vlmprep.check.verdict import Findings


def check(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="A packed or tokenized dataset's folder or URL.")],
    attention: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="As in training: eager, sdpa, flash_attention_2... Else the model's default."
        ),
    ] = None,
    weights: Annotated[
        bool, typer.Option("--weights", help="Run the real model, on a GPU if there is one, and not a shrunken one.")
    ] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(help="The model's precision. Else float32 on a CPU, and half precision on a GPU."),
    ] = None,
    model: Annotated[
        str | None, typer.Option("-m", "--model", metavar="MODEL", help="Use this copy of the dataset's model.")
    ] = None,
    config: Annotated[
        str | None, typer.Option("-c", "--config", metavar="FILE", help="YAML with the store's storage_options.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON on stdout.")] = False,
) -> None:
    """Check that packed samples stay apart in your model, and that turns are prompted as at inference.

    Some rows go through the collator and a shrunken random copy of the model, and each sample must get the logits that
    it gets alone. The exit status is 0 if all agrees, and 1 if not.

    \b
    Examples:
      vlmprep check out
      vlmprep check s3://bucket/out --weights --attention flash_attention_2
    """
    folder = Location(dataset, read_storage_options(config))
    manifest = read_manifest(folder)  # A wrong path is told before the seconds that torch takes to load.
    from vlmprep.check.verdict import check_dataset
    from vlmprep.report.screen import Screen

    terminal = Terminal()
    findings = check_dataset(folder, manifest, model=model, attention=attention, weights=weights, dtype=dtype)
    faults = findings.faults()
    if json:
        print_json({"dataset": terminal.place(dataset), "passed": not faults, **asdict(findings), "faults": faults})
    else:
        screen = Screen.of(sys.stdout)
        print_lines([line for label, entries in _sections(findings).items() for line in screen.section(label, entries)])
    for warning in findings.warnings:
        terminal.warn(warning)
    if faults:
        raise DataError("\n  ".join([f"{terminal.place(dataset)} fails the check.", *faults]))
    terminal.say(f"{terminal.place(dataset)} passes the check.")


def _sections(findings: "Findings") -> dict[str, list[str]]:
    size = "with its real weights" if findings.weights else "shrunken, with random weights"
    versions = ", ".join(f"{library} {version}" for library, version in findings.versions.items())
    media = f"; media: {', '.join(findings.media)}" if findings.media else ""
    shared = f", {findings.shared_tokens:,} of them in shared prefixes" if findings.shared_tokens else ""
    tokens = f"{counted(findings.tokens, 'token')} in all{shared}"
    control = findings.control
    return {
        "model": [
            f"{findings.model} ({findings.model_type}), {size}",
            f"{findings.attention} attention in {findings.dtype} on {findings.device}; {versions}",
        ],
        "rows": [f"{counted(len(findings.samples), 'sample')} of {tokens}{media}"],
        "logits": _logit_lines(findings),
        "control": [
            _line(not control.error and not findings.agrees(control), control)
            if control
            else "none, as no batch has two samples in one row"
        ],
        "prompts": _prompt_lines(findings),
    }


def _line(is_good: bool, comparison: "Comparison") -> str:
    name = comparison.batch + (", after collator.adapt(model)" if comparison.adapted else "")
    outcome = comparison.error or f"the gap is {comparison.gap:.2g}"
    return f"{'ok' if is_good else 'FAILED'}: {name}: {outcome}"


def _logit_lines(findings: "Findings") -> list[str]:
    """Return a line for the worst batch of each description."""
    worst_last = sorted(findings.batches, key=lambda each: (bool(each.error), each.gap or 0))
    worst = {(each.adapted, each.batch): each for each in worst_last}
    lines = []
    for _, each in sorted(worst.items()):
        where = "" if each.error or findings.agrees(each) else f" in sample {each.sample}"
        limit = "" if each.error else f" (up to {findings.tolerance:g} is rounding)"
        lines.append(_line(findings.agrees(each), each) + where + limit)
    if findings.needs_adapt:
        lines.append("Here the model refuses these batches until you call collator.adapt(model).")
    return lines


def _prompt_lines(findings: "Findings") -> list[str]:
    prompts = findings.prompts
    if not prompts.turns:
        return ["no supervised chat turns to compare"]
    checked = f"{counted(prompts.turns, 'supervised turn')} in {counted(prompts.samples, 'sample')}"
    lines = []
    for each in prompts.mismatches:
        lines += [
            f"FAILED: {each.turns:,} of {checked}, as in sample {each.sample}:",
            f"  stored:    {each.stored}",
            f"  inference: {each.inference}",
        ]
    return lines or [f"ok: {checked} follow the prompt that inference sends"]
