"""The steps of `--target verl-rl`: finding each row's ground truth, and the types of the columns that rows bring."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec

from vlmprep.errors import DataError, RowError
from vlmprep.notes import Note
from vlmprep.records import Chat, Reason, RlFields
from vlmprep.run.steps import BatchStep, Context, Row, Step
from vlmprep.sources.shaping import PASSED

# verl picks a scorer by these names. Those of `_MATH` and Geometry3K compare a box's content with the ground truth.
_MATH = re.compile(
    r"lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500|math|math_dapo(_reasoning)?|aime.*|numina_.+"
)
_GEOMETRY3K, _GSM8K, _SEARCH = "hiyouga/geometry3k", "openai/gsm8k", "searchR1_"

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_LATEX_WORDS = re.compile(r"\\(?:text\w*|mbox|mathrm)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_TWO_WORDS = re.compile(r"[^\W\d_]{2,}\s+[^\W\d_]{2,}")
_LONGEST_BARE_ANSWER = 300

_ONE_OF_SEVERAL = Note(
    "one_ground_truth",
    "rows had several right answers, and only the commonest is their ground truth",
    "The others will earn no reward. --ground-truth all lists them, for a reward function of your own; "
    "--ground-truth answer keeps the one.",
)
_BOX_IN_TRUTH = Note(
    "box_in_ground_truth",
    r"ground truths hold a \boxed{} answer, and are written whole",
    "Give --ground-truth boxed for what the box holds, or --ground-truth answer if your reward function takes it out.",
)


@dataclass(frozen=True)
class FindGroundTruth(Step):
    """Gives a row a ground truth of its own wherever that is not simply its last answer."""

    data_source: str | None

    def apply(self, row: Row, context: Context) -> None:
        chat, wanted = row.chat, context.source.ground_truth
        if chat.kind != "chat" or chat.messages[-1].role != "assistant":
            return  # The target says what is wrong with it.
        answer = "".join([part.text or "" for part in chat.messages[-1].content])
        rl = chat.rl or None
        reward = rl.columns.get("reward_model", {}) if rl else {}
        scorer = self.data_source or str((rl and rl.columns.get("data_source")) or chat.source)
        is_settled = rl and rl.is_whole and wanted == "auto" and not self.data_source
        if reward.get("ground_truth") is not None or not answer.strip():
            return
        truth = answer if is_settled else _ground_truth(chat, answer, wanted, scorer, context)
        if rl and rl.is_whole:
            reward["ground_truth"] = truth
        elif not isinstance(truth, str):
            chat.rl = RlFields({"reward_model": {"ground_truth": truth}})
        elif rl or truth != answer:
            chat.rl = RlFields({}, ground_truth=truth)


def _ground_truth(chat: Chat, answer: str, wanted: str | None, scorer: str, context: Context) -> Any:
    listed = chat.rl.answers if chat.rl else []
    if scorer.startswith(_SEARCH):  # Its scorer takes only this form.
        one = [_boxed_or_rejected(answer)] if wanted == "boxed" else [answer]
        return {"target": _all_answers(answer, listed) if wanted in ("auto", "all") else one}
    if wanted == "all":
        return _all_answers(answer, listed)
    if wanted != "auto":
        return _boxed_or_rejected(answer) if wanted == "boxed" else answer
    if len(set(listed)) > 1:
        context.notes[_ONE_OF_SEVERAL] += 1
    if scorer == _GSM8K and "####" in answer:
        return answer.rpartition("####")[2].strip().replace(",", "")
    if _MATH.fullmatch(scorer):
        return answer if _is_bare(answer) else _boxed_or_rejected(answer)
    if scorer in (_GSM8K, _GEOMETRY3K):
        return last_box(answer) or answer
    if "\\boxed" in answer:
        context.notes[_BOX_IN_TRUTH] += 1
    return answer


def _all_answers(answer: str, listed: list[str]) -> list[str]:
    """A layout writes a list as JSON, unless its column is `answers`."""
    if not listed and answer.startswith('["'):
        with suppress(msgspec.DecodeError):
            listed = msgspec.json.decode(answer, type=list[str])
    return list(dict.fromkeys(filter(str.strip, listed))) or [answer]


def last_box(text: str) -> str | None:
    r"""Return what the last `\boxed{}` holds, or None if there is none or it is never closed."""
    start = max((match.end() for match in _BOX.finditer(text)), default=len(text))
    if not text.startswith("{", start):
        content, dollar, _ = text[start:].partition("$")  # MATH also has the form $\boxed 2$.
        return content.strip() if dollar else None
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start + 1 : brace.start()].strip()
    return None


def _boxed_or_rejected(answer: str) -> str:
    if content := last_box(answer):
        return content
    raise RowError(
        Reason.NO_LABELS,
        r"the answer has no closed and filled \boxed{} to take the ground truth from; "
        "--ground-truth answer takes it whole",
    )


def _is_bare(answer: str) -> bool:
    """Tell a final answer, such as `2x + 1` or `no solution`, from a worked solution."""
    words = _LATEX_WORDS.sub("0", answer).strip()
    is_prose = _TWO_WORDS.search(words) and not _TWO_WORDS.fullmatch(words)
    return not (is_prose or _BOX.search(answer) or len(answer) > _LONGEST_BARE_ANSWER)


@dataclass(frozen=True)
class TypeRlColumns(BatchStep):
    """Widens the type of each of verl's columns to hold the rows' values. A clash of types ends the run."""

    def run(self, batch: list[Row], context: Context) -> Iterator[RowError | None]:
        rows = [row for row in batch if _columns(row)]
        rows += islice((row for row in batch if not _columns(row)), 1)  # All such rows have the same types.
        try:
            _widen(rows, context)
        except ValueError:  # Go through them one by one, to find the row at fault.
            for row in rows:
                try:
                    _widen([row], context)
                except ValueError as error:
                    raise DataError(f"{context.file} row {row.number}: {error}") from None
        return iter([None] * len(batch))


def _columns(row: Row) -> dict[str, Any] | None:
    return row.chat.rl.columns if row.chat.rl else None


def _widen(rows: list[Row], context: Context) -> None:
    cells = [_columns(row) or {"reward_model": {"ground_truth": ""}} for row in rows]
    for name in dict.fromkeys(name for own in cells for name in own):
        # A declared struct would drop the keys that it lacks, and the ground truth may have been added or changed.
        declared = None if name == "reward_model" else context.declared_types.get(PASSED + name)
        context.contents.rl.widen(name, [own.get(name) for own in cells], declared)
