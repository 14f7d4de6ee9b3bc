"""Learns from probe chats how a template wants its messages, and which strings open and end an assistant's turn."""

import json
import re
from collections.abc import Iterable
from itertools import product, takewhile
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vlmprep.errors import RowError, UsageError
from vlmprep.records import Message, Part, Reason, ToolCall
from vlmprep.tool_text import parse_json

# Strings are compared by tags and words, so that `<think>` and `</think>` have no common start.
_TAG = re.compile(r"<[^<>\n]+>|\[[^\[\]\n]+\]")
_ATOM = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)


def _say(role: Any, text: str, **fields: Any) -> Message:
    return Message(role, [Part("text", text)], **fields)


# Probe chats are made of these. Their texts are words that no template holds.
SYSTEM = _say("system", "Sysq")
ASK = _say("user", "Askq")
ANSWER = _say("assistant", "Ansq")
ASK_AGAIN = _say("user", "Moreq")
LAST_ANSWER = _say("assistant", "Lastq")
CALL = _say("assistant", "", tool_calls=[ToolCall("toolq", '{"keyq": "Valueq"}')])
_INLINE_REASONING = _say("assistant", "<think>\nThinkq\n</think>\n\nAnsq")
RESULT = _say("tool", "Resultq", name="toolq")
PLAIN_CHAT = [ASK, ANSWER, ASK_AGAIN, LAST_ANSWER]
_PARAMETERS = {"type": "object", "properties": {"keyq": {"type": "string", "description": "A key."}}}
TOOLS = json.dumps(
    [{"type": "function", "function": {"name": "toolq", "description": "Aboutq", "parameters": _PARAMETERS}}]
)


class Dialect(Struct, frozen=True):
    """A chat template, with what it takes and the form in which it wants its messages."""

    source: str
    variables: dict[str, Any]  # bos_token and the like.
    typed_roles: frozenset[str] = frozenset()  # Their content is a list of parts; other roles' is a string.
    takes_system: bool = False
    takes_tools: bool = False
    takes_calls: bool = False
    takes_results: bool = False
    text_arguments: bool = False
    needs_call_ids: bool = False
    takes_no_parts: bool = False  # Whether a call can come with an empty list of parts.

    def render(self, messages: list[Message], tools: str | None = None, prompt: bool = False) -> str:
        """Render messages with transformers' own code. With `prompt`, the text ends in the generation prompt."""
        # This is imported late, as `load_model` decides whether transformers may bring in torch.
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
        """Render a probe chat, or return an empty string if the template refuses it."""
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
        # To Gemma 4 and Qwen3-VL, a list with an empty text is still content, and they write what would follow it.
        if self.takes_no_parts and message.tool_calls and all(_is_empty(part) for part in message.content):
            return []
        return [
            {"type": "text", "text": part.text or ""} if part.type == "text" else {"type": part.type}
            for part in message.content or [Part("text")]
        ]

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = call.arguments if self.text_arguments else parse_json(call.arguments, "A tool call's arguments")
        fields = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return fields if call.id is None else fields | {"id": call.id}


def _is_empty(part: Part) -> bool:
    return part.type == "text" and not part.text


def _number_calls(chat: list[dict[str, Any]]) -> None:
    """Give calls without an id one of nine characters, as Mistral asks, and pair results with calls in order."""
    unanswered: list[str] = []
    for position, message in enumerate(chat):
        if calls := message.get("tool_calls"):
            unanswered = [call.setdefault("id", f"c{position:05}{index:03}") for index, call in enumerate(calls)]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))


def learn_dialect(source: str, variables: dict[str, Any], prefer_parts: bool) -> Dialect:
    """Find a template's dialect by trying each form. If it takes both strings and parts, `prefer_parts` decides."""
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
        bare = _first_showing([replace(found, takes_no_parts=True)], [ASK, CALL], tools, "Valueq")
        dialect = replace(bare or found, takes_calls=True)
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
    """Return the first form whose rendering holds every word as text, and not inside a printed list of parts."""
    for form in forms:
        text = form.attempt(chat, tools)
        unquoted = text.replace('"', "'")
        if all(word in text and f"'text': '{word}" not in unquoted for word in words):
            return form
    return None


def keeps_reasoning(dialect: Dialect, beside_call: bool) -> bool:
    """Tell whether the template writes the reasoning of a chat's last turn, which has a call or else an answer."""
    last = CALL if beside_call and dialect.takes_calls else ANSWER
    return "Thinkq" in dialect.attempt([ASK, replace(last, reasoning_content="Thinkq")]) or (
        "Thinkq" not in dialect.attempt([ASK, _INLINE_REASONING, ASK_AGAIN, LAST_ANSWER])
        and "Thinkq" in dialect.attempt([ASK, _INLINE_REASONING])
    )


class Opening(Struct, frozen=True):
    """The text that the model is given before it generates."""

    lead: str  # Always written: the end of the turn before, then the header.
    header: str
    prefill: list[str]  # The rest of the generation prompt, such as `<think>`; a finished turn may lack it.


