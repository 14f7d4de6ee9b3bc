"""Real processor classes, built offline over part of SmolLM2's vocabulary, and tiny random models to go with them.

Images are kept small, so that the reference processors, which are the tests' oracle, stay quick.
"""

import json
from functools import cache
from pathlib import Path

import transformers as tf

from tests.support.models import SMOLLM

PARTS = (
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else marks.get(part.type, '') }}{% endfor %}{% endif %}"
)
CHATML = {"opening": "<|im_start|>ROLE\n", "closing": "<|im_end|>\n"}
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_MARKS = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
GRID = [[56, 112], [112, 56], [112, 112], [168, 56], [56, 168]]
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
VISION = LAYERS | {"image_size": 56, "patch_size": 14}
WHISPER = {"num_mel_bins": 16, "max_source_positions": 200, "d_model": 32}
WHISPER |= {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}


def template(marks, opening, closing, start=""):
    return (
        f"{{% set marks = {marks!r} %}}{{{{ {start!r} }}}}{{% for message in messages %}}"
        f"{{{{ {opening!r}.replace('ROLE', message.role) }}}}{PARTS}{{{{ {closing!r} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {opening.replace('ROLE', 'assistant')!r} }}}}{{% endif %}}"
    )


@cache
def small_bpe(size=4096):
    """The commonest of SmolLM2's tokens: loading a tokenizer and computing logits take time for each one."""
    whole = json.loads(tf.AutoTokenizer.from_pretrained(SMOLLM).backend_tokenizer.to_str())["model"]
    vocab = {token: id for token, id in whole["vocab"].items() if id < size}
    return {"vocab": vocab, "merges": [(a, b) for a, b in whole["merges"] if {a, b, a + b} <= vocab.keys()]}


def vocabulary(*tokens, bos="<|im_start|>", eos="<|im_end|>", **named):
    tokenizer = tf.GPT2Tokenizer(**small_bpe(), pad_token="<|im_end|>", extra_special_tokens=named)
    tokenizer.add_special_tokens({"bos_token": bos, "eos_token": eos})
    tokenizer.add_tokens(["<|im_start|>", *tokens], special_tokens=True)
    return tokenizer


def text_config(processor, model_type=None, **more):
    """Large weights make attention matter, so that a leak between samples shows in the logits."""
    config = LAYERS | {"vocab_size": len(processor.tokenizer), "num_key_value_heads": 1, "initializer_range": 0.2}
    config |= {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    return config | ({"model_type": model_type} if model_type else {}) | more


def tiled(processor_class, image_class, config_class, **video):
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    processor = processor_class(
        image_processor=image_class(size={"longest_edge": 224}, max_image_size={"longest_edge": 56}),
        tokenizer=vocabulary("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *cells),
        image_seq_len=4,
        chat_template=template({"image": "<image>", "video": "<video>"}, "ROLE: ", "<end_of_utterance>\n"),
        **video,
    )
    text = text_config(processor, "llama")
    return processor, config_class(text_config=text, vision_config=VISION, image_token_id=processor.image_token_id)


def idefics3():
    return tiled(tf.Idefics3Processor, tf.Idefics3ImageProcessor, tf.Idefics3Config)


def smolvlm():
    video = tf.SmolVLMVideoProcessor(
        size={"longest_edge": 56}, max_image_size={"longest_edge": 56}, num_frames=4, fps=1
    )
    return tiled(tf.SmolVLMProcessor, tf.SmolVLMImageProcessor, tf.SmolVLMConfig, video_processor=video)


def qwen(processor_class, video, config_class, vision, patch_size=14, **text):
    processor = processor_class(
        image_processor=tf.Qwen2VLImageProcessor(patch_size=patch_size, max_pixels=(2 * patch_size) ** 2 * 160),
        video_processor=video,
        tokenizer=vocabulary(*QWEN_TOKENS),
        chat_template=template(QWEN_MARKS, **CHATML),
    )
    start, end, image, video = processor.tokenizer.convert_tokens_to_ids(QWEN_TOKENS)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    return processor, config_class(
        text_config=text_config(processor, rope_parameters=rope, **text),
        vision_config={"depth": 1, "num_heads": 2, "hidden_size": 32, "patch_size": patch_size} | vision,
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )


def qwen2_video():
    return tf.Qwen2VLVideoProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 112 * 112})


