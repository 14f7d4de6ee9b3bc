"""Matches rows that hold whole conversations, such as OpenAI's, ShareGPT and LLaVA, and preference pairs."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from vlmprep.errors import RowError
from vlmprep.notes import Note
from vlmprep.records import Chat, Message, Part
from vlmprep.sources.layouts.columns import MEDIA_FIELDS, NAMES, ColumnPath, Columns, column_flag, folded
from vlmprep.sources.layouts.context import RowContext, TurnSyntax
from vlmprep.sources.layouts.layout import FieldValues, LayoutMatch
from vlmprep.sources.layouts.odd_turns import check_turns, note_useless_pair, pretraining_text, refuse_trees
from vlmprep.sources.layouts.questions import (
    NO_ANSWER,
    decode_turns,
    read_answer,
    read_prompt,
    take_prompt,
    take_response,
)
from vlmprep.sources.layouts.turns import as_turns, is_conversation, read_turns, role_of
from vlmprep.sources.layouts.usual import USUAL_CONVERSATIONS
from vlmprep.sources.layouts.values import (
    blank,
    is_boolean,
    listed,
    lowered,
    malformed,
    mostly,
    structured,
    unsupported,
)
from vlmprep.sources.layouts.vendors import texts_of

# The keys of a request to a vendor's API, as a whole row or as one cell.
_REQUEST_TURNS = ("messages", "contents", "conversations")
_REQUEST_SYSTEM = (("system",), ("systeminstruction",), ("system_instruction",))
_REQUEST_TOOLS = (("tools",), ("toolconfig", "tools"))

# Columns that may hold turns, but never the conversation.
_OTHER_TURNS = ("history", "chosen", "rejected", "preferred_output", "systeminstruction", "system_instruction")
_PROMPT_NAMES = " ".join(NAMES["prompt"]).split()
_REJECTED_MEDIA = re.compile(r"rejected_(image|audio|video)s?")
_SEVERAL_REJECTED = Note("several_rejected", "rows had several rejected answers, and gave a pair for each")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # How a turn starts in HH-RLHF's transcripts.


def match_conversation(columns: Columns) -> LayoutMatch | None:
    if not _take_messages(columns):
        return None
    chats = _sampled_turns(columns)
    is_unanswered = chats and all(role_of(chat[-1], columns.syntax) in ("user", "tool") for chat in chats)
    is_prompt = not columns.given("messages") and folded(columns.name_of("messages")) in _PROMPT_NAMES
    has_answers = (columns.given("response") or is_unanswered or is_prompt) and take_response(columns)
    _leave_out_repeated_tools(chats, columns)
    name = "sharegpt" if chats and "from" in lowered(chats[0][0]) else "messages"
    return LayoutMatch(name, partial(_build_conversation, bool(has_answers)), usual=USUAL_CONVERSATIONS)


def _take_messages(columns: Columns) -> bool:
    if not (found := _find_messages(columns)):
        if not columns.given("prompt"):
            refuse_trees(columns.find("prompt"), columns)
        return False
    refuse_trees(found, columns)
    _take_turns("messages", found, columns)
    _take_system_and_tools([()], columns)
    syntax = columns.syntax
    for first, *_ in _sampled_turns(columns)[:1]:
        role_key = next((key for key in syntax.role_keys if key in first), "role")
        content_key = next((key for key in syntax.content_keys if key in first), "content")
        columns.syntax = replace(syntax, usual_keys=(role_key, content_key))
    if not columns.given("messages"):
        columns.syntax = replace(columns.syntax, guessed_role=_guessed_role(found[0][0]))
    return True


def _guessed_role(name: str) -> Note:
    return Note(
        "guessed_role",
        "turns named no speaker, and were given to the user and the assistant in turn",
        f"If that is right, say so with {column_flag('messages', name)}. "
        f"If they are all questions, take the first with {column_flag('prompt', f'{name}.0')}.",
    )


def _take_turns(field: str, found: list[ColumnPath], columns: Columns) -> None:
    """Choose the columns for `field`. Where their cells are whole requests, choose the turns and tools inside them."""
    keys = set(map(_turns_key, columns.values(found)))
    if len(keys) == 1 and (key := keys.pop()):
        _take_system_and_tools(found, columns)
        found = [(*path, key) for path in found]
    columns.take(field, found)


def _turns_key(cell: Any) -> str | None:
    """Return the key under which a cell that is a whole request has its turns, or None for any other cell."""
    request = structured(cell)
    fields = lowered(request) if isinstance(request, dict) else {}
    return next((key for key in _REQUEST_TURNS if isinstance(fields.get(key), list)), None)


def _take_system_and_tools(requests: list[ColumnPath], columns: Columns) -> None:
    """Add the places where vendors keep the system prompt and the tools. The empty path stands for the row."""
    for field, places in (("system", _REQUEST_SYSTEM), ("tools", _REQUEST_TOOLS)):
        for request in () if field in columns.named else requests:
            if request:
                found = [(*request, *place) for place in places if columns.values([(*request, *place)])]
                if field == "tools" and not found:  # They may first appear below the sample.
                    found = [(*request, "tools")]
            else:  # The row's column of the usual name has been judged already.
                names = {folded(name): name for name in columns.free() if folded(name) not in columns.reserved}
                paths = [(names[name], *rest) for name, *rest in places if name != field and name in names]
                found = [path for path in paths if columns.values([path])]
            columns.chosen[field] = [*columns.chosen[field], *found]
    if any(map(_spells_text_parts, columns.values(columns.chosen["system"]))):
        columns.encoded.add("system")


def _spells_text_parts(cell: Any) -> bool:
    """Return whether a string is the JSON of a vendor's system prompt, as it is in a CSV file."""
    parts = structured(cell)
    if parts is cell or not all(isinstance(part, dict) for part in listed(parts) or ()):
        return False
    with suppress(RowError):
        return bool(texts_of(parts))
    return False


