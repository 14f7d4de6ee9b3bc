"""`--share-prefix`: shared packs hold exactly the samples of `tokenize`, in far fewer tokens."""

import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import vlmprep
from tests.support.cli import read_rows, shard_checksums, write_jsonl
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.rows import questions
from vlmprep.dataset.joined import JoinedSamples
from vlmprep.dataset.rows import split_pack
from vlmprep.dataset.verify import verify
from vlmprep.records import Media, MediaSpan, Sample
from vlmprep.report.advice import advise
from vlmprep.run.prefix_keys import prefix_keys
from vlmprep.run.prefixes import shared_prefix
from vlmprep.storage import Location

SMALL_IMAGES = {"model": SMOLVLM, "processor_arg": {"do_image_splitting": False}}


def words(seed, count):
    return " ".join(random.Random(seed).choices(["red", "green", "blue", "one", "two", "cat", "dog"], k=count))


def chat(number, question, system=None, images=(), answer=None):
    turns = [("system", system), ("user", "<image>" * len(images) + question), ("assistant", answer or f"{number}.")]
    messages = [{"role": role, "content": content} for role, content in turns if content]
    return {"id": str(number), "messages": messages, "images": [f"{image}.png" for image in images]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds pictures of one size, which therefore all have the same tokens."""
    folder = tmp_path_factory.mktemp("sharing")
    for number in range(30):
        Image.frombytes("RGB", (16, 16), random.Random(number).randbytes(768)).save(folder / f"{number}.png")
    return folder


def expanded(pack):
    """A shared pack's samples, worked out from docs/format.md alone."""
    ids, labels, images = (iter(pack[name]) for name in ("tail_input_ids", "tail_labels", "images"))
    whole_ids, whole_images = [], []
    for at, id in enumerate(pack["ids"]):
        shared, own = pack["prefix_lengths"][at], range(pack["tail_lengths"][at])
        whole_ids = whole_ids[:shared] + [next(ids) for _ in own]
        whole_images = whole_images[: pack["prefix_image_counts"][at]]
        whole_images += [next(images) for _ in range(pack["image_counts"][at])]
        whole_labels = [-100] * shared + [next(labels) for _ in own]
        assert whole_labels[shared] == -100, "a tail's first label would be predicted from another sample's token"
        yield {"id": id, "input_ids": whole_ids, "labels": whole_labels, "images": whole_images}


def census(samples):
    return Counter(
        (own["id"], tuple(own["input_ids"]), tuple(own["labels"]), tuple(image["bytes"] for image in own["images"]))
        for own in samples
    )


def run(function, folder, rows, out, **options):
    source = write_jsonl(folder / "rows.jsonl", rows)
    shutil.rmtree(out, ignore_errors=True)
    return function([{"path": source, **options.pop("source", {})}], out, **{"model": SMOLLM, **options})


starts = st.tuples(
    st.sampled_from([None, words(1, 20), words(1, 70), words(1, 150), words(2, 70)]),
    st.lists(st.integers(0, 2), max_size=2),
    st.sampled_from(["", words(3, 90), words(3, 60) + words(4, 30)]),
    st.integers(0, 40),
)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.lists(starts, min_size=8, max_size=30),
    st.sampled_from([520, 700, 4096]),
    st.sampled_from([None, 2, 3]),
    st.sampled_from([1, 1.5, 3]),
    st.sampled_from([1, 4]),
)
def test_shared_packs_expand_into_the_samples_of_tokenize(folder, starts, max_length, max_images, weight, multiple):
    rows = [
        chat(number, f"{document} {words(number, count)}?", system, images)
        for number, (system, images, document, count) in enumerate([*starts, (None, [0], "", 1), (None, [0], "", 2)])
    ]
    limits = {"max_length": max_length, "max_images_per_pack": max_images, "packs_multiple_of": multiple}
    run(vlmprep.tokenize, folder, rows, folder / "tokens", source={"weight": weight}, **SMALL_IMAGES)
    manifest = vlmprep.pack(folder / "tokens", folder / "packs", share_prefix=True, overwrite=True, **limits)

    packs, samples = read_rows(folder / "packs"), read_rows(folder / "tokens")
    assert census(own for pack in packs for own in expanded(pack)) == census(samples)
    assert census(own for pack in packs for own in split_pack(pack)) == census(samples)
    assert max(len(pack["tail_input_ids"]) for pack in packs) <= max_length
    assert max(len(pack["images"]) for pack in packs) <= (max_images or 99)
    train = manifest["splits"]["train"]
    assert train["tokens"] == sum(len(pack["tail_input_ids"]) for pack in packs)
    assert train["tokens"] + manifest["sharing"]["tokens"] == sum(own["length"] for own in samples)
    assert (manifest["format_version"], train["samples"]) == (2, len(samples))
    assert verify(Location(str(folder / "packs"))) == []