def qwen2_vl():
    return qwen(tf.Qwen2VLProcessor, qwen2_video(), tf.Qwen2VLConfig, {"embed_dim": 32})


def qwen2_5_vl():
    vision = {"intermediate_size": 48, "out_hidden_size": 32, "fullatt_block_indexes": [0], "tokens_per_second": 25}
    return qwen(tf.Qwen2_5_VLProcessor, qwen2_video(), tf.Qwen2_5_VLConfig, vision)


def qwen3_vl(config_class=None, **text):
    video = tf.Qwen3VLVideoProcessor(size={"shortest_edge": 64 * 64, "longest_edge": 256 * 256})
    vision = {"intermediate_size": 48, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
    return qwen(tf.Qwen3VLProcessor, video, config_class or tf.Qwen3VLConfig, vision, 16, head_dim=16, **text)


def qwen3_vl_moe():
    return qwen3_vl(tf.Qwen3VLMoeConfig, **EXPERTS)


def qwen3_5(config_class=None, **text):
    """A hybrid: a gated delta rule with its short convolution, and then attention."""
    linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    layers = ["linear_attention", "full_attention"]
    return qwen3_vl(config_class or tf.Qwen3_5Config, layer_types=layers, partial_rotary_factor=1.0, **linear, **text)


def qwen3_5_moe():
    return qwen3_5(tf.Qwen3_5MoeConfig, shared_expert_intermediate_size=16, **EXPERTS)


def qwen4(config_class=None, **text):
    """Its attention looks only at the blocks that an indexer picks, here fewer than a sample has."""
    indexer = {"indexer_n_heads": 32, "indexer_head_dim": 16, "indexer_budget": 16}
    return qwen3_5(config_class or tf.Qwen4Config, hc_count=2, hc_lowrank=8, **indexer, **text)


def qwen4_moe():
    """Its first layer also has embeddings of n-grams, with a convolution of their own."""
    ngrams = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 256, "split_ngram_parts": 2}
    return qwen4(tf.Qwen4MoeConfig, shared_expert_intermediate_size=16, **EXPERTS, **ngrams)


def lfm2_vl(tile_size=64, max_image_tokens=6):
    """A hybrid: a short convolution, and then attention."""
    cells = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5)]
    processor = tf.Lfm2VlProcessor(
        image_processor=tf.Lfm2VlImageProcessor(
            tile_size=tile_size, max_tiles=4, min_image_tokens=2, max_image_tokens=max_image_tokens
        ),
        tokenizer=vocabulary("<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *cells),
        chat_template=template({"image": "<image>"}, **CHATML),
    )
    return processor, tf.Lfm2VlConfig(
        text_config=text_config(processor, "lfm2", layer_types=["conv", "full_attention"], block_multiple_of=8),
        vision_config=LAYERS | {"model_type": "siglip2_vision_model", "num_patches": 16},
        image_token_id=processor.image_token_id,
        projector_hidden_size=32,
    )


def lfm2_vl_large():
    """Its overview has room for a thin image, which gets a whole row of tokens."""
    return lfm2_vl(128, 64)


def cropped(processor_class, image_class, config_class, **grid):
    processor = processor_class(
        image_processor=image_class(size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56}, **grid),
        tokenizer=vocabulary(image_token="<image>", bos="<s>", eos="</s>"),
        patch_size=14,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
        chat_template=template({"image": "<image>\n"}, "ROLE: ", "</s>"),
    )
    vision = VISION | {"model_type": "clip_vision_model"}
    text = text_config(processor, "llama")
    return processor, config_class(
        text_config=text, vision_config=vision, image_token_index=processor.image_token_id, **grid
    )


def llava():
    return cropped(tf.LlavaProcessor, tf.CLIPImageProcessor, tf.LlavaConfig)


