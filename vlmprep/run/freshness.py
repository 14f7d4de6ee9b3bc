"""Whether the dataset in the output folder is what this run would write, so that there is nothing to do."""

import json
from collections.abc import Mapping

from vlmprep.config.run import RunSettings
from vlmprep.dataset.manifest import Counts, Manifest, listed_files, manifest_bytes
from vlmprep.dataset.output import INPUTS, Output
from vlmprep.errors import UsageError
from vlmprep.run.recipe import Recipe
from vlmprep.storage import redact
from vlmprep.storage.stamps import digest, files_are_unchanged
from vlmprep.version import VERSION


def current_manifest(recipe: Recipe, settings: RunSettings, output: Output) -> Manifest | None:
    """Return the manifest of the dataset in the output folder, if it is up to date.

    A dataset that was made with other settings is an error, unless it may be overwritten.
    """
    manifest = output.existing()
    if manifest is None:
        return None
    if difference := _difference(recipe, manifest):
        if settings.overwrite:
            return None
        raise UsageError(
            f"{output.folder} holds a dataset made with {difference}. "
            "Pass --overwrite to replace it, or give -o another folder."
        )
    is_current = (
        refusal(manifest["counts"], settings.max_rejected) is None
        and all((output.folder / file["path"]).size() == file["bytes"] for file in listed_files(manifest))
        and files_are_unchanged(output.folder / INPUTS, inputs_key(recipe, manifest), recipe.input.watched)
    )
    return manifest if is_current else None


def recipe_key(recipe: Recipe) -> str:
    """Return a digest of all that decides the rows apart from files' content: the release, settings and file names."""
    watched = list(map(redact, recipe.input.watched))
    parts = [VERSION, recipe.command, recipe.stored_settings, watched, recipe.input.listing]
    return digest(json.dumps(parts, sort_keys=True).encode())


def inputs_key(recipe: Recipe, manifest: Manifest) -> str:
    """Return the key that ties a log of input files to the recipe and the dataset that it was taken for."""
    return digest(recipe_key(recipe).encode() + manifest_bytes(manifest))


def refusal(counts: Counts, max_rejected: float) -> str | None:
    """Say why these counts fail the run, if they do. An old dataset is held to this as a new one is."""
    judged = counts["read"] - counts["duplicates"]
    if not counts["written"]:
        return f"none of the {counts['read']:,} rows read can be used"
    if (share := counts["rejected"] / judged) > max_rejected:
        rejected = f"{counts['rejected']:,} of {judged:,} rows ({share:.1%})"
        return f"{rejected} are rejected, over --max-rejected {max_rejected:g}"
    return None


def _difference(recipe: Recipe, manifest: Manifest) -> str | None:
    if manifest["command"] != recipe.command:
        return f"`vlmprep {manifest['command']}`"
    old: Mapping[str, object] = manifest["settings"]
    # A setting that the old manifest lacks came with a later release.
    changed = [name for name, value in recipe.settings.items() if old.get(name, value) != value]
    if flags := [name for name in changed if name not in ("sources", "dataset")]:
        name = flags[0]
        return f"--{name.replace('_', '-')} {_shown(old[name])}, not {_shown(recipe.settings[name])}"
    return "other sources" if changed else None


def _shown(value: object) -> str:
    return "unset" if value in (None, {}, []) else repr(value)
