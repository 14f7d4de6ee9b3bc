"""TRL trains on shared packs with vlmprep's collator, and cannot take them with its own."""

import datasets
import pytest
import transformers as tf
import trl
from typer.testing import CliRunner

from tests.support.cli import write_jsonl
from tests.support.families import build_processor, tiny_model
from tests.support.targets import build, card_recipe, doc_blocks, image, talk
from tests.support.trainers import loss_of_each_alone
from tests.trainers.test_trl import train  # noqa: F401  (It is a fixture.)
from vlmprep.cli import app

pytestmark = pytest.mark.slow

CHATS = [talk("Read this with care. " * 20 + f"What is {n} and {n}?", f"It is {2 * n}.") for n in range(4)]
IMAGE_CHATS = [talk(f"<image>What is at {n}?", f"Shape {n}.", images=[image(60, 60, n % 2)]) for n in range(4)]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """A model that takes a mask for each type of layer."""
    path = build_processor("gemma3", tmp_path_factory.mktemp("gemma"))
    tiny_model(path).save_pretrained(path)
    return str(path)


def own_loss(model, chats):
    auto = tf.AutoModelForImageTextToText if chats is IMAGE_CHATS else tf.AutoModelForCausalLM
    return loss_of_each_alone(auto.from_pretrained(model), tf.AutoProcessor.from_pretrained(model), chats)


@pytest.mark.parametrize(
    ("chats", "name"), [(CHATS, "text_model"), (IMAGE_CHATS, "vision_model"), (IMAGE_CHATS, "gemma")]
)
def test_the_docs_recipe_has_the_loss_of_the_samples_alone(chats, name, train, request):  # noqa: F811
    model, (command, recipe) = request.getfixturevalue(name), doc_blocks("Shared prefixes")
    write_jsonl("data.jsonl", chats)
    arguments = [*command.replace("$MODEL", model).split()[1:], "--workers", "1"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    step = train(recipe, model)
    assert "attention_mask" in step.batch
    assert step.loss == pytest.approx(own_loss(model, chats), rel=1e-4)


def test_the_cards_recipe_has_the_loss_of_the_samples_alone(tmp_path, train, text_model):  # noqa: F811
    out = build(tmp_path, CHATS, None, "prepare", model=text_model, share_prefix=True)
    assert train(card_recipe(out), text_model).loss == pytest.approx(own_loss(text_model, CHATS), rel=1e-4)


@pytest.mark.parametrize("skips_preparing", [False, True])
@pytest.mark.parametrize(("chats", "name"), [(CHATS, "text_model"), (IMAGE_CHATS, "vision_model")])
def test_trls_own_collators_raise(chats, name, skips_preparing, tmp_path, train, request):  # noqa: F811
    model = request.getfixturevalue(name)
    out = build(tmp_path, chats, None, "prepare", model=model, share_prefix=True)
    rows = datasets.load_dataset(str(out))["train"].remove_columns(["images"] if chats is CHATS else [])
    options = {"remove_unused_columns": False, "dataset_kwargs": {"skip_prepare_dataset": skips_preparing}}
    with pytest.raises((KeyError, ValueError), match=r"input_ids|text|Unexpected input keys"):
        trl.SFTTrainer(model, args=trl.SFTConfig("checkpoints", max_length=None, **options), train_dataset=rows).train()
