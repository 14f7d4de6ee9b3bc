"""Find the assistant's turns in a rendered chat.

The chat is rendered a second time with marks around all its texts. That shows where each text went, whatever the
template trims, moves or drops. Headers and stop tokens are then looked for only in what the template wrote itself.
"""

import re
from bisect import bisect_left
from functools import partial

from msgspec import Struct

from vlmprep.encoding.marks import CLOSE, KEY, OPEN, rewrite, split_cores
from vlmprep.encoding.template.dialect import Boundaries, Dialect, under_system
from vlmprep.errors import RowError
from vlmprep.notes import Note
from vlmprep.records import Message, Reason, ToolCall

_MARK = re.compile(rf"{KEY}([12])(\d{{7}})")
_DROPPED = {
    "assistant": Note("assistant_text_dropped", "chats lost some of the assistant's text, as the template drops it"),
    "system": Note("system_prompt_dropped", "chats lost a system prompt, as the template drops it"),
}
_STOPS_EARLY = Note(
    "text_moved_after_result",
    "chats have text beside a tool call, which the template moves to after the result, with a stop token",
    "The model learns to stop there without answering. Take that text out with --map.",
)


class Losses(Struct, frozen=True):
    """What a template left out of a chat. What a turn lost matters only if it is supervised."""

    notes: frozenset[Note]
    reasoning: frozenset[int]  # The indices of the messages that lost theirs.
    stops: frozenset[int]
    prompts: frozenset[int]  # Those that lack the end of the generation prompt, such as an empty think block.


class Rendering(Struct, gc=False):
    """A rendered chat, with the places of the assistant's turns."""

    text: str
    turns: list[tuple[int, int, int]]  # A message's index, and the start and end of text that it generates.
    losses: Losses | None = None


class _Placed(Struct, gc=False):
    """The place of one of a message's texts in the rendering."""

    start: int
    end: int
    message: int


def render_turns(dialect: Dialect, boundaries: Boundaries, messages: list[Message], tools: str | None) -> Rendering:
    """Render a chat with Jinja, and find its turns."""
    text = dialect.render(messages, tools)
    cores: list[tuple[int, str]] = []
    marked = [rewrite(message, partial(_mark, cores, index, message.role)) for index, message in enumerate(messages)]
    pieces = _MARK.split(dialect.render(marked, tools))
    del marked  # Each copy counts where a row is huge.
    if messages[0].role == "system":
        boundaries = under_system(dialect, boundaries, messages[0])
        _pass_over_system(pieces, text, cores)
    placed, missing = _read_marks(pieces, text, cores)
    for _, what in missing:
        if what not in _DROPPED and what != "reasoning":
            raise _unsupported(f"The chat template leaves out the text of a {what} turn.")
    scan = _Scan(text, messages, placed, boundaries)
    for index, message in enumerate(messages):
        if message.role == "assistant":
            scan.find_turn(index)
    notes = frozenset(_DROPPED[what] for _, what in missing if what in _DROPPED)
    reasoning = frozenset(index for index, what in missing if what == "reasoning")
    notes |= {_STOPS_EARLY} if scan.stops_early else set()
    losses = None
    if missing or notes or scan.unstopped or scan.unprompted:
        losses = Losses(notes, reasoning, frozenset(scan.unstopped), frozenset(scan.unprompted))
    return Rendering(text, sorted(scan.turns, key=lambda turn: turn[1]), losses)


def _unsupported(cause: str) -> RowError:
    return RowError(Reason.UNSUPPORTED_CONTENT, f"{cause} Change the row, or give another --chat-template.")


def _mark(cores: list[tuple[int, str]], index: int, role: str, text: str, is_reasoning: bool) -> str:
    pieces = split_cores(text)
    for at in range(1, len(pieces), 2):
        thinks = is_reasoning or (role == "assistant" and any("</think>" in edge for edge in pieces[at + 1 :: 2]))
        pieces[at] = f"{OPEN}{len(cores):07}{pieces[at]}{CLOSE}{len(cores):07}"
        cores.append((index, "reasoning" if thinks else role))
    return "".join(pieces)


