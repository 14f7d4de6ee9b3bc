"""Makes older releases of transformers give the tokens and pixels of the newest, so that a dataset is the same on all.

Trainers pin transformers, and vlmprep is installed beside them. What cannot be mended here is refused, for the one
model that it concerns.
"""

import copy
import sys
from fnmatch import fnmatch
from typing import Any

from msgspec import UNSET, UnsetType

from vlmprep.errors import UsageError
from vlmprep.installed import transformers_is_before, transformers_version
from vlmprep.model.files import ModelFiles

_NEWEST = "5.27.1"  # The release whose behaviour the older ones are given.
# The oldest release on which the tests found each one's packed logits equal to its lone ones.
_PACKED_FROM = {
    "glm4v_moe": "5.27.1",  # On flash attention it needs the samples' lengths, which also reached its tower.
    "gpt_oss": "5.27.1",  # Its masks were made without the positions.
    "llama4_text": "5.25.1",  # Its chunks of attention were counted from the start of the row.
    "ministral3": "5.25.1",  # Flash attention got no positions.
    "nemotron": "5.16.1",  # The same.
}
_TWO_WAY_GEMMA4_FROM = "5.16.1"  # The masks of its packs are the newer ones, in which only sliding layers are two-way.
# A fingerprint leaves out the settings that are at their default, so all releases must go by the newest one's.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "PixtralImageProcessor": {"do_pad": True},
    # Older releases overwrite this one, for the whole class, with the `max_pixels` of each model that they load.
    "Qwen2VLImageProcessor": {"size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}},
}
_CALL_DEFAULTS = {("Qwen2AudioProcessor", "audio_kwargs"): {"return_attention_mask": True}}
_SMOLVLM_VIDEO = "5.25.1"
_CALL_GROUPS = ("images_kwargs", "videos_kwargs", "audio_kwargs")
# The `tokenizer_class` in these models' files is wrong, and older releases believe it. Qwen3.5 then splits words at
# their combining marks, as in Hindi and Thai, and some DeepSeek models lose all their spaces.
_QWEN3_5_MODELS = ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp")
_PLAIN_TOKENIZER_IDS = ("allenai/dolma2-tokenizer", "naver-clova-ix/donut-*", "stepfun-ai/step-3.7-*")


def is_older() -> bool:
    return transformers_is_before(_NEWEST)


def first_safe_release(config: dict[str, Any]) -> str | UnsetType:
    """Return the first release that keeps this model's packed samples apart, if an allowed one does not."""
    outer, text = config.get("model_type", ""), config.get("text_config") or {}
    if outer == "gemma4" and text.get("use_bidirectional_attention") == "vision":
        return _TWO_WAY_GEMMA4_FROM
    return _PACKED_FROM.get(outer) or _PACKED_FROM.get(text.get("model_type", ""), UNSET)


def with_right_tokenizer(processor: Any, files: ModelFiles, tokenizer_args: dict[str, bool]) -> Any:
    """Return the processor, or a copy whose tokenizer has the class that the newest release would choose.

    A tokenizer to which the user has added tokens is kept as it is.
    """
    import transformers

    tokenizer = getattr(processor, "tokenizer", processor)
    loaded_as = type(tokenizer).__name__
    if not is_older() or (class_name := _tokenizer_class(files, loaded_as)) == loaded_as:
        return processor
    right = getattr(transformers, class_name).from_pretrained(files.folder, **tokenizer_args)
    if len(right) != len(tokenizer):
        return processor
    right.chat_template, right.name_or_path = tokenizer.chat_template, tokenizer.name_or_path
    if processor is tokenizer:
        return right
    processor = copy.copy(processor)
    processor.tokenizer = right
    return processor


def _tokenizer_class(files: ModelFiles, loaded_as: str) -> str:
    if files.read("config.json").get("model_type") in _QWEN3_5_MODELS:
        return "Qwen3_5Tokenizer"
    if any(fnmatch(files.name.lower(), pattern) for pattern in _PLAIN_TOKENIZER_IDS):
        return "TokenizersBackend"
    if loaded_as == "LlamaTokenizer":
        description = files.read("tokenizer.json")
        if "'ByteLevel'" in repr([description.get("pre_tokenizer"), description.get("decoder")]):
            return "TokenizersBackend"
    return loaded_as


def newest_defaults(component: Any) -> dict[str, Any]:
    """Return those defaults of a processor's component that an older release has otherwise, or lacks."""
    return _DEFAULTS.get(type(component).__name__.removesuffix("Pil"), {})


def call_settings(processor: Any, group: str) -> dict[str, Any]:
    """Return what a processor passes to a component on every call. `group` is a name such as `images_kwargs`.

    The newest release keeps these in attributes of the processor, which is also where `--processor-arg` puts them.
    Older ones keep them in a class beside it.
    """
    known = _CALL_DEFAULTS.get((type(processor).__name__, group), {})
    return known | _older_defaults(processor).get(group, {}) | getattr(processor, group, {})


def unread_call_settings(processor: Any, given: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the call settings that a call must give, as an older release does not read them from the processor.

    Those that the call has been `given` already are left out.
    """
    if not is_older():
        return {}
    groups = {group: vars(processor)[group] for group in _CALL_GROUPS if vars(processor).get(group)}
    return {group: {key: own[key] for key in own.keys() - given.keys()} for group, own in groups.items()}


def _older_defaults(processor: Any) -> dict[str, dict[str, Any]]:
    beside = (vars(sys.modules[cls.__module__]).get(f"{cls.__name__}Kwargs") for cls in type(processor).__mro__)
    classes = (getattr(processor, "valid_processor_kwargs", None), *beside)
    return next(filter(None, (getattr(cls, "_defaults", None) for cls in classes)), {})


def texts_for_videos(processor: Any, texts: list[str]) -> list[str]:
    """Return the texts of a call that has videos, as this release needs them, or refuse the videos."""
    name = type(processor).__name__
    if name == "SmolVLMProcessor" and transformers_is_before(_SMOLVLM_VIDEO):
        raise UsageError(
            f"SmolVLM's videos need transformers {_SMOLVLM_VIDEO} or later, and {transformers_version()} is installed. "
            "Older ones pad a chat's clips to one length, or drop them where it has an image. Upgrade transformers."
        )
    if name == "Qwen3VLProcessor" and is_older():
        # Each frame brings its own opening and closing token, and older releases keep the template's pair as well.
        wrapped = processor.vision_start_token + processor.video_token + processor.vision_end_token
        return [text.replace(wrapped, processor.video_token) for text in texts]
    return texts
