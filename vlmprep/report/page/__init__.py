"""Renders the page of `inspect --html`: one file that needs no network, and in which only our own script may run."""

import base64
import hashlib
import json
from collections.abc import Callable
from functools import partial
from random import Random

import jinja2
from markupsafe import Markup

from vlmprep.dataset.manifest import Manifest
from vlmprep.report import measures, text
from vlmprep.report.advice import advise
from vlmprep.report.lookup import pick_rows
from vlmprep.report.page import gallery
from vlmprep.report.samples import load_decoder
from vlmprep.storage import Location


def render_page(
    folder: Location, manifest: Manifest, *, place: str, model: str | None, seed: int, warn: Callable[[str], None]
) -> str:
    """Return the page's HTML. `place` is the dataset's path as the user gave it, and `seed` picks the samples."""
    rejections = gallery.rejections(folder, manifest)
    packed, random = manifest["stage"] == "packed", Random(seed)
    rows = list(pick_rows(folder, manifest, gallery.PACKS if packed else gallery.SAMPLES, random))
    decoder = load_decoder(manifest, model, warn, folder)
    exhibits = gallery.exhibits(rows, decoder, folder, random)
    packs = gallery.pack_bars(rows, exhibits, decoder.media_ids) if packed else []
    assets = jinja2.PackageLoader(__name__, "")
    environment = jinja2.Environment(
        loader=assets,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number="{:,}".format, percent=text.percent, counted=text.counted, size=text.byte_size)
    environment.filters["json"] = partial(json.dumps, ensure_ascii=False)
    script = assets.get_source(environment, "page.js")[0]
    return environment.get_template("page.html").render(
        name=str(folder).rstrip("/").rpartition("/")[2],
        place=place,
        seed=seed,
        manifest=manifest,
        statistics=manifest["statistics"],
        measures=measures,
        advice=advise(manifest),
        caveat=decoder.caveat,
        exhibits=exhibits,
        packs=packs,
        rejections=rejections,
        excluded=gallery.excluded_pairs(folder, manifest),
        short=text.short_names([*manifest["statistics"]["sources"], *(row.source for row in rejections)]),
        style=Markup(assets.get_source(environment, "page.css")[0]),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
