"""Checking a dataset against its manifest and its format."""

import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from vlmprep.dataset.checksums import blocks, mismatch
from vlmprep.dataset.files import File
from vlmprep.dataset.invariants import SCHEMAS, first_breach
from vlmprep.dataset.manifest import MANIFEST, REJECTED, Manifest, listed_files, read_manifest
from vlmprep.storage import Folder
from vlmprep.storage.threads import in_threads

_OWN_TARGETS = ("chat", "parquet")

# What is wrong with a file, if anything, and what it holds.
Finding = tuple[str | None, Counter[str]]


def verify(dataset: str | os.PathLike[str], advance: Callable[[int], None] = lambda _: None) -> list[str]:
    """The dataset's faults, each naming its file. `advance` hears of bytes, up to the sum of the listed files'."""
    folder, manifest = Folder(dataset), read_manifest(dataset)
    files = msgspec.convert(listed_files(manifest), list[File])
    findings = in_threads(partial(_examine, folder, manifest), files, advance, threads=4)
    faults = [(file.path, fault) for file, (fault, _) in zip(files, findings, strict=True) if fault]
    sound = {file.path: totals for file, (fault, totals) in zip(files, findings, strict=True) if not fault}
    faults += [(path, "is not in the manifest, yet loaders would read it") for path in _strays(folder, files)]
    faults += [(MANIFEST, fault) for fault in _miscounts(manifest, sound)]
    return [f"{folder.child(path)} {fault}" for path, fault in faults]


def _examine(folder: Folder, manifest: Manifest, file: File, advance: Callable[[int], None]) -> Finding:
    totals: Counter[str] = Counter()
    if fault := mismatch(folder, file, advance):
        return fault, totals
    if file.path == REJECTED:
        lines = sum(block.count(b"\n") for block in blocks(folder, file.path, lambda _: None))
        if lines != (left_out := manifest["counts"]["rejected"] + manifest["counts"]["duplicates"]):
            fault = f"has {lines:,} lines, but {left_out:,} rows were left out"
    elif file.rows is not None and _is_own_format(manifest):
        with folder.open(file.path) as data:
            try:
                fault = _broken_rule(pq.ParquetFile(data, page_checksum_verification=True), file, manifest, totals)
            except (pa.ArrowException, OSError) as error:
                fault = f"cannot be read as parquet: {error}"
    return fault, totals


def _broken_rule(parquet: pq.ParquetFile, file: File, manifest: Manifest, totals: Counter[str]) -> str | None:
    if not any(parquet.schema_arrow.equals(schema) for schema in SCHEMAS.get(manifest["stage"], [])):
        return f"does not have the columns of a {manifest['stage']} dataset"
    if parquet.metadata.num_rows != file.rows:
        return f"has {parquet.metadata.num_rows:,} rows, not {file.rows:,}"
    first = 0
    for group in range(parquet.num_row_groups):
        for batch in filter(len, parquet.read_row_group(group, use_threads=False).to_batches()):
            if breach := first_breach(batch, manifest["settings"].get("max_length"), totals):
                return f"row {first + breach[0]}: {breach[1]}"
            first += len(batch)
    return None


def _is_own_format(manifest: Manifest) -> bool:
    return manifest["settings"].get("target", "parquet") in _OWN_TARGETS


def _strays(folder: Folder, files: list[File]) -> Iterator[str]:
    """Files that lie among a split's, and are named as they are."""
    listed = {file.path for file in files}
    kinds = {
        (posixpath.dirname(file.path), posixpath.splitext(file.path)[1]) for file in files if file.rows is not None
    }
    for parent, suffix in sorted(kinds):
        paths = (posixpath.join(parent, name) for name in folder.child(parent).names() if not name.startswith("."))
        yield from (path for path in paths if parent and path.endswith(suffix) and path not in listed)


def _miscounts(manifest: Manifest, sound: dict[str, Counter[str]]) -> Iterator[str]:
    counts = manifest["counts"]
    if counts["read"] != counts["written"] + counts["rejected"] + counts["duplicates"]:
        yield "does not account for each row read as written, rejected or a duplicate"
    if sum(manifest["rejected"].values()) != counts["rejected"]:
        yield "gives reasons that do not add up to its count of rejected rows"
    for name, split in manifest["splits"].items():
        found = {"rows": sum(file.get("rows", 0) for file in split["files"])}
        if _is_own_format(manifest) and all(file["path"] in sound for file in split["files"]):
            for total in ("samples", "tokens", "supervised_tokens"):
                found[total] = sum(sound[file["path"]][total] for file in split["files"])
        for total, count in found.items():
            if split[total] != count:
                yield f"gives {name} {split[total]:,} {total.replace('_', ' ')}, but its files hold {count:,}"
