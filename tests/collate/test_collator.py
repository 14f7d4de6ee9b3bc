import copy
import json
import pickle
import runpy
from pathlib import Path

import datasets
import pytest
import torch
import transformers as tf
from PIL import Image

import vlmprep
from tests.support.batches import build, samples_of, write_chats
from tests.support.families import shared_processor, tiny_model
from tests.support.models import SMOLLM
from tests.support.reference import reference_processor, supervised
from tests.support.rows import noise_image
from vlmprep import Collator, extract_skipped_token_ids, process_text_batch
from vlmprep.errors import DataError, UsageError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shared_processor("qwen2_vl", tmp_path_factory)


@pytest.fixture(scope="module")
def packs(folder, tmp_path_factory):
    """The folder, rows and collator of a dataset made with a processor setting."""
    work = tmp_path_factory.mktemp("packs")
    source, _ = write_chats(work, [["image"], [], ["image", "image"], ["image"], []])
    rows = build("prepare", source, work / "out", folder, max_length=90, processor_arg={"max_pixels": 5000})
    return work / "out", rows, Collator(work / "out")


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_a_packed_batch_keeps_the_labels_and_restarts_the_positions(packs):
    _, rows, collator = packs
    batch = collator(rows)
    assert "attention_mask" not in batch
    assert batch["use_cache"] is False
    assert batch["position_ids"].shape == (4, *batch["input_ids"].shape)
    for positions in samples_of(batch["position_ids"][0], rows).values():
        assert positions.tolist() == list(range(len(positions)))
    ids = samples_of(batch["input_ids"], rows)
    for name, labels in samples_of(batch["labels"], rows).items():
        assert supervised(collator.processor.tokenizer, ids[name], labels) == [f"Thing {name} is odd.<|im_end|>"]
    assert (batch["labels"] != -100).sum() == sum(label != -100 for row in rows for label in row["labels"])


def test_the_datasets_settings_apply_to_a_copy_of_a_given_processor(packs, folder):
    out, rows, collator = packs
    given = reference_processor(folder)
    batch = Collator(out, given, dtype=torch.bfloat16)(rows)
    assert given.image_processor.size.longest_edge > 5000 >= batch["image_grid_thw"].prod(1).max() * 14 * 14
    assert torch.equal(batch["pixel_values"], collator(rows)["pixel_values"].bfloat16())
    assert (batch["pixel_values"].dtype, batch["input_ids"].dtype) == (torch.bfloat16, torch.int64)
    assert batch.to("meta")["labels"].is_meta


def test_another_processor_is_refused(packs, folder):
    other = copy.copy(reference_processor(folder))
    other.image_processor = tf.Qwen2VLImageProcessor(image_mean=[0.1, 0.1, 0.1])
    for processor in (other, reference_processor(SMOLLM)):
        with pytest.raises(UsageError, match="fingerprint"):
            Collator(packs[0], processor)


def test_it_pickles_and_runs_in_a_dataloader_worker(packs):
    _, rows, collator = packs
    copied = pickle.loads(pickle.dumps(collator))
    (batch,) = torch.utils.data.DataLoader(rows, batch_size=len(rows), collate_fn=copied, num_workers=1)
    torch.testing.assert_close(dict(batch), dict(collator(rows)))


def test_trainer_trains_and_says_so_when_it_has_dropped_columns(packs, folder, tmp_path):
    out, _, collator = packs
    dataset = datasets.load_dataset(str(out), split="train", cache_dir=str(tmp_path))

    def train(**options):
        arguments = tf.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no", **options)
        return tf.Trainer(tiny_model(folder), arguments, collator, dataset).train()

    assert 0 < train(remove_unused_columns=False).training_loss < 100
    with pytest.raises(UsageError, match="remove_unused_columns=False"):
        train()


