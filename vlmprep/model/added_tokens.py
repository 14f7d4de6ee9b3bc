"""Saves a processor to which tokens were added, as the files of a folder that transformers can load."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from vlmprep.errors import UsageError
from vlmprep.model.files import find_files
from vlmprep.model.loading import load_model
from vlmprep.model.processor import Model
from vlmprep.model.torchless import quiet

_SETTINGS = "processor_config.json"
# The collator reads the model's config. The others describe a video processor, which may not be loaded here.
_COPIED = ("config.json", "generation_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def processor_files(model: Model) -> dict[str, bytes]:
    """Return the files of the model's processor as it is now, by their paths. They are checked to load the same."""
    source = find_files(model.info.pinned_name)
    with TemporaryDirectory(prefix="vlmprep-") as name:
        folder = Path(name)
        for copied in _COPIED:
            if (source.folder / copied).is_file():
                shutil.copyfile(source.folder / copied, folder / copied)
        with quiet():
            model.processor.save_pretrained(folder)
        if (folder / _SETTINGS).is_file():  # A video processor's settings may stand in this file too.
            saved = json.loads((folder / _SETTINGS).read_bytes())
            if video := source.read(_SETTINGS).get("video_processor"):
                saved.setdefault("video_processor", video)
            (folder / _SETTINGS).write_text(json.dumps(saved, indent=2, sort_keys=True) + "\n")
        if load_model(name, model.processor_args).info.fingerprint != model.info.fingerprint:
            raise UsageError(
                f"The processor of {model.info.name} changes when it is saved and loaded, so --add-token cannot be "
                "used with it. Add the tokens to a copy of the model yourself, and name that copy with -m."
            )
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
