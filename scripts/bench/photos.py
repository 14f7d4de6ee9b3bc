"""Phone photos of 12 megapixels: what `--resize model` saves, and its speed beside a plain Pillow script."""

import io
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageDraw, ImageFilter

from scripts.bench import inputs
from scripts.bench.process import VLMPREP, Cost, measure, megabytes, table
from vlmprep import Collator

SIZE = (4032, 3024)
SCENES = 4
FEW, FEWEST = 40, 12  # The photos for the plain script, and for a run that resizes nothing.
FIRST = 4  # The photos of a run that shows what start-up costs.
COLLATED_PACKS = 4

# The script that people write. It is told the longest side that vlmprep stored. Its filter is Pillow's default.
PLAIN = """
import sys
from pathlib import Path
from PIL import Image, ImageOps

source, out, side, count = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
out.mkdir()
for number in range(count):
    image = ImageOps.exif_transpose(Image.open(source / f"{number}.jpg")).convert("RGB")
    scale = side / max(image.size)
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    image.save(out / f"{number}.jpg", quality=90)
"""


def scene(seed: int, size: tuple[int, int] = SIZE) -> Image.Image:
    """A picture that costs a codec what a photo does: objects of all sizes with soft edges, texture, and grain."""
    chance, (width, height) = np.random.default_rng(seed), size
    image = Image.fromarray(chance.integers(40, 216, (6, 8, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image, "RGBA")
    for radius in width / 6 / np.sqrt(np.arange(1, 4000)):  # Small things are commoner, as in natural images.
        x, y, grey = chance.uniform(0, width), chance.uniform(0, height), chance.integers(30, 226)
        colour = (*(grey + chance.integers(-30, 30, 3)).tolist(), 150)
        shape = draw.ellipse if chance.random() < 0.7 else draw.rectangle
        shape((x - radius, y - radius * chance.random(), x + radius, y + radius), fill=colour)
    light = chance.standard_normal((height, width), np.float32) * 2
    for grain, strength in ((3, 2), (12, 3), (48, 4)):
        coarse = chance.standard_normal((height // grain + 1, width // grain + 1), np.float32) * strength
        light += np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR))
    pixels = np.asarray(image.filter(ImageFilter.BoxBlur(1))) + light[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def album(folder: Path, count: int) -> Path:
    """Write the photos, with one question each. Three in four were taken upright, so their EXIF data turn them."""
    folder.mkdir(parents=True, exist_ok=True)
    scenes: dict[int, np.ndarray] = {}
    for number in range(count):
        if (file := folder / f"{number}.jpg").exists():
            continue
        if number % SCENES not in scenes:
            scenes[number % SCENES] = np.asarray(scene(number % SCENES))
        exif = Image.Exif()
        exif[0x0112] = 6 if number % 4 else 1
        # Each is shifted, so no two have the same pixels and no cache gains.
        Image.fromarray(np.roll(scenes[number % SCENES], 37 * number, 0)).save(file, quality=90, exif=exif)
    rows = ({"question": "What is this?", "answer": f"Photo {n}.", "image": f"{n}.jpg"} for n in range(count))
    return inputs.written(folder / f"rows-{count}.jsonl", rows)


def report(models: dict[str, list[str]], work: Path, count: int) -> str:
    """`models` has the flags that name each model. The plain script's time is taken without its start-up."""
    source, few = album(work / "photos", count), min(count, FEW)
    rows = []
    for name, flags in models.items():
        full = _prepare(inputs.head(source, min(count, FEWEST)), work / "full", *flags)
        small = _prepare(source, work / "small", *flags, "--resize", "model")
        start = _prepare(inputs.head(source, FIRST), work / "start", *flags, "--resize", "model")
        script = [sys.executable, "-c", PLAIN, source.parent, work / "plain", _longest_side(work / "small")]
        plain = measure(*script, few, out=work / "plain").cpu - measure(*script, 0, out=work / "plain").cpu
        measures = {
            "on disk, MB": (full.written / min(count, FEWEST) / 1e6, small.written / count / 1e6),
            "CPU to collate, ms": (1000 * _collating(work / "full"), 1000 * _collating(work / "small")),
            "CPU to prepare, beside plain Pillow, ms": (1000 * plain / few, 1000 * small.cpu / count),
            "the same, past start-up": (1000 * plain / few, 1000 * (small.cpu - start.cpu) / (count - FIRST)),
        }
        rows += [
            [f"{name}: {what}", f"{before:,.2f}", f"{after:,.2f}", f"**{before / after:.1f}×**"]
            for what, (before, after) in measures.items()
        ]
        rows.append([f"{name}: largest process", megabytes(full.peak), megabytes(small.peak), ""])
    mean = sum((source.parent / f"{number}.jpg").stat().st_size for number in range(count)) / count
    return f"{count:,} photos of {mean / 1e6:.1f} MB\n\n" + table("for each photo|without|`--resize model`|gain", rows)


def _prepare(source: Path, out: Path, *flags: str) -> Cost:
    return measure(*VLMPREP, "prepare", source, "-o", out, "--workers", 1, *flags, out=out)


def _longest_side(dataset: Path) -> int:
    return max(Image.open(io.BytesIO(_packs(dataset)[0]["images"][0]["bytes"])).size)


def _packs(dataset: Path) -> list[dict]:
    batches = pq.ParquetFile(dataset / "train/part-00000.parquet").iter_batches(1)
    return [batch.to_pylist()[0] for batch, _ in zip(batches, range(COLLATED_PACKS), strict=False)]


def _collating(dataset: Path) -> float:
    """The CPU seconds for each image, from a stored row to tensors, on one thread."""
    torch.set_num_threads(1)
    collator, packs = Collator(dataset), _packs(dataset)
    collator(packs[:1])  # The first call imports and sets up.
    start = time.process_time()
    for pack in packs:
        collator([pack])
    return (time.process_time() - start) / sum(len(pack["images"]) for pack in packs)
