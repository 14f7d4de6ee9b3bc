"""`verl-rl`: prompts for verl's `RLHFDataset`, each with the answer that its scorer compares against."""

from typing import Any, ClassVar

import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace

from vlmprep.errors import RowError
from vlmprep.records import MEDIA_KINDS, Chat, Part, Reason
from vlmprep.targets.limits import only_conversations, unsupported
from vlmprep.targets.turns import Turn, marked_text
from vlmprep.targets.verl import TURNS, VerlTarget, as_turns, check_chat, content_of

POSITION = [("split", pa.string()), ("index", pa.int64())]


class _Reward(Struct):
    style: str
    ground_truth: str


class ExtraInfo(Struct):
    split: str
    index: int
    answer: str = ""  # With its reasoning, which the ground truth leaves out.
    question: str = ""  # Without the instruction.


class VerlRlTarget(VerlTarget):
    columns: ClassVar = {
        "data_source": pa.string(),
        "prompt": TURNS,
        "ability": pa.string(),
        "reward_model": pa.struct([("style", pa.string()), ("ground_truth", pa.string())]),
        "extra_info": pa.struct([*POSITION, ("answer", pa.string()), ("question", pa.string())]),
    }

    def check(self, record: Chat) -> None:
        only_conversations(record, "verl-rl")
        *prompt, answer = record.messages
        if answer.tool_calls or (answer.role == "assistant" and any(part.type != "text" for part in answer.content)):
            raise unsupported("the last answer holds a tool call or media, but a ground truth is text; try verl-sft")
        if answer.role != "assistant" or not answer.weight or not marked_text(answer).strip():
            raise RowError(Reason.NO_LABELS, "the chat does not end with an answer, so there is no ground truth")
        if not any(message.role == "user" for message in prompt):
            raise RowError(Reason.BAD_CONVERSATION, "no user turn comes before the answer, so there is no prompt")
        # verl looks for marks only in rows that have media.
        check_chat(record, self._prompt(record), MEDIA_KINDS if any(record.media.values()) else ())

    def cells(self, chat: Chat, split: str, index: int) -> dict[str, Any]:
        question = next(message for message in reversed(chat.messages) if message.role == "user")
        data_source = self.settings.data_source or chat.source
        return {
            "data_source": data_source,
            "prompt": self._prompt(chat),
            "ability": self.settings.ability or "general",
            "reward_model": _Reward("rule", _ground_truth(marked_text(chat.messages[-1]), data_source)),
            "extra_info": ExtraInfo(split, index, content_of(chat.messages[-1]), content_of(question)),
        }

    def _prompt(self, chat: Chat) -> list[Turn]:
        messages = chat.messages[:-1]
        if instruction := self.settings.instruction:
            last = max(position for position, message in enumerate(messages) if message.role == "user")
            suffix = instruction if instruction[0].isspace() else f" {instruction}"
            messages[last] = replace(messages[last], content=[*messages[last].content, Part("text", suffix)])
        return as_turns(messages, chat.tools)


def _ground_truth(answer: str, data_source: str) -> str:
    """verl's GSM8K scorer compares bare numbers, so a worked solution would never earn a reward."""
    if data_source == "openai/gsm8k" and "####" in answer:
        return answer.rpartition("####")[2].strip().replace(",", "")
    return answer
