"""The targets for verl. Its loaders read turns whose content is a string with marks, and a column for each media kind.

Tools and reasoning are written into that string. As Arrow structs, every call and definition would gain the other
rows' keys as nulls, and verl would hand those to the chat template.
"""

import base64
import json
import shlex
from typing import Any, ClassVar

import pyarrow as pa
from msgspec.structs import replace

from vlmprep.dataset import schema
from vlmprep.dataset.manifest import Manifest, target_of
from vlmprep.dataset.rows import column
from vlmprep.errors import RowError
from vlmprep.records import MEDIA_KINDS, Chat, Media, MediaKind, Message, Part, Reason
from vlmprep.storage import is_url, is_web, join
from vlmprep.targets.base import Contents, RowGroup, Shard, Target, check_local_file, unsupported
from vlmprep.targets.native import training_split
from vlmprep.targets.turns import Turn, check_answers, marked_text
from vlmprep.tool_text import spell_out_tools

_NOT_CONVERSATIONS = {
    "text": "a plain-text row has no turns",
    "preference": "the row is a preference pair",
    "kto": "the row has a KTO label",
}
_TURNS = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))

_LINKS = {
    "image": pa.list_(pa.struct([("image", pa.string())])),
    "audio": pa.list_(pa.string()),
    "video": pa.list_(pa.struct([("video", pa.string())])),
}
_POSITION = [("split", pa.string()), ("index", pa.int64())]
_PROGRAMS = {
    "verl-agent": "python -m verl.trainer.main_ppo",
    "verl-rl": "python -m verl.trainer.main_ppo",
    "verl-sft": "torchrun --standalone -m verl.trainer.sft_trainer",
}


class _VerlTarget(Target[Chat]):
    """Writes `columns`, then a column for each kind of media in use, then the rows' names."""

    columns: ClassVar[dict[str, pa.DataType]]

    def cells(self, chat: Chat, split: str, index: int) -> dict[str, Any]:
        """Return a value for each of `columns`."""
        raise NotImplementedError

    def schema(self, contents: Contents) -> pa.Schema:
        """With no media there is no media column: verl would ask for a processor."""
        types = _LINKS if self.options.link_media else _LINKS | {"image": schema.MEDIA}
        media = {f"{kind}s": types[kind] for kind in MEDIA_KINDS if kind in contents.media}
        names = {"id": pa.string(), "source": pa.string()} if self.options.row_ids else {}
        return schema.schema(**self.columns, **media, **names)

    def table(self, group: RowGroup[Chat], shard: Shard) -> pa.Table:
        rows = [
            self.cells(chat, shard.split, index) | self._media(chat) | {"id": chat.id, "source": chat.source}
            for index, chat in enumerate(group.records, group.first_row)
        ]
        fields = self.schema(shard.contents)
        return pa.Table.from_arrays([column([row[f.name] for row in rows], f.type) for f in fields], schema=fields)

    def _media(self, chat: Chat) -> dict[str, Any]:
        linked = self.options.link_media
        return {
            "images": [{"image": _image_url(item)} for item in chat.images] if linked else chat.images,
            "audios": [item.path for item in chat.audios],
            "videos": [{"video": item.path} for item in chat.videos],
        }

    @staticmethod
    def loading_lines(manifest: Manifest, place: str) -> str:
        target, splits = target_of(manifest), manifest["splits"]

        def files(split: str | None) -> list[str]:
            paths = [file["path"] for file in splits[split]["files"]] if split else []
            if len(paths) > 2 and not is_url(place):
                # The RL loader takes a glob but no folder; the SFT one, the reverse.
                paths = [f"{split}/*.parquet" if target == "verl-rl" else str(split)]
            return [join(place, path) for path in paths]

        train = training_split(manifest)
        held_out = next((name for name in ("validation", "test") if name in splits), None)
        # The RL trainer does not start without validation files.
        command = verl_command(target, files(train), files(held_out or (train if target == "verl-rl" else None)))
        if target == "verl-rl" and not manifest["settings"].get("data_source"):
            advice = "# verl picks its scorer by name: convert with --data-source, or give it a reward function."
            return f"{advice}\n{command}"
        return command


class VerlRlTarget(_VerlTarget):
    """Writes prompts for verl's `RLHFDataset`, each with the answer that its scorer compares against."""

    columns: ClassVar = {
        "data_source": pa.string(),
        "prompt": _TURNS,
        "ability": pa.string(),
        "reward_model": pa.struct([("style", pa.string()), ("ground_truth", pa.string())]),
        "extra_info": pa.struct([*_POSITION, ("answer", pa.string()), ("question", pa.string())]),
    }

    def check(self, record: Chat) -> None:
        _check_is_conversation(record, "verl-rl")
        *prompt, answer = record.messages
        if answer.tool_calls or (answer.role == "assistant" and any(part.type != "text" for part in answer.content)):
            raise unsupported("the last answer holds a tool call or media, but a ground truth is text; try verl-sft")
        if answer.role != "assistant" or not answer.weight or not marked_text(answer).strip():
            raise RowError(Reason.NO_LABELS, "the chat does not end with an answer, so there is no ground truth")
        if not any(message.role == "user" for message in prompt):
            raise RowError(Reason.BAD_CONVERSATION, "no user turn comes before the answer, so there is no prompt")
        # verl looks for marks only in rows that have media.
        _check_chat(record, self._prompt(record), MEDIA_KINDS if any(record.media.values()) else ())

    def cells(self, chat: Chat, split: str, index: int) -> dict[str, Any]:
        question = next(message for message in reversed(chat.messages) if message.role == "user")
        answer = chat.messages[-1]
        data_source = self.options.data_source or chat.source
        return {
            "data_source": data_source,
            "prompt": self._prompt(chat),
            "ability": self.options.ability or "general",
            "reward_model": {"style": "rule", "ground_truth": _ground_truth(marked_text(answer), data_source)},
            "extra_info": {
                "split": split,
                "index": index,
                "answer": _content_of(answer),  # With its reasoning, which the ground truth leaves out.
                "question": _content_of(question),  # Without the instruction.
            },
        }

    def _prompt(self, chat: Chat) -> list[Turn]:
        messages = chat.messages[:-1]
        if instruction := self.options.instruction:
            last = max(position for position, message in enumerate(messages) if message.role == "user")
            suffix = instruction if instruction[0].isspace() else f" {instruction}"
            messages[last] = replace(messages[last], content=[*messages[last].content, Part("text", suffix)])
        return _as_turns(messages, chat.tools)


