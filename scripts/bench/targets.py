"""The figures that vlmprep is held to, and the table that shows them beside what was measured."""

from typing import NamedTuple

from scripts.bench.process import table


class Report(NamedTuple):
    """What one part of the benchmark found."""

    details: str
    figures: dict[str, float]  # By their keys in `GOALS`.


class Goal(NamedTuple):
    """A figure that must be reached, and a better one to aim for."""

    work: str
    must: float
    aim: float | None
    form: str = "{:.1f}×"
    is_cost: bool = False  # Whether less is better.

    def reached(self, figure: float) -> str:
        for name, bound in (("aim", self.aim), ("must", self.must)):
            if bound is not None and (figure <= bound if self.is_cost else figure >= bound):
                return name
        return "**neither**"


GOALS = {
    "english": Goal("English chats, against TRL", 10, 20),
    "chinese": Goal("Chinese chats, against TRL", 7, 12),
    "tools": Goal("Tool-call chats, against TRL", 7, 12),
    "sentencepiece": Goal("A SentencePiece-style tokenizer, against TRL", 5, 10),
    "tekken": Goal("The Tekken tokenizer, against TRL", 5, 10),
    "o200k": Goal("The o200k tokenizer, against TRL", 5, 10),
    "smolvlm": Goal("Images on SmolVLM, against the reference processor", 70, 100, "{:.0f}×"),
    "qwen2-vl drafts": Goal("An image row on Qwen2-VL, in draft decodes of its image", 2.5, 1.5, "{:.2f}", True),
    "S3": Goal("Images on S3 with 20 ms a request, rows a second for a worker", 200, 500, "{:,.0f}"),
    "HTTP": Goal("Images on the web, likewise", 200, 500, "{:,.0f}"),
    "reads-200k": Goal(
        "Bytes read from a remote work folder over those needed, 200,000 rows", 1.5, 1.1, "{:.2f}", True
    ),
    "reads-2m": Goal("The same, 2 million rows", 1.5, 1.1, "{:.2f}", True),
    "driver": Goal("The driver's memory, planning 100 million made-up rows", 2, None, "{:.2f} GB", True),
}


def summary(figures: dict[str, float]) -> str:
    """Return a table of all goals. One whose part was not run says so."""
    rows = []
    for key, goal in GOALS.items():
        figure = figures.get(key)
        bounds = [goal.form.format(goal.must), "flat" if goal.aim is None else goal.form.format(goal.aim)]
        measured, reached = ("not run", "") if figure is None else (goal.form.format(figure), goal.reached(figure))
        rows.append([goal.work, measured, *bounds, reached])
    return table("work|measured|must|aim|reached", rows)
