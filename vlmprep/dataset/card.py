"""`README.md`: the dataset card, by which `datasets.load_dataset` finds the splits.

The card is the user's to edit. So the manifest lists it as it was generated, an edit is no damage, and a new build
changes only the generated passages that still stand in it.
"""

import hashlib
import posixpath
import re
import textwrap
from collections.abc import Callable
from contextlib import suppress

import yaml

from vlmprep.dataset.files import mismatch
from vlmprep.dataset.manifest import CARD, Manifest, Split
from vlmprep.storage import Location

_HEADER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(.*?\n)---[ \t]*(?:\r?\n|$)", re.DOTALL)

LoadingLines = Callable[[Manifest], str]


def card(manifest: Manifest, loading_lines: LoadingLines) -> bytes:
    configs, *body = _passages(manifest, loading_lines)
    return "\n".join([f"---\n{configs}tags:\n- vlmprep\n---\n", *body]).encode() + b"\n"


def edited_card(folder: Location, manifest: Manifest) -> bytes | None:
    """Return the dataset's card, if someone has changed it."""
    entries = [file for file in manifest["files"] if file["path"] == CARD]
    return (folder / CARD).read() if entries and (folder / CARD).size() and mismatch(folder, entries[0]) else None


def updated_card(edited: bytes, old: Manifest, new: Manifest, loading_lines: LoadingLines = lambda _: "") -> bytes:
    """Return an edited card of the `old` dataset, brought up to date for the `new` one."""
    text = edited.decode(errors="surrogateescape")
    newline = "\r\n" if "\r\n" in text else "\n"
    for before, after in zip(_passages(old, loading_lines), _passages(new, loading_lines), strict=True):
        text = text.replace(before.replace("\n", newline), after.replace("\n", newline), 1)
    # However the header has been rearranged, it must name the new files, or `datasets` would load stale ones.
    match, header = _HEADER.match(text), None
    with suppress(yaml.YAMLError):
        header = yaml.safe_load(match[1]) if match else None
    body = text[match.end() :] if match and isinstance(header, dict) else text
    header = header if isinstance(header, dict) else {}
    own, configs = _config(new["splits"]), header.get("configs")
    configs = configs if isinstance(configs, list) else []
    if own not in configs:
        others = [config for config in configs if isinstance(config, dict) and config.get("config_name") != "default"]
        header["configs"] = [own, *others]
        text = f"---\n{yaml.safe_dump(header, sort_keys=False, allow_unicode=True)}---\n{body}"
    return text.encode(errors="surrogateescape")


def _passages(manifest: Manifest, loading_lines: LoadingLines) -> list[str]:
    """Return what is generated: the header's `configs`, and then the parts of the body."""
    splits, counts = manifest["splits"], manifest["counts"]
    table = [
        "| split | rows | samples | tokens | supervised tokens |",
        "|---|--:|--:|--:|--:|",
        *(
            "| {} | {rows:,} | {samples:,} | {tokens:,} | {supervised_tokens:,} |".format(name, **split)
            for name, split in splits.items()
        ),
    ]
    return [
        yaml.safe_dump({"configs": [_config(splits)]}, sort_keys=False),
        f"# A {manifest['stage']} dataset\n",
        f"Written by vlmprep. Of {counts['read']:,} rows read, {counts['written']:,} were written, "
        f"{counts['rejected']:,} rejected and {counts['duplicates']:,} dropped as duplicates. "
        "`rejected.jsonl` names each row left out; `manifest.json` has the settings and checksums.\n",
        "\n".join(table),
        "\n## Loading\n\n" + textwrap.indent(loading_lines(manifest), "    "),
    ]


def _config(splits: dict[str, Split]) -> dict[str, object]:
    """`datasets` keys its cache on this and the folder's name, not on the files, so this must change when they do."""
    checksums = "".join(file["sha256"] for split in splits.values() for file in split["files"])
    return {
        "config_name": "default",
        "description": f"Content {hashlib.sha256(checksums.encode()).hexdigest()}",
        "data_files": [
            {"split": name, "path": [_pattern(split["files"][0]["path"])]} for name, split in splits.items()
        ],
    }


def _pattern(path: str) -> str:
    folder, name = posixpath.split(path)
    return f"{folder}/{name.partition('-')[0]}-*{posixpath.splitext(name)[1]}"
