"""Keeps the control tokens that someone typed into a chat as plain text, but for those that are allowed."""

import json
import re
import shlex
from collections.abc import Collection, Iterable
from contextlib import suppress
from difflib import get_close_matches

from msgspec.structs import replace

from vlmprep.encoding.marks import ESCAPE, THINK_TAGS, rewrite
from vlmprep.errors import UsageError
from vlmprep.model.processor import Model
from vlmprep.notes import Note
from vlmprep.records import Chat, Message, Part, ToolCall

# The words that `--allow-token` takes besides tokens.
ALL, NONE = "all", "none"

_TAG = re.compile(r"[<\[].+[>\]]")
# The tokens in which models write boxes, points and what they refer to. None of them can open or end a turn.
_GROUNDING = re.compile(
    r"""<\|(object_ref|box|quad)_(start|end)\|>  # Qwen
    | <\|(begin|end)_of_box\|>                   # GLM
    | </?(ref|box|quad|point)>                   # InternVL and MiniCPM-V
    | <\|(/?ref|/?det|grounding)\|>              # DeepSeek-VL
    | <(loc|seg)_?\d+>                           # PaliGemma and Florence""",
    re.VERBOSE,
)

ESCAPED = Note("control_tokens_escaped", "rows had control tokens in their text, which stay plain text")
_TEMPLATED = Note(
    "control_tokens_spelled",
    "rows teach the model to spell a special token in pieces, as a text or an answer starts or ends with one",
    "If they went through a chat template already, give --allow-token all. For one token, give --allow-token TOKEN.",
)


class _Finder:
    """Finds and escapes any of a set of tokens in a text."""

    def __init__(self, tokens: Iterable[str]) -> None:
        rests: dict[str, list[str]] = {}
        self._longest = 0
        for token in sorted(tokens, reverse=True):  # So that a token comes before any that it starts with.
            if len(token) > 1 and not token.isspace():
                rests.setdefault(token[0], []).append(re.escape(token[1:]))
                self._longest = max(self._longest, len(token))
        self._firsts = list(rests)
        # Only the first character is consumed, so that tokens which overlap are all found.
        branches = (f"{re.escape(first)}(?=({'|'.join(rest)}))" for first, rest in rests.items())
        self._pattern = re.compile("|".join(branches) or "(?!)")

    def finds(self, text: str) -> bool:
        for first in self._firsts:  # Far quicker than the pattern, and most texts end here.
            if first in text:
                return self._pattern.search(text) is not None
        return False

    def escape(self, text: str) -> str:
        return self._pattern.sub(rf"\g<0>{ESCAPE}", text)

    def across(self, text: str, positions: list[int]) -> set[str]:
        """Return the tokens in the text that have any of these positions inside them."""
        found = set()
        for position in positions:
            for match in self._pattern.finditer(text, max(position - self._longest, 0), position + self._longest):
                token = match[0] + match[match.lastindex or 0]
                if match.start() < position < match.start() + len(token):
                    found.add(token)
        return found


