"""The few lines of code that load a dataset in its trainer."""

from vlmprep.store.manifest import Manifest


def loading_recipe(manifest: Manifest, location: str) -> str:
    lines = ["from datasets import load_dataset", f"dataset = load_dataset({location!r})"]
    return "\n".join(lines)