class Boundaries(Struct, frozen=True):
    """The strings that open an assistant's turn after a user or a tool, and those that can end it."""

    after_user: Opening
    after_tool: Opening
    stops: list[str]


def learn_boundaries(dialect: Dialect) -> Boundaries:
    after_user = _opening(dialect, [ASK], "Askq", None)
    stops = _text_stops(dialect, after_user)
    tools = TOOLS if dialect.takes_tools else None
    after_tool = after_user
    if dialect.takes_results:
        after_tool = _opening(dialect, [ASK, CALL if dialect.takes_calls else ANSWER, RESULT], "Resultq", tools)
        if not dialect.takes_calls:
            stops += _first_tag(_between(dialect.attempt([ASK, ANSWER, RESULT], tools), "Ansq", "Resultq"), stops)
    if dialect.takes_calls:
        stops += _call_stops(dialect, tools, stops)
    return Boundaries(after_user, after_tool, [stop for stop in dict.fromkeys(stops) if stop])


def under_system(dialect: Dialect, boundaries: Boundaries, system: Message) -> Boundaries:
    """Return the boundaries in a chat with this system prompt, which may change the prefill, as `/no_think` does."""
    usual, after_tool = boundaries.after_user, boundaries.after_tool
    prompt = _between(dialect.attempt([system, ASK], prompt=True), "Askq")
    if not prompt.startswith(usual.lead):
        return boundaries
    prefill = _ATOM.findall(prompt[len(usual.lead) :])
    if (after_tool.header, after_tool.prefill) == (usual.header, usual.prefill):
        after_tool = replace(after_tool, prefill=prefill)
    return Boundaries(replace(usual, prefill=prefill), after_tool, boundaries.stops)


def _between(text: str, start: str, end: str | None = None) -> str:
    rest = text.rpartition(start)[2] if start in text else ""
    return rest.partition(end)[0] if end else rest


def _common(*texts: str) -> str:
    columns = zip(*map(_ATOM.findall, texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def _opening(dialect: Dialect, before: list[Message], word: str, tools: str | None) -> Opening:
    """Learn an opening by comparing the generation prompt with what precedes each sort of finished turn."""
    endings = [[ANSWER], PLAIN_CHAT[1:], [replace(ANSWER, reasoning_content="Thinkq")]]
    if dialect.takes_calls:
        endings.append([CALL])
    texts = filter(None, (dialect.attempt(before + ending, tools) for ending in endings))
    written = _common(*(re.split("Ansq|Thinkq", _between(text, word))[0] for text in texts))
    prompt, unprompted = (_between(dialect.attempt(before, tools, flag), word) for flag in (True, False))
    closer = _common(prompt, unprompted)
    if prompt == closer:  # The template has no generation prompt, or always writes it.
        prompt = prompt if prompt.startswith(written) else written.rstrip(" ")
    lead = re.split("</?think>", _common(prompt, written))[0]
    header, prefill = lead[len(closer) :], _ATOM.findall(prompt[len(lead) :])
    if before[-1].role == "user" and prefill and _contradicts(header, prefill[0], written[len(lead) :]):
        raise UsageError(
            f"The chat template cannot be labelled safely: it prompts for an answer with {prompt!r}, but writes "
            f"{written!r} before a finished one. Give a consistent template with --chat-template."
        )
    last = dialect.dicts(before)[-1]
    for varying in filter(None, (last.get("name"), last.get("tool_call_id"))):  # Mistral ends a result with its id.
        lead = lead.rpartition(varying)[2]
    return Opening(lead, header, prefill)


def _contradicts(header: str, prompted: str, written: str) -> bool:
    """Tell whether the prompt and the finished turns first differ inside the header, rather than after it."""
    return bool(written.strip()) and "think" not in prompted and (not header.strip() or prompted.isalnum())


def _text_stops(dialect: Dialect, opening: Opening) -> list[str]:
    """Return what follows both an earlier answer and the last one or, if they differ, the first tag after each."""
    text = dialect.render(PLAIN_CHAT)
    earlier, last = _between(text, "Ansq", "Moreq"), _between(text, "Lastq")
    if not opening.header and (closer := _TAG.match(opening.lead)):  # It may prompt again after the last answer.
        last = last.removesuffix(opening.lead[closer.end() :])
    if shared := _common(earlier, last).strip():
        return [shared]
    return _first_tag(earlier, []) + _first_tag(last, [])


def _first_tag(text: str, known: list[str]) -> list[str]:
    tag = _TAG.match(text.lstrip())
    return [tag[0]] if tag and not any(stop in text for stop in known) else []


def _call_stops(dialect: Dialect, tools: str | None, text_stops: list[str]) -> list[str]:
    """Return the further stops of a template that ends a call with its own token, or only with its result's header."""
    last = _between(dialect.attempt([ASK, CALL], tools), "Valueq")
    if any(stop in last for stop in text_stops):
        return []
    if _between(dialect.render(PLAIN_CHAT), "Lastq").strip():
        return _TAG.findall(last)[-1:]
    earlier = _between(dialect.attempt([ASK, CALL, RESULT, LAST_ANSWER], tools), "Valueq", "Resultq")
    return _first_tag(earlier.removeprefix(last), [])
