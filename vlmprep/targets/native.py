"""The default targets, which write vlmprep's own format, and the lines that load it with `datasets`."""

from collections.abc import Iterable

import pyarrow as pa

from vlmprep.dataset import schema
from vlmprep.dataset.manifest import Manifest, named_commit
from vlmprep.dataset.rows import lists, pack_table, record_table, shared_table
from vlmprep.notes import Notes
from vlmprep.records import Chat, Sample
from vlmprep.storage import is_url, join
from vlmprep.targets.base import Contents, RowGroup, Shard, Target, check_one_kind
from vlmprep.targets.turns import has_masked_text

TRAINING_METHODS = {"preference": "DPO", "kto": "KTO"}
_MASKS = "masks"


class ChatTarget(Target[Chat]):
    """Writes the `chat` stage: a row is a `Chat`, field for field."""

    def traits(self, record: Chat) -> Iterable[str]:
        filled = [name for name in schema.OPTIONAL_CHAT_COLUMNS if getattr(record, name)]
        return [_MASKS, *filled] if has_masked_text(record.turns) else filled

    def keeps_boxes(self, chat: Chat, notes: Notes) -> bool:
        return True

    def table(self, group: RowGroup[Chat], shard: Shard) -> pa.Table:
        traits = shard.contents.traits
        return record_table(group.records, schema.chat_columns(_MASKS in traits, traits))

    @staticmethod
    def loading_lines(manifest: Manifest, place: str) -> str:
        return f"from datasets import load_dataset\n\ndataset = {load_call(manifest, place)}"


class TokenizedTarget(Target[Sample]):
    """Writes the `tokenized` stage: one sample a row."""

    def check_contents(self, contents: Contents) -> None:
        check_one_kind(contents.kinds, alike={"chat", "text"})

    def table(self, group: RowGroup[Sample], shard: Shard) -> pa.Table:
        return record_table(group.records, schema.columns_of("tokenized", shard.contents.kinds))

    @staticmethod
    def loading_lines(manifest: Manifest, place: str) -> str:
        model = manifest["model"]
        if TRAINING_METHODS.keys() & manifest["kinds"]:
            return f"""\
from datasets import load_dataset
from torch.utils.data import DataLoader
from vlmprep import Collator

rows = {training_rows(manifest, place)}
batches = DataLoader(rows, batch_size=4, shuffle=True, collate_fn={_collator_call(manifest, place)})\
{_resize_lines(manifest, "# ")}"""
        # TRL's collator marks a pack's samples by their positions alone, which is proven only for some models.
        if (
            has_processor(manifest)
            or "added_tokens" in model
            or "sharing" in manifest
            or (manifest["stage"] == "packed" and model.get("packing_risk"))
        ):
            return _trainer_lines(manifest, place)
        columns = ["input_ids", "labels", "seq_lengths"] if manifest["stage"] == "packed" else ["input_ids", "labels"]
        rows = f"{training_rows(manifest, place)}.select_columns({columns!r})"
        options = f", model_init_kwargs={{'revision': {commit!r}}}" if (commit := named_commit(manifest)) else ""
        lines = trl_lines("SFT", repr(model["name"]), rows, options)
        if manifest["stage"] == "packed" and (release := model.get("packs_need_transformers")):
            check = f"check_min_version({release!r})  # Before it, packed samples see each other."
            return lines.replace("\n\n", f"\nfrom transformers.utils import check_min_version\n\n{check}\n", 1)
        return lines


class PackedTarget(TokenizedTarget):
    """Writes the `packed` stage: several samples a row, end to end, with no padding."""

    def kept_cells(self, values: pa.Array, group: RowGroup[Sample]) -> pa.Array:
        return lists(values, group.counts)

    def table(self, group: RowGroup[Sample], shard: Shard) -> pa.Table:
        table = pack_table(group.records, group.counts)
        return shared_table(table, group.prefixes, group.counts) if group.prefixes else table


