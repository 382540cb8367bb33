"""Messages and progress, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TextIO

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOG_SECONDS = 15.0
_WIDTH, _BAR_WIDTH = 80, 12
# Room for the ^C that a terminal echoes, which would otherwise wrap and leave the line behind.
_MARGIN = 3
_ERASE_LINE = "\r\x1b[2K"
# Each serves from two of its kind on.
_UNITS = {"h": 3600, "min": 60}


def say(message: str) -> None:
    console.print(message)


def can_redraw() -> bool:
    """FORCE_COLOR makes a log pass for a terminal with rich."""
    return console.is_interactive and console.file.isatty()


@dataclass
class Glance:
    """What the display shows."""

    phase: str
    trials_done: int
    trials: int
    share_done: float
    # The least and the most, if they are known.
    seconds_left: tuple[float, float] | None


def _time_left(least: float, most: float) -> str:
    unit, seconds = next((each for each in _UNITS.items() if most >= 2 * each[1]), ("s", 1))
    low, high = (max(1, round(end / seconds)) for end in (least, most))
    return f"about {high} {unit} left" if low == high else f"{low} to {high} {unit} left"


def _line(glance: Glance) -> Table:
    text = f"{_time_left(*glance.seconds_left)}; {glance.phase}" if glance.seconds_left else glance.phase
    text += f": {glance.trials_done:,}/{glance.trials:,}" * bool(glance.trials)
    line = Table.grid(padding=(0, 1), expand=True)
    line.width = min(_WIDTH, console.width) - _MARGIN
    line.add_column(width=_BAR_WIDTH + 1)
    line.add_column(ratio=1, no_wrap=True, overflow="ellipsis")
    line.add_row(ProgressBar(1, glance.share_done, _BAR_WIDTH), text)
    return line


@contextmanager
def displaying(glance: Callable[[], Glance]) -> Iterator[None]:
    """On a terminal, one line that is redrawn below all messages, and is gone at the end."""
    if not can_redraw():
        yield
        return
    with Live(
        console=console, transient=True, redirect_stdout=sys.stdout.isatty(), get_renderable=lambda: _line(glance())
    ):
        console.show_cursor()  # A run that is suspended or killed couldn't bring it back.
        yield


class _OverDisplay:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._held, self._starts_line = stream, "", True

    def write(self, text: str) -> int:
        """A line goes out whole, or a redraw might erase its start."""
        self._held += text
        if "\n" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        text, self._held = self._held, ""
        if text:
            self._stream.write(_ERASE_LINE * self._starts_line + text)
            self._starts_line = text.endswith("\n")
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def print_over_display() -> None:
    """For a worker, which shares the terminal: its lines take the display's place, and that is drawn again below."""
    if can_redraw():
        sys.stdout, sys.stderr = _OverDisplay(sys.stdout), _OverDisplay(sys.stderr)


class RoundProgress:
    """The time left is from the measured cost of a step on each problem.

    Without a terminal it prints a line now and then.
    """

    def __init__(self, title: str, work: dict[str, int], trials: int) -> None:
        self._title, self._trials, self._finished = title, trials, 0
        self._left, self._done = dict(work), dict.fromkeys(work, 0)
        self._spent = dict.fromkeys(work, 0.0)
        self.seconds_left: float | None = None
        self._last = self._logged = time.monotonic()

    def advance(self, problem: str, steps: int, trials: int = 0) -> None:
        now = time.monotonic()
        self._spent[problem] += now - self._last
        self._last = now
        self._done[problem] += steps
        self._left[problem] -= steps
        self._finished += trials
        overall = sum(self._spent.values()) / max(1, sum(self._done.values()))
        rates = {name: self._spent[name] / done if done > 0 else overall for name, done in self._done.items()}
        self.seconds_left = max(0, sum(self._left[name] * rate for name, rate in rates.items()))
        if now - self._logged > _LOG_SECONDS and not can_redraw():
            self._logged, left = now, timedelta(seconds=round(self.seconds_left))
            say(f"{self._title}: {self._finished}/{self._trials} trials, about {left} left")

    def glance(self) -> Glance:
        done, left = sum(self._done.values()), self.seconds_left
        share = done / max(1, done + sum(self._left.values()))
        return Glance(self._title, self._finished, self._trials, share, None if left is None else (left, left))
