import json
import logging
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers as tf

from tests.support import hub
from tests.support.clips import write_video
from tests.support.families import save_text_model, shared_processor
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.reference import reference_processor
from vlmprep.errors import UsageError
from vlmprep.model.families import FAMILIES
from vlmprep.model.loading import load_model, wrap_processor
from vlmprep.records import Media
from vlmprep.storage.stamps import stamp_files

WORKER = """
import json, sys
from vlmprep.process import own_process
assert not {"numpy", "PIL", "transformers"} & set(sys.modules)
own_process()
from vlmprep.model.loading import load_model
from vlmprep.errors import RowError
from vlmprep.records import Media

video, *names = sys.argv[1:]
report, picture = {}, b"P5 90 70 255 " + bytes(90 * 70)
for name in names:
    model = load_model(name, {})
    image = "image" in model.kinds and model.expand("image", [Media(size=(90, 70))], True)
    assert not image or image == model.expand("image", [Media(picture)], False), name
    report[name] = [model.info.fingerprint, image]
report["video"] = model.expand("video", [Media(open(video, "rb").read())], True)
try:
    model.expand("video", [Media(b"no video")], True)
except RowError as error:
    report["broken video"] = error.reason
report["torch"] = "torch" in sys.modules
print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def smolvlm():
    return load_model(SMOLVLM, {})


def edited(source, folder, file, **changes):
    shutil.copytree(source, folder)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return str(folder)


def test_every_file_that_can_change_a_model_by_appearing_is_stamped(tmp_path):
    folder = Path(save_text_model(tmp_path / "model"))
    (folder / "chat_template.jinja").unlink()
    templates = ["chat_template.jinja", "additional_chat_templates/a.jinja", "additional_chat_templates/b.jinja"]
    for name in [*templates, "special_tokens_map.json", "added_tokens.json", "config.json", "processor_config.json"]:
        stamps = stamp_files(load_model(str(folder), {}).files, {})
        (folder / f"checkpoint-{len(stamps)}").mkdir(exist_ok=True)
        assert all(stamp.is_unchanged({}) for stamp in stamps)
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
        assert not all(stamp.is_unchanged({}) for stamp in stamps), name


@pytest.mark.slow
def test_a_first_download_prints_nothing(tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in Path(save_text_model(tmp_path / "model")).iterdir()}
    route = hub._ROUTE.pattern.replace("(?:/api)?/datasets", "(?:/api/models)?")
    monkeypatch.setattr(hub, "_ROUTE", re.compile(route))
    script = "from vlmprep.model.files import find_files; print(find_files('some/model').read('tokenizer.json') != {})"
    with hub.serve_hub({"some/model": {"main": files}}) as address:
        settings = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=others | settings)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_text_only_model_takes_no_media_and_no_processor_args():
    model = load_model(SMOLLM, {})
    assert model.processor is model.tokenizer
    assert (model.kinds, model.info.media_token_ids, model.info.unpackable) == ((), [], None)
    assert "<|im_start|>" in model.chat_template
    with pytest.raises(UsageError, match="text-only"):
        wrap_processor(model.tokenizer, {"do_image_splitting": False})


def test_a_hub_model_lists_its_small_files_and_the_caches_ref(smolvlm):
    names = {Path(file).name for file in smolvlm.files if Path(file).exists()}
    assert {"main", "tokenizer.json", "preprocessor_config.json", "chat_template.json", "config.json"} <= names
    assert not [name for name in names if name.endswith((".safetensors", ".onnx"))]


@pytest.mark.slow
def test_a_saved_copy_and_the_pil_backend_have_the_hub_models_fingerprint(smolvlm, tmp_path):
    reference_processor(SMOLVLM).save_pretrained(tmp_path)
    pil = tf.AutoProcessor.from_pretrained(tmp_path, backend="pil")
    assert type(pil.image_processor) is not type(smolvlm.processor.image_processor)
    others = [load_model(str(tmp_path), {}), wrap_processor(pil, {}), pickle.loads(pickle.dumps(smolvlm))]
    assert {other.info.fingerprint for other in others} == {smolvlm.info.fingerprint}


def test_settings_vocabulary_and_template_each_change_the_fingerprint(smolvlm):
    processor = tf.AutoProcessor.from_pretrained(SMOLVLM)
    settings = [{}, {"do_image_splitting": False}, {"image_seq_len": 9}, {"image_mean": [0.4, 0.4, 0.4]}]
    prints = [wrap_processor(processor, args).info.fingerprint for args in settings]
    assert wrap_processor(processor, {}).info.fingerprint == smolvlm.info.fingerprint  # It was left as it was.
    processor.chat_template += " "
    prints.append(wrap_processor(processor, {}).info.fingerprint)
    processor.tokenizer.add_tokens(["<new>"])
    prints.append(wrap_processor(processor, {}).info.fingerprint)
    assert len(set(prints)) == len(prints)


@pytest.mark.slow
def test_a_worker_gives_the_same_answers_in_silence_and_with_no_torch(tmp_path, tmp_path_factory):
    families = [
        *("gemma3", "gemma4", "glm4v", "glm46v", "internvl", "lfm2_vl", "llava", "llava_next", "llava_onevision"),
        *("mistral3", "mllama", "qwen2_5_omni", "qwen2_audio", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"),
    ]
    names = [SMOLLM, SMOLVLM, *(shared_processor(name, tmp_path_factory) for name in families)]
    video = write_video(tmp_path / "a.mp4", 20)
    done = subprocess.run([sys.executable, "-c", WORKER, video, *names], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    expected, classes = {"torch": False, "broken video": "bad_media"}, set()
    for name in names:
        model = wrap_processor(reference_processor(name), {})
        classes.add(model.info.processor)
        image = "image" in model.kinds and model.expand("image", [Media(size=(90, 70))], True)
        expected[name] = [model.info.fingerprint, image]
    assert json.loads(done.stdout) == expected | {"video": model.expand("video", [Media(video.read_bytes())], False)}
    assert classes >= set(FAMILIES) - {"Gemma4UnifiedProcessor"}  # Its image processor has no version for Pillow.


@pytest.mark.slow
def test_a_users_own_process_keeps_torch_and_its_logging():
    script = (
        f"from vlmprep.model.loading import load_model; load_model({SMOLLM!r}, {{}}); import logging, transformers;"
        "print(transformers.is_torch_available(), logging.getLogger('transformers').level)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["True", str(logging.WARNING)], "")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"do_image_spliting": False}, r"no setting do_image_spliting .* Did you mean do_image_splitting\?"),
        ({"fps": 2}, "no setting fps .* It takes: .*max_image_size"),
        ({"video_processor.size": 1}, "no setting video_processor.size"),
        ({"do_image_splitting": "perhaps"}, "cannot work with --processor-arg do_image_splitting=perhaps"),
        ({"size": {"shortest_edge": 5}}, "cannot work with --processor-arg size="),
        ({"image_seq_len": "many"}, "cannot work with --processor-arg image_seq_len=many"),
        ({"image_mean": [0.5, 0.5]}, "cannot work with --processor-arg image_mean="),
    ],
)
def test_a_wrong_processor_arg_is_named(smolvlm, args, message):
    with pytest.raises(UsageError, match=message):
        wrap_processor(smolvlm.processor, args)


@pytest.mark.parametrize("args", [{"fps": "fast"}, {"fps": 2, "num_frames": 4}])
def test_wrong_video_settings_are_not_blamed_on_a_row(args, tmp_path_factory):
    with pytest.raises(UsageError, match="cannot work with --processor-arg fps="):
        wrap_processor(reference_processor(shared_processor("qwen2_vl", tmp_path_factory)), args)


def test_a_prefix_gives_a_setting_to_one_part(tmp_path_factory):
    reference = reference_processor(shared_processor("qwen2_vl", tmp_path_factory))
    processor = wrap_processor(reference, {"video_processor.max_pixels": 5000, "max_pixels": 9000}).processor
    assert (processor.image_processor.size.longest_edge, processor.video_processor.size.longest_edge) == (9000, 5000)


def test_a_wrong_name_or_folder_gets_one_clear_message(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for folder, file, text in [
        ("bad", "tokenizer_config.json", "{"),
        ("bare", "config.json", '{"model_type": "gpt2"}'),
    ]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / file).write_text(text)
    for name, message in {
        tmp_path: "holds no tokenizer or processor",
        tmp_path / "absent": "no model folder",
        tmp_path / "bare" / "config.json": "is a file",
        tmp_path / "bare": "has no tokenizer",
        tmp_path / "bad": "tokenizer_config.json as a JSON object",
        "nobody/nothing": "not a folder, and the Hub did not give it",
        "not a name": "not a folder, and the Hub did not give it",
    }.items():
        with pytest.raises(UsageError, match=message) as caught:
            load_model(str(name), {})
        assert "\n" not in str(caught.value)


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {"processor_class": "OwnProcessor", "auto_map": {"AutoProcessor": "own.OwnProcessor"}}
    (tmp_path / "processor_config.json").write_text(json.dumps(settings))
    with pytest.raises(UsageError, match="code of its own"):
        load_model(str(tmp_path), {})
    assert not (tmp_path / "ran").exists()


def test_an_old_llava_with_no_patch_size_is_mended_by_a_processor_arg(tmp_path, tmp_path_factory):
    old = edited(
        shared_processor("llava", tmp_path_factory), tmp_path / "old", "processor_config.json", patch_size=None
    )
    with pytest.raises(UsageError, match="--processor-arg"):
        load_model(old, {})
    assert load_model(old, {"patch_size": 14}).expand("image", [Media(size=(9, 9))], True) == ["<image>" * 16]
