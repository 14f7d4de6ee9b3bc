"""What verl's targets share, and those for SFT and verl-agent.

verl's loaders read turns whose content is a string with marks, and a column for each media kind.

Tools and reasoning are written into that string. As Arrow structs, every call and definition would gain the other
rows' keys as nulls, and verl would hand those to the chat template.
"""

import base64
import json
import shlex
from typing import Any, cast

import pyarrow as pa
from msgspec.structs import replace

from vlmprep.dataset import schema
from vlmprep.dataset.manifest import Manifest, target_of
from vlmprep.dataset.rows import column
from vlmprep.records import MEDIA_KINDS, Chat, Media, MediaKind, Message, marked_parts
from vlmprep.storage import is_url, is_web, join
from vlmprep.targets.base import Contents, RowGroup, Shard, Target, check_local_file, unsupported
from vlmprep.targets.native import training_split
from vlmprep.targets.turns import Turn, check_answers, check_results_follow_calls, marked_text, with_reasoning
from vlmprep.tool_text import spell_out_tools

_NOT_CONVERSATIONS = {
    "text": "a plain-text row has no turns",
    "preference": "the row is a preference pair",
    "kto": "the row has a KTO label",
}
TURNS = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))

_LINKS = {
    "image": pa.list_(pa.struct([("image", pa.string())])),
    "audio": pa.list_(pa.string()),
    "video": pa.list_(pa.struct([("video", pa.string())])),
}
POSITION = [("split", pa.string()), ("index", pa.int64())]
_PROGRAMS = {
    "verl-agent": "python -m verl.trainer.main_ppo",
    "verl-rl": "python -m verl.trainer.main_ppo",
    "verl-sft": "torchrun --standalone -m verl.trainer.sft_trainer",
}


class VerlTarget(Target[Chat]):
    """Writes the columns of `types`, then a column for each kind of media in use, then the rows' names."""

    holds_template_args = False
    own_columns = frozenset({"messages", "images", "audios", "videos", "tools", "id", "source"})

    def types(self, contents: Contents) -> dict[str, pa.DataType]:
        raise NotImplementedError

    def cells(self, chat: Chat, split: str, index: int) -> dict[str, Any]:
        """Return a value for each of the columns of `types`."""
        raise NotImplementedError

    def schema(self, contents: Contents) -> pa.Schema:
        """With no media there is no media column: verl would ask for a processor."""
        types = _LINKS if self.options.link_media else _LINKS | {"image": schema.MEDIA}
        media = {f"{kind}s": types[kind] for kind in MEDIA_KINDS if kind in contents.media}
        names = {"id": pa.string(), "source": pa.string()} if self.options.row_ids else {}
        own = self.types(contents)
        return schema.schema(**own, **media, **{name: type for name, type in names.items() if name not in own})

    def rows(self, group: RowGroup[Chat], shard: Shard) -> list[dict[str, Any]]:
        """Return each row's cells. A row's own `id` or `source` wins, and ours fill the gaps in a column of text."""
        own = {field.name for field in shard.contents.rl.fields() if field.type != pa.string()}
        return [
            {name: getattr(chat, name) for name in ("id", "source") if name not in own}
            | self.cells(chat, shard.split, index)
            | self._media(chat)
            for index, chat in enumerate(group.records, group.first_row)
        ]

    def table(self, group: RowGroup[Chat], shard: Shard) -> pa.Table:
        rows = self.rows(group, shard)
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
            advice = "# If verl has no scorer for the rows' data_source, give --data-source or a reward function."
            return f"{advice}\n{command}"
        return command


class VerlSftTarget(VerlTarget):
    """Writes whole conversations for verl's `MultiTurnSFTDataset`."""

    def types(self, contents: Contents) -> dict[str, pa.DataType]:
        return {"messages": TURNS}

    def prompt(self, chat: Chat) -> Chat:
        self.check(chat)
        prompt = super().prompt(chat)
        return as_written(prompt, as_turns(prompt.messages, chat.tools) if prompt.messages else [])

    def check(self, record: Chat) -> None:
        check_is_conversation(record, "verl-sft")
        check_answers(record.messages, "verl")
        if record.audios:
            raise unsupported("verl's SFT loader reads no audio; `vlmprep prepare` does")
        if any(part.type != "text" for turn in record.messages if turn.role == "assistant" for part in turn.content):
            raise unsupported("an answer holds media, whose tokens verl would train on; `vlmprep prepare` masks them")
        # Once any row has media, verl looks for marks in every row.
        check_chat(record, as_turns(record.messages, record.tools), ("image", "video"))

    def cells(self, chat: Chat, split: str, index: int) -> dict[str, Any]:
        return {"messages": as_turns(chat.messages, chat.tools)}


class VerlAgentTarget(VerlTarget):
    """Writes Geometry3K rows that tell verl-agent only the modality, as `data_source`, and the size of a batch."""

    def types(self, contents: Contents) -> dict[str, pa.DataType]:
        return {
            "data_source": pa.string(),
            "prompt": TURNS,
            "ability": pa.string(),
            "extra_info": pa.struct(POSITION),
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


def check_is_conversation(chat: Chat, target: str) -> None:
    if cause := _NOT_CONVERSATIONS.get(chat.kind):
        raise unsupported(f"{cause}, which --target {target} cannot express; --target trl can")


def as_turns(messages: list[Message], tools: str | None) -> list[Turn]:
    return [Turn(message.role, with_reasoning(message)) for message in spell_out_tools(messages, tools)[0]]


def as_written(chat: Chat, turns: list[Turn]) -> Chat:
    """Return the chat that verl makes of these turns and the chat's media."""
    kinds = [kind for kind, items in chat.media.items() if items]
    messages = [Message(cast(Any, turn.role), marked_parts(turn.content, kinds)) for turn in turns]
    return replace(chat, messages=messages, tools=None)


def check_chat(chat: Chat, turns: list[Turn], marks: tuple[MediaKind, ...]) -> None:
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
    check_results_follow_calls(chat.messages, "verl")


def _image_url(item: Media) -> str | None:
    """An image that had to be corrected, or never was a file, has nothing to link to."""
    return item.path if item.data is None else f"data:image/*;base64,{base64.b64encode(item.data).decode()}"
