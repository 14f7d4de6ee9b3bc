"""The step of `--target jsonl` that counts the tool calls whose numbers ms-swift would change."""

import json
from contextlib import suppress
from dataclasses import dataclass

from vlmprep.notes import Note
from vlmprep.run.steps import Context, Row, Step

_CHANGED = Note(
    "swift_changes_number",
    "rows had a number in a tool call that ms-swift's loader changes, as it does 0.3 to 0.30000000000000004",
    "The files are exact. To train with ms-swift, make such numbers strings with --map.",
)


@dataclass(frozen=True)
class NoteChangedNumbers(Step):
    """ms-swift parses a call's arguments and stores them through pandas' fast JSON codec, so no spelling helps."""

    def apply(self, row: Row, context: Context) -> None:
        numbers: list[str] = []
        for message in row.chat.messages:
            for call in message.tool_calls or ():
                with suppress(ValueError, RecursionError):  # ms-swift leaves such arguments as text.
                    json.loads(call.arguments, parse_float=numbers.append)
        if numbers:
            from pandas.io.json import ujson_dumps, ujson_loads  # Slow to import, and few datasets need it.

            if any(ujson_loads(ujson_dumps(number)) != number for number in map(float, numbers)):
                context.notes[_CHANGED] += 1
