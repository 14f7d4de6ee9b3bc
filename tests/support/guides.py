"""Carries out a guide's code blocks, as its reader would."""

import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from tests.support.reports import command

GUIDES = Path(__file__).resolve().parents[2] / "docs" / "guides"
_FILES = {"csv": "csv", "json": "jsonl", "yaml": "yaml", "python": "py"}  # A block's language, and its file's suffix.


class Followed(NamedTuple):
    printed: str
    names: dict  # What the guide's Python left behind.
    left: list[str]  # The `bash` blocks, which need another environment.


def guide_blocks(name):
    """Yield each block's language and text, and the paragraph before it."""
    text = (GUIDES / name).read_text()
    for before, language, block in re.findall(r"((?:^[^`\n].*\n|^`[^`].*\n)*)\n```(\w+)\n((?s:.*?))^```\n", text, re.M):
        yield language, block, before


def follow(name):
    """Add each file that the guide shows to the current folder, and run its commands and its Python in this process.

    A `text` block must be among what the commands have printed.
    """
    printed, names, left, done = "", {}, [], 0
    for language, block, before in guide_blocks(name):
        done += 1
        if language in _FILES and (files := re.findall(rf"`(\w+\.{_FILES[language]})`", before)):
            with open(files[-1], "a") as file:
                file.write(block)
        elif language == "python":
            exec(block, names)
        elif language == "sh":
            for line in block.replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(os.path.expandvars(line))
                assert program == "vlmprep"
                printed += command(*arguments).output
        elif language == "text":
            assert block in printed, printed
        else:
            assert language == "bash"
            left.append(block)
    assert 2 * done == (GUIDES / name).read_text().count("```")
    return Followed(printed, names, left)
