"""Copying a dataset between stores."""

from vlmprep.engine.progress import Reporter
from vlmprep.filesystems import Folder
from vlmprep.store.files import write_bytes
from vlmprep.store.manifest import Manifest, listed_files, read_manifest
from vlmprep.store.output import Output


def copy_dataset(dataset: str, destination: str, *, overwrite: bool, reporter: Reporter) -> Manifest:
    manifest, source, output = read_manifest(dataset), Folder(dataset), Output(destination)
    with output.claimed():
        for file in listed_files(manifest):
            write_bytes(output.staged, file["path"], [source.read(file["path"])])
        output.commit(manifest)
    return manifest
