"""The step that holds a chat's prompt to `--max-prompt-length`."""

from dataclasses import dataclass

from vlmprep.config.model import ModelSettings
from vlmprep.errors import RowError
from vlmprep.records import Reason
from vlmprep.run.steps import Context, Row, Step
from vlmprep.run.steps.encode import load_encoder


@dataclass(frozen=True)
class LimitPrompt(Step):
    """Counts the tokens of the prompt that the target will write, and keeps none of them."""

    settings: ModelSettings
    limit: int

    def apply(self, row: Row, context: Context) -> None:
        prompt = context.target.prompt(row.chat)
        if not prompt.messages:
            return
        length = load_encoder(self.settings, context.run_id, context.model).prompt_length(prompt, context.fast_paths)
        if length > self.limit:
            raise RowError(Reason.TOO_LONG, f"the prompt has {length:,} tokens, over --max-prompt-length {self.limit}")
