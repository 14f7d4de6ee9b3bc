"""Checks that each supervised turn follows what inference would send: the earlier turns, then the generation prompt.

A dataset holds tokens and no messages, so its chats cannot be rendered again. The two halves are checked apart. The
generation prompt is compared with the stored text at each supervised turn. Whether the template rewrites earlier text
once a chat goes on is learned from probe chats, and then counts against the turns that a later question follows.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

from msgspec.structs import replace

from vlmprep.config.model import NO_TEMPLATE
from vlmprep.dataset.manifest import Manifest
from vlmprep.dataset.rows import StoredRow, sequences
from vlmprep.encoding.template.chat_template import read_template
from vlmprep.encoding.template.dialect import (
    ASK,
    CALL,
    PLAIN_CHAT,
    RESULT,
    SYSTEM,
    TOOLS,
    Boundaries,
    Dialect,
    learn_boundaries,
    learn_dialect,
)
from vlmprep.errors import UsageError
from vlmprep.model.processor import Model
from vlmprep.records import MASKED, Message
from vlmprep.report.samples import Decoder

_TAG = re.compile(r"<[^<>\n]+>|\[[A-Z_/]+\]")
_SWITCH = re.compile(r"\b(?:enable_)?thinking\b")  # The variables by which templates turn reasoning on and off.
_BREAK = "\u200b"  # Put into a control token that was typed as text, so that it is not taken for a header.
_SHOWN = 24  # The characters that a message shows of the text at which two renderings part.

_EACH = "Prepare the dataset again with --train-on each, which makes a sample of each turn as it was generated."
_SWITCHED = "Prepare the dataset again with --template-arg {}, and serve the model with that setting too."
_OWN_TEMPLATE = "The template does not write a finished turn as it prompts for one. Give another with --chat-template."
_CHANGED = "The template is not the one that the dataset was made with. Restore it, or prepare the dataset again."


@dataclass
class Mismatch:
    """The supervised turns that differ from inference in one way, with the first of them as an example."""

    sample: str
    stored: str
    inference: str
    fix: str
    turns: int = 0


@dataclass
class PromptFindings:
    """What the check of the prompts looked at, and what it found."""

    samples: int = 0
    turns: int = 0
    mismatches: list[Mismatch] = field(default_factory=list)


class _StoredTurn(NamedTuple):
    """An assistant's turn in a sample's text."""

    start: int  # Where its header ends.
    follows_tool: bool
    is_supervised: bool


class _Rewrite(NamedTuple):
    """A change that the template makes to earlier text, once another question follows."""

    stored: str
    inference: str
    tags: frozenset[str]  # A sample is of the kind that is changed only if it has all of these.
    only_after_tools: bool


def check_prompts(model: Model, manifest: Manifest, samples: Iterable[StoredRow]) -> tuple[PromptFindings, list[str]]:
    """Compare these samples' supervised turns with what the dataset's template sends. Also return any warnings."""
    findings, settings = PromptFindings(), dict[str, Any](manifest["settings"])
    if (file := settings.get("chat_template")) == NO_TEMPLATE:
        return findings, []
    try:
        source = read_template(file) if file else model.chat_template
    except UsageError:
        return findings, [f"The prompts are not checked, as the dataset's --chat-template {file} is gone or damaged."]
    if not source:
        return findings, []
    variables = model.tokenizer.special_tokens_map | settings.get("template_arg", {})
    checker = _PromptChecker(model, learn_dialect(source, variables, bool(model.kinds)), manifest)
    by_fix: dict[str, Mismatch] = {}
    for sample in samples:
        results = [each for side in sequences(sample).values() for each in checker.check(str(sample["id"]), *side)]
        findings.samples += bool(results)
        findings.turns += len(results)
        for mismatch in filter(None, results):
            by_fix.setdefault(mismatch.fix, mismatch).turns += 1
    findings.mismatches += by_fix.values()
    return findings, sorted(checker.warnings)


class _PromptChecker:
    """Finds the turns in samples' tokens, and compares them with one template's prompts."""

    def __init__(self, model: Model, dialect: Dialect, manifest: Manifest) -> None:
        self.warnings: set[str] = set()
        self._decoder = Decoder(model.info.media_token_ids, model.tokenizer)
        self._control = {token.content for token in model.tokenizer.added_tokens_decoder.values() if token.special}
        self._boundaries = learn_boundaries(dialect)
        self._switched = dict(_switched_boundaries(dialect))
        self._rows_set_variables = "row_template_args" in manifest.get("note_codes", {}).values()
        self._may_have_changed = bool(manifest["settings"].get("chat_template"))  # The model's own is fingerprinted.
        self._rewrites, self._untold = _learn_rewrites(dialect)
        user, tool = self._boundaries.after_user, self._boundaries.after_tool
        after_tool = _pattern(tool.lead) if tool.lead and tool.lead != user.lead else "(?!)"
        self._headers = re.compile(f"(?P<tool>{after_tool})|{_pattern(user.header or user.lead)}")

    def check(self, id: str, ids: list[int], labels: list[int]) -> Iterator[Mismatch | None]:
        """Yield, for each supervised turn of a sample, how it differs from inference or None."""
        if not self._boundaries.after_user.lead.strip():
            return  # The template has neither headers nor a generation prompt.
        text, turns = self._find_turns(ids, labels)
        is_plain_text = any(label != MASKED for label in labels[:2])
        if self._may_have_changed and not turns and not is_plain_text:
            yield Mismatch(id, text[-_SHOWN:], self._boundaries.after_user.lead, _CHANGED)
        last_question = max((turn.start for turn in turns if not turn.follows_tool), default=0)
        for turn in (turn for turn in turns if turn.is_supervised):
            is_earlier = turn.start < last_question
            found = self._check_opening(id, text, turn, is_last=turn is turns[-1])
            yield found or (self._check_history(id, text, turn) if is_earlier else None)

    def _find_turns(self, ids: list[int], labels: list[int]) -> tuple[str, list[_StoredTurn]]:
        text, supervised = "", bytearray()
        for fragment in self._decoder.fragments(ids, labels):
            piece = _TAG.sub(self._broken, fragment.text) if fragment.kind == "text" else fragment.text
            text += piece
            supervised += bytes([fragment.supervised]) * len(piece)
        headers = list(self._headers.finditer(text))
        ends = [header.start() for header in headers[1:]] + [len(text)]
        return text, [
            _StoredTurn(header.end(), header["tool"] is not None, any(supervised[header.end() : end]))
            for header, end in zip(headers, ends, strict=False)
        ]

    def _broken(self, tag: re.Match[str]) -> str:
        return tag[0][0] + _BREAK + tag[0][1:] if tag[0] in self._control else tag[0]

    def _check_opening(self, id: str, text: str, turn: _StoredTurn, is_last: bool) -> Mismatch | None:
        """Compare the start of a turn with the rest of the generation prompt, such as `<think>`."""

        def prefill(boundaries: Boundaries) -> str:
            return "".join((boundaries.after_tool if turn.follows_tool else boundaries.after_user).prefill)

        def fits(boundaries: Boundaries) -> bool:
            return bool(re.compile(_pattern(prefill(boundaries))).match(text, turn.start))

        if fits(self._boundaries):
            return None
        settings = [setting for setting, boundaries in self._switched.items() if fits(boundaries)]
        # Any turn fits a prompt that ends with the header. For an earlier turn, that says nothing of the setting.
        settings = [setting for setting in settings if is_last or prefill(self._switched[setting])]
        if settings and self._rows_set_variables:
            return None
        fix = _SWITCHED.format(settings[0]) if settings else _OWN_TEMPLATE if is_last else _EACH
        header, expected = self._boundaries.after_user.header, prefill(self._boundaries)
        return Mismatch(id, header + text[turn.start :][: max(_SHOWN, len(expected))], header + expected, fix)

    def _check_history(self, id: str, text: str, turn: _StoredTurn) -> Mismatch | None:
        """Tell whether a later question has changed the text before this turn."""
        self.warnings.update(self._untold)
        for rewrite in self._rewrites:
            if (turn.follows_tool or not rewrite.only_after_tools) and all(tag in text for tag in rewrite.tags):
                return Mismatch(id, rewrite.stored, rewrite.inference, _EACH)
        return None


def _pattern(text: str) -> str:
    """Return a pattern for a template's text. Some tokenizers add a space after a control token as they decode."""
    return re.sub(r"(>|\\\])(?=.)", r"\1 ?", re.escape(text), flags=re.DOTALL)


