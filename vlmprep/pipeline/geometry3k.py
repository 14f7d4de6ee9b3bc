"""`prepare-geometry3k`: two bare parquet files, at the paths that verl's and verl-agent's scripts expect."""

import json
import os
import uuid
from dataclasses import astuple

from vlmprep import sources
from vlmprep.config.geometry3k import Geometry3kSettings
from vlmprep.config.sources import SourceSettings
from vlmprep.dataset.inputs import StampLog, inputs_hold, key_line
from vlmprep.engine.progress import Reporter
from vlmprep.errors import DataError, UsageError
from vlmprep.pipeline.copying import copy_files
from vlmprep.storage import Folder, join, redact
from vlmprep.storage.stamps import digest, stamp_files
from vlmprep.targets.loading import verl_command
from vlmprep.version import VERSION

_FILES = {"train": "train.parquet", "test": "test.parquet"}
_RECORD = ".vlmprep-geometry3k"  # What the files were made from. Names that start so mark the folder as ours.


def write_geometry3k(settings: Geometry3kSettings, local_dir: str, hdfs_dir: str | None, reporter: Reporter) -> None:
    if not local_dir:
        raise UsageError("--local_dir is empty. Name a folder.")
    folder = Folder(local_dir).child(settings.mode)
    _check_ours(folder)
    source = sources.resolve(SourceSettings(path=settings.source))
    if missing := sorted(_FILES.keys() - {file.split for file in source.files}):
        raise DataError(
            f"{source.name} has no {' or '.join(missing)} split. Give --source Geometry3K's Hub id, or a folder "
            "that holds data/{train,test}-*.parquet or {train,test}/NUMBER/data.json."
        )
    listing = [VERSION, astuple(settings), source.version, list(map(redact, source.watched))]
    key = digest(json.dumps(listing).encode())
    if inputs_hold(folder, _RECORD, key, source.watched):
        reporter.say(f"{folder} is up to date.")
    else:
        _build(settings, source, folder, key, reporter)
        _explain(settings, folder, reporter)
    if hdfs_dir:
        destination = Folder(hdfs_dir).child(settings.mode)
        copy_files(folder, list(_FILES.values()), destination, reporter)


def _check_ours(folder: Folder) -> None:
    if folder.is_local and os.path.isfile(folder.url):
        raise UsageError(f"{folder} is a file. Give --local_dir another folder.")
    names = folder.names()
    if names and not any(name.startswith(_RECORD) for name in names):
        raise UsageError(
            f"{folder} holds files that this command did not write, so it is left alone. "
            "Move them away, or give --local_dir another folder."
        )


def _build(settings: Geometry3kSettings, source: sources.Source, folder: Folder, key: str, reporter: Reporter) -> None:
    """The old files stay until both new ones are whole."""
    from vlmprep.stages.geometry3k import write_split  # NumPy and Arrow: only now worth their import.

    log = StampLog(stamp_files(source.watched))
    staged = f"{_RECORD}-{uuid.uuid4().hex[:8]}"
    try:
        rows = {
            split: write_split(settings, source, split, folder.child(staged), name, log, reporter)
            for split, name in _FILES.items()
        }
        folder.write(_RECORD, b"")
        for name in _FILES.values():
            folder.move(f"{staged}/{name}", name)
    finally:
        folder.remove(staged)
    for stamp in stamp_files(join(folder.url, name) for name in _FILES.values()):
        log.add(stamp)
    folder.write(_RECORD, key_line(key) + log.finish())
    for split, name in _FILES.items():
        reporter.say(f"Wrote {rows[split]:,} rows to {folder.child(name)}")


def _explain(settings: Geometry3kSettings, folder: Folder, reporter: Reporter) -> None:
    if settings.target == "verl-agent":
        reporter.say(
            "The question is left out on purpose: verl-agent's environments supply the task. "
            "To train on the problems themselves, use --target verl-rl."
        )
    elif settings.mode == "text":
        reporter.warn("--mode text leaves out the diagrams, without which most of these problems cannot be solved.")
    train, test = ([str(folder.child(name))] for name in _FILES.values())
    reporter.say(f"\n{verl_command(settings.target, train, test)}")
