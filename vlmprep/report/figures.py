"""What the terminal and the page both work out from a manifest."""

from typing import Any

from vlmprep.dataset.manifest import Manifest, listed_files
from vlmprep.records import MEDIA_KINDS
from vlmprep.report.text import counted

_MEDIA_NOUNS = {"image": "image", "audio": "audio clip", "video": "video"}


def description(manifest: Manifest) -> str:
    """Such as "packed dataset for MODEL"."""
    kind = {("preference",): " preference", ("kto",): " KTO"}.get(tuple(manifest["kinds"]), "")
    target = manifest["settings"].get("target", "parquet")
    text = f"{manifest['stage']}{kind} dataset"
    text += "" if target in ("chat", "parquet") else f" in the {target} layout"
    return text + (f" for {manifest['model']['name']}" if manifest["model"]["name"] else "")


def total_bytes(manifest: Manifest) -> int:
    return sum(file["bytes"] for file in listed_files(manifest))


def token_shares(statistics: dict[str, Any]) -> dict[str, int]:
    """The tokens by use. They add up to all, except that `--train-on all` supervises what frames an image."""
    media = {kind: statistics[f"{kind}_tokens"] for kind in MEDIA_KINDS}
    masked = max(0, statistics["tokens"] - statistics["supervised_tokens"] - sum(media.values()))
    shares = {"supervised": statistics["supervised_tokens"], "masked text": masked}
    return shares | {kind: tokens for kind, tokens in media.items() if tokens}


def length_marks(lengths: dict[str, Any]) -> dict[str, int]:
    percentiles = {f"p{rank}": lengths["percentiles"][rank] for rank in ("10", "50", "90", "99")}
    return {"min": lengths["min"], **percentiles, "max": lengths["max"], "mean": round(lengths["mean"])}


def media_counts(statistics: dict[str, Any]) -> str:
    return ", ".join(counted(count, noun) for kind, noun in _MEDIA_NOUNS.items() if (count := statistics[f"{kind}s"]))


def source_measure(statistics: dict[str, Any]) -> str:
    """What tells a source's weight in training."""
    return "supervised_tokens" if statistics["supervised_tokens"] else "samples"


def ranked_sources(statistics: dict[str, Any], most: int) -> list[tuple[str, dict[str, int]]]:
    """The weightiest first. Those beyond `most` are summed."""
    ranked = sorted(statistics["sources"].items(), key=lambda source: -source[1][source_measure(statistics)])
    if len(ranked) <= most:
        return ranked
    rest = [counts for _, counts in ranked[most - 1 :]]
    return [*ranked[: most - 1], (f"{len(rest):,} others", {name: sum(one[name] for one in rest) for name in rest[0]})]


def left_out(manifest: Manifest) -> dict[str, int]:
    """Rows by reason, duplicates included, the commonest first."""
    counts = manifest["rejected"] | {"duplicate": manifest["counts"]["duplicates"]}
    return {reason: count for reason, count in sorted(counts.items(), key=lambda item: -item[1]) if count}


def noted(manifest: Manifest) -> list[str]:
    """The commonest first. A note is worded to follow a number above one."""
    notes = sorted(manifest["notes"].items(), key=lambda item: -item[1])
    return [f"once: {note}" if count == 1 else f"{count:,} {note}" for note, count in notes]