def llava_next():
    return cropped(tf.LlavaNextProcessor, tf.LlavaNextImageProcessor, tf.LlavaNextConfig, image_grid_pinpoints=GRID)


def llava_onevision():
    size = {"height": 56, "width": 56}
    processor = tf.LlavaOnevisionProcessor(
        image_processor=tf.LlavaOnevisionImageProcessor(size=size, image_grid_pinpoints=GRID),
        video_processor=tf.LlavaOnevisionVideoProcessor(size=size),
        tokenizer=vocabulary(image_token="<image>", video_token="<video>"),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=template({"image": "<image>\n", "video": "<video>\n"}, **CHATML),
    )
    return processor, tf.LlavaOnevisionConfig(
        text_config=text_config(processor, "qwen2"),
        vision_config=VISION | {"model_type": "siglip_vision_model"},
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
        image_grid_pinpoints=GRID,
    )


def llava_next_video():
    """vlmprep does not list this family: it stands for any other processor."""
    size = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
    processor = tf.LlavaNextVideoProcessor(
        image_processor=tf.LlavaNextImageProcessor(**size, image_grid_pinpoints=GRID),
        video_processor=tf.LlavaNextVideoVideoProcessor(**size),
        tokenizer=vocabulary(image_token="<image>", video_token="<video>"),
        patch_size=14,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
        chat_template=template({"image": "<image>\n", "video": "<video>\n"}, **CHATML),
    )
    return processor, tf.LlavaNextVideoConfig(
        text_config=text_config(processor, "llama"),
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
        image_grid_pinpoints=GRID,
    )


def internvl():
    size = {"height": 56, "width": 56}
    named = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    processor = tf.InternVLProcessor(
        image_processor=tf.GotOcr2ImageProcessor(size=size, max_patches=2),
        video_processor=tf.InternVLVideoProcessor(size=size),
        tokenizer=vocabulary(video_token="<video>", **named),
        image_seq_length=4,
        chat_template=template({"image": "<IMG_CONTEXT>\n", "video": "<video>\n"}, **CHATML),
    )
    return processor, tf.InternVLConfig(
        text_config=text_config(processor, "qwen2"), vision_config=VISION, image_token_id=processor.image_token_id
    )


def gemma3():
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = vocabulary("<start_of_turn>", "<end_of_turn>", bos="<bos>", eos="<eos>", **named)
    processor = tf.Gemma3Processor(
        image_processor=tf.Gemma3ImageProcessor(size={"height": 56, "width": 56}),
        tokenizer=tokenizer,
        image_seq_length=4,
        chat_template=template({"image": "<start_of_image>"}, "<start_of_turn>ROLE\n", "<end_of_turn>\n", "<bos>"),
    )
    layers = ["sliding_attention", "full_attention"]
    return processor, tf.Gemma3Config(
        text_config=text_config(processor, head_dim=16, sliding_window=12, layer_types=layers),
        vision_config=VISION,
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )


def gemma4(prefix="Gemma4", **text):
    """Its images attend both ways, past a short sliding window. It has per-layer inputs, and layers that share keys."""
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    marks = {kind: f"<|{kind}|>" for kind in ("image", "audio", "video")}
    small = {"max_soft_tokens": 70, "patch_size": 4, "pooling_kernel_size": 2}
    processor = getattr(tf, f"{prefix}Processor")(
        feature_extractor=getattr(tf, f"{prefix}AudioFeatureExtractor")(feature_size=16 if prefix == "Gemma4" else 640),
        image_processor=getattr(tf, f"{prefix}ImageProcessor")(**small),
        video_processor=getattr(tf, f"{prefix}VideoProcessor")(**small, num_frames=2),
        tokenizer=vocabulary("<|turn>", "<turn|>", bos="<bos>", eos="<eos>", **named),
        chat_template=template(marks, "<|turn>ROLE\n", "<turn|>\n", "<bos>"),
    )
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4, "sliding_window": 12}
    layers |= {"num_kv_shared_layers": 2, "head_dim": 16, "global_head_dim": 16, "pad_token_id": 0}
    layers |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(processor.tokenizer)}
    vision = {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
    return processor, tf.Gemma4Config(
        text_config=text_config(processor, **layers | {"use_bidirectional_attention": "vision"} | text),
        vision_config=LAYERS | vision | {"patch_size": 4, "pooling_kernel_size": 2},
        audio_config=audio | {"subsampling_conv_channels": [16, 4]},
        **{f"{kind}_token_id": getattr(processor, f"{kind}_token_id") for kind in marks},
    )


def gemma4_causal():
    """As the small Gemma 4 models are, which flash attention can therefore run."""
    return gemma4(use_bidirectional_attention=None)


def gemma4_unified():
    processor, towered = gemma4("Gemma4Unified")
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12, "pad_token_id": 0}
    vision = {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32}
    return processor, tf.Gemma4UnifiedConfig(
        text_config=text_config(processor, head_dim=16, global_head_dim=16, **layers),
        vision_config=vision,
        audio_config={},
        **{f"{kind}_token_id": getattr(towered, f"{kind}_token_id") for kind in ("image", "audio", "video")},
    )


