"""`verl-sft`: whole conversations for verl's `MultiTurnSFTDataset`."""

from typing import Any, ClassVar

from vlmprep.records import Chat
from vlmprep.targets.limits import only_conversations, trained_on_every_answer, unsupported
from vlmprep.targets.verl import TURNS, VerlTarget, as_turns, check_chat


class VerlSftTarget(VerlTarget):
    columns: ClassVar = {"messages": TURNS}

    def check(self, record: Chat) -> None:
        only_conversations(record, "verl-sft")
        trained_on_every_answer(record.messages, "verl")
        if record.audios:
            raise unsupported("verl's SFT loader reads no audio; `vlmprep prepare` does")
        if any(part.type != "text" for turn in record.messages if turn.role == "assistant" for part in turn.content):
            raise unsupported("an answer holds media, whose tokens verl would train on; `vlmprep prepare` masks them")
        # Once any row has media, verl looks for marks in every row.
        check_chat(record, as_turns(record.messages, record.tools), ("image", "video"))

    def cells(self, chat: Chat, split: str, index: int) -> dict[str, Any]:
        return {"messages": as_turns(chat.messages, chat.tools)}