def _sampled_turns(columns: Columns) -> list[list[Any]]:
    return [turns for cell in columns.values(columns.chosen["messages"]) if (turns := as_turns(cell, columns.syntax))]


def _find_messages(columns: Columns) -> list[ColumnPath]:
    def is_request(cell: Any) -> bool:
        key = _turns_key(cell)
        return key is not None and is_conversation(lowered(structured(cell))[key], columns.syntax)

    def fits(cell: Any) -> bool:
        return is_conversation(cell, columns.syntax) or is_request(cell)

    if "messages" in columns.named:
        return columns.find("messages")
    if columns.given("prompt"):
        return []
    if found := columns.find("messages", fits=fits):
        return found
    if prompts := columns.find("prompt"):
        cells = columns.values(prompts)
        return prompts if cells and "prompt" not in columns.named and all(map(is_request, cells)) else []
    others = [folded(name) for name in columns.free() if folded(name) not in _OTHER_TURNS]
    return (
        columns.find("messages", [" ".join(others)], is_request)  # A logged response beside it may be a turn too.
        or columns.find("messages", [" ".join(others)], fits)
        or columns.find("messages", NAMES["messages"][:1], lambda cell: isinstance(structured(cell), list | dict))
        or columns.find("messages", ["data dialog dialogue turns"], _is_alternating)
    )


def _is_alternating(cell: Any) -> bool:
    """Return whether `cell` lists only the turns' texts, as UltraChat and DailyDialog do."""
    turns = structured(cell)
    return isinstance(turns, list) and len(turns) > 1 and all(type(turn) is str for turn in turns)


def _leave_out_repeated_tools(chats: list[list[Any]], columns: Columns) -> None:
    """Drop the tools column if the system turns list the tools, as Hermes does. A template would add them again."""
    if not columns.chosen["tools"] or columns.given("tools") or not chats:
        return
    if all(role_of(chat[0], columns.syntax) == "system" and "<tools>" in str(chat[0]) for chat in chats):
        name = columns.chosen.pop("tools")[0][0]
        flag = column_flag("tools", name)
        columns.hints.append(f"the system turns list the tools already; to add {name!r} as well, give {flag}")


