"""The short account that ends a run, and the sections that it shares with `inspect` and the dry run."""

import shlex

from vlmprep.dataset.manifest import Manifest
from vlmprep.report.advice import advise
from vlmprep.report.figures import media_counts, noted, token_shares, total_bytes
from vlmprep.report.screen import Screen
from vlmprep.report.text import byte_size, counted, duration, one_line, percent
from vlmprep.targets import loading_lines as loading_recipe

_MOST_NOTES = 5
_MESSAGE_LENGTH = 400


def summary(manifest: Manifest, place: str, screen: Screen) -> list[str]:
    return [
        *_totals(manifest, screen),
        *screen.section("output", [f"{place} ({byte_size(total_bytes(manifest))})"]),
        *advice_lines(manifest, screen),
        "",
        screen.paint("# To look at it:", "dim"),
        screen.safe(f"vlmprep inspect {shlex.quote(place)} --html report.html"),
        screen.paint("# To load it:", "dim"),
        *(screen.safe(line) for line in loading_recipe(manifest, place).split("\n") if line),
    ]


def estimate_summary(estimate: Manifest, screen: Screen) -> list[str]:
    run = estimate["dry_run"]
    read = estimate["counts"]["read"]
    basis = f"{min(run['sampled_rows'], read):,} of {counted(read, 'row')}"
    return [
        *screen.section("dry run", [f"Nothing was written. These are estimates, from {basis}.", *run["caveats"]]),
        *_totals(estimate, screen),
        *screen.section("size", [f"about {byte_size(run['bytes'])}"]),
        *screen.section("time", [f"about {duration(run['seconds'])} with {counted(run['workers'], 'worker')}"]),
        *advice_lines(estimate, screen),
    ]


def row_lines(manifest: Manifest, screen: Screen, reasons: dict[str, int]) -> list[str]:
    """The account of the rows, and an example for each of these reasons."""
    counts, examples = manifest["counts"], manifest["statistics"]["rejected_examples"]
    line = f"{counts['read']:,} read, {counts['written']:,} written, {counts['rejected']:,} rejected"
    entries = [line + (f", {counted(counts['duplicates'], 'duplicate')}" if counts["duplicates"] else "")]
    for reason, count in reasons.items():
        first = examples[reason]
        message = one_line(first["message"], _MESSAGE_LENGTH)
        entries.append(f"  {reason}: {count:,}, such as {first['source']} row {first['row']}: {message}")
    return screen.section("rows", entries)


def pack_lines(manifest: Manifest, screen: Screen) -> list[str]:
    if not (packing := manifest.get("packing")):
        return []
    each = manifest["statistics"]["samples"] / packing["packs"]
    size = f"{packing['packs']:,} of up to {packing['max_length']:,} tokens"
    return screen.section("packs", [f"{size}, {percent(packing['fill'])} full, {each:,.1f} samples each"])


def note_lines(manifest: Manifest, screen: Screen, most: int | None = None) -> list[str]:
    notes = noted(manifest)
    if most and len(notes) > most:
        notes[most - 1 :] = [f"and {len(notes) - most + 1} more, which `vlmprep inspect` lists"]
    return screen.section("notes", notes)


def advice_lines(manifest: Manifest, screen: Screen) -> list[str]:
    entries = []
    for advice in advise(manifest):
        width = max((len(option.flags) for option in advice.options), default=0)
        entries += [advice.text, *(f"  {option.flags:{width}}  {option.effect}" for option in advice.options)]
    return ["", *screen.section("advice", entries)] if entries else []


def _totals(manifest: Manifest, screen: Screen) -> list[str]:
    statistics, splits = manifest["statistics"], manifest["splits"]
    lines = row_lines(manifest, screen, manifest["rejected"])
    if list(splits) != ["train"] or statistics["samples"] != manifest["counts"]["written"]:
        sizes = ", ".join(f"{split['samples']:,} in {name}" for name, split in splits.items())
        lines += screen.section("samples", [sizes])
    if tokens := statistics["tokens"]:
        shares = ", ".join(f"{percent(count, tokens)} {use}" for use, count in token_shares(statistics).items())
        lines += screen.section("tokens", [f"{tokens:,}: {shares}"])
    elif media := media_counts(statistics):
        lines += screen.section("media", [media])
    return lines + pack_lines(manifest, screen) + note_lines(manifest, screen, _MOST_NOTES)
