"""Prints for the commands: messages and progress go to stderr, and reports and JSON to stdout."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import msgspec

from vlmprep.engine.progress import Reporter
from vlmprep.report.text import byte_size, counted, duration, printable
from vlmprep.storage import redact

if TYPE_CHECKING:
    from vlmprep.dataset.manifest import Estimate, Manifest

_LOG_INTERVAL = 10  # The seconds between lines of progress in a log.


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=msgspec.to_builtins), flush=True)


def print_lines(lines: list[str]) -> None:
    """Print the lines and flush them, so that a closed pipe is met here, where the command ends quietly on it."""
    print("\n".join(lines), flush=True)


def show_error(message: str) -> None:
    Terminal().say(f"error: {redact(message)}")


class Terminal(Reporter):
    """The command line's reporter. It shows progress as a bar on a terminal, and as occasional lines in a log."""

    def say(self, message: str) -> None:
        print(printable(message), file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        self.say(f"warning: {message}")

    def place(self, location: str) -> str:
        return redact(location)

    def summary(self, manifest: "Manifest", location: str) -> None:
        """Print the summary that ends a run on stderr."""
        from vlmprep.report.overview import run_summary
        from vlmprep.report.screen import Screen

        print("", *run_summary(manifest, self.place(location), Screen.of(sys.stderr)), sep="\n", file=sys.stderr)

    def estimate(self, expected: "Estimate", as_json: bool) -> None:
        """Print what a dry run expects on stdout: one example and the estimated figures, or all of it as JSON."""
        from vlmprep.report.advice import advise
        from vlmprep.report.overview import estimate_summary
        from vlmprep.report.samples import load_decoder, view_of
        from vlmprep.report.screen import Screen
        from vlmprep.report.transcript import transcript

        if as_json:
            print_json({**expected, "advice": advise(expected)})
            return
        screen = Screen.of(sys.stdout)
        if example := expected["dry_run"]["example"]:
            view = view_of(example, load_decoder(expected, None, self.warn))
            print_lines(["", *transcript(view, "example", screen)])
        print_lines(["", *estimate_summary(expected, screen)])

    @contextmanager
    def phase(self, name: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
        meter = _Meter(total, unit, done)
        display = self._bar if sys.stderr.isatty() else self._lines
        with display(name, meter) as show:

            def advance(amount: int) -> None:
                meter.done = min(total, meter.done + amount)  # A retried task counts its rows again.
                show()

            yield advance
        if total > done and (unit == "rows" or (meter.elapsed > 1 and meter.done == total)):
            self.say(f"{name}: {meter.final()}")

    @contextmanager
    def _lines(self, name: str, meter: "_Meter") -> Iterator[Callable[[], None]]:
        due = 2.0

        def show() -> None:
            nonlocal due
            if meter.elapsed >= due:
                due = meter.elapsed + _LOG_INTERVAL
                self.say(f"{name}: {meter}")

        yield show

    @contextmanager
    def _bar(self, name: str, meter: "_Meter") -> Iterator[Callable[[], None]]:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, SpinnerColumn

        columns = SpinnerColumn(), name, BarColumn(bar_width=20), "{task.description}"
        with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=5) as progress:
            task = progress.add_task(str(meter), total=meter.total, completed=meter.done)
            yield lambda: progress.update(task, completed=meter.done, description=str(meter))


class _Meter:
    """The progress of one phase, which prints as the share done, the rate and the time left."""

    def __init__(self, total: int, unit: str, done: int) -> None:
        self.total = total
        self.done = self._done_before = done
        self._unit = unit
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def __str__(self) -> str:
        text = f"{self.done / max(self.total, 1):.0%} of {self._amount(self.total)}"
        if rate := (self.done - self._done_before) / self.elapsed:
            text += self._rate(rate, ", {}") + f", {duration((self.total - self.done) / rate)} left"
        return text

    def final(self) -> str:
        amount = self.total - self._done_before
        return f"{self._amount(amount)} in {duration(self.elapsed)}" + self._rate(amount / self.elapsed, " ({})")

    def _rate(self, rate: float, form: str) -> str:
        return form.format(f"{self._amount(rate)}/s") if rate >= 2 else ""

    def _amount(self, amount: float) -> str:
        return byte_size(amount) if self._unit == "bytes" else counted(round(amount), self._unit.removesuffix("s"))
