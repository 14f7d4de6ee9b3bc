"""The text that vlmprep writes for media gives the ids of transformers' own route from a chat."""

import re
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image
from torchvision.transforms.v2 import functional as torchvision

from tests.support.clips import sound_file, tone, write_video
from tests.support.families import shared_processor
from tests.support.models import SMOLVLM
from tests.support.reference import reference_inputs, reference_processor
from tests.support.rows import png
from vlmprep.config.model import ModelSettings
from vlmprep.errors import RowError
from vlmprep.model.loading import load_model, wrap_processor
from vlmprep.model.processor import Model
from vlmprep.records import Chat, Media

IMAGE_FAMILIES = [
    *("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "llava", "llava_next", "gemma3", "mllama"),
    *("gemma4", "glm4v", "glm46v", "internvl", "lfm2_vl_large", "llava_onevision", "mistral3", "qwen2_5_omni"),
    "gemma4_unified",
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


@cache
def image(size):
    blank = Image.new("RGB", size)
    return "image", blank, Media(png(blank), size=size)


@cache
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
    if "image" in model.kinds:
        model.expand("image", [Media(size=(99, 98))], True)  # A processor's own count is first tried on blank images.
    monkeypatch.setattr("vlmprep.model.reference.run", lambda *_: pytest.fail(f"{model.info.name} ran on pixels"))


@pytest.mark.parametrize("name", IMAGE_FAMILIES)
def test_images_of_64_sizes_give_the_reference_ids_without_pixels(folder, monkeypatch):
    model, processor = plain_model(folder), reference_processor(folder)
    forbid_pixels(model, monkeypatch)
    for size in SIZES:
        expected = their_ids(processor, [image(size)], do_normalize=False, do_rescale=False)
        assert our_ids(model, [image(size)]) == expected, size


@pytest.mark.parametrize("name", ["llava_next_video"])
def test_a_processor_that_is_not_listed_is_counted_by_its_own_method_only_if_that_is_right(folder, monkeypatch):
    processor, items = reference_processor(folder), [[image(size)] for size in SIZES[4:20]]
    expected = [their_ids(processor, one) for one in items]
    right = type(processor)._get_num_multimodal_tokens

    def wrong_for_tall_images(self, image_sizes):
        ((height, width),) = image_sizes
        return {"num_image_tokens": [right(self, image_sizes)["num_image_tokens"][0] + (height > width)]}

    with monkeypatch.context() as patched:
        patched.setattr(type(processor), "_get_num_multimodal_tokens", wrong_for_tall_images)
        model = wrap_processor(processor, {})
        assert [our_ids(model, one) for one in items] == expected
    model = wrap_processor(processor, {})
    forbid_pixels(model, monkeypatch)
    assert [our_ids(model, one) for one in items] == expected


@pytest.mark.parametrize("name", ["llava_next_video"])
def test_a_processor_that_writes_another_token_than_its_placeholder_is_run_on_blank_images(folder, monkeypatch):
    processor, items = reference_processor(folder), [image((90, 200))]
    monkeypatch.setattr(type(processor), "replace_image_token", lambda *_, **__: "<|im_start|>" * 3)
    assert our_ids(wrap_processor(processor, {}), items) == their_ids(processor, items)


@pytest.mark.parametrize("name", ["mistral3"])
def test_a_name_that_transformers_no_longer_has_only_switches_the_fast_path_off(folder, monkeypatch):
    monkeypatch.delattr("transformers.models.pixtral.image_processing_pil_pixtral.get_resize_output_image_size")
    model, items = wrap_processor(reference_processor(folder), {}), [image((90, 200))]
    assert our_ids(model, items) == their_ids(reference_processor(folder), items)
    assert model.seen_size(90, 200) is None


@pytest.mark.parametrize("name", IMAGE_FAMILIES)
def test_the_size_that_a_model_sees_is_the_first_that_its_processor_scales_the_image_to(name, folder):
    for size in [(90, 60), (333, 700), (400, 400)]:
        with patch.object(torchvision, "resize", wraps=torchvision.resize) as resize:
            their_ids(reference_processor(folder), [image(size)])
        targets = [tuple(call.kwargs.get("size") or call.args[1])[::-1] for call in resize.call_args_list]
        if name in ("idefics3", "smolvlm"):  # The tiles are cut from a second size, which is made of the first.
            targets = [tuple(map(min, *targets[:2]))]
        assert plain_model(folder).seen_size(*size) == targets[0], size


@pytest.mark.slow
def test_the_real_smolvlm_gives_the_reference_ids_on_64_sizes(monkeypatch):
    model = plain_model(SMOLVLM)
    forbid_pixels(model, monkeypatch)
    for size in SIZES:
        expected = their_ids(
            reference_processor(SMOLVLM), [image(size)], do_normalize=False, do_rescale=False, do_pad=False
        )
        assert our_ids(model, [image(size)]) == expected, size


@pytest.mark.parametrize("name", IMAGE_FAMILIES)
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
        ("internvl", {"crop_to_patches": False}),
        ("lfm2_vl_large", {"use_thumbnail": False}),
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


@pytest.mark.parametrize("name", ["idefics3", "qwen2_vl", "glm4v", "internvl", "lfm2_vl_large", "mistral3"])
def test_image_caps_say_how_many_tokens_the_largest_image_then_takes(name, folder):
    image_caps = plain_model(folder).info.image_caps
    assert [cap.image_tokens for cap in image_caps] == sorted({cap.image_tokens for cap in image_caps}, reverse=True)
    assert len(image_caps) > (1 if name in ("idefics3", "qwen2_vl", "glm4v") else 0)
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


@pytest.mark.parametrize("name", ["lfm2_vl"])
def test_an_image_too_thin_to_share_a_batch_is_bad_media(folder):
    with pytest.raises(RuntimeError, match="size"):
        their_ids(reference_processor(folder), [image((400, 8)), image((64, 64))])
    with pytest.raises(RowError, match="too thin"):
        our_ids(plain_model(folder), [image((400, 8))])


@pytest.mark.parametrize("name", ["qwen2_audio", "qwen2_5_omni", "gemma4", "gemma4_unified"])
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


@pytest.mark.parametrize(("name", "samples"), [("qwen2_audio", 70_000), ("qwen2_5_omni", 70_000), ("gemma4", 490_000)])
def test_a_clip_that_fills_the_models_window_gets_a_note(folder, samples):
    model = plain_model(folder)
    short, long = ({"audio": model.expand("audio", [audio(length)[2]], True)} for length in (5000, samples))
    assert model.family.notes(short) == []
    assert [note.code for note in model.family.notes(long)] == ["audio_truncated"]
    assert long["audio"] == model.expand("audio", [audio(samples)[2]], False)


@pytest.mark.parametrize(("name", "samples"), [("qwen2_audio", 960), ("qwen2_5_omni", 300), ("gemma4", 150)])
def test_a_clip_too_short_for_the_model_is_bad_media(folder, samples):
    with pytest.raises(RowError, match="too short"):
        our_ids(plain_model(folder), [audio(samples)])


@pytest.mark.parametrize("name", ["gemma4"])
def test_a_gemma_with_no_audio_tower_takes_no_audio(folder):
    config = plain_model(folder).family.config | {"audio_config": None}
    assert Model("deaf", reference_processor(folder), {}, config, []).kinds == ("image", "video")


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
        ("internvl", {"num_frames": 3}),
        ("gemma4", {}),
        ("glm4v", {}),
        ("glm46v", {"fps": 1}),
        ("qwen2_5_omni", {"fps": 1}),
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


@pytest.mark.parametrize("name", ["gemma4"])
def test_a_rate_replaces_the_default_number_of_frames(folder, tmp_path):
    (text,) = load_model(folder, {"fps": 2}).expand("video", [video(tmp_path / "a.mp4", 12, fps=4)[2]], True)
    assert re.findall(r"\d+:\d+", text) == ["00:00", "00:00", "00:01", "00:01", "00:02", "00:02"]


@pytest.mark.parametrize(("name", "cell"), [("qwen2_5_vl", 28), ("qwen3_vl", 32), ("qwen2_5_omni", 28)])
def test_max_pixels_caps_each_frame_or_says_what_does(name, cell, folder, tmp_path):
    clip, pixels = video(tmp_path / "a.mp4", 8, (160, 160), fps=4)[2], 4 * cell**2

    def tokens_and_notes(args):
        model = wrap_processor(reference_processor(folder), args | {"fps": 2})
        (text,) = model.expand("video", [clip], True)
        return text.count(model.processor.video_token), model.family.notes({"video": [text]})

    uncapped, capped = tokens_and_notes({}), (2 * 4, [])  # Two steps of two frames.
    assert uncapped[0] > capped[0]
    assert tokens_and_notes({"max_pixels": 9 * pixels, "video_processor.max_pixels": pixels}) == capped
    assert tokens_and_notes({"image_processor.max_pixels": pixels}) == (uncapped[0], [])
    tokens, notes = tokens_and_notes({"max_pixels": pixels})
    if name == "qwen2_5_vl":
        assert (tokens, notes) == capped
    else:
        assert tokens == uncapped[0]
        assert ["video_processor.max_pixels=" in note.advice for note in notes] == [True]


@pytest.mark.parametrize(
    ("name", "args", "code"),
    [("glm4v", {"num_frames": 4}, "num_frames_ignored"), ("qwen2_5_omni", {}, "video_rate_assumed")],
)
def test_frames_that_are_not_chosen_as_the_user_would_expect_get_a_warning(folder, args, code):
    doubtful, clear = (wrap_processor(reference_processor(folder), each).family for each in (args, {"fps": 1}))
    assert [(note.code, "fps=" in note.advice) for note in doubtful.notes({"video": [""]})] == [(code, True)]
    assert doubtful.notes({"image": [""]}) == clear.notes({"video": [""]}) == []
