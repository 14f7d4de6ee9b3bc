"""`README.md`: the dataset card, by which `datasets.load_dataset` finds the splits."""

import hashlib
import posixpath
import textwrap

import yaml

from vlmprep.dataset.manifest import Manifest, Split


def card(manifest: Manifest, loading: str) -> bytes:
    """Return the card. `loading` is the code that loads the dataset in its trainer."""
    splits = manifest["splits"]
    header = {"configs": [_config(splits)], "tags": ["vlmprep"]}
    counts = manifest["counts"]
    lines = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n",
        f"# A {manifest['stage']} dataset\n",
        f"Written by vlmprep. Of {counts['read']:,} rows read, {counts['written']:,} were written, "
        f"{counts['rejected']:,} rejected and {counts['duplicates']:,} dropped as duplicates. "
        "`rejected.jsonl` names each row left out; `manifest.json` has the settings and checksums.\n",
        "| split | rows | samples | tokens | supervised tokens |",
        "|---|--:|--:|--:|--:|",
        *(
            "| {} | {rows:,} | {samples:,} | {tokens:,} | {supervised_tokens:,} |".format(name, **split)
            for name, split in splits.items()
        ),
        "\n## Loading\n",
        textwrap.indent(loading, "    "),
    ]
    return "\n".join(lines).encode() + b"\n"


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
