"""Rendering, and the form in which a template wants its messages, found by trying each form."""

import json
from collections.abc import Iterable
from itertools import product
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vlmprep.errors import RowError, UsageError
from vlmprep.records import Message, Part, Reason, ToolCall
from vlmprep.tool_text import parse_json


def _say(role: Any, text: str, **fields: Any) -> Message:
    return Message(role, [Part("text", text)], **fields)


# Probe chats are made of these. Their texts are words that no template holds.
SYSTEM = _say("system", "Sysq")
ASK = _say("user", "Askq")
ANSWER = _say("assistant", "Ansq")
ASK_AGAIN = _say("user", "Moreq")
LAST_ANSWER = _say("assistant", "Lastq")
CALL = _say("assistant", "", tool_calls=[ToolCall("toolq", '{"keyq": "Valueq"}')])
RESULT = _say("tool", "Resultq", name="toolq")
PLAIN_CHAT = [ASK, ANSWER, ASK_AGAIN, LAST_ANSWER]
_PARAMETERS = {"type": "object", "properties": {"keyq": {"type": "string", "description": "A key."}}}
TOOLS = json.dumps(
    [{"type": "function", "function": {"name": "toolq", "description": "Aboutq", "parameters": _PARAMETERS}}]
)


class Dialect(Struct, frozen=True):
    """A template, with what it takes and how."""

    source: str
    variables: dict[str, Any]  # bos_token and the like.
    typed_roles: frozenset[str] = frozenset()  # Their content is a list of parts; other roles' is a string.
    takes_system: bool = False
    takes_tools: bool = False
    takes_calls: bool = False
    takes_results: bool = False
    text_arguments: bool = False
    needs_call_ids: bool = False

    def render(self, messages: list[Message], tools: str | None = None, prompt: bool = False) -> str:
        """The stock rendering; with `prompt`, it ends in the generation prompt."""
        # Not at the top: `load_model` decides whether transformers may bring in torch.
        from transformers.utils.chat_template_utils import render_jinja_template

        chat, definitions = self.dicts(messages), parse_json(tools, "The tools") if tools else None
        try:
            texts, _ = render_jinja_template(
                [chat], definitions, chat_template=self.source, add_generation_prompt=prompt, **self.variables
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise RowError(Reason.BAD_CONVERSATION, f"The chat template refuses this chat: {error}") from None
        return texts[0]

    def attempt(self, messages: list[Message], tools: str | None = None, prompt: bool = False) -> str:
        """The rendering of a probe, or nothing where the template refuses it."""
        try:
            return self.render(messages, tools, prompt)
        except RowError:
            return ""

    def dicts(self, messages: list[Message]) -> list[dict[str, Any]]:
        chat = [self._dict(message) for message in messages]
        if self.needs_call_ids:
            _number_calls(chat)
        return chat

    def _dict(self, message: Message) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": message.role, "content": self._content(message)}
        if message.reasoning_content:
            fields["reasoning_content"] = fields["thinking"] = message.reasoning_content
        if message.tool_calls:
            fields["tool_calls"] = [self._call(call) for call in message.tool_calls]
        if message.tool_call_id is not None:
            fields["tool_call_id"] = message.tool_call_id
        if message.name is not None:
            fields["name"] = message.name
        return fields

    def _content(self, message: Message) -> Any:
        if message.role not in self.typed_roles and all(part.type == "text" for part in message.content):
            return "".join(part.text or "" for part in message.content)
        return [
            {"type": "text", "text": part.text or ""} if part.type == "text" else {"type": part.type}
            for part in message.content or [Part("text")]
        ]

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = call.arguments if self.text_arguments else parse_json(call.arguments, "A tool call's arguments")
        fields = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return fields if call.id is None else fields | {"id": call.id}


def _number_calls(chat: list[dict[str, Any]]) -> None:
    """Give calls without an id one of nine characters, as Mistral asks, and pair results with calls in order."""
    unanswered: list[str] = []
    for position, message in enumerate(chat):
        if calls := message.get("tool_calls"):
            unanswered = [call.setdefault("id", f"c{position:05}{index:03}") for index, call in enumerate(calls)]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))


def learn_dialect(source: str, variables: dict[str, Any], prefer_parts: bool) -> Dialect:
    """`prefer_parts` settles templates that take either form of content: processors are given parts."""
    bare = Dialect(source, variables)
    forms = _forms(bare, ("user", "assistant"), prefer_parts)
    dialect = _first_showing(forms, PLAIN_CHAT, None, "Askq", "Ansq", "Moreq", "Lastq")
    if dialect is None:
        try:
            forms[0].render(PLAIN_CHAT)
            cause = "It leaves some of the text out."
        except RowError as error:
            cause = error.message
        raise UsageError(f"A plain chat of two questions and answers does not render. {cause} Try --chat-template.")
    if found := _first_showing(_forms(dialect, ("system",), prefer_parts), [SYSTEM, ASK, ANSWER], None, "Sysq"):
        dialect = replace(found, takes_system=True)
    return _learn_tools(dialect, prefer_parts)


def _learn_tools(dialect: Dialect, prefer_parts: bool) -> Dialect:
    dialect = replace(dialect, takes_tools="Aboutq" in dialect.attempt([ASK, ANSWER], TOOLS))
    tools = TOOLS if dialect.takes_tools else None
    forms = [
        replace(dialect, needs_call_ids=ids, text_arguments=text) for ids, text in product((False, True), repeat=2)
    ]
    if found := _first_showing(forms, [ASK, CALL], tools, "Valueq"):
        dialect = replace(found, takes_calls=True)
    chat = [ASK, CALL if dialect.takes_calls else ANSWER, RESULT, LAST_ANSWER]
    forms = _forms(dialect, ("tool",), prefer_parts)
    forms += [replace(form, needs_call_ids=True) for form in forms]
    if found := _first_showing(forms, chat, tools, "Resultq", "Lastq"):
        dialect = replace(found, takes_results=True)
    return dialect


def _forms(dialect: Dialect, roles: tuple[str, ...], prefer_parts: bool) -> list[Dialect]:
    typed = replace(dialect, typed_roles=dialect.typed_roles.union(roles))
    return [typed, dialect] if prefer_parts else [dialect, typed]


def _first_showing(forms: Iterable[Dialect], chat: list[Message], tools: str | None, *words: str) -> Dialect | None:
    """The first form whose rendering holds every word as text, and not inside a printed list of parts."""
    for form in forms:
        text = form.attempt(chat, tools)
        unquoted = text.replace('"', "'")
        if all(word in text and f"'text': '{word}" not in unquoted for word in words):
            return form
    return None