def _switched_boundaries(dialect: Dialect) -> Iterator[tuple[str, Boundaries]]:
    """Yield each `--template-arg` that turns reasoning on or off, with the prompts that the template then writes."""
    for name, value in product(sorted(set(_SWITCH.findall(dialect.source))), (True, False)):
        try:
            boundaries = learn_boundaries(replace(dialect, variables=dialect.variables | {name: value}))
        except UsageError:
            continue
        yield f"{name}={str(value).lower()}", boundaries


def _learn_rewrites(dialect: Dialect) -> tuple[list[_Rewrite], list[str]]:
    """Return the template's rewrites that tokens can show, and warnings of those that they cannot."""
    tools = TOOLS if dialect.takes_tools else None
    probes: list[tuple[str, list[Message], str | None, bool]] = [
        ("", [ASK], None, True),
        ("a system prompt", [SYSTEM, ASK], None, dialect.takes_system),
        ("tools", [ASK], tools, dialect.takes_tools),
        ("tool results", [ASK, CALL, RESULT], tools, dialect.takes_calls and dialect.takes_results),
    ]
    plain_tags = set(_TAG.findall(dialect.attempt(PLAIN_CHAT)))
    rewrites, warnings = [], []
    for subject, start, definitions, is_taken in probes:
        whole = dialect.attempt(start + PLAIN_CHAT[1:], definitions) if is_taken else ""
        prompt = dialect.attempt(start, definitions, prompt=True)
        history = "".join(prompt.rpartition("Resultq" if RESULT in start else "Askq")[:2])
        if not whole or whole.startswith(history):
            continue
        tags = frozenset(set(_TAG.findall(whole)) - plain_tags)
        if tags or not subject or RESULT in start:
            # A call's tags hold the probe's names, and the turn's own header shows that a result came before it.
            rewrites.append(
                _Rewrite(*_parting(whole, history), frozenset() if RESULT in start else tags, RESULT in start)
            )
        else:
            warnings.append(
                f"The template moves {subject} once another question follows, and tokens do not show which chats have "
                "one. If yours do, give --train-on each."
            )
    return rewrites, warnings


def _parting(stored: str, inference: str) -> tuple[str, str]:
    """Return both texts around the place where they first differ, with dots for the probe chats' words."""
    at = next((at for at, (a, b) in enumerate(zip(stored, inference, strict=False)) if a != b), len(stored))
    start = max((tag.start() for tag in _TAG.finditer(stored, 0, at)), default=0)
    first, second = (re.sub(r"\w+q\b", "...", text[start:])[: at - start + _SHOWN] for text in (stored, inference))
    return first, second
