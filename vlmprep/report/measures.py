"""Works out from a manifest the totals, shares and rankings that both the terminal and the page show."""

from collections import Counter
from typing import Literal

from vlmprep.dataset.manifest import Figures, Lengths, Manifest, Statistics, Totals, listed_files, target_of
from vlmprep.notes import counted_note
from vlmprep.report.text import counted, percent

_MOST_SOURCES = 20


def description(manifest: Manifest) -> str:
    """Return what kind of dataset this is, such as "packed dataset for MODEL"."""
    kind = {"preference": " preference", "kto": " KTO"}.get(",".join(manifest["kinds"]), "")
    target = target_of(manifest)
    text = f"{manifest['stage']}{kind} dataset"
    text += "" if target in ("chat", "parquet") else f" in the {target} form"
    return text + (f" for {manifest['model']['name']}" if manifest["model"]["name"] else "")


def total_bytes(manifest: Manifest) -> int:
    return sum(file["bytes"] for file in listed_files(manifest))


def token_shares(statistics: Statistics) -> dict[str, int]:
    """Count the tokens by use. The counts add up to all, except that `--train-on all` supervises an image's frame."""
    media = {
        "image": statistics["image_tokens"],
        "audio": statistics["audio_tokens"],
        "video": statistics["video_tokens"],
    }
    masked = max(0, statistics["tokens"] - statistics["supervised_tokens"] - sum(media.values()))
    shares = {"supervised": statistics["supervised_tokens"], "masked text": masked}
    return shares | {kind: tokens for kind, tokens in media.items() if tokens}


def length_marks(lengths: Lengths) -> dict[str, int]:
    percentiles = {f"p{rank}": lengths["percentiles"][rank] for rank in ("10", "50", "90", "99")}
    return {"min": lengths["min"], **percentiles, "max": lengths["max"], "mean": round(lengths["mean"])}


def media_counts(statistics: Statistics) -> str:
    counts = {"image": statistics["images"], "audio clip": statistics["audios"], "video": statistics["videos"]}
    return ", ".join(counted(count, noun) for noun, count in counts.items() if count)


def sharing(figures: Figures) -> str:
    """Return what shared prefixes save, or nothing for a dataset that has none."""
    if not (shared := figures.get("sharing")):
        return ""
    unshared = figures["statistics"]["tokens"] + shared["tokens"]
    takers = f"{shared['samples']:,} of {counted(figures['statistics']['samples'], 'sample')} reuse a prefix"
    return f"{takers}, which saves {percent(shared['tokens'], unshared)} of {unshared:,} tokens"


def source_measure(statistics: Statistics) -> Literal["supervised_tokens", "samples"]:
    """Return the name of the count that tells how much a source weighs in training."""
    return "supervised_tokens" if statistics["supervised_tokens"] else "samples"


def ranked_sources(statistics: Statistics) -> list[tuple[str, Totals]]:
    """Return each source's name and size, heaviest first. If there are too many to list, the last sums the rest."""
    ranked = sorted(statistics["sources"].items(), key=lambda source: -source[1][source_measure(statistics)])
    if len(ranked) <= _MOST_SOURCES:
        return ranked
    rest = [counts for _, counts in ranked[_MOST_SOURCES - 1 :]]
    summed = {name: sum(counts[name] for counts in rest) for name in rest[0]}
    return [*ranked[: _MOST_SOURCES - 1], (f"{len(rest):,} others", summed)]


def left_out(manifest: Manifest) -> dict[str, int]:
    """Count the rows left out for each reason, duplicates included, with the commonest first."""
    excluded = manifest["counts"].get("excluded", 0)
    repeats = {"duplicate": manifest["counts"]["duplicates"] - excluded, "excluded": excluded}
    counts = Counter(manifest["rejected"] | repeats)
    return {reason: count for reason, count in counts.most_common() if count}


def note_texts(figures: Figures) -> list[str]:
    """Return each note with its count, the commonest first. Those that are shown as warnings are left out."""
    notes, warnings = Counter(figures["notes"]).most_common(), figures.get("warnings", [])
    texts = (counted_note(text, count) for text, count in notes)
    return [text for text in texts if not any(warning.startswith(text) for warning in warnings)]