def test_media_that_do_not_match_the_tokens_raise(packs):
    _, rows, collator = packs
    row = next(row for row in rows if row["images"])
    count = len(row["images"])
    for changes, message in [
        ({"images": [noise_image(56, 300)] * count}, r"Sample \d has tokens for \d+ features \(<\|image_pad\|>\)"),
        ({"images": [], "image_counts": [0] * len(row["ids"])}, "its media give 0"),
        ({"images": row["images"][1:]}, "image_counts"),
        ({"images": [{"bytes": b"broken", "path": None}] * count}, r"sample \d cannot be used: it is not an image"),
        ({"input_ids": row["input_ids"][:-1], "labels": row["labels"][:-1]}, "seq_lengths"),
    ]:
        with pytest.raises(DataError, match=message):
            collator([row | changes])


def test_wrong_use_gets_a_clear_message(packs, folder, tmp_path):
    out, rows, collator = packs
    sources = [write_chats(tmp_path, [[]])[0]]
    vlmprep.convert(sources, out=str(tmp_path / "chat"), workers=1)
    vlmprep.prepare(sources, out=str(tmp_path / "other"), model=folder, target="llamafactory", workers=1)
    row = next(row for row in rows if row["images"])
    for wrong, message in [
        (lambda: Collator(tmp_path / "chat"), "holds no tokens"),
        (lambda: Collator(tmp_path / "other"), "llamafactory's own collator"),
        (lambda: Collator(out, dtype="int8"), "floating-point"),
        (lambda: Collator(out, flash_attention=True, keep_rows=True), "only one of them"),
        (lambda: collator(rows[0]), "a list of one or more rows"),
        (lambda: collator([row | {"images": [torch.zeros(3, 9, 9)] * len(row["images"])}]), "not as a Tensor"),
    ]:
        with pytest.raises(UsageError, match=message):
            wrong()


