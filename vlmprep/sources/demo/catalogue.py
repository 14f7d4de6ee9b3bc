"""Chooses the problem for a row's index, with its numbers, wording, letters and look."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from random import Random

from vlmprep.sources.demo.drawing import Figure, Style, polar
from vlmprep.sources.demo.problems import CASES, Problem

_NAMES = "ABCDEFGHIJ"
_ALPHABETS = ["ABCDEFGHJK", "ABCDEFGHJK", "PQRSTUVWYZ", "KLMNPQRSTU", "EFGHJKLMNP"]
_SIZES = [(384, 288), (448, 336), (512, 384), (400, 400), (512, 320), (576, 384), (480, 480), (640, 400), (384, 448)]
_COLOURS = [  # Each gives the paper, ink, marks and shading.
    ("#ffffff", "#1f2937", "#dc2626", "#fee2e2"),
    ("#ffffff", "#111111", "#1d4ed8", "#dbeafe"),
    ("#fffbeb", "#44403c", "#b45309", "#fde9b0"),
    ("#f0f9ff", "#0c4a6e", "#be185d", "#c7e8fb"),
    ("#f7fdf8", "#14532d", "#7e22ce", "#d1f5dc"),
    ("#1e293b", "#f1f5f9", "#fcd34d", "#3b4c66"),
]


@dataclass
class Exercise:
    """One row of the demo before its figure is drawn."""

    id: str
    question: str
    answer: str
    figure: Figure
    style: Style


def compose(index: int) -> Exercise:
    build, case = _cases()[index]
    problem, random = build(*case), Random(f"row {index}")
    letters = str.maketrans(_NAMES, random.choice(_ALPHABETS))

    def lettered(text: str) -> str:
        return re.sub(r"\[([A-Z]+)]", lambda match: match[1].translate(letters), text)

    return Exercise(
        id=f"{index:03}-{build.__name__.replace('_', '-')}",
        question="<image>" + lettered(random.choice(problem.wordings)),
        answer=lettered(_answer(problem, random)),
        figure=_turned(problem.figure, random),
        style=Style(random.choice(_SIZES), *random.choice(_COLOURS), letters),
    )


@cache
def _cases() -> list[tuple[Callable[..., Problem], tuple[int, ...]]]:
    """Return every case once, shuffled. The types of problem take turns, each until its cases run out."""
    random = Random("cases")
    decks = [(build, random.sample(cases, len(cases))) for build, cases in random.sample([*CASES.items()], len(CASES))]
    turns = range(max(len(deck) for _, deck in decks))
    return [(build, deck[turn]) for turn in turns for build, deck in decks if turn < len(deck)]


def _answer(problem: Problem, random: Random) -> str:
    steps = [problem.rule, problem.working] if random.random() < 0.7 else [problem.working]
    return "\n".join([*steps, f"Answer: {problem.result}"])


def _turned(figure: Figure, random: Random) -> Figure:
    turn = polar(1, 0 if figure.upright or random.random() < 0.4 else random.randint(-25, 25))
    mirrored = random.random() < 0.5
    return figure.moved(lambda point: turn * (-point.conjugate() if mirrored else point))
