"""Shows a manifest in the terminal: the overview of `inspect`, the summary of a run, and a dry run's estimate."""

import math
import shlex

from vlmprep.dataset.manifest import Estimate, Figures, Lengths, Manifest, Statistics
from vlmprep.report import measures
from vlmprep.report.advice import advise
from vlmprep.report.screen import Screen
from vlmprep.report.text import byte_size, counted, duration, one_line, percent, short_names
from vlmprep.targets import loading_lines

_MOST_NOTES = 5
_MOST_BARS = 12
_MESSAGE_LENGTH = 400
_NUMBERS_WIDTH = 62  # The columns that the table of sources needs for all but the names.


def overview(manifest: Manifest, place: str, screen: Screen) -> list[str]:
    """Return the lines that `inspect` prints when it is given no flag."""
    statistics = manifest["statistics"]
    about = [_with_size(place, manifest), measures.description(manifest), measures.media_counts(statistics)]
    if kept := manifest.get("kept_columns"):
        about.append(f"kept columns: {', '.join(kept)}")
    rows = _rows(manifest, measures.left_out(manifest), screen)
    sections = [
        rows + _packs(manifest, screen) + screen.section("notes", measures.note_texts(manifest)),
        _splits(manifest, screen),
        _sources(statistics, screen),
        *filter(None, [_mix(manifest, screen)]),
    ]
    if statistics["tokens"]:
        sections += [_tokens(statistics, screen), _lengths(statistics["lengths"], screen)]
    lines = screen.section("dataset", filter(None, about))
    for section in sections:
        lines += ["", *section]
    return lines + _advice(manifest, screen) + warning_lines(manifest, screen)


def run_summary(manifest: Manifest, place: str, screen: Screen) -> list[str]:
    """Return the lines that end a run: its totals, advice, and how to look at the dataset and load it."""
    return [
        *_totals(manifest, screen),
        *screen.section("output", [_with_size(place, manifest)]),
        *_advice(manifest, screen),
        "",
        screen.paint("# To look at it:", "dim"),
        screen.safe(f"vlmprep inspect {shlex.quote(place)} --html report.html"),
        screen.paint("# To load it:", "dim"),
        *(screen.safe(line) for line in loading_lines(manifest, place).split("\n") if line),
        *warning_lines(manifest, screen),
    ]


def estimate_summary(estimate: Estimate, screen: Screen) -> list[str]:
    """Return the lines that end a dry run: the totals, size and time that it expects, and advice."""
    run, read = estimate["dry_run"], estimate["counts"]["read"]
    basis = f"{min(run['sampled_rows'], read):,} of {counted(read, 'row')}"
    return [
        *screen.section("dry run", [f"Nothing was written. These are estimates, from {basis}.", *run["caveats"]]),
        *_totals(estimate, screen),
        *screen.section("size", [f"about {byte_size(run['bytes'])}"]),
        *screen.section("time", [f"about {duration(run['seconds'])} with {counted(run['workers'], 'worker')}"]),
        *_advice(estimate, screen),
        *warning_lines(estimate, screen),
    ]


def warning_lines(figures: Figures, screen: Screen) -> list[str]:
    """Return the run's warnings. They come last, where they are not scrolled away."""
    warnings = figures.get("warnings")
    return ["", *screen.section("warnings", map(one_line, warnings))] if warnings else []


def _with_size(place: str, manifest: Manifest) -> str:
    return f"{place} ({byte_size(measures.total_bytes(manifest))})"


def _totals(figures: Figures, screen: Screen) -> list[str]:
    statistics, splits = figures["statistics"], figures["splits"]
    excluded = figures["counts"].get("excluded")
    lines = _rows(figures, figures["rejected"] | ({"excluded": excluded} if excluded else {}), screen)
    if list(splits) != ["train"] or statistics["samples"] != figures["counts"]["written"]:
        sizes = ", ".join(f"{split['samples']:,} in {name}" for name, split in splits.items())
        lines += screen.section("samples", [sizes])
    if tokens := statistics["tokens"]:
        shares = [f"{percent(count, tokens)} {use}" for use, count in measures.token_shares(statistics).items()]
        lines += screen.section("tokens", [f"{tokens:,}: {', '.join(shares)}"])
    elif media := measures.media_counts(statistics):
        lines += screen.section("media", [media])
    notes = measures.note_texts(figures)
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES - 1 :] = [f"and {len(notes) - _MOST_NOTES + 1} more, which `vlmprep inspect` lists"]
    return lines + _mix(figures, screen) + _packs(figures, screen) + screen.section("notes", notes)


def _rows(figures: Figures, reasons: dict[str, int], screen: Screen) -> list[str]:
    """Return what became of the rows that were read, with an example for each of these reasons."""
    counts = figures["counts"]
    repeats = counts["duplicates"] - counts.get("excluded", 0)
    duplicates = f", {counted(repeats, 'duplicate')}" if repeats else ""
    entries = [f"{counts['read']:,} read, {counts['written']:,} written, {counts['rejected']:,} rejected{duplicates}"]
    if "excluded" in counts:
        entries[0] += f", {counts['excluded']:,} excluded"
    if "filtered" in counts:
        entries[0] += f"; {counts['filtered']:,} filtered out"
    for reason, count in reasons.items():
        first = figures["statistics"]["rejected_examples"][reason]
        message = one_line(first["message"], _MESSAGE_LENGTH)
        entries.append(f"  {reason}: {count:,}, such as {first['source']} row {first['row']}: {message}")
    return screen.section("rows", entries)


