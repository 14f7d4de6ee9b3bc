"""Suggests better settings from a run's figures. To add advice, write a function and list it in `advise`."""

import shlex
from typing import cast

from msgspec import Struct

from vlmprep.dataset.manifest import Estimate, Figures
from vlmprep.report.measures import source_measure
from vlmprep.report.text import byte_size, counted, percent

_MOST_TOKENS = 0.5
_WORTH_SAVING = 0.1
_WORTH_SHARING = 0.2
_FEW_SUPERVISED = 0.02
_DOMINANT = 0.8
_LOOSE_FILL = 0.8
_MANY_IMAGES = 0.1
_HEAVY_IMAGE_BYTES = 3 * 10**6


class Remedy(Struct):
    """Flags to try, and what they would change."""

    flags: str
    effect: str


class Advice(Struct):
    """A remark on a dataset, under a stable `topic`, with any flags that would help."""

    topic: str
    text: str
    options: list[Remedy] = []


def advise(figures: Figures) -> list[Advice]:
    costs = _smaller_images, _shared_prefixes, _cheaper_images
    advisers = (_longer_limit, *costs, _few_supervised, _dominant_source, _loose_packs)
    return [advice for adviser in advisers if (advice := adviser(figures))]


def _longer_limit(figures: Figures) -> Advice | None:
    if not (limits := figures["statistics"].get("longer_limits")):
        return None
    text = f"--max-length {figures['settings']['max_length']} leaves out {counted(limits[-1]['rows'], 'row')}."
    options = [
        Remedy(f"--max-length {limit['max_length']}", f"keeps {counted(limit['rows'], 'more row')}") for limit in limits
    ]
    return Advice("max_length", text, options)


def _smaller_images(figures: Figures) -> Advice | None:
    images, settings = figures["statistics"]["images"], figures["settings"]
    if not images:
        return None
    if _noted(figures, "image_oversized") >= _MANY_IMAGES * images:
        text = "Images are stored far larger than the model sees them, which costs space and makes collating slow."
        return Advice("image_size", text, [Remedy("--resize model", "stores what it sees, with the same tokens")])
    rewritten = _noted(figures, "image_corrected") + _noted(figures, "image_converted")
    if rewritten < _MANY_IMAGES * images or {"resize", "image_format"} & settings.keys():
        return None
    if (each := _stored_bytes(figures) // images) < _HEAVY_IMAGE_BYTES:
        return None
    options = [
        Remedy("--image-format jpeg", "stores them as JPEGs, at the same size"),
        Remedy("--resize 2048", "also shrinks them, to a longest side of your choice"),
    ]
    return Advice("image_size", f"An image takes {byte_size(each)} on average, as many had to become PNGs.", options)


def _noted(figures: Figures, code: str) -> int:
    return sum(figures["notes"][text] for text, own in figures.get("note_codes", {}).items() if own == code)


def _stored_bytes(figures: Figures) -> int:
    if "dry_run" in figures:
        return cast(Estimate, figures)["dry_run"]["bytes"]
    return sum(file["bytes"] for split in figures["splits"].values() for file in split["files"])


def _shared_prefixes(figures: Figures) -> Advice | None:
    tokens, shareable = figures["statistics"]["tokens"], figures["statistics"].get("shareable_tokens", 0)
    if shareable <= _WORTH_SHARING * tokens:
        return None
    text = "Many samples start with the same media or long prompt. With vlmprep's Collator, on SDPA or eager attention:"
    effect = f"saves about {round(100 * shareable / tokens)}% of the tokens, with the same loss"
    return Advice("share_prefix", text, [Remedy("--share-prefix", effect)])


def _cheaper_images(figures: Figures) -> Advice | None:
    statistics = figures["statistics"]
    tokens, images = statistics["tokens"], statistics["image_tokens"]
    options = []
    for saving in statistics.get("savings", []):
        if saving["tokens"] >= _WORTH_SAVING * tokens:
            flags = " ".join(f"--processor-arg {shlex.quote(argument)}" for argument in saving["processor_args"])
            options.append(Remedy(flags, f"saves {100 * saving['tokens'] // tokens}% or more"))
    if images <= _MOST_TOKENS * tokens or not options:
        return None
    text = f"Images take {percent(images, tokens)} of the tokens. If the task needs less detail:"
    return Advice("image_tokens", text, options if len(options) <= 3 else [options[0], *options[-2:]])


def _few_supervised(figures: Figures) -> Advice | None:
    statistics = figures["statistics"]
    tokens, supervised = statistics["tokens"], statistics["supervised_tokens"]
    if supervised >= _FEW_SUPERVISED * tokens:
        return None
    each = supervised / max(1, statistics["samples"])
    text = (
        f"Only {percent(supervised, tokens)} of the tokens are supervised, {each:,.1f} a sample. "
        "Unless the answers are meant to be short, check which column is the response."
    )
    last_only = figures["settings"].get("train_on") == "last"
    return Advice("supervised", text, [Remedy("--train-on assistant", "supervises every answer")] if last_only else [])


def _dominant_source(figures: Figures) -> Advice | None:
    statistics, train = figures["statistics"], figures["splits"].get("train")
    if len(train["sources"] if train else statistics["sources"]) < 2:
        return None
    measure = source_measure(statistics)
    name, counts = max(statistics["sources"].items(), key=lambda source: source[1][measure])
    if counts[measure] < _DOMINANT * statistics[measure]:
        return None
    text = f"{name} has {percent(counts['samples'], statistics['samples'])} of the samples"
    if measure != "samples":
        text += f" and {percent(counts[measure], statistics[measure])} of the supervised tokens"
    return Advice("source_mix", f"{text}. To even the mix, give the sources a `weight` in a config file.")


def _loose_packs(figures: Figures) -> Advice | None:
    packing = figures.get("packing")
    # The last pack of each split holds whatever is left over, so it does not count against the fill.
    if not packing or packing["lower_bound"] >= _LOOSE_FILL * (packing["packs"] - len(figures["splits"])):
        return None
    capped = figures["settings"].get("max_images_per_pack")
    flag = "--max-images-per-pack or --max-length" if capped else "--max-length"
    return Advice("fill", f"Packs are only {percent(packing['fill'])} full. Another {flag} may fit the samples better.")
