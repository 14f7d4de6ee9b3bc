"""Makes the model that the check runs: a shrunken random one, or the real one."""

import math
import re
from contextlib import suppress
from typing import Any

import torch
import transformers

from vlmprep.check.shrinking import keep_some_logits, shrunken_model
from vlmprep.errors import UsageError
from vlmprep.model.files import ModelFiles, first_sentence

_CPU_ATTENTIONS = ("eager", "sdpa", "flex_attention")
_AUTO_CLASSES = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
}
_SPARSE_BUDGETS = ("indexer_budget", "index_topk")
_MEDIA_TOKEN = re.compile(r"((?:image|audio|video|vision)\w*_token)_(?:id|index)")


def read_config(files: ModelFiles) -> Any:
    """Return the config of the model that reads the dataset's tokens. Of an Omni model, that is the thinker."""
    name = files.name
    if not files.read("config.json"):
        raise UsageError(f"{name} has no config.json, so its architecture is unknown. Name a full copy with -m MODEL.")
    try:
        config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    except Exception as error:  # Each config class checks its values in its own way.
        cause = first_sentence(error)
        raise UsageError(
            f"Cannot read the config.json of {name}: {cause}. Check it, or upgrade transformers."
        ) from None
    return getattr(config, "thinker_config", config)


def nest_text_settings(files: ModelFiles, config: Any) -> list[str]:
    """Give the text model the settings at the top of an older config.json. Return a warning if it lacked them.

    Some versions of transformers use their defaults in place of those, as for GLM-4.1V's first config.
    """
    flat, text = files.read("config.json"), config.get_text_config()
    if text is config or "text_config" in flat or "hidden_size" not in flat:
        return []
    meant = type(text)(**{name: value for name, value in flat.items() if not name.endswith(("model_type", "_config"))})
    if all(getattr(meant, name, None) == getattr(text, name, None) for name in ("hidden_size", "rope_parameters")):
        return []
    config.text_config = meant
    return [
        f"transformers {transformers.__version__} ignores the text model's settings at the top of the config.json of "
        f'{files.name}. The check uses them. Before training, move them into a "text_config" there.'
    ]


def match_token_ids(files: ModelFiles, config: Any, processor: Any, weights: bool) -> list[str]:
    """Give a random model's config the processor's ids for media tokens. Return a warning if it had others."""
    tokenizer, differing = getattr(processor, "tokenizer", processor), []
    for name, value in list(vars(config).items()):
        if match := _MEDIA_TOKEN.fullmatch(name):
            # The tokenizer comes first, as Gemma 3's processor calls an image's opening token its image token.
            own = getattr(tokenizer, f"{match[1]}_id", None) or getattr(processor, f"{match[1]}_id", None)
            if isinstance(own, int) and own != value:
                differing.append(f"{name} is {value} there and {own} in the tokenizer")
                setattr(config, name, value if weights else own)
    if not differing:
        return []
    return [f"The config.json of {files.name} does not fit its tokenizer: {differing[0]}. Correct it before training."]


def attend_to_whole_samples(config: Any, longest: int) -> None:
    """Let sparse attention, which picks the best of the earlier tokens, pick as many as the longest sample has.

    Otherwise ties and rounding change what it picks, which looks like a leak. A pick from another sample still shows.
    """
    text = config.get_text_config()
    for name in _SPARSE_BUDGETS:
        if budget := getattr(text, name, None):
            setattr(text, name, math.ceil(longest / budget) * budget)


def choose_device(attention: str | None, prefers_gpu: bool) -> str:
    """Return where the model runs. That is the CPU, whose float32 is the most exact, unless it needs a GPU."""
    needs_gpu = attention is not None and attention not in _CPU_ATTENTIONS
    if torch.cuda.is_available():
        return "cuda" if needs_gpu or prefers_gpu else "cpu"
    if needs_gpu:
        raise UsageError(
            f"--attention {attention} is none of those that run on a CPU ({', '.join(_CPU_ATTENTIONS)}), and torch "
            "sees no GPU. Give one of those, or run the check where you train."
        )
    return "cpu"


def choose_dtype(config: Any, device: str) -> str:
    """Return float32 on a CPU. On a GPU, return the half precision that the model is trained in."""
    if device == "cpu":
        return "float32"
    return "float16" if config.dtype == torch.float16 or not torch.cuda.is_bf16_supported() else "bfloat16"


def make_model(
    files: ModelFiles, config: Any, vocabulary: int, weights: bool, device: str, options: dict[str, Any]
) -> Any:
    """Return the model on its device. It takes the ids below `vocabulary`, and gives about a thousand of its logits.

    `options` has the `attn_implementation` and the `dtype`.
    """
    known = (auto for auto, mapping in _AUTO_CLASSES.items() if type(config) in getattr(transformers, mapping))
    if not (auto := next(known, None)):
        raise UsageError(f"{files.name} is a {config.model_type}, which transformers has no language model for.")
    auto_class, attention = getattr(transformers, auto), options["attn_implementation"]

    def make(**changed: Any) -> Any:
        if weights:
            return _real_model(auto_class, files, config, vocabulary, options | changed).to(device).eval()
        return shrunken_model(auto_class, config, device, **options | changed).eval()

    try:
        if attention and config.get_text_config() is not config:
            with suppress(ValueError):  # A tower may not take this attention. Gemma 4's for audio takes only eager.
                return make()
            return make(attn_implementation={"": attention, "text_config": attention})
        return make()
    except UsageError:
        raise
    except Exception as error:  # transformers raises all sorts for missing weights and kernels.
        raise UsageError(_cannot_make(files.name, error, weights, attention)) from None


def _real_model(auto_class: Any, files: ModelFiles, config: Any, vocabulary: int, options: dict[str, Any]) -> Any:
    source = {"trust_remote_code": False} | ({"revision": files.commit} if files.commit else {})
    model, loading = auto_class.from_pretrained(
        files.name, config=config, output_loading_info=True, **source, **options
    )
    if missing := sorted(loading["missing_keys"]):
        raise UsageError(f"The weights of {files.name} lack {missing[0]}. Name a whole copy with -m MODEL.")
    if vocabulary > model.get_input_embeddings().num_embeddings:  # The dataset has tokens from --add-token.
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    keep_some_logits(model)
    return model


def _cannot_make(name: str, error: Exception, weights: bool, attention: str | None) -> str:
    cause = first_sentence(error)
    if attention and (isinstance(error, ImportError) or re.search(r"att(entio)?n|kernel", cause, re.IGNORECASE)):
        return f"{name} cannot run with --attention {attention} here: {cause}. Install its kernel, or give another."
    if weights:
        return f"Cannot load the weights of {name}: {cause}. Name a copy that has them with -m, or leave out --weights."
    return f"Cannot build a shrunken model from the config.json of {name}: {cause}. Check the real one with --weights."