def _packs(figures: Figures, screen: Screen) -> list[str]:
    if not (packing := figures.get("packing")):
        return []
    each = figures["statistics"]["samples"] / packing["packs"]
    size = f"{packing['packs']:,} of up to {packing['max_length']:,} tokens"
    lines = screen.section("packs", [f"{size}, {percent(packing['fill'])} full, {each:,.1f} samples each"])
    return lines + screen.section("sharing", filter(None, [measures.sharing(figures)]))


def _advice(figures: Figures, screen: Screen) -> list[str]:
    entries = []
    for advice in advise(figures):
        width = max((len(option.flags) for option in advice.options), default=0)
        entries += [advice.text, *(f"  {option.flags:{width}}  {option.effect}" for option in advice.options)]
    return ["", *screen.section("advice", entries)] if entries else []


def _splits(manifest: Manifest, screen: Screen) -> list[str]:
    rows = []
    for name, split in manifest["splits"].items():
        counts = {"packs": split["rows"]} if manifest["stage"] == "packed" else {}
        counts["samples"] = split["samples"]
        if manifest["statistics"]["tokens"]:
            counts |= {"tokens": split["tokens"], "supervised": split["supervised_tokens"]}
        size = byte_size(sum(file["bytes"] for file in split["files"]))
        rows.append([name, *(f"{count:,}" for count in counts.values()), size])
    return screen.table("splits", ["name", *counts, "size"], rows)


def _mix(figures: Figures, screen: Screen) -> list[str]:
    """Return the table of each source's part of the training split, if the run was a mix."""
    if not (mix := figures.get("mix")):
        return []
    counts = {"samples": [use["samples"] for use in mix]}
    if figures["statistics"]["tokens"]:
        counts |= {"tokens": [use["tokens"] for use in mix], "supervised": [use["supervised_tokens"] for use in mix]}
    measure = figures["settings"].get("proportion_of", "tokens" if "tokens" in counts else "samples")
    short = short_names([use["source"] for use in mix])
    rows = [
        [
            _fitted(short[use["source"]], screen),
            *(f"{column[at]:,}" for name, column in counts.items() if name in (measure, "tokens")),
            percent(counts[measure][at], sum(counts[measure])),
            f"{use['repeats']:g}",
        ]
        for at, use in enumerate(mix)
    ]
    header = ["name", *(name for name in counts if name in (measure, "tokens")), f"share of {measure}", "repeats"]
    return screen.table("mix", header, rows)


def _fitted(name: str, screen: Screen) -> str:
    """Return a source's name, cut to leave room for the numbers beside it. Paths differ at their end."""
    name, room = one_line(name), screen.width and max(12, screen.width - _NUMBERS_WIDTH)
    return "..." + name[3 - room :] if room and len(name) > room else name


def _sources(statistics: Statistics, screen: Screen) -> list[str]:
    short = short_names(statistics["sources"])
    rows = []
    for name, counts in measures.ranked_sources(statistics):
        name = _fitted(short.get(name, name), screen)
        row = [name, f"{counts['samples']:,}", percent(counts["samples"], statistics["samples"])]
        if statistics["tokens"]:
            supervised = counts["supervised_tokens"]
            row += [f"{counts['tokens']:,}", f"{supervised:,}", percent(supervised, statistics["supervised_tokens"])]
        rows.append(row)
    header = ["name", "samples", "share"] + (["tokens", "supervised", "share"] if statistics["tokens"] else [])
    return screen.table("sources", header, rows)


def _tokens(statistics: Statistics, screen: Screen) -> list[str]:
    shares, tokens = measures.token_shares(statistics), statistics["tokens"]
    rows = [[use, f"{count:,}", percent(count, tokens)] for use, count in shares.items()]
    return screen.bar_chart("tokens", rows, [count / tokens for count in shares.values()])


def _lengths(lengths: Lengths, screen: Screen) -> list[str]:
    histogram = lengths["histogram"]
    bins_per_bar = math.ceil(len(histogram) / _MOST_BARS)
    width = len(f"{histogram[-1]['last']:,}")
    rows, counts = [], []
    for start in range(0, len(histogram), bins_per_bar):
        bins = histogram[start : start + bins_per_bar]
        counts.append(sum(each["samples"] for each in bins))
        rows.append([f"{bins[0]['first']:{width},} to {bins[-1]['last']:{width},}", f"{counts[-1]:,}"])
    marks = ", ".join(f"{name} {length:,}" for name, length in measures.length_marks(lengths).items())
    return screen.section("lengths", [marks]) + screen.bar_chart("", rows, [count / max(counts) for count in counts])
