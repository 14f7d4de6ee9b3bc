import gzip
import io
import random
import tarfile
from collections import Counter

import pytest

from tests.support.reading import chats, chunks_of, numbered, pairs, rejections, tar_bytes, texts, turns, write
from vlmprep.errors import DataError


def conversation(*values):
    return [{"from": ["human", "gpt"][index % 2], "value": value} for index, value in enumerate(values)]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_members_of_a_key_make_one_sample_with_media_in_the_order_that_it_names(mode, tmp_path):
    sample = {
        "conversations": conversation("<image><audio>", "one", "<audio>", "two"),
        "images": ["other.b.img"],
        "audios": ["clips/other.x_2.wav.flac", "a.x_1.wav"],
    }
    members = [
        ("a.x_1.wav.flac", b"first"),
        ("z.json", pairs(1)[0]),
        ("a.b.img", b"picture"),
        ("a.json", sample),
        ("z.png", b"other picture"),
        ("a.x_2.wav.flac", b"second"),
    ]
    a, z = chats(write(tmp_path / "a.tar", tar_bytes(members, mode)))
    assert (a.id, turns(a)) == ("a", ("[image][audio]", "one", "[audio]", "two"))
    assert [media.data for media in a.images + a.audios] == [b"picture", b"second", b"first"]
    assert (z.id, turns(z), z.images[0].data) == ("z", ("[image]q0", "a0"), b"other picture")
    assert list(tmp_path.iterdir()) == [tmp_path / "a.tar"]


def test_an_audio_visual_sample_with_repeated_marks_has_one_clip_a_turn(tmp_path):
    sample = {
        "conversations": conversation("<image><audio><audio>", "one"),
        "images": ["0001.img"],
        "audios": ["0001.synthesized_9f.wav.flac"],
    }
    members = [("0001.img", b"i"), ("0001.json", sample), ("0001.synthesized_9f.wav.flac", b"a")]
    assert texts(write(tmp_path / "a.tar", tar_bytes(members))) == [("[image][audio]", "one")]


@pytest.mark.parametrize("order", ["adjacent", "nearby", "by suffix"])
def test_no_sample_is_cut_in_two(order, tmp_path):
    members = [m for n, row in enumerate(pairs(700)) for m in [(f"{n}.json", row), (f"{n}.jpg", str(n))]]
    if order == "nearby":
        jitter = random.Random(0)
        members.sort(key=lambda member: int(member[0].split(".")[0]) + jitter.random() * 2)
    elif order == "by suffix":
        members = members[0::2] + members[1::2]
    path = write(tmp_path / "a.tar", tar_bytes(members))
    assert (len(chunks_of(path)) > 1) == (order != "by suffix")
    found = sorted((int(chat.id), turns(chat)[1], chat.images[0].data) for chat in chats(path))
    assert found == [(n, f"a{n}", str(n).encode()) for n in range(700)]


def test_text_members_are_captions_or_columns(tmp_path):
    members = [("./v1.0/a.JPG", b"i"), ("./v1.0/a.txt", "A cat.\n"), ("./v1.0/._a.JPG", b"x"), ("LICENSE", "x")]
    (chat,) = chats(write(tmp_path / "a.tar", tar_bytes(members)))
    assert (chat.id, turns(chat)[1], chat.images[0].data) == ("v1.0/a", "A cat.", b"i")
    members = [("a.png", b"i"), ("a.question.txt", "q"), ("a.answer", "à"), ("a.npy", b"\x93NUMPY")]
    assert texts(write(tmp_path / "b.tar", tar_bytes(members))) == [("[image]q", "à")]


def test_bad_samples_are_rejected_by_key_and_unused_media_are_counted(tmp_path):
    row = pairs(1)[0]
    members = [
        ("good.json", row | {"image": "good.1.png"}), ("good.1.png", b"i"), ("good.2.png", b"i"),
        ("lost.json", row | {"images": ["lost.png"]}),
        ("broken.json", "{"),
        ("twice.json", row), ("twice.json", row),
        ("large.json", row), ("large.png", b"i" * 2000),
    ]  # fmt: skip
    notes = Counter()
    found = numbered(write(tmp_path / "a.tar", tar_bytes(members)), notes, max_media_size=1000)
    assert [(number, error.id, error.reason) for number, error in found[1:]] == [
        (1, "lost", "missing_media"),
        (2, "broken", "unreadable"),
        (3, "twice", "unreadable"),
        (4, "large", "bad_media"),
    ]
    assert sum(notes.values()) == 1


def test_a_link_is_not_followed(tmp_path):
    data = io.BytesIO(tar_bytes([("a.json", pairs(1)[0]), ("b.json", pairs(1)[0])]))
    with tarfile.open(fileobj=data, mode="a") as archive:
        link = tarfile.TarInfo("b.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(write(tmp_path / "outside.png", b"i"))
        archive.addfile(link)
    assert "is a link" in rejections(write(tmp_path / "a.tar", data.getvalue()))[1].message


def test_archives_that_were_joined_are_read_whole(tmp_path):
    data = b"".join(tar_bytes([(f"{n}.json", row)]) for n, row in enumerate(pairs(3)))
    assert [chat.id for chat in chats(write(tmp_path / "a.tar", data))] == ["0", "1", "2"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:2048],
        lambda data: data[:1024] + b"x" * 512 + data[1536:],
        lambda data: gzip.compress(data)[:-4],
    ],
    ids=["cut between members", "bad header", "gzip trailer lost"],
)
def test_damage_that_tarfile_takes_for_the_end_is_an_error(damage, tmp_path):
    data = tar_bytes([(f"{n}.json", row) for n, row in enumerate(pairs(3))])
    with pytest.raises(DataError, match="cut off"):
        chats(write(tmp_path / "a.tar", damage(data)))


@pytest.mark.parametrize("stems", [["a.v1", "a.v2"], ["a", "a.small"], ["a.v1"]])
@pytest.mark.parametrize(("suffix", "content"), [("txt", "A cat."), ("json", {"caption": "A cat."})])
def test_samples_whose_names_have_dots_are_not_merged(stems, suffix, content, tmp_path):
    members = [pair for stem in [*stems, "b"] for pair in ((f"{stem}.png", b"x"), (f"{stem}.{suffix}", content))]
    [error] = rejections(write(tmp_path / "a.tar", tar_bytes(members))).values()
    assert (error.id, "a key ends at its first dot" in error.message) == ("a", True)


@pytest.mark.parametrize(
    "members",
    [
        [("a.question.wav", b"x"), ("a.question.txt", "q"), ("a.answer.txt", "a")],
        [("a.0.png", b"x"), ("a.0.json", {"width": 1}), ("a.json", {"question": "q", "answer": "a"})],
    ],
)
def test_one_sample_may_describe_each_of_its_media(members, tmp_path):
    assert [answer for _, answer in texts(write(tmp_path / "a.tar", tar_bytes(members)))] == ["a"]


def test_gzipped_members_are_read_within_the_limits(tmp_path):
    members = [("1.txt.gz", b"A cat."), ("1.png.gz", b"pixels"), ("2.txt.gz", b"x" * 2000)]
    data = tar_bytes([*((name, gzip.compress(content)) for name, content in members), ("3.txt.gz", "Plain.")])
    chat, large, plain = (row for _, row in numbered(write(tmp_path / "a.tar", data), max_row_size=1000))
    assert (turns(chat)[1], chat.images[0].data) == ("A cat.", b"pixels")
    assert "--max-row-size" in large.message
    assert "not gzip" in plain.message
