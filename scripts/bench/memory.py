"""Peak memory of `vlmprep convert` on a 2 GB JSON array and a 2 GB tar: python -m scripts.bench.memory

It needs 6 GB of disk, and removes what it wrote.
"""

import io
import json
import random
import string
import tarfile
import tempfile
from pathlib import Path

from PIL import Image

from scripts.bench.process import VLMPREP, WORK, measure, megabytes, table

SIZE = 2 * 10**9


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


def main() -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    results = []
    for name, write in (("array.json", write_array), ("samples.tar", write_tar)):
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            source, out = Path(folder, name), Path(folder, "out")
            rows = write(source, SIZE)
            cost = measure(*VLMPREP, "convert", source, "-o", out, "--workers", 1, out=out)
            if json.loads((out / "manifest.json").read_text())["counts"]["written"] != rows:
                raise SystemExit(f"{name}: rows were left out")
        results.append([name, f"{rows:,}", f"{cost.wall:.0f} s", megabytes(cost.peak)])
    print(table("input, 2 GB|rows|wall|peak memory", results))


if __name__ == "__main__":
    main()
