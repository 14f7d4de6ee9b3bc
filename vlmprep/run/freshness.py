"""Whether the dataset in the output folder is what this run would write, so that there is nothing to do."""

import json
import os
from collections.abc import Mapping
from functools import partial

from vlmprep.config.local_paths import INPUTS, given_settings, portable_settings
from vlmprep.config.run import RunSettings
from vlmprep.dataset.files import mismatch
from vlmprep.dataset.manifest import CARD, Counts, Manifest, fixed_files, manifest_bytes
from vlmprep.dataset.output import Output
from vlmprep.errors import UsageError
from vlmprep.media.fetch import download_still_fails
from vlmprep.run.recipe import Recipe
from vlmprep.storage import Location, absolute, redact
from vlmprep.storage.stamps import digest, files_are_unchanged
from vlmprep.storage.threads import each, in_threads
from vlmprep.version import VERSION


def current_manifest(recipe: Recipe, settings: RunSettings, output: Output) -> Manifest | None:
    """Return the manifest of the dataset in the output folder, if it is up to date.

    A dataset that was made with other settings is an error, unless it may be overwritten.
    """
    manifest = output.existing()
    if manifest is None:
        return None
    if difference := _difference(recipe, manifest, output.folder):
        if settings.overwrite:
            return None
        raise UsageError(
            f"{output.folder} holds a dataset made with {difference}. "
            "Pass --overwrite to replace it, or give -o another folder."
        )
    # Some links come and go, and a finished dataset should not change with them unless the user asks.
    still_fails = download_still_fails if settings.overwrite else None
    is_current = (
        refusal(manifest["counts"], settings.max_rejected) is None
        and (output.folder / CARD).size()
        and files_are_unchanged(output.folder / INPUTS, inputs_key(recipe, manifest), recipe.input.watched, still_fails)
        and _is_undamaged(output.folder, manifest, thorough=settings.overwrite)
    )
    return manifest if is_current else None


def _is_undamaged(folder: Location, manifest: Manifest, thorough: bool) -> bool:
    """Check each file's size, and the checksum of any that was touched since the commit; if `thorough`, of all."""
    files = fixed_files(manifest)
    sizes = each(Location.size, [folder / file["path"] for file in files], remote=not folder.is_local)
    if sizes != [file["bytes"] for file in files]:
        return False
    if not thorough and folder.is_local:
        committed = os.stat((folder / INPUTS).url)  # It is written, and moved into place, after all of them.
        files = [file for file in files if _is_touched_since(folder / file["path"], committed)]
    elif not thorough:
        return True
    return not any(in_threads(partial(mismatch, folder), files))


def _is_touched_since(file: Location, committed: os.stat_result) -> bool:
    status = os.stat(file.url)
    return status.st_ctime_ns > committed.st_ctime_ns or status.st_mtime_ns >= committed.st_mtime_ns


def recipe_key(recipe: Recipe) -> str:
    """Return a digest of all that decides the rows apart from files' content: the release, settings and file names."""
    watched = list(map(redact, recipe.input.watched))
    template = recipe.model and recipe.model.template_file and absolute(recipe.model.template_file)
    parts = [VERSION, recipe.command, recipe.stored_settings, watched, recipe.input.listing, template]
    if recipe.model and recipe.model.model != recipe.settings.get("model"):
        parts.append(recipe.model.model)  # It has the commit that a branch or tag stands for now.
    return digest(json.dumps(parts, sort_keys=True).encode())


def inputs_key(recipe: Recipe, manifest: Manifest) -> str:
    """Return the key that ties a log of input files to the recipe and the dataset that it was taken for.

    Where the manifest leaves absolute paths out of its settings, the key ends with the settings that have them.
    """
    key = digest(recipe_key(recipe).encode() + manifest_bytes(manifest))
    is_whole = manifest["settings"] == recipe.stored_settings
    return key if is_whole else f"{key} {json.dumps(recipe.stored_settings, sort_keys=True)}"


def refusal(counts: Counts, max_rejected: float) -> str | None:
    """Say why these counts fail the run, if they do. An old dataset is held to this as a new one is."""
    judged = counts["read"] - counts["duplicates"]
    if not counts["read"]:
        return "no row is left to read: check --map, --where, --split and the sources' weights"
    if not counts["written"]:
        return f"none of the {counts['read']:,} rows read can be used"
    if (share := counts["rejected"] / judged) > max_rejected:
        rejected = f"{counts['rejected']:,} of {judged:,} rows ({share:.1%})"
        return f"{rejected} are rejected, over --max-rejected {max_rejected:g}"
    return None


def _difference(recipe: Recipe, manifest: Manifest, folder: Location) -> str | None:
    if manifest["command"] != recipe.command:
        return f"`vlmprep {manifest['command']}`"
    old: Mapping[str, object] = given_settings(folder, manifest["settings"])
    portable = portable_settings(recipe.settings)  # A dataset with no log of its inputs knows only these.
    # A setting that came after the first release is stored only where it is set.
    names = [name for name in {**recipe.settings, **old} if name not in recipe.input.inherited_settings]
    changed = [name for name in names if old.get(name) not in (recipe.settings.get(name), portable.get(name))]
    if flags := [name for name in changed if name not in ("sources", "dataset")]:
        name = flags[0]
        return f"--{name.replace('_', '-')} {_shown(old.get(name))}, not {_shown(recipe.settings.get(name))}"
    return "other sources" if changed else None


def _shown(value: object) -> str:
    return "unset" if value in (None, {}, []) else repr(value)