def mistral3():
    processor = tf.PixtralProcessor(
        image_processor=tf.PixtralImageProcessor(size={"longest_edge": 280}, patch_size=14),
        tokenizer=vocabulary("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        patch_size=14,
        spatial_merge_size=2,
        chat_template=template({"image": "[IMG]"}, **CHATML),
    )
    return processor, tf.Mistral3Config(
        text_config=text_config(processor, "mistral", head_dim=16),
        vision_config=VISION | {"model_type": "pixtral", "image_size": 280},
        image_token_index=processor.image_token_id,
    )


def glm4v(prefix="Glm4v", config_class=None, **text):
    marks = {kind: f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video")}
    ids = {"_token_id": "<|KIND|>", "_start_token_id": "<|begin_of_KIND|>", "_end_token_id": "<|end_of_KIND|>"}
    tokens = {kind + key: token.replace("KIND", kind) for kind in marks for key, token in ids.items()}
    size = {"shortest_edge": 2 * 56 * 56, "longest_edge": 2 * 28 * 28 * 160}
    processor = getattr(tf, f"{prefix}Processor")(
        image_processor=getattr(tf, f"{prefix}ImageProcessor")(size=size),
        video_processor=getattr(tf, f"{prefix}VideoProcessor")(size=size | {"longest_edge": 2 * 28 * 28 * 16}),
        tokenizer=vocabulary(*tokens.values()),
        chat_template=template(marks, **CHATML),
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 2], "partial_rotary_factor": 0.5}
    vision = {"depth": 1, "num_heads": 2, "hidden_size": 32, "out_hidden_size": 32, "intermediate_size": 48}
    return processor, (config_class or getattr(tf, f"{prefix}Config"))(
        text_config=text_config(processor, rope_parameters=rope, **text),
        vision_config=vision | {"image_size": 56},
        **{key: processor.tokenizer.convert_tokens_to_ids(token) for key, token in tokens.items()},
    )


def glm4v_moe():
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return glm4v(config_class=tf.Glm4vMoeConfig, head_dim=16, **experts)


def glm46v():
    return glm4v("Glm46V")


def qwen2_5_omni():
    """The thinker alone."""
    named = {f"{kind}_token": f"<|{kind.upper()}|>" for kind in ("image", "audio", "video")}
    named |= {f"{kind}_{end}_token": f"<|{kind}_{end}|>" for kind in ("vision", "audio") for end in ("bos", "eos")}
    marks = {kind: f"<|vision_bos|><|{kind.upper()}|><|vision_eos|>" for kind in ("image", "video")}
    processor = tf.Qwen2_5OmniProcessor(
        image_processor=tf.Qwen2VLImageProcessor(max_pixels=28 * 28 * 160),
        video_processor=qwen2_video(),
        feature_extractor=tf.WhisperFeatureExtractor(feature_size=16, chunk_length=4),
        tokenizer=vocabulary(**named),
        chat_template=template(marks | {"audio": "<|audio_bos|><|AUDIO|><|audio_eos|>"}, **CHATML),
    )
    ids = dict(zip(named, processor.tokenizer.convert_tokens_to_ids(list(named.values())), strict=True))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "num_heads": 2, "hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 32}
    return processor, tf.Qwen2_5OmniThinkerConfig(
        text_config=text_config(processor, rope_parameters=rope),
        vision_config=vision | {"fullatt_block_indexes": [0]},
        audio_config=WHISPER | {"output_dim": 32},
        initializer_range=0.2,
        vision_start_token_id=ids["vision_bos_token"],
        audio_start_token_id=ids["audio_bos_token"],
        **{f"{kind}_token_index": ids[f"{kind}_token"] for kind in ("image", "audio", "video")},
    )


def mllama():
    tokens = ("<|start_header_id|>", "<|end_header_id|>", "<|image|>", "<|python_tag|>")
    opening = "<|start_header_id|>ROLE<|end_header_id|>\n\n"
    processor = tf.MllamaProcessor(
        image_processor=tf.MllamaImageProcessor(size={"height": 56, "width": 56}),
        tokenizer=vocabulary(*tokens, bos="<|begin_of_text|>", eos="<|eot_id|>"),
        chat_template=template({"image": "<|image|>"}, opening, "<|eot_id|>", "<|begin_of_text|>"),
    )
    vision = {"attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 64}
    return processor, tf.MllamaConfig(
        text_config=text_config(processor, cross_attention_layers=[1]),
        vision_config=VISION | vision,
        image_token_index=processor.image_token_id,
    )


def qwen2_audio():
    processor = tf.Qwen2AudioProcessor(
        feature_extractor=tf.WhisperFeatureExtractor(feature_size=16, chunk_length=4),
        tokenizer=vocabulary("<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"),
        chat_template=template({"audio": "<|audio_bos|><|AUDIO|><|audio_eos|>\n"}, **CHATML),
    )
    return processor, tf.Qwen2AudioConfig(
        text_config=text_config(processor, "qwen2"), audio_config=WHISPER, audio_token_index=processor.audio_token_id
    )


FAMILIES = {
    build.__name__: build
    for build in (
        *(idefics3, smolvlm, qwen2_vl, qwen2_5_vl, qwen3_vl, qwen3_vl_moe),
        *(qwen3_5, qwen3_5_moe, qwen4, qwen4_moe, lfm2_vl, lfm2_vl_large),
        *(gemma4, gemma4_causal, gemma4_unified, mistral3, glm4v, glm4v_moe, glm46v, qwen2_5_omni),
        *(llava, llava_next, llava_next_video, llava_onevision, internvl, gemma3, mllama, qwen2_audio),
    )
}


def build_processor(name, folder):
    """Save a family's processor and its tiny model's config in FOLDER/NAME, unless they are there."""
    path = Path(folder) / name
    if not (path / "config.json").exists():
        for part in FAMILIES[name]():
            part.save_pretrained(path)
    return path


def save_text_model(folder, config=None):
    """Save a small tokenizer, and a config if one is given, as a text-only model's folder."""
    tokenizer = vocabulary()
    tokenizer.chat_template = template({}, **CHATML)
    for part in filter(None, (tokenizer, config)):
        part.save_pretrained(folder)
    return str(folder)


def tiny_model(path, attention=None):
    """A seeded random model for a folder that `build_processor` wrote. By default, it is on SDPA where it can be."""
    import torch

    torch.manual_seed(0)
    config = tf.AutoConfig.from_pretrained(path)
    auto = tf.AutoModelForSeq2SeqLM if config.model_type == "qwen2_audio" else tf.AutoModelForImageTextToText
    model = auto.from_config(config, attn_implementation=attention).eval()
    for parameter in model.parameters():
        if not parameter.any():  # Gates and projections that start at zero would hide the media.
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def shared_processor(name, tmp_path_factory):
    """The folder of a family that is built once for the whole test run. Do not change it."""
    return str(build_processor(name, tmp_path_factory.getbasetemp() / "families"))