def _build_conversation(has_answers: bool, chat: Chat, cells: FieldValues, context: RowContext) -> None:
    """Build a chat. `has_answers` says that the last answer has a column of its own."""
    cell = cells.get("messages")
    turns = cell if type(cell) is list else listed(cell)
    if turns and len(turns) == 1 and (text := pretraining_text(turns[0], cells, context)) is not None:
        chat.text = text
        return
    chat.messages = read_turns(cell if turns is None else turns, context) if turns or not blank(cell) else []
    if not chat.messages:
        raise malformed("the row's conversation is missing or empty")
    if "response" in cells:
        chat.messages += read_answer(cells["response"], chat.messages, context)
    elif has_answers and chat.messages[-1].role != "assistant":
        context.notes[NO_ANSWER] += 1
    check_turns(chat.messages, cells, context)


def match_preference(columns: Columns) -> LayoutMatch | None:
    """Match a prompt with a chosen and a rejected ending, or two whole conversations that start alike."""
    wants_one_side = columns.given("response") or "chosen" in columns.reserved
    if wants_one_side and not columns.given("rejected") and not columns.given("chosen"):
        return None
    rejected = columns.find("rejected", (*NAMES["rejected"], "non_preferred_output"), lambda cell: not is_boolean(cell))
    is_ignored = "rejected" in columns.named and not rejected
    media = [] if is_ignored else _rejected_media(columns)
    if not rejected and not media:
        if columns.given("chosen"):
            raise columns.error("there is a chosen answer but no rejected one", "Add --column rejected=NAME.")
        return None
    _take_turns("rejected", rejected, columns)
    answers = columns.chosen["rejected"]
    columns.chosen["rejected"] = answers + media
    _take_turns("chosen", columns.find("chosen", (*NAMES["chosen"], "preferred_output")), columns)
    match = _match_sides(answers, columns)
    if not media:
        return match
    columns.several.add("rejected")
    columns.encoded.discard("rejected")
    return match._replace(build=partial(_build_without_rejected_media, match.build, len(answers)))


def _rejected_media(columns: Columns) -> list[ColumnPath]:
    """Return the columns, such as ms-swift's `rejected_images`, that give the rejected side media of its own."""
    paths: list[ColumnPath] = [(name,) for name in columns.free() if _REJECTED_MEDIA.fullmatch(folded(name))]
    return [path for path in paths if not all(blank(structured(cell)) for cell in columns.values([path]))]


def _match_sides(rejected: list[ColumnPath], columns: Columns) -> LayoutMatch:
    has_chosen = bool(columns.chosen["chosen"])
    if rejected and not has_chosen and not columns.given("rejected") and folded(rejected[0][0]) == "rejected":
        raise columns.error(
            f"{rejected[0][0]!r} could hold rejected answers, but no column holds chosen ones",
            "Add --column chosen=NAME, or ignore it with --column rejected=",
        )
    decode_turns("chosen", columns)
    decode_turns("rejected", columns)
    endings = columns.values(columns.chosen["chosen"])
    whole = mostly(lambda cell: _whole(cell, columns.syntax), endings)
    if whole and not columns.given("prompt") and not columns.given("messages"):
        return LayoutMatch("preference", _build_pair_from_whole, "the prompt is the turns that both share")
    spells_lists = mostly(lambda cell: _are_endings(structured(cell), columns.syntax), columns.values(rejected))
    build = partial(_build_pair, spells_lists)
    if _take_messages(columns):
        return LayoutMatch("preference", build, "" if has_chosen else "the last turn is the chosen one")
    if not take_prompt(columns):
        raise columns.error("the preference pairs have no prompt", "Add --column prompt=NAME or messages=NAME.")
    if not has_chosen and not take_response(columns):
        raise columns.error("there is a rejected answer but no chosen one", "Add --column chosen=NAME.")
    return LayoutMatch("preference", build)


