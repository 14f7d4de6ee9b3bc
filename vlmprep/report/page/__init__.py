"""`inspect --html`: one file that needs no network. Jinja escapes every value, and only our script may run."""

import base64
import hashlib
import json
import posixpath
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from random import Random
from typing import Any

import jinja2
from markupsafe import Markup

from vlmprep.dataset.manifest import Manifest
from vlmprep.errors import UsageError
from vlmprep.report import figures, text
from vlmprep.report.advice import advise
from vlmprep.report.page import gallery
from vlmprep.report.samples.decoding import load_decoder
from vlmprep.report.samples.reading import why_unreadable
from vlmprep.report.samples.selection import pick_rows
from vlmprep.storage import Folder, absolute, redact


def write_page(
    location: str, dataset: str, manifest: Manifest, *, model: str | None, seed: int, warn: Callable[[str], None]
) -> None:
    parent, name = posixpath.split(absolute(location))
    folder = Folder(parent)
    if not name.lower().endswith((".html", ".htm")):
        raise UsageError(f"--html takes the file to write, such as report.html, not {redact(location)!r}.")
    contents = _contents(Folder(dataset), manifest, model, Random(seed), warn)
    folder.write(name, _render(manifest, place=redact(dataset), seed=seed, **contents).encode())


def _contents(
    folder: Folder, manifest: Manifest, model: str | None, random: Random, warn: Callable[[str], None]
) -> dict[str, Any]:
    contents = {"name": posixpath.basename(str(folder).rstrip("/")), "rejections": gallery.rejections(folder, manifest)}
    if obstacle := why_unreadable(manifest):
        warn(obstacle)
        return contents | {"caveat": obstacle, "cards": [], "packs": []}
    packed = manifest["stage"] == "packed"
    rows = list(pick_rows(folder, manifest, gallery.PACKS if packed else gallery.SAMPLES, random))
    decoder = load_decoder(manifest, model, warn)
    cards = gallery.cards(rows, decoder, random)
    packs = gallery.pack_bars(rows, cards, manifest["model"]["media_token_ids"]) if packed else []
    return contents | {"caveat": decoder.caveat, "cards": cards, "packs": packs}


def _render(manifest: Manifest, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number="{:,}".format, percent=text.percent, counted=text.counted, size=text.byte_size)
    environment.filters["json"] = partial(json.dumps, ensure_ascii=False)
    script = _asset("page.js")
    return environment.get_template("page.html").render(
        values,
        manifest=manifest,
        statistics=manifest["statistics"],
        figures=figures,
        short=text.short_names([*manifest["statistics"]["sources"], *(row.source for row in values["rejections"])]),
        advice=advise(manifest),
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
