"""Finds a model's small files. It does not use transformers, as the files decide how transformers is imported."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vlmprep.errors import UsageError
from vlmprep.model.torchless import quiet

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TEMPLATE_FOLDER = "additional_chat_templates"
# What transformers looks for by name, so that it changes the model by appearing.
_NAMES = (
    *_PROCESSOR_FILES,
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
)
_PATTERNS = [
    *_NAMES,
    "tokenizer*",
    "vocab.*",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    f"{_TEMPLATE_FOLDER}/*.jinja",
]


@dataclass(frozen=True)
class ModelFiles:
    """The folder that holds a model's tokenizer, processor and config files."""

    folder: Path
    commit: str | None = None  # Set for a Hub model, whose folder is a snapshot in the cache.

    def paths(self) -> list[str]:
        """Return the paths whose change means that the model changed, among them absent ones that could appear.

        The folder of further templates is one of them, as it changes when a template is added to it.
        """
        found = {path for pattern in _PATTERNS for path in self.folder.glob(pattern) if path.is_file()}
        found.update(self.folder / name for name in (*_NAMES, _TEMPLATE_FOLDER))
        if self.commit:
            found.add(self.folder.parents[1] / "refs" / "main")
        return sorted(map(str, found))

    def read(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        if not path.is_file():
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise UsageError(f"Cannot read {path} as a JSON object ({error}). Save or download it again.") from None

    @property
    def is_text_only(self) -> bool:
        return not any((self.folder / name).is_file() for name in _PROCESSOR_FILES)

    @property
    def processor_class(self) -> str | None:
        names = (self.read(name).get("processor_class") for name in (*_PROCESSOR_FILES, "tokenizer_config.json"))
        return next(filter(None, names), None)


def find_files(name: str) -> ModelFiles:
    if os.path.isdir(name):
        files = ModelFiles(Path(name).absolute())
    elif os.path.exists(name):
        raise UsageError(f"The model {name} is a file. Give the folder that holds it, or a Hub id.")
    elif name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UsageError(f"There is no model folder {name}. Give a folder or a Hub id such as owner/name.")
    else:
        snapshot = _snapshot(name)
        files = ModelFiles(snapshot, snapshot.name)
    if not any(map(os.path.isfile, files.paths())):
        raise UsageError(f"{name} holds no tokenizer or processor. Give a folder written by save_pretrained.")
    return files


def _snapshot(name: str) -> Path:
    """Return a Hub model's folder in the cache, downloading its small files if any are missing.

    A whole copy is used as it is, so that no worker waits for the network and all see one revision.
    """
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    no_bar: Any = partial(tqdm, disable=True)
    with quiet("huggingface_hub"):
        with suppress(errors.CachedRepoTreeNotFoundError, OSError, ValueError):
            get_cached_repo_tree(name)  # Only this listing can tell whether the copy is whole.
            return Path(snapshot_download(name, allow_patterns=_PATTERNS, local_files_only=True))
        try:
            return Path(snapshot_download(name, allow_patterns=_PATTERNS, tqdm_class=no_bar))
        except errors.GatedRepoError:
            raise UsageError(f"The model {name} is gated. Accept its terms on the Hub; run `hf auth login`.") from None
        except Exception as error:  # The client raises its HTTP library's errors as well as its own.
            cause = first_sentence(error.__cause__ or error)
            raise UsageError(
                f"The model {name} is not a folder, and the Hub did not give it ({cause}). "
                "Check the name and the network; for a private model, run `hf auth login`."
            ) from None


def first_sentence(error: BaseException) -> str:
    """Return the first sentence of a library's error, on one line."""
    paragraph = str(error).strip().split("\n\n")[0]
    return " ".join(paragraph.split()).split(". ")[0].rstrip(".") or type(error).__name__