def _build_without_rejected_media(
    build: Callable[[Chat, FieldValues, RowContext], None],
    answers: int,
    chat: Chat,
    cells: FieldValues,
    context: RowContext,
) -> None:
    """Build a pair whose `rejected` field lists the cells of `answers` answer columns, and then those of its media."""
    values = cells.get("rejected", [])
    shared = [cells.get(field) for field in MEDIA_FIELDS]
    if any(not blank(structured(media)) and media not in shared for media in values[answers:]):
        raise unsupported(
            "the rejected side has media of its own, but a pair's sides share one prompt; "
            "to read the chosen side as a plain chat, give --column rejected="
        )
    answer = next((value for value in values[:answers] if not blank(value)), None)
    cells["rejected"] = as_turns(answer, context.syntax) or answer
    build(chat, cells, context)


def _whole(cell: Any, syntax: TurnSyntax) -> list[Any] | None:
    """Return the turns of an ending that brings its prompt with it, or None for any other ending."""
    if isinstance(cell, str) and (first := _SPEAKER.match(cell)) and first[1] == "Human":
        fragments = _SPEAKER.split(cell)[1:]
        return [{"role": role, "content": text} for role, text in zip(fragments[::2], fragments[1::2], strict=True)]
    turns = as_turns(cell, syntax)
    return turns if turns and len(turns) > 1 and role_of(turns[0], syntax) in ("system", "user") else None


def _build_pair_from_whole(chat: Chat, cells: FieldValues, context: RowContext) -> None:
    chosen = read_turns(_whole(cells.get("chosen"), context.syntax) or [], context)
    rejected = read_turns(_whole(cells.get("rejected"), context.syntax) or [], context)
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    _set_pair(chat, chosen[:shared], chosen[shared:], [rejected[shared:]], cells, context)


def _build_pair(spells_lists: bool, chat: Chat, cells: FieldValues, context: RowContext) -> None:
    """Build a pair. `spells_lists` says that a rejected cell may be a list of answers in JSON text, as in CSV."""
    prompt = read_turns(cells["messages"], context) if "messages" in cells else read_prompt(cells, context)
    chosen = _ending(cells.get("chosen", cells.get("response")), prompt, context)
    if prompt and prompt[-1].role == "assistant" and chosen in ([], prompt[-1:]):
        chosen = [prompt.pop()]
    cell = cells.get("rejected")
    rivals = structured(cell) if spells_lists else cell
    if type(rivals) is not list or not _are_endings(rivals, context.syntax) or _is_a_list(chosen):
        rivals = [cell]
    _set_pair(chat, prompt, chosen, [_ending(rival, prompt, context) for rival in rivals], cells, context)


def _are_endings(cell: Any, syntax: TurnSyntax) -> bool:
    """Return whether `cell` lists endings, each of them a string or a list of turns."""
    if not isinstance(cell, list) or not cell:
        return False
    return all(type(item) is str or (isinstance(item, list) and as_turns(item, syntax)) for item in cell)


def _is_a_list(ending: list[Message]) -> bool:
    """Return whether an answer is a list in JSON. If the chosen one is, a rejected list is one answer as well."""
    return any(isinstance(structured(part.text), list) for message in ending for part in message.content)


def _ending(cell: Any, prompt: list[Message], context: RowContext) -> list[Message]:
    return [] if blank(cell) and cell != "" else read_answer(cell, prompt, context)


def _set_pair(
    chat: Chat,
    prompt: list[Message],
    chosen: list[Message],
    rivals: list[list[Message]],
    cells: FieldValues,
    context: RowContext,
) -> None:
    for side, ending in (("chosen", chosen), *(("rejected", rival) for rival in rivals)):
        if not ending:
            raise malformed(f"the {side} side is missing")
        if ending[0].role != "assistant":
            raise malformed(f"the {side} side leaves the shared prompt at a {ending[0].role} turn, not at an answer")
    if not prompt:
        raise malformed("the chosen and rejected sides share no prompt")
    check_turns(prompt + chosen, cells, context)
    chat.messages, chat.chosen, chat.rejected = prompt, chosen, rivals[0]
    note_useless_pair(chosen, rivals, context)
    if len(rivals) > 1:
        if any(type(part) is not Part for rival in rivals for message in rival for part in message.content):
            raise unsupported("media in a rejected ending; only the shared prompt can hold media")
        context.more_rejected = rivals[1:]
        context.notes[_SEVERAL_REJECTED] += 1
