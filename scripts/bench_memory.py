"""Peak memory of `vlmprep convert` on a large JSON array and a large WebDataset tar.

    python scripts/bench_memory.py [--gigabytes 2] [--workers 1] [--folder DIR]

Needs twice the given size in free disk space. Exits 1 if a process passes 1 GB or a row goes missing.
"""

import argparse
import io
import json
import os
import random
import string
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from PIL import Image

CEILING = 10**9


def write_array(path: Path, size: int) -> int:
    """Chats of about a kilobyte, all different, on a single line."""
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 9))) for _ in range(20_000)]
    sentences = [" ".join(chance.choices(words, k=14)) + "." for _ in range(50_000)]
    rows = 0
    with path.open("wb") as file:
        while file.tell() < size:
            turns = [
                {"role": "user", "content": f"{rows}: {chance.choice(sentences)}"},
                {"role": "assistant", "content": "\n".join(chance.choices(sentences, k=9))},
            ]
            file.write((b"," if rows else b"[") + json.dumps({"messages": turns}).encode())
            rows += 1
        file.write(b"]")
    return rows


def write_tar(path: Path, size: int) -> int:
    """Samples of a question and a JPEG of noise, all different."""
    chance = random.Random(0)
    rows = 0
    with tarfile.open(path, "w") as archive:
        while archive.offset < size:
            image = io.BytesIO()
            Image.frombytes("RGB", (384, 384), chance.randbytes(384 * 384 * 3)).save(image, "JPEG", quality=85)
            text = json.dumps({"question": f"What is picture {rows}?", "answer": "Noise."}).encode()
            for suffix, content in (("jpg", image.getvalue()), ("json", text)):
                header = tarfile.TarInfo(f"{rows:07}.{suffix}")
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))
            rows += 1
    return rows


def measure(name: str, write: Callable[[Path, int], int], options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        source, out = Path(folder, name), Path(folder, "out")
        rows = write(source, int(options.gigabytes * 10**9))
        command = [
            sys.executable,
            "-m",
            "vlmprep",
            "convert",
            str(source),
            "-o",
            str(out),
            f"--workers={options.workers}",
        ]
        started = time.monotonic()
        with Path(folder, "log").open("w+") as log:
            _, status, usage = os.wait4(subprocess.Popen(command, stderr=log).pid, 0)
            if status:
                log.seek(0)
                sys.exit(log.read())
        written = json.loads((out / "manifest.json").read_text())["counts"]["written"]
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(
            f"{name}: {source.stat().st_size / 1e9:.2f} GB, {written:,} of {rows:,} rows written, "
            f"peak {peak / 1e6:.0f} MB in the largest process, {usage.ru_utime + usage.ru_stime:.0f} CPU seconds, "
            f"{time.monotonic() - started:.0f} s"
        )
    return written == rows and peak < CEILING


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--folder", help="where to write; else the system's temporary folder")
    options = parser.parse_args()
    results = [measure("array.json", write_array, options), measure("samples.tar", write_tar, options)]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
