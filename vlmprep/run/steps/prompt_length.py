"""The step that holds a chat's prompt to `--max-prompt-length`."""

from collections.abc import Iterator
from dataclasses import dataclass

from vlmprep.errors import RowError
from vlmprep.records import Reason
from vlmprep.run.steps import Context, Row
from vlmprep.run.steps.encode import Encode, load_encoder


@dataclass(frozen=True)
class LimitPrompt(Encode):
    """Counts the tokens of the prompt that the target will write, and keeps none of them.

    It is an `Encode`, so that the fast paths are checked on the chats that reach it. `fit` holds the limit.
    """

    def run(self, batch: list[Row], context: Context) -> Iterator[RowError | None]:
        for row in batch:
            try:
                self.apply(row, context)
            except RowError as error:
                yield error
            else:
                yield None

    def apply(self, row: Row, context: Context) -> None:
        prompt, limit = context.target.prompt(row.chat), self.fit.max_length
        if not (prompt.messages and limit):
            return
        length = load_encoder(self.settings, context.run_id).prompt_length(prompt, context.fast_paths)
        if length > limit:
            raise RowError(Reason.TOO_LONG, f"the prompt has {length:,} tokens, over --max-prompt-length {limit}")
