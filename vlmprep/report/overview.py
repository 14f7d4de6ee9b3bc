"""`inspect` in the terminal. All of it comes from the manifest."""

from typing import Any

from vlmprep.dataset.manifest import Manifest
from vlmprep.report.figures import (
    description,
    left_out,
    length_marks,
    media_counts,
    ranked_sources,
    token_shares,
    total_bytes,
)
from vlmprep.report.screen import Screen
from vlmprep.report.summary import advice_lines, note_lines, pack_lines, row_lines
from vlmprep.report.text import byte_size, one_line, percent, short_names

_MOST_SOURCES = 20
_MOST_BARS = 12
_FIGURES_WIDTH = 50


def overview(manifest: Manifest, place: str, screen: Screen) -> list[str]:
    statistics = manifest["statistics"]
    about = [f"{place} ({byte_size(total_bytes(manifest))})", description(manifest), media_counts(statistics)]
    sections = [
        screen.section("dataset", filter(None, about)),
        row_lines(manifest, screen, left_out(manifest)) + pack_lines(manifest, screen) + note_lines(manifest, screen),
        screen.beside("splits", _splits(manifest, screen)),
        screen.beside("sources", _sources(statistics, screen)),
    ]
    if statistics["tokens"]:
        sections += [screen.beside("tokens", _tokens(statistics, screen)), _lengths(statistics["lengths"], screen)]
    return [line for section in sections for line in ("", *section)][1:] + advice_lines(manifest, screen)


def _splits(manifest: Manifest, screen: Screen) -> list[str]:
    columns = {"rows": "packs"} if manifest["stage"] == "packed" else {}
    columns["samples"] = "samples"
    if manifest["statistics"]["tokens"]:
        columns |= {"tokens": "tokens", "supervised_tokens": "supervised"}
    rows = [
        [name, *(f"{split[key]:,}" for key in columns), byte_size(sum(file["bytes"] for file in split["files"]))]
        for name, split in manifest["splits"].items()
    ]
    return screen.table(["name", *columns.values(), "size"], rows)


def _sources(statistics: dict[str, Any], screen: Screen) -> list[str]:
    columns = {"samples": "samples"} | ({"supervised_tokens": "supervised"} if statistics["tokens"] else {})
    room = screen.width and max(12, screen.width - _FIGURES_WIDTH)
    rows = []
    short = short_names(statistics["sources"])
    for name, counts in ranked_sources(statistics, _MOST_SOURCES):
        name = one_line(short.get(name, name))
        rows.append(["..." + name[3 - room :] if room and len(name) > room else name])  # Paths differ at their end.
        for key in columns:
            rows[-1] += [f"{counts[key]:,}", percent(counts[key], statistics[key])]
    return screen.table(["name", *(cell for title in columns.values() for cell in (title, "share"))], rows)


def _tokens(statistics: dict[str, Any], screen: Screen) -> list[str]:
    shares, tokens = token_shares(statistics), statistics["tokens"]
    rows = [[use, f"{count:,}", percent(count, tokens)] for use, count in shares.items()]
    return _bars(rows, [count / tokens for count in shares.values()], screen)


def _lengths(lengths: dict[str, Any], screen: Screen) -> list[str]:
    marks = length_marks(lengths)
    step = -(-len(lengths["histogram"]) // _MOST_BARS)
    groups = [lengths["histogram"][at : at + step] for at in range(0, len(lengths["histogram"]), step)]
    counts = [sum(bar["samples"] for bar in group) for group in groups]
    width = len(f"{groups[-1][-1]['last']:,}")
    rows = [
        [f"{group[0]['first']:{width},} to {group[-1]['last']:{width},}", f"{count:,}"]
        for group, count in zip(groups, counts, strict=True)
    ]
    return [
        *screen.section("lengths", [", ".join(f"{name} {length:,}" for name, length in marks.items())]),
        *screen.beside("", _bars(rows, [count / max(counts) for count in counts], screen)),
    ]


def _bars(rows: list[list[str]], shares: list[float], screen: Screen) -> list[str]:
    lines = screen.table([""] * len(rows[0]), rows)
    return [f"{line}  {screen.bar(share, len(line) + 2)}" for line, share in zip(lines, shares, strict=True)]