pieces = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 30, 63, 64, 200]), st.booleans()), max_size=5)


def made_of(pieces):
    """A sample whose prompt is these runs of text and images, each of one of two contents."""
    ids, images, spans = [], [], []
    for content, length, is_image in pieces:
        if is_image:
            spans.append(MediaSpan("image", len(ids), len(ids) + length))
            images.append(Media(bytes([content])))
        ids += [7 if is_image else content] * length
    labels = np.array([-100] * (len(ids) + 1) + [9], np.int32)
    return Sample("id", "source", np.array([*ids, 8, 9], np.int32), labels, images=images, media_spans=spans)


@settings(max_examples=300)
@given(pieces, pieces, pieces)
def test_samples_have_the_same_keys_just_as_far_as_they_can_share(start, one, other):
    samples = [made_of(start + one), made_of(start + other)]
    counts, hashes, steps = prefix_keys(JoinedSamples.of(samples))
    first, second = (
        list(zip(np.cumsum(own).tolist(), keys.tolist(), strict=True))
        for own, keys in zip(np.split(steps, counts[:1]), np.split(hashes, counts[:1]), strict=True)
    )
    shared = shared_prefix(*samples).length
    assert set(first) & set(second) == {key for key in second if key[0] <= shared}
    assert bool(set(first) & set(second)) == bool(shared)


def five_questions(images=30, system=None):
    rows = [chat(number, words(number, 6), system, [number % images]) for number in range(5 * images)]
    return random.Random(0).sample(rows, len(rows))


@pytest.mark.slow
@pytest.mark.parametrize("system", [None, words(0, 100)], ids=["alone", "after a system prompt"])
def test_each_image_is_stored_once_and_a_plain_run_tells_the_saving(folder, tmp_path, system):
    options = {"max_length": 700, **SMALL_IMAGES}
    shared = run(vlmprep.prepare, folder, five_questions(30, system), tmp_path / "a", share_prefix=True, **options)
    plain = run(vlmprep.prepare, folder, five_questions(30, system), tmp_path / "b", **options)
    assert (shared["statistics"]["images"], shared["sharing"]["images"]) == (30, 120)
    assert shared["statistics"]["supervised_tokens"] == plain["statistics"]["supervised_tokens"]
    assert plain["statistics"]["shareable_tokens"] == pytest.approx(shared["sharing"]["tokens"], rel=0.15)
    [advice] = [advice for advice in advise(plain) if advice.topic == "share_prefix"]
    assert advice.options[0].flags == "--share-prefix"
    assert "share_prefix" not in [advice.topic for advice in advise(shared)]


def test_a_group_that_outgrows_a_pack_fills_its_packs(folder, tmp_path):
    rows = [chat(n, f"{n}?", words(0, 300), answer=words(n, 5 + n * 37 % 300)) for n in range(300)]
    manifest = run(vlmprep.prepare, folder, rows, tmp_path / "out", share_prefix=True, max_length=1024)
    packs = read_rows(tmp_path / "out")
    assert all(min(pack["prefix_lengths"][1:], default=300) >= 300 for pack in packs)
    assert manifest["packing"]["fill"] > 0.97


def test_documents_are_found_across_sources_and_splits_stay_apart(tmp_path):
    sources = [
        write_jsonl(tmp_path / f"{n}.jsonl", [chat(f"{n}-{d}", f"{words(d, 200)} {n}?") for d in range(40)])
        for n in range(4)
    ]
    options = {"model": SMOLLM, "val_size": 30}
    whole = vlmprep.prepare(sources, tmp_path / "whole", share_prefix=True, max_length=600, **options)
    vlmprep.tokenize(sources, tmp_path / "tokens", **options)
    assert shard_checksums(whole) == shard_checksums(
        vlmprep.pack(tmp_path / "tokens", tmp_path / "apart", share_prefix=True, max_length=600)
    )
    for split in ("train", "validation"):
        packs, samples = read_rows(tmp_path / "whole", split), read_rows(tmp_path / "tokens", split)
        assert census(own for pack in packs for own in expanded(pack)) == census(samples)
        stored = sum(length < 200 for pack in packs for length in pack["prefix_lengths"])
        assert stored == len({own["id"].split("-")[1] for own in samples})