class ControlTokens:
    """Escapes the control tokens that someone typed into a chat, so that they are tokenized as plain text.

    Control tokens are special tokens, media placeholders, and the added tags that the template writes. The assistant's
    own markup, such as `<think>` and `<tool_call>`, is a token in its turns and text in all others. The tokens that
    `allow` names, as `--allow-token` does, are left as they are.
    """

    def __init__(self, model: Model, template: str, plain_chat: str, allow: Collection[str]) -> None:
        added = model.tokenizer.added_tokens_decoder
        self._media = {*model.placeholders.values()}
        self._media.update(token.content for number, token in added.items() if number in model.info.media_token_ids)
        special = {token.content for token in added.values() if token.special}
        tags = [token.content for token in added.values() if _TAG.search(token.content)]  # Added words are only words.
        self.has_think_tag = THINK_TAGS[0] in tags
        always = special | self._media
        structural = always | {tag for tag in tags if tag in plain_chat}
        self.tokens = structural | {tag for tag in tags if tag in template}
        _check_allowed(allow, {token.content for token in added.values()}, self._media)
        allowed = {*(self.tokens if ALL in allow else allow)}
        if NONE not in allow:
            allowed.update(tag for tag in tags if _GROUNDING.fullmatch(tag) and tag not in plain_chat)
        allowed -= self._media
        self._anywhere = _Finder(self.tokens - allowed)
        self._in_answers = _Finder(structural.difference(THINK_TAGS, allowed))
        self._in_documents = _Finder(always - allowed)
        self.finds = self._anywhere.finds  # Whether a text holds a token that some role's turns cannot.
        self._framing = tuple(special.difference(THINK_TAGS, allowed, self._media))

    def escape_notes(self, text: str, escapes: list[int]) -> set[Note]:
        """Return the notes on a text that had escapes at these places. They name each token that stays text."""
        return {ESCAPED, *map(self._note_on, self._anywhere.across(text, escapes))}

    def _note_on(self, token: str) -> Note:
        remedy = "only media make this token" if token in self._media else f"see --allow-token {shlex.quote(token)}"
        return Note("token_kept_as_text", f"rows had {token} in their text, which is spelled in pieces ({remedy})")

    def doubts(self, chat: Chat) -> list[Note]:
        """Return a warning if a text that the model learns starts or ends with a special token that stays text.

        Text that went through a template before does so, and text that only speaks of a token seldom does.
        """
        turns = (*chat.messages, *(chat.chosen or ()))
        answers = ("".join(part.text or "" for part in turn.content) for turn in turns if turn.role == "assistant")
        texts = map(str.strip, (chat.text or "", *answers))
        return [_TEMPLATED] * any(text.startswith(self._framing) or text.endswith(self._framing) for text in texts)

    def escape_document(self, text: str) -> str:
        return self._in_documents.escape(text) if self._in_documents.finds(text) else text

    def escape_joined(self, parts: list[Part]) -> list[Part]:
        """Escape parts that will be joined into one text with no template, as a document would be."""
        escaped = [Part("text", self.escape_document(part.text)) if part.text else part for part in parts]
        return _kept_apart(escaped, self._in_documents)

    def escape_json(self, text: str) -> str:
        """Escape JSON text, which may spell a token with `\\u` sequences that the template would write out."""
        plain = text
        if "\\u" in text or "\\/" in text:
            with suppress(ValueError, RecursionError):
                plain = json.dumps(json.loads(text), ensure_ascii=False)
        return self._anywhere.escape(plain) if self._anywhere.finds(plain) else text

    def would_escape(self, messages: list[Message], tools: str | None) -> bool:
        """Tell whether `escape` changes any of the messages, or `escape_json` the tools."""
        for message in messages:
            if (escaped := self.escape(message)) is not message and escaped != message:
                return True
        return bool(tools and self.escape_json(tools) != tools)

    def escape(self, message: Message) -> Message:
        finder = self._in_answers if message.role == "assistant" else self._anywhere
        content = message.content
        if message.reasoning_content or len(content) != 1 or finder.finds(content[0].text or ""):
            message = rewrite(message, lambda text, _: finder.escape(text))
            message.content = _kept_apart(message.content, finder)
        if message.tool_calls or message.name or message.tool_call_id:
            message = self._escape_tool_fields(message)
        return message

    def _escape_tool_fields(self, message: Message) -> Message:
        escape = self._anywhere.escape
        calls = [
            ToolCall(escape(call.name), self.escape_json(call.arguments), call.id and escape(call.id))
            for call in message.tool_calls or ()
        ]
        name, call_id = (field and escape(field) for field in (message.name, message.tool_call_id))
        return replace(message, tool_calls=calls or message.tool_calls, name=name, tool_call_id=call_id)


def _check_allowed(allow: Collection[str], added: set[str], media: set[str]) -> None:
    for token in allow:
        if token in media:
            raise UsageError(
                f"--allow-token {token!r} stands for media, and the model fails on one that has none. Leave it out."
            )
        if token not in {*added, ALL, NONE}:
            close = get_close_matches(token, added, 1, 0.8)
            hint = f"Did you mean {close[0]!r}? " if close else ""
            raise UsageError(
                f"--allow-token {token!r} is not a special token of this model. {hint}"
                f"To make it a new token, give --add-token {shlex.quote(token)}."
            )


def _kept_apart(parts: list[Part], finder: _Finder) -> list[Part]:
    """End each part in an escape, if the parts would spell a token once the template joins them, trimmed or not."""
    texts = [part.text for part in parts if part.text]
    if len(texts) < 2 or not (finder.finds("".join(texts)) or finder.finds("".join(map(str.strip, texts)))):
        return parts
    return [Part("text", re.sub(r"(?<=\S)(?=\s*\Z)", ESCAPE, part.text)) if part.text else part for part in parts]
