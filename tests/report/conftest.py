import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from tests.support.cli import write_jsonl
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.reports import HOSTILE
from tests.support.rows import questions
from vlmprep import prepare, tokenize


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """A packed dataset of pictures, questions and hostile text, in two splits, with rows left out for four reasons."""
    folder = tmp_path_factory.mktemp("mixed")
    hostile = [
        {"id": HOSTILE, "question": HOSTILE, "answer": HOSTILE},
        {"id": "lost", "question": "What is it?", "answer": "Gone.", "image": "<img src=x onerror=alert(2)>.png"},
        {"id": "long", "question": "word " * 3000, "answer": "Yes."},
    ]
    write_jsonl(folder / "hostile.jsonl", hostile)
    write_jsonl(folder / "questions.jsonl", questions(20) + questions(2))
    with open(folder / "questions.jsonl", "a") as file:
        file.write("{broken\n")
    sources = [
        {"path": "demo", "limit": 8},
        {"path": folder / "questions.jsonl", "name": "questions"},
        {"path": folder / "hostile.jsonl", "name": '"><script>alert(3)</script>\x1b[2J'},
    ]
    settings = {"max_length": 2000, "dedup": "exact", "val_size": 4, "max_rejected": 1, "workers": 1}
    prepare(sources, folder / "out", model=SMOLVLM, **settings)
    return folder / "out"


@pytest.fixture(scope="session")
def many_files(tmp_path_factory):
    """A tokenized dataset of 2,000 questions, in many small shards."""
    folder = tmp_path_factory.mktemp("many")
    tokenize(
        write_jsonl(folder / "questions.jsonl", questions(2000)),
        folder / "out",
        model=SMOLLM,
        shard_size="20kB",
        workers=1,
    )
    return folder / "out"


@pytest.fixture
def watched_store(tmp_path):
    """The names of the files opened through `watched://`, a local store that needs the options in store.yaml."""
    opened = []
    (tmp_path / "store.yaml").write_text("storage_options: {watched: {region: north}}")

    class Watched(LocalFileSystem):
        protocol = "watched"

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("watched://")

        def _open(self, path, *arguments, **options):
            assert self.storage_options["region"] == "north"
            opened.append(path.rpartition("/")[2])
            return super()._open(path, *arguments, **options)

    fsspec.register_implementation("watched", Watched, clobber=True)
    return opened
