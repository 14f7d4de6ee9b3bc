import json
import subprocess
import sys
from pathlib import Path

COMMAND = [sys.executable, "-m", "vlmprep"]


def vlmprep(*arguments, status=0, **options):
    """Run the command as a user does. It must end with `status`, and never with a traceback."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(dataset, split="train"):
    import pyarrow.parquet as pq

    files = sorted(Path(dataset, split).glob("*.parquet"))
    return [row for file in files for row in pq.read_table(file).to_pylist()]


def read_rejected(dataset):
    return [json.loads(line) for line in Path(dataset, "rejected.jsonl").read_bytes().splitlines()]


def read_manifest_json(dataset):
    return json.loads(Path(dataset, "manifest.json").read_text())


def shard_checksums(manifest):
    return {file["path"]: file["sha256"] for split in manifest["splits"].values() for file in split["files"]}
