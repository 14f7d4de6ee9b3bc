"""`verl-rl`: prompts for verl's `RLHFDataset`, each with what its scorer and its tools are told.

A row that was in verl's layout already keeps all of its own columns. Any other gets those of verl's examples.
"""

from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from vlmprep.dataset.kept import checked_array
from vlmprep.dataset.rows import column
from vlmprep.errors import DataError, RowError, UsageError
from vlmprep.records import MEDIA_KINDS, Chat, Part, Reason
from vlmprep.targets.base import Contents, RowGroup, Shard, unsupported
from vlmprep.targets.turns import Turn, has_masked_text, marked_text, with_reasoning
from vlmprep.targets.verl import POSITION, TURNS, VerlTarget, as_turns, as_written, check_chat, check_is_conversation

# Traits: some row was not in verl's layout; some row has no `extra_info.index` of its own.
_PLAIN, _UNNUMBERED = "plain", "unnumbered"
_REWARD_MANAGERS_KEYS = ("num_turns", "rollout_reward_scores")  # verl writes these into `extra_info` itself.
_KWARGS = ("tools_kwargs", "interaction_kwargs")
_DEFAULT_AGENT = "single_turn_agent"

_Types = dict[str, pa.DataType]


class VerlRlTarget(VerlTarget):
    """Writes prompts, each with the ground truth that verl's scorer compares against."""

    def check_kept(self, names: list[str], warn: Callable[[str], None]) -> None:
        if taken := next((name for name in names if name in _REWARD_MANAGERS_KEYS), None):
            raise UsageError(f"verl overwrites extra_info.{taken}. Rename yours: --keep my_{taken}={taken}")

    def check(self, record: Chat) -> None:
        check_is_conversation(record, "verl-rl")
        *prompt, answer = record.messages
        if answer.tool_calls or (answer.role == "assistant" and any(part.type != "text" for part in answer.content)):
            raise unsupported("the last answer holds a tool call or media, but a ground truth is text; try verl-sft")
        is_empty = not ((record.rl and record.rl.is_whole) or marked_text(answer).strip())
        if answer.role != "assistant" or not answer.weight or is_empty:
            raise RowError(Reason.NO_LABELS, "the chat does not end with an answer, so there is no ground truth")
        if has_masked_text([answer]):
            raise unsupported(
                "part of the last answer is masked, but a ground truth is rewarded whole; remove the mask"
            )
        if not any(message.role == "user" for message in prompt):
            raise RowError(Reason.BAD_CONVERSATION, "no user turn comes before the answer, so there is no prompt")
        # verl looks for marks only in rows that have media. Turns with neither media nor tools need no trial.
        marks = MEDIA_KINDS if record.images or record.audios or record.videos else ()
        can_fail = marks or record.tools or any(message.tool_calls for message in prompt)
        check_chat(record, self._turns(record) if can_fail else [], marks)

    def prompt(self, chat: Chat) -> Chat:
        self.check(chat)
        return as_written(chat, self._turns(chat))

    def traits(self, record: Chat) -> Iterable[str]:
        if not (record.rl and record.rl.is_whole):
            return _PLAIN, _UNNUMBERED
        return (_UNNUMBERED,) if record.rl.columns["extra_info"].get("index") is None else ()

    def check_contents(self, contents: Contents) -> None:
        _extra_info_types(contents)

    def types(self, contents: Contents) -> _Types:
        own = {field.name: field.type for field in contents.rl.fields()}
        reward = _fields(own.pop("reward_model", pa.null()))
        for name in ("ground_truth", "style"):
            if pa.types.is_null(reward.get(name, pa.null())):
                reward[name] = pa.string()
        usual = {
            "data_source": pa.string(),
            "prompt": TURNS,
            "ability": pa.string(),
            "reward_model": pa.struct({"style": pa.string()} | reward),
            "extra_info": pa.struct(_extra_info_types(contents)),
        }
        return usual | {name: type for name, type in own.items() if name not in usual}

    def table(self, group: RowGroup[Chat], shard: Shard) -> pa.Table:
        fields, arrays = self.schema(shard.contents), []
        rows = self.rows(group, shard)
        for field in fields:
            values = [row.get(field.name) for row in rows]
            if field.name == "extra_info":
                children = [_extra_info_array(values, child) for child in field.type]
                arrays.append(pa.StructArray.from_arrays(children, fields=list(field.type)))
            elif field.name == "reward_model":
                arrays.append(checked_array(_with_empty_truths(values, field.type), field))
            elif field.name in shard.contents.rl.serialized:
                arrays.append(checked_array(_with_defaults(values, field), field))
            else:
                arrays.append(column(values, field.type))
        return pa.Table.from_arrays(arrays, schema=fields)

    def with_kept(self, table: pa.Table, group: RowGroup[Chat], shard: Shard) -> pa.Table:
        return table  # They are in `extra_info`, which is all that a reward function is given.

    def cells(self, chat: Chat, split: str, index: int) -> dict[str, Any]:
        if chat.rl and chat.rl.is_whole:
            return self._whole_cells(chat, chat.rl.columns, {"split": split, "index": index})
        question = next(message for message in reversed(chat.messages) if message.role == "user")
        answer = chat.messages[-1]
        truth: Any = marked_text(answer)
        if chat.rl:
            truth = chat.rl.columns["reward_model"]["ground_truth"] if chat.rl.columns else chat.rl.ground_truth
        usual = {
            "split": split,
            "index": index,
            "answer": with_reasoning(answer),  # The ground truth leaves the reasoning out.
            "question": with_reasoning(question),  # Without the instruction.
        }
        return {
            "data_source": self.options.data_source or chat.source,
            "prompt": self._turns(chat),
            "ability": self.options.ability or "general",
            "reward_model": {"style": "rule", "ground_truth": truth},
            "extra_info": (chat.kept or {}, usual),
        }

    def _whole_cells(self, chat: Chat, own: dict[str, Any], position: dict[str, Any]) -> dict[str, Any]:
        info, reward = own["extra_info"], own["reward_model"]
        return own | {
            "data_source": self.options.data_source or str(own.get("data_source") or chat.source),
            "prompt": self._turns(chat),
            "ability": self.options.ability or str(own.get("ability", "general")),
            "reward_model": reward | {"style": reward.get("style") or "rule"},
            "extra_info": (info | (chat.kept or {}), position if info.get("index") is None else {}),
        }

    def _turns(self, chat: Chat) -> list[Turn]:
        messages = chat.messages[:-1]
        if instruction := self.options.instruction:
            last = max(position for position, message in enumerate(messages) if message.role == "user")
            suffix = instruction if instruction[0].isspace() else f" {instruction}"
            messages[last] = replace(messages[last], content=[*messages[last].content, Part("text", suffix)])
        return as_turns(messages, chat.tools)


