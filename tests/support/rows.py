import io

from PIL import Image


def picture(size=(40, 30), colour="red", format="PNG", mode="RGB", **options):
    buffer = io.BytesIO()
    Image.new(mode, size, colour).save(buffer, format, **options)
    return buffer.getvalue()


def questions(count, words=lambda number: 1 + number % 7):
    return [{"question": f"What is {n}?", "answer": " ".join([f"number {n}"] * words(n))} for n in range(count)]


def checksums(manifest):
    return {file["path"]: file["sha256"] for split in manifest["splits"].values() for file in split["files"]}
