import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.formats import parquet
from tests.support.hub import commit_of, serve_hub
from tests.support.reading import jsonl, pairs, source_of, texts, texts_of, write
from tests.support.rows import picture
from vlmprep.errors import UsageError

CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: small/train-*}
  - {split: val, path: small/held.parquet}
- config_name: typed
  data_files:
  - {split: train_sft, path: [typed/a.jsonl]}
  - {split: test_sft, path: [typed/b.jsonl]}
---
"""
MATHS = {
    "README.md": CARD.encode(),
    "small/train-0.parquet": parquet(pairs(2)),
    "small/held.parquet": parquet(pairs(1)),
    "typed/a.jsonl": b'{"question": "q", "answer": "007"}\n{"question": "q", "answer": 1.50}\n',
    "typed/b.jsonl": jsonl(pairs(1)).encode(),
}
LOOSE = {f"train/{n}.png": picture(colour=(n, 0, 0)) for n in range(100)}
LOOSE["train/metadata.jsonl"] = jsonl({"file_name": f"{n}.png", "text": "A tile."} for n in range(100)).encode()
REPOSITORIES = {
    "me/loose": {"main": LOOSE},
    "me/captions": {"main": {"a.png": picture(), "a.txt": b"A cat.", "b.png": picture(), "b.txt": b"A dog."}},
    **{f"me/{name}": {"main": {"train.jsonl": jsonl(pairs(1)).encode()}} for name in ("gated", "busy-1", "busy-3")},
    "me/maths": {"main": MATHS, "v1": MATHS | {"small/train-0.parquet": parquet(pairs(3))}},
    "me/pictures": {
        "main": {"test/a.png": picture(), "test/metadata.jsonl": b'{"file_name": "a.png", "text": "A cat."}\n'}
    },
    "me/script": {"main": {"script.py": b"open('ran', 'w')"}},
}
REQUESTS = {
    "config": {"path": "me/maths", "subset": "small"},
    "revision": {"path": "me/maths", "subset": "small", "revision": "v1", "split": "train"},
    "split": {"path": "me/maths", "subset": "typed", "split": "train_sft"},
    "images": {"path": "me/pictures"},
    "no config": {"path": "me/maths"},
    "wrong config": {"path": "me/maths", "subset": "huge"},
    "wrong split": {"path": "me/maths", "subset": "typed", "split": "dev"},
    "wrong revision": {"path": "me/maths", "revision": "v9"},
    "wrong name": {"path": "me/nothing"},
    "script": {"path": "me/script"},
    **{name: {"path": f"me/{name}"} for name in ("captions", "gated", "busy-1", "busy-3")},
}
CLIENT = """
import json, sys, vlmprep
from tests.support.reading import chats, source_of, turns
from vlmprep.errors import VlmprepError
from vlmprep.media.fetch import media_bytes

def answer(settings):
    try:
        source, found = source_of(**settings), chats(**settings)
    except VlmprepError as error:
        return {"error": str(error)}
    images = [len(media_bytes(image)) for chat in found for image in chat.images]
    splits = [file.split for file in source.files]
    return {"version": source.version, "splits": splits, "answers": [turns(c)[1] for c in found], "images": images}

answers = {name: answer(settings) for name, settings in json.loads(sys.argv[1]).items()}
answers["loose"] = [vlmprep.convert("me/loose", "out", workers=1)["counts"]["written"] for _ in range(2)]
print(json.dumps(answers))
"""


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """What the real Hub client and `datasets` make of each request. They read their address once, on import."""
    home = tmp_path_factory.mktemp("hub")
    requests = []
    with serve_hub(REPOSITORIES, requests) as address:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": address,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "NO_PROXY": "127.0.0.1",
            "PYTHONPATH": str(Path(__file__).parents[3]),
        }
        command = [sys.executable, "-c", CLIENT, json.dumps(REQUESTS)]
        result = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert not (home / "ran").exists()
    return json.loads(result.stdout) | {"requests": requests}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "commit", "splits", "rows"),
    [
        ("config", commit_of("me/maths", "main"), ["train", "validation"], ["a0", "a1", "a0"]),
        ("revision", commit_of("me/maths", "v1"), ["train"], ["a0", "a1", "a2"]),
        ("split", commit_of("me/maths", "main"), ["train"], ["007", "1.50"]),
    ],
)
def test_a_hub_dataset_is_read_by_config_split_and_revision(name, commit, splits, rows, answers):
    assert answers[name] == {"version": commit, "splits": splits, "answers": rows, "images": []}


@pytest.mark.slow
def test_a_hub_image_folder_points_at_its_images(answers):
    expected = {"splits": ["test"], "answers": ["A cat."], "images": [len(picture())]}
    assert answers["images"] == {"version": commit_of("me/pictures", "main")} | expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("no config", "--subset one of: small, typed"),
        ("wrong config", "no configuration 'huge'"),
        ("wrong split", "--split one of: train_sft, test_sft"),
        ("wrong revision", "no revision 'v9'"),
        ("wrong name", "no Hub dataset that you can read"),
        ("script", "No dataset's code is run"),
        ("gated", "is gated. Accept its terms on its page, and log in"),
    ],
)
def test_a_wrong_request_to_the_hub_says_what_to_do(name, advice, answers):
    assert advice in answers[name]["error"]


@pytest.mark.slow
def test_loose_images_take_a_few_listings_to_build_and_to_find_up_to_date(answers):
    assert answers["loose"] == [100, 100]
    assert answers["requests"].count(("me/loose", "tree")) <= 6
    assert answers["requests"].count(("me/loose", "resolve")) < 120


@pytest.mark.slow
def test_captions_beside_images_keep_their_images(answers):
    assert (answers["captions"]["answers"], answers["captions"]["images"]) == (
        ["A cat.", "A dog."],
        [len(picture())] * 2,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["busy-1", "busy-3"])
def test_a_rate_limit_is_waited_out(name, answers):
    assert answers[name].get("answers") == ["a0"], answers[name]


def test_a_cloned_repository_is_read_as_its_card_says(tmp_path):
    for name, content in MATHS.items():
        write(tmp_path / name, content)
    assert [file.split for file in source_of(tmp_path, subset="small").files] == ["train", "validation"]
    assert texts(tmp_path, subset="small") == texts_of(pairs(2) + pairs(1))
    assert str(tmp_path / "README.md") in source_of(tmp_path, subset="typed").watched
    with pytest.raises(UsageError, match="--subset one of: small, typed"):
        source_of(tmp_path)
