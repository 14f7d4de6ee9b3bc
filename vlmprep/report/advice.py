"""What the figures suggest doing otherwise. A new piece of advice is a function and a place in `_ADVISERS`."""

import shlex

from msgspec import Struct

from vlmprep.dataset.manifest import Manifest
from vlmprep.report.figures import source_measure
from vlmprep.report.text import counted, percent

_MOST_TOKENS = 0.5
_WORTH_SAVING = 0.1
_FEW_SUPERVISED = 0.02
_DOMINANT = 0.8
_LOOSE_FILL = 0.8


class Option(Struct):
    flags: str
    effect: str


class Advice(Struct):
    topic: str
    text: str
    options: list[Option] = []


def advise(manifest: Manifest) -> list[Advice]:
    return [advice for adviser in _ADVISERS if (advice := adviser(manifest))]


def _longer_limit(manifest: Manifest) -> Advice | None:
    if not (steps := manifest["statistics"].get("longer_limits")):
        return None
    over = steps[-1]["rows"]
    options = [
        Option(f"--max-length {step['max_length']}", f"keeps {counted(step['rows'], 'more row')}") for step in steps
    ]
    limit = manifest["settings"]["max_length"]
    return Advice("max_length", f"--max-length {limit} leaves out {counted(over, 'row')}.", options)


def _cheaper_images(manifest: Manifest) -> Advice | None:
    statistics = manifest["statistics"]
    tokens, images = statistics["tokens"], statistics["image_tokens"]
    options = [
        Option(
            " ".join(f"--processor-arg {shlex.quote(argument)}" for argument in saving["processor_args"]),
            f"saves {100 * saving['tokens'] // tokens}% or more",
        )
        for saving in statistics.get("savings", [])
        if saving["tokens"] >= _WORTH_SAVING * tokens
    ]
    if images <= _MOST_TOKENS * tokens or not options:
        return None
    text = f"Images take {percent(images, tokens)} of the tokens. If the task needs less detail:"
    return Advice("image_tokens", text, options if len(options) <= 3 else [options[0], *options[-2:]])


def _few_supervised(manifest: Manifest) -> Advice | None:
    statistics = manifest["statistics"]
    tokens, supervised = statistics["tokens"], statistics["supervised_tokens"]
    if supervised >= _FEW_SUPERVISED * tokens:
        return None
    each = supervised / max(1, statistics["samples"])
    text = (
        f"Only {percent(supervised, tokens)} of the tokens are supervised, {each:,.1f} a sample. "
        "Unless the answers are meant to be short, check which column is the response."
    )
    last_only = manifest["settings"].get("train_on") == "last"
    return Advice("supervised", text, [Option("--train-on assistant", "supervises every answer")] if last_only else [])


def _dominant_source(manifest: Manifest) -> Advice | None:
    statistics = manifest["statistics"]
    if len(manifest["splits"].get("train", {}).get("sources", statistics["sources"])) < 2:
        return None
    measure = source_measure(statistics)
    name, counts = max(statistics["sources"].items(), key=lambda source: source[1][measure])
    if counts[measure] < _DOMINANT * statistics[measure]:
        return None
    text = f"{name} has {percent(counts['samples'], statistics['samples'])} of the samples"
    if measure != "samples":
        text += f" and {percent(counts[measure], statistics[measure])} of the supervised tokens"
    return Advice("source_mix", f"{text}. To even the mix, give the sources a `weight` in a config file.")


def _loose_packs(manifest: Manifest) -> Advice | None:
    packing = manifest.get("packing")
    # The last pack of each split is as full as chance has it.
    if not packing or packing["lower_bound"] >= _LOOSE_FILL * (packing["packs"] - len(manifest["splits"])):
        return None
    capped = manifest["settings"].get("max_images_per_pack")
    flag = "--max-images-per-pack or --max-length" if capped else "--max-length"
    return Advice("fill", f"Packs are only {percent(packing['fill'])} full. Another {flag} may fit the samples better.")


_ADVISERS = (_longer_limit, _cheaper_images, _few_supervised, _dominant_source, _loose_packs)
