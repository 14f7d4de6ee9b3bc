"""The text that vlmprep writes for media gives the ids of transformers' own route from a chat."""

import re
from functools import cache

import numpy as np
import pytest

from tests.support.clips import sound_file, tone, write_video
from tests.support.families import shared_processor
from tests.support.models import SMOLVLM
from tests.support.reference import reference_inputs, reference_processor
from tests.support.rows import noise_image, png
from vlmprep.config.model import ModelSettings
from vlmprep.errors import RowError
from vlmprep.model.loading import load_model
from vlmprep.records import Chat, Media

IMAGE_FAMILIES = [
    "idefics3",
    "smolvlm",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "llava",
    "llava_next",
    "gemma3",
    "mllama",
]
EDGES = [(1, 1), (3, 3), (2, 150), (150, 2), (56, 56), (57, 56), (112, 113), (224, 224), (42, 70), (900, 300)]
SIZES = EDGES + [
    tuple(size)
    for size in np.geomspace(8, 800, 999)[np.random.default_rng(0).integers(999, size=(54, 2))].astype(int).tolist()
]

plain_model = cache(lambda path: load_model(path, {}))


@pytest.fixture
def folder(name, tmp_path_factory):
    return shared_processor(name, tmp_path_factory)


def image(size):
    return "image", noise_image(*size), Media(png(noise_image(*size)), size=size)


def audio(samples):
    return "audio", tone(samples), Media(sound_file(tone(samples)))


def video(path, *args, **options):
    return "video", str(write_video(path, *args, **options)), Media(path.read_bytes())


def conversation(items):
    parts = [part for kind, item, _ in items for part in ({"type": kind, kind: item}, {"type": "text", "text": "and"})]
    return [{"role": "user", "content": parts}, {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]}]


def our_ids(model, items, fast=True):
    text = model.tokenizer.apply_chat_template(conversation(items), chat_template=model.chat_template, tokenize=False)
    texts = {
        model.placeholders[kind]: model.expand(kind, [media for k, _, media in items if k == kind], fast)
        for kind in {kind for kind, _, _ in items}
    }
    text = re.sub("|".join(map(re.escape, texts)), lambda match: texts[match[0]].pop(0), text)
    return model.tokenizer.encode(text, add_special_tokens=False)


def their_ids(processor, items, **settings):
    return reference_inputs(processor, conversation(items), **settings)["input_ids"][0].tolist()


def forbid_pixels(model, monkeypatch):
    monkeypatch.setattr("vlmprep.model.reference.run", lambda *_: pytest.fail(f"{model.info.name} ran on pixels"))


@pytest.mark.parametrize("name", IMAGE_FAMILIES)
def test_images_of_64_sizes_give_the_reference_ids_without_pixels(folder, monkeypatch):
    model = plain_model(folder)
    forbid_pixels(model, monkeypatch)
    for size in SIZES:
        assert our_ids(model, [image(size)]) == their_ids(reference_processor(folder), [image(size)]), size


@pytest.mark.slow
def test_the_real_smolvlm_gives_the_reference_ids_on_64_sizes(monkeypatch):
    model = plain_model(SMOLVLM)
    forbid_pixels(model, monkeypatch)
    for size in SIZES:
        expected = their_ids(
            reference_processor(SMOLVLM), [image(size)], do_normalize=False, do_rescale=False, do_pad=False
        )
        assert our_ids(model, [image(size)]) == expected, size


@pytest.mark.parametrize("name", [*IMAGE_FAMILIES, "llava_onevision"])
def test_several_images_give_the_reference_ids_by_every_route(folder):
    model = plain_model(folder)
    for count in (1, 2, 4):
        items = [image(size) for size in SIZES[10 + count : 10 + 2 * count]]
        expected = their_ids(reference_processor(folder), items)
        assert our_ids(model, items) == our_ids(model, items, fast=False) == expected
        chat = Chat("0", "test", images=[media for _, _, media in items])
        assert model.reference_ids(model.processor.apply_chat_template(conversation(items)), chat) == expected


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 150}}),
        ("smolvlm", {"do_resize": False}),
        ("qwen2_vl", {"min_pixels": 28 * 28 * 9, "max_pixels": 28 * 28 * 20}),
        ("qwen3_vl", {"size": {"shortest_edge": 4096, "longest_edge": 20_000}}),
        ("llava", {"do_center_crop": False}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
    ],
)
def test_a_processor_arg_acts_as_it_does_in_a_call_of_the_reference_processor(folder, args):
    model, items = load_model(folder, args), [image(size) for size in SIZES[4:34]]
    ours = [our_ids(model, [item]) for item in items]
    assert ours == [their_ids(reference_processor(folder), [item], **args) for item in items]
    assert ours != [our_ids(plain_model(folder), [item]) for item in items]