def test_packs_are_refused_for_a_model_that_would_leak(packs, folder, tmp_path):
    reference_processor(folder).save_pretrained(tmp_path)
    config = json.loads(Path(folder, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": {"model_type": "lfm2"}}))
    with pytest.raises(UsageError, match="lfm2 is not among"):
        Collator(packs[0], tmp_path)(packs[1])


@pytest.mark.parametrize("command", ["prepare", "tokenize"])
def test_columns_that_are_not_the_formats_own_are_ignored(command, folder, tmp_path):
    rows = build(command, write_chats(tmp_path, [["image"], []])[0], tmp_path / "out", folder)
    extra = {"level": [3, None], "meta": {"a": [1.5]}, "raw": b"\xff", "nothing": None, "thumbnail": noise_image(9, 9)}
    extra |= {"attention_mask": [0], "position_ids": "first", "pixel_values": 1.0, "image": "a.png", "label": "cat"}
    collator = Collator(tmp_path / "out", reference_processor(folder))
    torch.testing.assert_close(dict(collator([row | extra for row in rows])), dict(collator(rows)))


def test_linked_images_get_the_pixels_of_embedded_ones(folder, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise_image(150, 60).save(tmp_path / "turned.jpg", exif=exif)
    Image.new("RGBA", (60, 60)).save(tmp_path / "clear.png")
    row = {"question": "What?", "answer": "This.", "images": ["turned.jpg", "clear.png"]}
    source = write_rows(tmp_path / "rows.jsonl", [row])
    batches = []
    for media in ("embed", "link"):
        rows = build("tokenize", source, tmp_path / media, folder, media=media)
        batches.append(dict(Collator(tmp_path / media, reference_processor(folder))(rows)))
    torch.testing.assert_close(*batches)


def test_llavas_feature_strategy_reaches_the_model(tmp_path, tmp_path_factory):
    folder, settings = shared_processor("llava", tmp_path_factory), {"vision_feature_select_strategy": "full"}
    rows = build("prepare", write_chats(tmp_path, [["image"]])[0], tmp_path / "out", folder, processor_arg=settings)
    batch = Collator(tmp_path / "out")(rows)
    assert (batch["input_ids"] == reference_processor(folder).image_token_id).sum() == 4 * 4 + 1
    assert tiny_model(folder)(**batch).loss.isfinite()


def test_n_pairs_give_2n_sequences_with_the_chosen_first(folder, tmp_path):
    noise_image(60, 120).save(tmp_path / "a.png")
    pairs = [
        {"prompt": "<image>Which?", "chosen": "Red.", "rejected": "Surely it is blue.", "images": ["a.png"]},
        {"prompt": "How many?", "chosen": "Two of them.", "rejected": "No.", "images": []},
    ]
    rows = build("tokenize", write_rows(tmp_path / "pairs.jsonl", pairs), tmp_path / "out", folder)
    collator = Collator(tmp_path / "out", reference_processor(folder), flash_attention=True)
    batch = collator(rows)
    sequences = zip(batch["input_ids"], batch["labels"], strict=True)
    answers = [supervised(collator.processor.tokenizer, ids, labels) for ids, labels in sequences]
    assert answers == [[f"{pair[side]}<|im_end|>"] for side in ("chosen", "rejected") for pair in pairs]
    lengths = [len(row[f"{side}_input_ids"]) for side in ("chosen", "rejected") for row in rows]
    assert batch["attention_mask"].sum(1).tolist() == lengths
    assert len(batch["image_grid_thw"]) == 2
    assert tiny_model(folder)(**batch).loss.isfinite()


def test_kto_rows_bring_their_label(folder, tmp_path):
    judged = [{"prompt": "Two and two?", "completion": text, "label": text == "4"} for text in ("5", "4")]
    rows = build("tokenize", write_rows(tmp_path / "kto.jsonl", judged), tmp_path / "out", folder)
    batch = Collator(tmp_path / "out", reference_processor(folder))(rows)
    assert batch["label"].tolist() == [False, True]
    assert tiny_model(folder)(**batch).logits.shape[:2] == batch["labels"].shape


@pytest.mark.parametrize(
    ("demo", "name", "features"),
    [
        ("mllm_demo", "llava_next", "pixel_values"),
        ("mllm_audio_demo", "qwen2_audio", "input_features"),
        ("mllm_video_demo", "qwen3_vl", "pixel_values_videos"),
    ],
)
@pytest.mark.slow
def test_the_real_demos_collate(demo, name, features, real_data, tmp_path, tmp_path_factory):
    folder, source = shared_processor(name, tmp_path_factory), real_data / "llamafactory" / f"{demo}.json"
    rows = build("prepare", source, tmp_path / "out", folder)
    assert sum(len(row["ids"]) for row in rows) == len(json.loads(source.read_text()))
    batch = Collator(tmp_path / "out", reference_processor(folder))(rows)
    assert batch[features].std() > 0
    with torch.no_grad():
        assert tiny_model(folder)(**batch).loss.isfinite()


@pytest.mark.trainers
def test_the_example_lowers_smolvlms_held_out_loss(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "finetune_smolvlm.py"))
    before, after = example["finetune"](tmp_path, steps=2, rows=8, layers=6)
    assert after < 0.9 * before


def test_skipped_ids_are_the_listed_control_tokens_of_a_processor_or_tokenizer(folder):
    processor = reference_processor(folder)
    ids = extract_skipped_token_ids(processor)
    assert ids.dtype == torch.int32
    assert torch.equal(ids, extract_skipped_token_ids(processor.tokenizer))
    names = ["im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
    assert processor.tokenizer.convert_ids_to_tokens(ids) == [f"<|{name}|>" for name in names]


def test_a_text_batch_is_padded_and_has_bfloat16_pixels(folder):
    processor = reference_processor(folder)
    plain = process_text_batch(processor, ["one", "one two three"])
    assert plain["attention_mask"].tolist() == [[1, 0, 0], [1, 1, 1]]
    assert "pixel_values" not in plain
    batch = process_text_batch(processor, ["<|image_pad|>", "none"], [noise_image(56, 56)])
    assert torch.equal(
        batch["pixel_values"], processor(images=noise_image(56, 56), return_tensors="pt").pixel_values.bfloat16()
    )
