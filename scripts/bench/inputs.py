"""Large inputs grown from small real ones, in such a way that no cache gains from the growing."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from PIL import Image

WORD = re.compile(r"([^\W\d_]{3,})")
STRUCTURE = {"role", "type"}
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def alpaca(file: Path) -> list[dict[str, Any]]:
    return [
        {
            "messages": [
                {"role": "user", "content": "\n".join(filter(None, (row["instruction"], row["input"])))},
                {"role": "assistant", "content": row["output"]},
            ]
        }
        for row in json.loads(file.read_bytes())
    ]


def tool_calls(file: Path) -> list[dict[str, Any]]:
    def message(turn: dict[str, str]) -> dict[str, Any]:
        if turn["from"] != "function_call":
            return {"role": ROLES[turn["from"]], "content": turn["value"]}
        call = {"type": "function", "function": json.loads(turn["value"])}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    return [
        {
            "messages": [message(turn) for turn in row["conversations"]],
            "tools": [{"type": "function", "function": tool} for tool in json.loads(row["tools"] or "[]")],
        }
        for row in json.loads(file.read_bytes())
    ]


def grown_chats(chats: list[dict[str, Any]], rows: int) -> Iterator[dict[str, Any]]:
    """Copies of the chats, each with as many new words as the real ones have distinct words.

    A word that occurs n times is respelled with probability 1/n. A cache of words thus misses in every copy as often
    as it does on its first pass over the real text, which is more often than on a large real dataset.
    """
    counts = Counter(word for text in _texts(chats) for word in WORD.findall(text))
    letters: dict[bool, list[str]] = {True: [], False: []}
    for letter in "".join(counts).lower():
        letters[letter.isascii()].append(letter)
    chance = random.Random(0)

    def respelled(word: str) -> str:
        spelling = list(word)
        for place in chance.sample(range(1, len(word)), 2):
            spelling[place] = chance.choice(letters[word[place].isascii()])
        return "".join(spelling)

    def varied(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: varied(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [varied(item) for item in value]
        if not isinstance(value, str) or key in STRUCTURE:
            return value
        pieces = WORD.split(value)
        pieces[1::2] = [respelled(word) if chance.random() * counts[word] < 1 else word for word in pieces[1::2]]
        return "".join(pieces)

    for number, chat in enumerate(islice(cycle(chats), rows)):
        copy = varied(chat)
        copy["messages"][0]["content"] += f" ({number})"  # So that no row repeats, even by chance.
        if "tools" in copy:
            copy["tools"] = json.dumps(copy["tools"], ensure_ascii=False)
        yield copy


def grown_problems(source: Path, folder: Path, rows: int) -> Iterator[dict[str, Any]]:
    """Copies of the problems, each picture trimmed a little: other bytes and another size, at its own quality."""
    problems = [json.loads(line) for line in source.read_bytes().splitlines()]
    folder.mkdir(parents=True, exist_ok=True)
    for number, problem in enumerate(islice(cycle(problems), rows)):
        trim = divmod(number // len(problems), 6)
        with Image.open(source.parent / problem["image"]) as image:
            options = {"qtables": image.quantization} if image.format == "JPEG" else {}
            image.crop((*trim, *image.size)).save(folder / f"{number}.jpg", **options)
        question = problem["question"].replace("<image1>", "") + f" ({number})"
        yield {"question": question, "answer": problem["answer"], "image": f"{folder.name}/{number}.jpg"}


def written(path: Path, rows: Iterator[dict[str, Any]]) -> Path:
    """Write JSON Lines, unless an earlier run did."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".part").open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        path.with_suffix(".part").rename(path)
    return path


def head(source: Path, rows: int) -> Path:
    with source.open("rb") as lines:
        return written(source.with_stem(f"{source.stem}-first-{rows}"), map(json.loads, islice(lines, rows)))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
