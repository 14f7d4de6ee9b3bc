"""A tokenizer's settings and warnings, and Mistral's folders."""

import json
import shutil
from importlib.resources import files

import pytest
import transformers as tf
from tokenizers import AddedToken

import vlmprep
from tests.support.batches import build, write_chats
from tests.support.families import save_text_model, shared_processor
from tests.support.models import SMOLLM
from vlmprep.errors import UsageError
from vlmprep.model.files import find_files
from vlmprep.model.loading import load_model

TEXT = "This is the text."


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """A folder like Mistral Small 3.1's: the real `tekken.json`, beside a `tokenizer.json` with the wrong pattern."""
    folder = tmp_path_factory.mktemp("mistral")
    save_text_model(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    split = {"type": "Split", "pattern": {"Regex": r"\w+|\W"}, "behavior": "Isolated", "invert": False}
    as_bytes = tokenizer["pre_tokenizer"] | {"use_regex": False}
    tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, as_bytes]}
    # transformers looks at the pattern only where the vocabulary is as large as Mistral's.
    vocabulary = tokenizer["model"]["vocab"]
    first = len(vocabulary) + len(tokenizer["added_tokens"])
    vocabulary |= {f"unused{id}": id for id in range(first, 100_100)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(files("mistral_common") / "data" / "tekken_240911.json", folder / "tekken.json")
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral", "transformers_version": "4.50.0"}))
    return str(folder)


@pytest.mark.slow
def test_the_warning_about_mistrals_pattern_reaches_the_user_and_its_advice_works(mistral, tmp_path):
    plain = load_model(mistral, {})
    (warning,) = plain.warnings
    assert "incorrect regex pattern" in warning
    assert "--processor-arg fix_mistral_regex=true" in warning
    for value in (False, True):
        model = load_model(mistral, {"fix_mistral_regex": value})
        ids = model.tokenizer.encode(TEXT)
        assert ids == tf.AutoTokenizer.from_pretrained(mistral, fix_mistral_regex=value).encode(TEXT)
        assert (model.warnings, ids != plain.tokenizer.encode(TEXT)) == ([], value)


@pytest.mark.slow
def test_a_folder_that_mistral_common_would_load_is_prepared_and_collated(mistral, tmp_path):
    theirs = tf.AutoTokenizer.from_pretrained(mistral)
    assert type(theirs).__name__ == "MistralCommonBackend"
    settings = {"fix_mistral_regex": True}
    rows = build("prepare", write_chats(tmp_path, [[]])[0], tmp_path / "out", mistral, processor_arg=settings)
    collator = vlmprep.Collator(tmp_path / "out", theirs)
    assert "Thing 0 is odd.<|im_end|>" in collator.processor.decode(collator(rows)["input_ids"][0])


def test_a_tokenizer_takes_its_settings_alone_or_in_a_processor(tmp_path, tmp_path_factory):
    text, llava = save_text_model(tmp_path), shared_processor("llava", tmp_path_factory)
    assert load_model(text, {"add_prefix_space": True}).tokenizer.tokenize("the") == ["Ġthe"]
    assert load_model(text, {}).tokenizer.tokenize("the") == ["the"]
    tokenizer = load_model(llava, {"tokenizer.add_bos_token": True}).tokenizer
    assert tokenizer.decode(tokenizer.encode("the")) == "<s>the"
    for args, message in [
        ({"add_bos_token": "yes"}, "add_bos_token must be true or false"),
        ({"fix_mistral_regexp": True}, r"Did you mean fix_mistral_regex\?"),
        ({"add_prefix_space": True}, "TokenizersBackend has no setting add_prefix_space"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_model(llava, args)


def test_warnings_that_are_not_about_tokenizing_stay_hidden(tmp_path, capfd):
    config = tf.LlamaConfig(vocab_size=10, eos_token_id=77, rope_parameters={"rope_type": "default", "odd": 1})
    folder = save_text_model(tmp_path, config)
    capfd.readouterr()
    assert load_model(folder, {}).warnings == []
    assert capfd.readouterr() == ("", "")


def test_added_tokens_that_only_tokenizer_json_lists_are_loaded_as_transformers_does(tmp_path):
    tokenizer = tf.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.add_tokens([AddedToken("<a>", rstrip=True, normalized=False), AddedToken("<b>", special=True), "word"])
    tokenizer.save_pretrained(tmp_path)
    assert len(find_files(str(tmp_path)).unlisted_added_tokens()) == len(tokenizer.added_tokens_decoder)
    ours, theirs = load_model(str(tmp_path), {}).tokenizer, tf.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.backend_tokenizer.to_str() == theirs.backend_tokenizer.to_str()
    assert ours.special_tokens_map == theirs.special_tokens_map

    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<b>"}')  # That file must still be read.
    assert load_model(str(tmp_path), {}).tokenizer.eos_token == "<b>"