def _trainer_lines(manifest: Manifest, place: str) -> str:
    """Return the lines that train with the collator and `Trainer`, on one GPU or on several.

    Started without torchrun on several GPUs, `Trainer` would use DataParallel, which cuts each tensor of a batch on its
    first axis. Towers have weights that no batch uses, such as CLIP's last layer, so DDP must look for those.
    """
    auto = "AutoModelForMultimodalLM" if has_processor(manifest) else "AutoModelForCausalLM"
    if manifest["model"].get("processor") == "Qwen2_5OmniProcessor":  # The whole model only generates speech and text.
        auto = "Qwen2_5OmniThinkerForConditionalGeneration"
    revision = f", revision={commit!r}" if (commit := named_commit(manifest)) else ""
    model = f"{auto}.from_pretrained({manifest['model']['name']!r}{revision})"
    if manifest["stage"] == "packed" and manifest["model"].get("packing_risk"):
        model = f"collator.adapt({model})"
    # Checkpoints must hold the tokenizer that knows the added tokens.
    saved = ", processing_class=collator.processor" if "added_tokens" in manifest["model"] else ""
    return f"""\
from datasets import load_dataset
from transformers import {auto}, Trainer, TrainingArguments
from vlmprep import Collator

rows = {training_rows(manifest, place)}
collator = {_collator_call(manifest, place)}
model = {model}{_resize_lines(manifest)}
arguments = TrainingArguments(
    'checkpoints', per_device_train_batch_size=1, remove_unused_columns=False, ddp_find_unused_parameters=True
)
assert arguments.n_gpu <= 1, 'On several GPUs, launch with: torchrun --nproc-per-node gpu train.py'
Trainer(model, arguments, train_dataset=rows, data_collator=collator{saved}).train()"""


def _resize_lines(manifest: Manifest, prefix: str = "") -> str:
    """Return the lines that make room for added tokens. Many models have spare embeddings, which must not be cut."""
    if not (size := manifest["model"].get("vocab_size")):
        return ""
    return (
        f"\n{prefix}if model.get_input_embeddings().num_embeddings < {size}:  # The dataset has added tokens."
        f"\n{prefix}    model.resize_token_embeddings({size})"
    )


def _collator_call(manifest: Manifest, place: str) -> str:
    """Ask for dummy media where a rank could otherwise skip a tower that the others run. Mllama takes none."""
    statistics = manifest["statistics"]
    has_media = statistics["images"] or statistics["audios"] or statistics["videos"]
    takes_dummies = has_media and manifest["model"].get("processor") != "MllamaProcessor"
    return f"Collator({place!r}{', dummy_media=True' if takes_dummies else ''})"


def trl_lines(method: str, model: str, rows: str, options: str = "") -> str:
    """Return the lines that train with TRL. By default it cuts rows at 1,024 tokens, through images and packs alike."""
    return f"""\
from datasets import load_dataset
from trl import {method}Config, {method}Trainer

rows = {rows}
{method}Trainer({model}, args={method}Config('checkpoints', max_length=None{options}), train_dataset=rows).train()"""


def has_processor(manifest: Manifest) -> bool:
    """Tell whether the model takes more than text."""
    return "Processor" in manifest["model"].get("processor", "")


def training_split(manifest: Manifest) -> str:
    return "train" if "train" in manifest["splits"] else next(iter(manifest["splits"]))


def training_rows(manifest: Manifest, place: str) -> str:
    return f"{load_call(manifest, place)}[{training_split(manifest)!r}]"


def load_call(manifest: Manifest, place: str) -> str:
    if not is_url(place):
        return f"load_dataset({place!r})"
    # `datasets` looks for a card only in local folders and on the Hub.
    files = {split: join(place, f"{split}/*.parquet") for split in manifest["splits"]}
    return f"load_dataset('parquet', data_files={files!r})"
