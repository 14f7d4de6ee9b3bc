"""What `vlmprep prepare` costs on mathv for each model family: python -m scripts.bench.families [DATA]

A family with no published files in DATA/models gets its real processor classes at their usual sizes, with Qwen3-VL's
vocabulary and a plain template.
"""

import json
import sys
from pathlib import Path
from typing import Any

from scripts.bench.process import VLMPREP, WORK, measure, megabytes, table

PUBLISHED = {
    "Qwen3-VL": "qwen3_vl",
    "Qwen3.5": "qwen3_5",
    "Qwen2.5-Omni": "qwen2_5_omni",
    "Gemma 4": "gemma4",
    "GLM-4.1V": "glm4v",
}
BUILT = {"InternVL": "internvl", "Mistral 3": "mistral3", "LLaVA-OneVision": "llava_onevision", "LFM2-VL": "lfm2_vl"}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def build(model_type: str, vocabulary: Path, folder: Path) -> None:
    """Save a processor and a default config for one of `BUILT`."""
    import transformers as tf

    def tokenizer(*tokens: str, **named: str) -> Any:
        loaded = tf.AutoTokenizer.from_pretrained(vocabulary, extra_special_tokens=named)
        loaded.add_tokens(list(tokens), special_tokens=True)
        return loaded

    processor: Any
    if model_type == "internvl":
        named = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
        images = tf.GotOcr2ImageProcessor(size={"height": 448, "width": 448})
        processor = tf.InternVLProcessor(images, tokenizer(video_token="<video>", **named), tf.InternVLVideoProcessor())
    elif model_type == "mistral3":
        images = tf.PixtralImageProcessor(size={"longest_edge": 1540}, patch_size=14)
        processor = tf.PixtralProcessor(images, tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]"), 14, 2)
    elif model_type == "llava_onevision":
        images, videos = tf.LlavaOnevisionImageProcessor(), tf.LlavaOnevisionVideoProcessor()
        processor = tf.LlavaOnevisionProcessor(images, tokenizer("<image>", "<video>"), videos, 729, "full")
    else:
        cells = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 11)]
        marks = ["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
        processor = tf.Lfm2VlProcessor(tf.Lfm2VlImageProcessor(), tokenizer(*marks, *cells))
    processor.chat_template = TEMPLATE.replace("IMAGE", processor.image_token)
    processor.save_pretrained(folder)
    tf.AutoConfig.for_model(model_type).save_pretrained(folder)


def main() -> None:
    data = Path(sys.argv[1] if len(sys.argv) > 1 else "../shared/data")
    if not (data / "mathv").is_dir():
        raise SystemExit(f"{data} does not hold the real data; see docs/performance.md")
    folders = {title: data / "models" / name for title, name in PUBLISHED.items()}
    for title, name in BUILT.items():
        folders[title] = WORK / "families" / name
        if not (folders[title] / "config.json").exists():
            build(name, folders["Qwen3-VL"], folders[title])
    out, rows, times = WORK / "families" / "out", [], []
    for title, folder in folders.items():
        options = ["-m", folder, "--max-length", 32768, "--workers", 1]
        cost = measure(*VLMPREP, "prepare", data / "mathv/problems.jsonl", "-o", out, *options, out=out)
        written = json.loads((out / "manifest.json").read_text())["counts"]["written"]
        times.append(cost.cpu)
        rows.append([title, f"{written:,}", f"{cost.cpu:.1f} s", f"{cost.cpu / times[0]:.2f}", megabytes(cost.peak)])
    print(table("family|rows|CPU|ratio to Qwen3-VL|largest process", rows))


if __name__ == "__main__":
    main()
