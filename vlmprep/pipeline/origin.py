"""What a run reads, found without reading a row."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from vlmprep import sources
from vlmprep.config.commands import PackSettings, ReadingSettings, Settings
from vlmprep.config.model import ModelSettings
from vlmprep.dataset.manifest import MANIFEST, Manifest, read_manifest
from vlmprep.errors import UsageError
from vlmprep.storage import Folder, join, redact
from vlmprep.storage.stamps import digest
from vlmprep.version import VERSION


@dataclass(frozen=True)
class Origin:
    recipe: dict[str, Any]  # The manifest's `settings`.
    watched: list[str]  # The files whose content decides the rows.
    listing: str  # A digest of the rest that decides them: the settings, which files there are, and this release.
    resolved: list[sources.Source] = field(default_factory=list)
    tokenized: Manifest | None = None  # For `pack`.


def find_origin(settings: Settings) -> Origin:
    recipe = _without_secrets(settings.recipe())
    resolved, tokenized = [], None
    if isinstance(settings, PackSettings):
        tokenized = _packable(settings.dataset)
        watched = [join(Folder(settings.dataset).url, MANIFEST)]  # It has the checksums of the rest.
        # The collator reads the model and its processor's settings from the packed dataset.
        recipe |= {name: value for name, value in tokenized["settings"].items() if name in ModelSettings.model_fields}
    else:
        assert isinstance(settings, ReadingSettings)
        resolved = [sources.resolve(source) for source in settings.sources]
        watched = [location for source in resolved for location in source.watched]
    out = Folder(settings.out).url.rstrip("/") + "/"
    if inside := next((location for location in watched if location.startswith(out)), None):
        raise UsageError(redact(f"{inside} is read by this run, and lies inside its output. Give -o another folder."))
    files = [(source.version, [(file.label, file.split) for file in source.files]) for source in resolved]
    listing = json.dumps([VERSION, settings.command, recipe, list(map(redact, watched)), files], sort_keys=True)
    return Origin(recipe, watched, digest(listing.encode()), resolved, tokenized)


def _packable(dataset: str) -> Manifest:
    manifest = read_manifest(dataset)
    name = Folder(dataset)
    if manifest["stage"] == "chat":
        raise UsageError(f"{name} is not tokenized. Run `vlmprep tokenize` on it first, or `vlmprep prepare` for both.")
    if manifest["stage"] == "packed" or manifest["settings"].get("target", "parquet") != "parquet":
        raise UsageError(f"{name} is packed or laid out for a trainer already. `pack` reads what `tokenize` writes.")
    if obstacle := packing_obstacle(manifest["kinds"], manifest["model"]["unpackable"]):
        raise UsageError(f"{name} cannot be packed: {obstacle}. Train on it as it is.")
    return manifest


def packing_obstacle(kinds: Iterable[str], unpackable: str | None) -> str | None:
    if {"preference", "kto"} & set(kinds):
        return "preference and KTO trainers score each row on its own"
    return unpackable


def _without_secrets(recipe: dict[str, Any]) -> dict[str, Any]:
    """Prompts stay as they are: a URL in one is the user's text, and a change to it must be noticed."""
    cleaned = dict(recipe)
    for name in ("path", "name", "dataset", "media_root", "dataset_info", "model", "chat_template"):
        if isinstance(recipe.get(name), str):
            cleaned[name] = redact(recipe[name])
    if "sources" in recipe:
        cleaned["sources"] = [_without_secrets(source) for source in recipe["sources"]]
    return cleaned
