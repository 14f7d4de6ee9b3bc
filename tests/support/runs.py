"""Inputs of many small tasks, runs that a test can interfere with, and what a whole dataset is."""

import hashlib
import json
import random
import subprocess
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from tests.support.cli import COMMAND, write_jsonl
from tests.support.servers import background, wait_until


def make_sources(folder, files=4, rows=20, seed=0, side=24):
    """Each file is a task of its own, and ends with a row that is rejected. Every fifth row has a picture."""
    rng = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(files):
        Image.frombytes("RGB", (side, side), rng.randbytes(3 * side * side)).save(folder / f"{number}.png")
        chats = [
            {
                "instruction": f"Question {number}.{row}?",
                "output": " ".join(str(rng.randrange(10**4)) for _ in range(rng.randint(1, 30))),
                "images": [] if row % 5 else [f"{number}.png"],
            }
            for row in range(rows)
        ]
        write_jsonl(folder / f"{number:03}.jsonl", [*chats, {**chats[0], "images": ["missing.png"]}])
    return f"{folder}/*.jsonl"


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def checksums(files):
    """Of every file but the record of inputs, which holds their times. Leftover work files would show here."""
    files = files if isinstance(files, dict) else files_in(files)
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items() if name != ".vlmprep-inputs"}


def whole_manifest(files):
    """The manifest, if there is one. Then every file that it lists must be there, with its checksum."""
    if "manifest.json" not in files:
        return None
    manifest, found = json.loads(files["manifest.json"]), checksums(files)
    for file in manifest["files"] + [file for split in manifest["splits"].values() for file in split["files"]]:
        assert found.get(file["path"]) == file["sha256"], f"a manifest stands over a bad {file['path']}"
    return manifest


def done_markers(out):
    try:
        return sorted(Path(out).glob(".vlmprep-work/*/*.done"))
    except OSError:
        return []


@contextmanager
def running(*arguments, prefix=(), **options):
    """The command, in a process group of its own as under a shell."""
    command = [*prefix, *COMMAND, *arguments]
    with background(command, stderr=subprocess.PIPE, text=True, start_new_session=True, **options) as process:
        yield process


def reach(process, condition):
    wait_until(lambda: condition() or process.poll() is not None)
    assert process.poll() is None, f"the run ended too soon: {process.stderr.read()}"


def ends_with(status, process, seconds=300):
    """Its messages."""
    messages = process.communicate(timeout=seconds)[1]
    assert "Traceback" not in messages, messages
    assert process.returncode == status, messages
    return messages
