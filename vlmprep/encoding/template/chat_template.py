"""A run's chat template: where it comes from, and its renderer for each set of variables that rows bring."""

import json
import re
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from vlmprep.config.model import CHAT_VARIABLES, NO_TEMPLATE, ModelSettings
from vlmprep.encoding.control import ControlTokens
from vlmprep.encoding.draft import Drafter
from vlmprep.encoding.template.dialect import PLAIN_CHAT, Dialect, learn_dialect
from vlmprep.encoding.template.joined import JoinedRenderer
from vlmprep.encoding.template.renderer import Renderer
from vlmprep.encoding.template.stops import stop_token
from vlmprep.encoding.template.tracing import Tracer
from vlmprep.errors import RowError, UsageError
from vlmprep.model.processor import Model
from vlmprep.notes import Note
from vlmprep.records import Chat, Reason
from vlmprep.tool_text import parse_json

_MOST_RENDERERS = 256
_DATED = "The chat template can write today's date, so another day may give other tokens."
_NOT_SAVED = (
    "The processor that --add-token saves keeps the model's own chat template and end token. Serve the trained model "
    "with your --chat-template and --stop-token."
)
_ROW_ARGS = Note("row_template_args", "rows gave the chat template variables of their own")


class ChatTemplate:
    """The template that the settings choose for a model, with the control tokens and the media marks that it writes."""

    def __init__(self, settings: ModelSettings, model: Model) -> None:
        self._model = model
        self.joins = settings.chat_template == NO_TEMPLATE  # The model's template then only shows how media are marked.
        source = read_template(settings.template_file) if settings.template_file else model.chat_template or ""
        self._words = set() if self.joins else set(re.findall(r"\w+", source))
        self.warnings = [_DATED] * ("strftime_now" in self._words) + [
            f"The chat template has no variable {name}, so --template-arg {name} has no effect."
            for name in settings.template_arg
            if name not in self._words
        ]
        self.warnings += [_NOT_SAVED] * bool(settings.add_token and (settings.chat_template or settings.stop_token))
        self._dialect = self._learn(source, self._read_by_template(settings.template_arg))
        plain_chat = self._dialect.render(PLAIN_CHAT) if self._dialect else ""
        # A token that is to be added may be a special one already. It is meant all the same, unless it frames a turn.
        added = model.tokenizer.get_added_vocab()
        meant = [token for token in settings.add_token if token in added and token not in plain_chat]
        self.control = ControlTokens(model, source, plain_chat, {*settings.allow_token, *meant})
        self.drafter = Drafter(model, self._dialect, self.control.tokens)
        self._stop = stop_token(settings.stop_token, model)
        self._tracer = cache(partial(Tracer, source))  # It is slow to compile, so all renderers share one.
        self._for_row = lru_cache(_MOST_RENDERERS)(self._learn_for_row)
        self.usual: Renderer | JoinedRenderer | None = None  # For chats with no variables of their own.
        if self.joins:
            self.usual = JoinedRenderer(self.control, self.drafter.marks, self._stop or _end_token(model))
        elif self._dialect:
            self.usual = Renderer(self._dialect, self.control, self._tracer, self._stop)

    @property
    def exists(self) -> bool:
        """Whether chats can be rendered at all. Plain text needs no template."""
        return self.usual is not None

    def renderer(self, chat: Chat, notes: set[Note]) -> Renderer | JoinedRenderer:
        """Return the renderer for a chat, whose own variables win over those of `--template-arg`."""
        if self.usual is None:
            raise UsageError(
                f"{self._model.info.name} has no chat template. Name its instruct version, give --chat-template FILE, "
                f"or join prompts and answers as they are with --chat-template {NO_TEMPLATE}."
            )
        if not chat.template_args:
            return self.usual
        own, remarks = self._for_row(chat.template_args)
        notes.update(remarks)
        return own or self.usual

    def _learn(self, source: str, variables: dict[str, Any]) -> Dialect | None:
        if not source or (self.joins and not self._model.kinds):
            return None
        return learn_dialect(source, self._model.tokenizer.special_tokens_map | variables, bool(self._model.kinds))

    def _read_by_template(self, variables: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in variables.items() if name in self._words}

    def _learn_for_row(self, text: str) -> tuple[Renderer | None, list[Note]]:
        """Return the renderer for a row's variables, or None if the template reads none of them, and the notes."""
        given = parse_json(text, "The chat template's variables")
        if not isinstance(given, dict):
            raise RowError(Reason.BAD_CONVERSATION, "The chat template's variables are not a JSON object.")
        if taken := given.keys() & {*CHAT_VARIABLES, *self._model.tokenizer.special_tokens_map}:
            cause = f"A row cannot set the chat template's {min(taken)}. Take it out of chat_template_kwargs."
            raise RowError(Reason.BAD_CONVERSATION, cause)
        variables = self._read_by_template(given)
        notes = [
            Note("template_arg_unused", f"rows set {name!r}, a variable that the chat template does not have")
            for name in given.keys() - variables.keys()
        ]
        if not (variables and self._dialect):
            return None, notes
        # A row's variables are data like its turns, so they cannot forge a control token either.
        variables = json.loads(self.control.escape_json(json.dumps(variables)))
        dialect = replace(self._dialect, variables=self._dialect.variables | variables)
        try:
            dialect.render(PLAIN_CHAT)  # This gives a refusal in the template's own words.
            return Renderer(dialect, self.control, self._tracer, self._stop), [*notes, _ROW_ARGS]
        except UsageError as error:
            raise RowError(Reason.UNSUPPORTED_CONTENT, f"With this row's variables: {error}") from None


def _end_token(model: Model) -> str:
    if not model.tokenizer.eos_token:
        raise UsageError(f"The tokenizer of {model.info.name} has no eos_token. Name one with --stop-token TOKEN.")
    return str(model.tokenizer.eos_token)


def read_template(path: str) -> str:
    """Return the text of the file that `--chat-template` names."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read --chat-template {path}: {error}. Give a Jinja file in UTF-8.") from None
    if not text.strip():
        raise UsageError(f"--chat-template {path} is empty.")
    return text
