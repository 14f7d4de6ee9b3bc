"""Finds a model's small files. It does not use transformers, as the files decide how transformers is imported."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from vlmprep.errors import UsageError
from vlmprep.model.torchless import quiet

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_COMMIT = re.compile("[0-9a-f]{40}")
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


class _AddedTokens(msgspec.Struct):
    """The one part of a `tokenizer.json` that is read here."""

    added_tokens: list[dict[str, Any]]


@dataclass(frozen=True)
class ModelFiles:
    """The folder that holds a model's tokenizer, processor and config files."""

    name: str  # What transformers loads it by: the folder, or the Hub id without a revision.
    folder: Path
    commit: str | None = None  # Set for a Hub model, whose folder is a snapshot in the cache.
    branch: str | None = None  # The branch or tag that gave the commit, unless the commit itself was named.

    def paths(self) -> list[str]:
        """Return the paths whose change means that the model changed, among them absent ones that could appear.

        The folder of further templates is one of them, as it changes when a template is added to it.
        """
        found = {path for pattern in _PATTERNS for path in self.folder.glob(pattern) if path.is_file()}
        found.update(self.folder / name for name in (*_NAMES, _TEMPLATE_FOLDER))
        if self.branch:
            found.add(self.folder.parents[1] / "refs" / self.branch)
        return sorted(map(str, found))

    def read(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        if not path.is_file():
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise UsageError(f"Cannot read {path} as a JSON object ({error}). Save or download it again.") from None

    def unlisted_added_tokens(self) -> dict[int, dict[str, Any]]:
        """Return the added tokens of `tokenizer.json` by their ids, if transformers would look for them there alone."""
        older_files = ("special_tokens_map.json", "added_tokens.json")
        if any((self.folder / name).exists() for name in older_files):
            return {}
        if {"added_tokens_decoder", "fast_tokenizer_files"} & self.read("tokenizer_config.json").keys():
            return {}
        with suppress(OSError, ValueError, KeyError):  # transformers says what is wrong with the file.
            tokens = msgspec.json.decode((self.folder / "tokenizer.json").read_bytes(), type=_AddedTokens).added_tokens
            return {token.pop("id"): token for token in tokens}
        return {}

    @property
    def is_text_only(self) -> bool:
        return not any((self.folder / name).is_file() for name in _PROCESSOR_FILES)

    @property
    def processor_class(self) -> str | None:
        names = (self.read(name).get("processor_class") for name in (*_PROCESSOR_FILES, "tokenizer_config.json"))
        return next(filter(None, names), None)


def find_files(name: str) -> ModelFiles:
    """Find the files of a folder, or of a Hub model that is named as OWNER/NAME or OWNER/NAME@REVISION."""
    if os.path.isdir(name):
        files = ModelFiles(name, Path(name).absolute())
    else:
        repository, revision = _hub_name(name)
        snapshot = _whole_copy(repository, revision) or _download(repository, revision)
        files = ModelFiles(repository, snapshot, snapshot.name, None if _COMMIT.fullmatch(revision) else revision)
    if not any(map(os.path.isfile, files.paths())):
        raise UsageError(f"{name} holds no tokenizer or processor. Give a folder written by save_pretrained.")
    return files


def pin_revision(name: str) -> str:
    """Return a model's name with the branch or tag after its @ replaced by the commit that the Hub has for it now.

    Where the Hub is out of reach, the commit is the one last seen. Any other name is returned as it is.
    """
    if "@" not in name or os.path.isdir(name):
        return name
    repository, revision = _hub_name(name)
    return name if _COMMIT.fullmatch(revision) else f"{repository}@{_download(repository, revision).name}"


def _hub_name(name: str) -> tuple[str, str]:
    """Return the Hub id and the revision in a name that is not a folder's."""
    repository, has_revision, revision = name.partition("@")
    if os.path.exists(name):
        raise UsageError(f"The model {name} is a file. Give the folder that holds it, or a Hub id.")
    if has_revision and os.path.isdir(os.path.expanduser(repository)):
        raise UsageError(f"The model {repository} is a folder, and only a Hub model has revisions. Leave out the @.")
    if repository.startswith((".", "/", "~")) or repository.count("/") > 1:
        raise UsageError(f"There is no model folder {name}. Give a folder or a Hub id such as owner/name.")
    if has_revision and not revision:
        raise UsageError(f"The model {name} has nothing after its @. Add a branch, tag or commit, or leave the @ out.")
    return repository, revision or "main"


def _whole_copy(repository: str, revision: str) -> Path | None:
    """Return a Hub model's folder in the cache, if it is known to have all of the small files.

    Such a copy is used as it is, so that no worker waits for the network. Only the Hub's listing can tell that a copy
    is whole, and older clients keep none, so they always ask the Hub.
    """
    import huggingface_hub as hub

    with quiet("huggingface_hub"), suppress(Exception):  # Whatever is amiss, a download mends it or names it.
        hub.get_cached_repo_tree(repository, revision=revision)
        return Path(
            hub.snapshot_download(repository, revision=revision, allow_patterns=_PATTERNS, local_files_only=True)
        )
    return None


def _download(repository: str, revision: str) -> Path:
    """Bring a Hub model's small files in the cache up to date, and return their folder.

    Where the Hub is out of reach, the client gives the copy that it has.
    """
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    try:
        with quiet("huggingface_hub"):
            return Path(snapshot_download(repository, revision=revision, allow_patterns=_PATTERNS, tqdm_class=NoBar))
    except errors.GatedRepoError:
        raise UsageError(
            f"The model {repository} is gated. Accept its terms on the Hub; run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise UsageError(
            f"The model {repository} has no revision {revision!r}. After the @, give a branch, tag or commit of it."
        ) from None
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        name = repository if revision == "main" else f"{repository}@{revision}"
        raise UsageError(
            f"The model {name} is not a folder, and the Hub did not give it "
            f"({first_sentence(error.__cause__ or error)}). "
            "Check the name, any revision and the network; for a private model, run `hf auth login`."
        ) from None


def first_sentence(error: BaseException) -> str:
    """Return the first sentence of a library's error, on one line."""
    paragraph = str(error).strip().split("\n\n")[0]
    return " ".join(paragraph.split()).split(". ")[0].rstrip(".") or type(error).__name__
