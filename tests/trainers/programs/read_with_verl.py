"""Runs in verl's environment: builds the datasets that a recipe's command line would, and describes their items."""

import json
import shlex
from pathlib import Path

import verl
from hydra import compose, initialize_config_dir
from transformers import AutoProcessor, AutoTokenizer
from verl.utils.dataset.multiturn_sft_dataset import MultiTurnSFTDataset
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.utils.reward_score import default_compute_score

CONFIGS = {"verl.trainer.main_ppo": "ppo_trainer", "verl.trainer.sft_trainer": "sft_trainer_engine"}
STRICT = {
    "ppo_trainer": [
        "data.filter_overlong_prompts=true",
        "data.filter_overlong_prompts_workers=null",
        "data.max_prompt_length=99999",
    ],
    "sft_trainer_engine": ["data.max_length=99999", "data.ignore_input_ids_mismatch=false"],
}


def rl_items(files, config, tokenizer, processor):
    for item in RLHFDataset(files, tokenizer, config, processor):
        prompt, truth = item["raw_prompt"], item.get("answer") or item["reward_model"]["ground_truth"]
        parts = [part for turn in prompt if isinstance(turn["content"], list) for part in turn["content"]]
        images, videos, _ = RLHFDataset._process_multi_modal_info(prompt, 14, config)
        yield {
            "text": (processor or tokenizer).apply_chat_template(prompt, tokenize=False),
            "sizes": [getattr(part["image"], "size", None) for part in parts if part["type"] == "image"],
            "media": len(images or ()) + len(videos or ()),
            "truth": truth,
            "index": item["index"],
            "score": "reward_model" in item
            and default_compute_score(item["data_source"], f"<think>So.</think>\\boxed{{{truth}}}", truth),
        }


def sft_items(files, config, tokenizer, processor):
    dataset = MultiTurnSFTDataset(files, tokenizer, config, processor)
    for item in map(dataset.__getitem__, range(len(dataset))):
        yield {
            "text": tokenizer.decode(item["input_ids"]),
            "supervised": tokenizer.decode(item["input_ids"][item["loss_mask"].bool()]),
            "media": len(item.get("multi_modal_inputs", {}).get("image_grid_thw", ())),
        }


def whole_items(files, config, tokenizer, processor):
    """Each row as the rollout and the reward manager get it."""
    for item in RLHFDataset(files, tokenizer, config, processor):
        prompt = item.pop("raw_prompt")
        del item["prompt"], item["dummy_tensor"]
        item["text"] = (processor or tokenizer).apply_chat_template(prompt, tokenize=False)
        yield item


def read(command, model, vision, whole=False, more=(), responses=None):
    words = shlex.split(command.replace("\\\n", " "), comments=True)
    module, *overrides = words[words.index("-m") + 1 :]
    name = CONFIGS[module]
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        config = compose(name, [*overrides, *STRICT[name], *more]).data
    items = whole_items if whole else rl_items if name == "ppo_trainer" else sft_items
    loaded = AutoTokenizer.from_pretrained(model), AutoProcessor.from_pretrained(model) if vision else None
    given = [key for key in ("train_files", "val_files") if f"data.{key}=" in command]
    found = {key: list(items(config[key], config, *loaded)) for key in given}
    for item, tried in zip(found["train_files"], responses, strict=True) if responses else ():
        truth = item["reward_model"]["ground_truth"]
        item["scores"] = [default_compute_score(item["data_source"], response, truth) for response in tried]
    return found


request = json.loads(Path("request.json").read_text())
Path("answer.json").write_text(json.dumps([read(**each) for each in request]))