@pytest.mark.parametrize("weight", [3, 2.5])
def test_copies_stay_apart(folder, tmp_path, weight):
    rows = [chat(n, f"{words(n % 100, 100)} {n}?") for n in range(300)]
    options = {"share_prefix": True, "max_length": 1024, "source": {"weight": weight}}
    manifest = run(vlmprep.prepare, folder, rows, tmp_path / "out", **options)
    assert all(len(set(pack["ids"])) == len(pack["ids"]) for pack in read_rows(tmp_path / "out"))
    assert manifest["sharing"]["samples"] >= 400


def test_with_nothing_to_share_the_dataset_is_the_plain_one(folder, tmp_path):
    """The rows have the template's own system prompt in common, and copies, neither of which is shared."""
    rows = [chat(n, f"{n} {words(n, 100)}") for n in range(100)]
    asked = run(vlmprep.prepare, folder, rows, tmp_path / "a", share_prefix=True, source={"weight": 2})
    plain = run(vlmprep.prepare, folder, rows, tmp_path / "b", source={"weight": 2})
    assert shard_checksums(asked) == shard_checksums(plain)
    assert (asked["format_version"], "sharing" in asked) == (1, False)
    assert any("--share-prefix has no effect" in warning for warning in asked["warnings"])
    assert "shareable_tokens" not in plain["statistics"]


def test_no_saving_is_promised_where_two_samples_do_not_fit_a_pack(folder, tmp_path):
    rows = [chat(n, f"{n}?", words(0, 300), answer=words(n, 150)) for n in range(20)]
    assert "shareable_tokens" not in run(vlmprep.prepare, folder, rows, tmp_path / "a", max_length=500)["statistics"]


def test_the_estimate_from_a_draw_is_close(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("vlmprep.run.prefix_keys._SURVEYED_SAMPLES", 600)
    rows = [chat(n, f"{words(n % 1000, 100)} {n}?") for n in range(3000)]
    plain = run(vlmprep.prepare, folder, rows, tmp_path / "a", shard_size="500KB")
    shared = run(vlmprep.prepare, folder, rows, tmp_path / "b", share_prefix=True)
    assert plain["statistics"]["shareable_tokens"] == pytest.approx(shared["sharing"]["tokens"], rel=0.2)


def test_kept_columns_follow_their_samples(folder, tmp_path):
    rows = [chat(n, f"{words(n % 5, 100)} {n}?") | {"level": n, "tail_lengths": 1} for n in range(20)]
    run(vlmprep.prepare, folder, rows, tmp_path / "a", share_prefix=True, keep=["level"])
    assert all(pack["level"] == list(map(int, pack["ids"])) for pack in read_rows(tmp_path / "a"))
    with pytest.raises(vlmprep.VlmprepError, match="--keep my_tail_lengths=tail_lengths"):
        run(vlmprep.prepare, folder, rows, tmp_path / "b", share_prefix=True, keep=["tail_lengths"])


@pytest.mark.parametrize("other", [{"pack": "never"}, {"target": "llamafactory"}])
def test_settings_that_cannot_share_are_refused(folder, tmp_path, other):
    with pytest.raises(vlmprep.VlmprepError, match="Leave out"):
        run(vlmprep.prepare, folder, questions(2), tmp_path / "a", share_prefix=True, **other)


def test_a_hybrid_is_refused_even_where_it_is_packed(folder, tmp_path):
    run(vlmprep.tokenize, folder, questions(2), tmp_path / "a")
    manifest = json.loads((file := tmp_path / "a/manifest.json").read_text())
    manifest["model"] |= {"unpackable": "it has recurrent layers", "packing_risk": "hybrid"}
    file.write_text(json.dumps(manifest))
    with pytest.raises(vlmprep.VlmprepError, match="cannot share prefixes: it has recurrent layers"):
        vlmprep.pack(tmp_path / "a", tmp_path / "b", pack="always", share_prefix=True)


def test_pairs_and_dry_runs_say_that_nothing_was_shared(folder, tmp_path):
    pairs = [{"prompt": words(0, 100), "chosen": f"{n}.", "rejected": "No."} for n in range(3)]
    manifest = run(vlmprep.prepare, folder, pairs, tmp_path / "a", share_prefix=True)
    assert (manifest["format_version"], manifest["stage"]) == (1, "tokenized")
    assert any("--share-prefix has no effect" in warning for warning in manifest["warnings"])
    estimate = run(vlmprep.prepare, folder, questions(3), tmp_path / "b", share_prefix=True, dry_run=True)
    assert any("--share-prefix" in caveat for caveat in estimate["dry_run"]["caveats"])