def _pass_over_system(pieces: list[str], text: str, cores: list[tuple[int, str]]) -> None:
    """Put the unmarked text into `pieces` for all that precedes the question after the system prompt.

    No answer is there, so it does no harm if marks change that part. They do on SmolLM3, which takes `/no_think` out
    of a system prompt, trims the rest, and writes its own if nothing is left.
    """
    first = next((at for at in range(2, len(pieces), 3) if cores[int(pieces[at])][0] > 0), None)
    if first is not None and cores[int(pieces[first])] == (1, "user"):
        rest = "".join(pieces[first + 1 :: 3])
        if text.endswith(rest):
            pieces[:first:3] = [text[: len(text) - len(rest)], *[""] * (first // 3)]


def _read_marks(
    pieces: list[str], text: str, cores: list[tuple[int, str]]
) -> tuple[list[_Placed], list[tuple[int, str]]]:
    """Return the places of the texts, in order, and the texts that did not come through whole.

    `pieces` is the marked rendering, split at its marks.
    """
    if "".join(pieces[::3]) != text:
        raise _unsupported("The chat template acts on this chat's wording, so its turns cannot be found safely.")
    placed: list[_Placed] = []
    whole = set()
    position, opened = 0, None
    for before, side, number in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
        position += len(before)
        if side == "2" and opened == number:
            whole.add(int(number))
            placed[-1].end = position
        else:  # A closing mark alone is what is left of a text whose start the template cut off.
            placed.append(_Placed(position, position, cores[int(number)][0]))
        opened = number if side == "1" else None
    return placed, [core for number, core in enumerate(cores) if number not in whole]


class _Scan:
    """A single pass through the rendering that finds the assistant's turns in order."""

    def __init__(self, text: str, messages: list[Message], placed: list[_Placed], boundaries: Boundaries) -> None:
        self._text, self._messages, self._placed, self._boundaries = text, messages, placed, boundaries
        self.turns: list[tuple[int, int, int]] = []
        self.unstopped: list[int] = []  # The messages that no stop token ends.
        self.unprompted: list[int] = []
        self.stops_early = False
        self._cursor = 0  # Everything before it belongs to earlier messages.
        self._passed = 0  # How many messages the cursor has passed.
        self._turn_end = -1
        self._of: dict[int, list[_Placed]] = {}
        for place in placed:
            self._of.setdefault(place.message, []).append(place)

    def find_turn(self, index: int) -> None:
        places, calls = self._of.get(index, []), self._messages[index].tool_calls or []
        unclosed = self._pass_messages_before(index, places)
        ahead = bisect_left(self._placed, self._cursor, key=lambda place: place.start)
        later = (self._placed[at] for at in range(ahead, len(self._placed)))
        limit = next((place.start for place in later if place.message != index), len(self._text))
        own = [place for place in places if self._cursor <= place.start and place.end <= limit]
        start = self._start(index, unclosed, own[0].start if own else limit, bool(own))
        if start is None and (calls or places):
            raise _unsupported("The chat template writes no header before one of the assistant's turns.")
        if start is not None:
            self._cursor = self._turn_end = end = self._end(index, calls, own, start, limit)
            if own or calls:
                self.turns.append((index, start, end))
            for place in places:
                if not start <= place.start <= end:
                    self._add_moved(place)
        self._passed = index + 1

    def _pass_messages_before(self, index: int, own: list[_Placed]) -> int:
        """Move the cursor to the last text of the earlier messages, and return how many of them end after it."""
        unclosed = 0
        for earlier in range(self._passed, index):
            unclosed += self._messages[earlier].role == self._messages[index - 1].role
            for place in self._of.get(earlier, ()):
                if not own or place.end <= own[-1].start:  # Some templates move the system prompt to a later turn.
                    self._cursor, unclosed = max(self._cursor, place.end), 1
        return unclosed

    def _start(self, index: int, unclosed: int, limit: int, at_text: bool) -> int | None:
        """Return where the generation prompt ends. `limit` is the turn's first text or else the next turn's."""
        previous = self._messages[index - 1].role if index else None
        usual = self._boundaries.after_user
        opening = self._boundaries.after_tool if previous == "tool" else usual
        leads = [(opening.lead, opening)] if previous in ("user", "tool") else []
        for lead, source in [*leads, (opening.header, opening), (usual.header, usual)]:
            if lead and (found := self._text.find(lead, self._cursor, limit)) >= 0:
                for _ in range(0 if source.header else unclosed - 1):  # Without a header, each message ends alike.
                    found = max(found, self._text.find(lead, found + 1, limit))
                return self._after_prefill(index, source.prefill, found + len(lead), limit)
        if self._cursor == self._turn_end:  # The turn goes on from the one before.
            return limit - len(self._text[self._cursor : limit].lstrip())
        return limit if at_text else None

    def _after_prefill(self, index: int, prefill: list[str], position: int, limit: int) -> int:
        for at, atom in enumerate(prefill):
            if not self._text.startswith(atom, position, limit):
                self.unprompted += [index] * bool("".join(prefill[at:]).strip())
                break
            position += len(atom)
        return position

    def _end(self, index: int, calls: list[ToolCall], own: list[_Placed], start: int, limit: int) -> int:
        """Return the end of the first stop token that follows the turn's calls or, with none, its texts."""
        position = own[-1].end if own and not calls else start
        for call in calls:
            if (position := self._after(call.name, position, limit, own)) < 0:
                raise _unsupported(f"The chat template leaves out the call of {call.name}.")
        ends = []
        for stop in self._boundaries.stops:
            end = position
            for _ in range(1 + (calls[-1].arguments.count(stop) if calls else 0)):
                if (end := self._after(stop, end, limit, own)) < 0:
                    break
            else:
                ends.append(end)
        if ends:
            return min(ends)
        if calls and limit < len(self._text):
            raise _unsupported("The chat template leaves out a tool call, or does not mark where it ends.")
        self.unstopped += [index] * bool(own or calls)
        return len(self._text.rstrip()) if calls else position

    def _after(self, word: str, position: int, limit: int, own: list[_Placed]) -> int:
        """Return the end of the next `word` outside the turn's texts, or -1."""
        found = self._text.find(word, position, limit)
        for place in own:
            if place.start <= found < place.end:
                found = self._text.find(word, place.end, limit)
        return found + len(word) if found >= 0 else -1

    def _add_moved(self, place: _Placed) -> None:
        """Add text that the template moved out of its turn, as Gemma 4 puts it after the results of the calls."""
        stop = next((stop for stop in self._boundaries.stops if self._text.startswith(stop, place.end)), "")
        self.turns.append((place.message, place.start, place.end + len(stop)))
        self.stops_early |= bool(stop) and place.end + len(stop) < self._placed[-1].end
        if place.start >= self._cursor:
            self._cursor = self._turn_end = place.end + len(stop)
