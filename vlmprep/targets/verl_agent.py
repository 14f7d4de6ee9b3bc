"""`verl-agent`, for `prepare-geometry3k`: rows that tell verl-agent only the modality and the size of a batch."""

from typing import Any, ClassVar

import pyarrow as pa

from vlmprep.records import Chat
from vlmprep.targets.turns import Turn, marked_text
from vlmprep.targets.verl import TURNS, VerlTarget
from vlmprep.targets.verl_rl import POSITION, ExtraInfo


class VerlAgentTarget(VerlTarget):
    columns: ClassVar = {
        "data_source": pa.string(),
        "prompt": TURNS,
        "ability": pa.string(),
        "extra_info": pa.struct(POSITION),
        "answer": pa.string(),
    }

    def cells(self, chat: Chat, split: str, index: int) -> dict[str, Any]:
        return {
            "data_source": self.settings.mode,
            "prompt": [Turn("user", "<image>" * len(chat.images))],
            "ability": "agent",
            "extra_info": ExtraInfo(split, index),
            "answer": marked_text(chat.messages[-1]),
        }
