"""Messages and the progress bar, on standard error."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOG_SECONDS = 15.0


def say(message: str) -> None:
    console.print(message)


class Bar:
    """Progress of one round. The time left is from the measured cost of a step on each problem.

    Without a terminal it prints a line now and then.
    """

    def __init__(self, title: str, work: dict[str, int], trials: int) -> None:
        self._title, self._trials, self._finished = title, trials, 0
        self._left, self._done = dict(work), dict.fromkeys(work, 0)
        self._spent = dict.fromkeys(work, 0.0)
        self.seconds_left: float | None = None
        self._last = self._logged = time.monotonic()
        columns = TextColumn(title), BarColumn(), TextColumn("{task.description}")
        self._progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task = self._progress.add_task("", total=sum(work.values()))
        self._progress.start()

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
        left = timedelta(seconds=round(self.seconds_left))
        text = f"{self._finished}/{self._trials} trials, about {left} left"
        self._progress.update(self._task, advance=steps, description=text)
        if not console.is_terminal and now - self._logged > _LOG_SECONDS:
            self._logged = now
            say(f"{self._title}: {text}")

    def close(self) -> None:
        if console.is_terminal:
            self._progress.stop()