@pytest.mark.parametrize("name", ["llava", "llava_next"])
def test_the_full_feature_strategy_keeps_one_more_token(folder):
    full, items = load_model(folder, {"vision_feature_select_strategy": "full"}), [image((90, 200))]
    reference = type(full.processor).from_pretrained(folder, vision_feature_select_strategy="full")
    assert our_ids(full, items) == their_ids(reference, items)
    assert len(our_ids(full, items)) == len(our_ids(plain_model(folder), items)) + 1


@pytest.mark.parametrize("name", ["idefics3", "qwen2_vl"])
def test_image_caps_say_how_many_tokens_the_largest_image_then_takes(folder):
    image_caps = plain_model(folder).info.image_caps
    assert [cap.image_tokens for cap in image_caps] == sorted({cap.image_tokens for cap in image_caps}, reverse=True)
    assert len(image_caps) > 1
    for cap in image_caps:
        model = load_model(folder, ModelSettings(model=folder, processor_arg=cap.processor_args).processor_arg)
        texts = model.expand("image", [Media(size=size) for size in [*SIZES[4:], (2000, 2000)]], True)
        assert cap.image_tokens * 0.9 <= max(len(model.tokenizer.tokenize(text)) for text in texts) <= cap.image_tokens


@pytest.mark.parametrize("name", ["qwen2_vl"])
@pytest.mark.parametrize("fast", [True, False])
def test_an_image_that_the_processor_refuses_is_bad_media(folder, fast):
    with pytest.raises(RowError, match="aspect ratio") as caught:
        our_ids(plain_model(folder), [image((1, 300))], fast)
    assert caught.value.reason == "bad_media"


@pytest.mark.parametrize("name", ["qwen2_audio"])
def test_clips_of_64_lengths_give_the_reference_ids_without_features(folder, monkeypatch):
    model = plain_model(folder)
    several = [audio(5000), audio(70_000), audio(1200)]
    assert (
        our_ids(model, several)
        == our_ids(model, several, fast=False)
        == their_ids(reference_processor(folder), several)
    )
    forbid_pixels(model, monkeypatch)
    for samples in [961, 1600, 1601, 63_999, 64_000, 64_001, *np.random.default_rng(0).integers(1000, 70_000, 58)]:
        assert our_ids(model, [audio(samples)]) == their_ids(reference_processor(folder), [audio(samples)]), samples


@pytest.mark.parametrize("name", ["qwen2_audio"])
def test_a_clip_that_fills_the_models_window_gets_a_note(folder):
    model = plain_model(folder)
    short, long = ({"audio": model.expand("audio", [audio(samples)[2]], True)} for samples in (5000, 70_000))
    assert model.family.notes(short) == []
    assert [note.code for note in model.family.notes(long)] == ["audio_truncated"]


@pytest.mark.parametrize("name", ["qwen2_audio"])
def test_a_clip_too_short_for_the_model_is_bad_media(folder):
    with pytest.raises(RowError, match="too short"):
        our_ids(plain_model(folder), [audio(960)])


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("qwen2_vl", {}),
        ("qwen2_vl", {"fps": 2}),
        ("qwen2_5_vl", {"num_frames": 6}),
        ("qwen3_vl", {}),
        ("qwen3_vl", {"fps": 4}),
        ("smolvlm", {}),
        ("llava_onevision", {"num_frames": 3}),
    ],
)
def test_videos_beside_an_image_give_the_reference_ids(name, folder, args, tmp_path):
    model = load_model(folder, args) if args else plain_model(folder)
    items = [video(tmp_path / "a.mp4", 31, (96, 64)), image((80, 50)), video(tmp_path / "b.mp4", 12, (48, 160), fps=3)]
    if name == "llava_onevision":
        items.pop()  # Its processor takes videos of one size only.
    expected = their_ids(reference_processor(folder), items, **args)
    assert our_ids(model, items) == our_ids(model, items, fast=False) == expected


@pytest.mark.parametrize("name", ["qwen3_vl"])
def test_a_number_of_frames_replaces_the_default_rate(folder, tmp_path):
    (text,) = load_model(folder, {"num_frames": 10}).expand("video", [video(tmp_path / "a.mp4", 20)[2]], True)
    assert text.count("seconds>") == 5  # Two frames make one step.
