"""The samples in a stored row, whichever stage or target wrote it."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from vlmprep.records import MASKED, MEDIA_KINDS, Media, MediaKind
from vlmprep.report.samples.decoding import Decoder
from vlmprep.report.samples.views import Block, Piece, View

Row = dict[str, Any]

_NOT_CONTENT = {"id", "source", *(f"{kind}s" for kind in MEDIA_KINDS)}


def samples_of(row: Row) -> list[Row]:
    """A pack's samples, each as a tokenized row. Any other row is its own only sample."""
    if "seq_lengths" not in row:
        return [row]
    counts = {"input_ids": row["seq_lengths"], "labels": row["seq_lengths"]}
    counts |= {f"{kind}s": row[f"{kind}_counts"] for kind in MEDIA_KINDS}
    items = {name: iter(row[name]) for name in counts}
    return [
        {"id": id, "source": source} | {name: list(islice(items[name], counts[name][at])) for name in counts}
        for at, (id, source) in enumerate(zip(row["ids"], row["sources"], strict=True))
    ]


def view_of(sample: Row, decoder: Decoder) -> View:
    view = View(str(sample.get("id") or ""), sample.get("source") or "", [], list(_media(sample)))
    prefixes = [name.removesuffix("input_ids") for name in sample if name.endswith("input_ids")]
    for prefix in prefixes:
        ids, labels = sample[f"{prefix}input_ids"], sample[f"{prefix}labels"]
        title = {True: "desirable", False: "undesirable", None: prefix.rstrip("_")}[sample.get("label")]
        view.blocks.append(Block(title, decoder.pieces(ids, labels)))
        view.tokens += len(ids)
        view.supervised_tokens += len(labels) - labels.count(MASKED)
    if not prefixes:
        for name, value in sample.items():
            if name not in _NOT_CONTENT and value not in (None, []):
                view.blocks += _column(name, value)
    return view


def _media(sample: Row) -> Iterator[tuple[MediaKind, Media]]:
    for kind in MEDIA_KINDS:
        for item in sample.get(f"{kind}s") or []:
            if isinstance(item, dict):
                yield kind, Media(item.get("bytes"), item.get("path") or item.get(kind))
            else:
                yield kind, Media(path=item)


def _column(name: str, value: Any) -> list[Block]:
    if isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value):
        side = "" if name in ("messages", "prompt") else f"{name}: "
        return [block for turn in value for block in _turn(side + turn["role"], turn)]
    return [Block(name, [_piece(value)])]


def _turn(title: str, turn: Row) -> Iterator[Block]:
    title += f" {turn['name']}" if turn.get("name") else ""
    title += " (weight 0)" if turn.get("weight") == 0 else ""
    if turn.get("reasoning_content"):
        yield Block(f"{title}, reasoning", [_piece(turn["reasoning_content"])])
    content = turn.get("content") or []
    if content or not turn.get("tool_calls"):
        yield Block(title, [_part(part) for part in content] if isinstance(content, list) else [_piece(content)])
    for call in turn.get("tool_calls") or []:
        call = call.get("function", call) if isinstance(call, dict) else {"name": "", "arguments": call}
        yield Block(f"{title}, calling {call['name']}", [_piece(call["arguments"])])


def _part(part: Any) -> Piece:
    kind = part.get("type") if isinstance(part, dict) else None
    return Piece(kind, "media") if kind in MEDIA_KINDS else _piece(part["text"] if kind == "text" else part)


def _piece(value: Any) -> Piece:
    return Piece(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr))