class VerlSftTarget(_VerlTarget):
    """Writes whole conversations for verl's `MultiTurnSFTDataset`."""

    columns: ClassVar = {"messages": _TURNS}

    def check(self, record: Chat) -> None:
        _check_is_conversation(record, "verl-sft")
        check_answers(record.messages, "verl")
        if record.audios:
            raise unsupported("verl's SFT loader reads no audio; `vlmprep prepare` does")
        if any(part.type != "text" for turn in record.messages if turn.role == "assistant" for part in turn.content):
            raise unsupported("an answer holds media, whose tokens verl would train on; `vlmprep prepare` masks them")
        # Once any row has media, verl looks for marks in every row.
        _check_chat(record, _as_turns(record.messages, record.tools), ("image", "video"))

    def cells(self, chat: Chat, split: str, index: int) -> dict[str, Any]:
        return {"messages": _as_turns(chat.messages, chat.tools)}


class VerlAgentTarget(_VerlTarget):
    """Writes Geometry3K rows that tell verl-agent only the modality, as `data_source`, and the size of a batch."""

    columns: ClassVar = {
        "data_source": pa.string(),
        "prompt": _TURNS,
        "ability": pa.string(),
        "extra_info": pa.struct(_POSITION),
        "answer": pa.string(),
    }

    def cells(self, chat: Chat, split: str, index: int) -> dict[str, Any]:
        return {
            "data_source": self.options.data_source,
            "prompt": [Turn("user", "<image>" * len(chat.images))],
            "ability": "agent",
            "extra_info": {"split": split, "index": index},
            "answer": marked_text(chat.messages[-1]),
        }


def verl_command(target: str, train: list[str], validation: list[str]) -> str:
    overrides = [
        f"data.{name}_files={shlex.quote(json.dumps(files, ensure_ascii=False, separators=(',', ':')))}"
        for name, files in (("train", train), ("val", validation))
        if files
    ]
    return " \\\n    ".join([_PROGRAMS[target], *overrides]) + "  # and your model's settings"


def _ground_truth(answer: str, data_source: str) -> str:
    """verl's GSM8K scorer compares bare numbers, so a worked solution would never earn a reward."""
    if data_source == "openai/gsm8k" and "####" in answer:
        return answer.rpartition("####")[2].strip().replace(",", "")
    return answer


def _check_is_conversation(chat: Chat, target: str) -> None:
    if cause := _NOT_CONVERSATIONS.get(chat.kind):
        raise unsupported(f"{cause}, which --target {target} cannot express; --target trl can")


def _as_turns(messages: list[Message], tools: str | None) -> list[Turn]:
    return [Turn(message.role, _content_of(message)) for message in spell_out_tools(messages, tools)[0]]


def _content_of(message: Message) -> str:
    text = marked_text(message)
    return f"<think>\n{message.reasoning_content}\n</think>\n\n{text}" if message.reasoning_content else text


def _check_chat(chat: Chat, turns: list[Turn], marks: tuple[MediaKind, ...]) -> None:
    """Reject what verl would misread. It will get `turns`, and look in them for the marks of the kinds in `marks`."""
    for kind in marks:
        if sum(turn.content.count(f"<{kind}>") for turn in turns) != len(chat.media[kind]):
            raise unsupported(f"the text holds a literal <{kind}>, which verl would take for a media mark; reword it")
    for kind, items in chat.media.items():
        for item in items:
            if kind != "image" or (item.data is None and not is_web(item.path or "")):
                check_local_file(item, kind, "verl")
    if any(message.name and message.role != "tool" for message in chat.messages):
        raise unsupported("a turn names its speaker, and verl's turns have only a role and content; remove `name`")
    _check_results_follow_calls(chat.messages)


def _check_results_follow_calls(messages: list[Message]) -> None:
    """Text has no call ids, so only their order pairs a result with its call."""
    ids: list[str | None] = []
    position = 0
    for message in messages:
        if message.role != "tool":
            ids, position = [call.id for call in message.tool_calls or ()], 0
            continue
        own = message.tool_call_id
        if own and own in ids and ids[position : position + 1] != [own]:
            raise unsupported("tool results are not in the order of their calls, and verl keeps no call ids; sort them")
        position += 1


def _image_url(item: Media) -> str | None:
    """An image that had to be corrected, or never was a file, has nothing to link to."""
    return item.path if item.data is None else f"data:image/*;base64,{base64.b64encode(item.data).decode()}"