def _fields(type: pa.DataType) -> _Types:
    return {field.name: field.type for field in type} if pa.types.is_struct(type) else {}


def _extra_info_types(contents: Contents) -> _Types:
    """Return the keys of `extra_info`. The rows' own keys and kept columns take the place of the usual ones."""
    usual: _Types = dict(POSITION) if _UNNUMBERED in contents.traits else {}
    if _PLAIN in contents.traits:
        usual |= {"answer": pa.string(), "question": pa.string()}
    own = next((_fields(field.type) for field in contents.rl.fields() if field.name == "extra_info"), {})
    try:
        both = pa.unify_schemas([pa.schema(own), pa.schema(contents.kept.fields())], promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"a kept column clashes with extra_info ({error}). Rename it: --keep NEW=NAME") from None
    types = usual | {field.name: field.type for field in both if field.name not in usual or field.type != pa.null()}
    types |= {name: _without_null_fields(types[name]) for name in _KWARGS if name in types}
    return {name: type for name, type in types.items() if name not in _KWARGS or type != pa.null()}


def _without_null_fields(type: pa.DataType) -> pa.DataType:
    """Parquet stores a dict that is always empty as null. verl takes an absent key for `{}`, but fails on a null."""
    if not pa.types.is_struct(type):
        return type
    fields = {name: _without_null_fields(child) for name, child in _fields(type).items()}
    filled = {name: child for name, child in fields.items() if child != pa.null()}
    return pa.struct(filled) if filled else pa.null()


def _extra_info_array(cells: list[Any], field: pa.Field) -> pa.Array:
    """Return one key's values. Each cell holds the row's own keys, and the usual ones for where it has none."""
    name, type = field.name, field.type
    defaults = _fitted([usual.get(name) for _, usual in cells], type)
    values = [
        default if own.get(name) is None else own[name] for (own, _), default in zip(cells, defaults, strict=True)
    ]
    return checked_array([_filled(value, type) for value in values] if name in _KWARGS else values, field)


def _fitted(values: list[Any], type: pa.DataType) -> list[Any]:
    """Return our own values for a key whose type other rows may have set, with None for those that do not fit it."""
    if type in (pa.string(), pa.large_string()):
        return [None if value is None else str(value) for value in values]
    takes_numbers = type in (pa.int32(), pa.int64())
    return [value if takes_numbers and isinstance(value, int) else None for value in values]


def _filled(value: Any, type: pa.DataType, depth: int = 3) -> Any:
    """Arrow gives each row the other rows' tools, and verl takes all down to a tool's `create_kwargs` for dicts."""
    if not (depth and pa.types.is_struct(type)):
        return value
    return {field.name: _filled((value or {}).get(field.name), field.type, depth - 1) for field in type}


def _with_empty_truths(rewards: list[Any], type: pa.DataType) -> list[Any]:
    """A row that needs no ground truth gets an empty text, where the others have text."""
    if type.field("ground_truth").type != pa.string():
        return rewards
    return [reward if reward["ground_truth"] else reward | {"ground_truth": ""} for reward in rewards]


def _with_defaults(values: list[Any], field: pa.Field) -> list[Any]:
    """Once the column is there, verl wants a known agent in every row."""
    return [value or _DEFAULT_AGENT for value in values] if field.name == "agent_name" else values
