"""Keeping a run's status file up to date. The run only notes what happens, and a thread sums it up and writes it."""

import contextlib
import statistics
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from psgd_bench.results.analysis.standings import Standing, add_standings
from psgd_bench.results.storage.folder import STATUS
from psgd_bench.results.storage.records import Trial
from psgd_bench.results.storage.status import Owner, Running, Status, read_status, write_status
from psgd_bench.runners.planning.plan import PlannedEntry
from psgd_bench.runners.progress import Glance, RoundProgress
from psgd_bench.runners.rounds.contest import Outcomes, Round
from psgd_bench.runners.rounds.entries import RunningEntry
from psgd_bench.runners.training import jobs

_STARTING = "loading the suite"
_SECONDS_BETWEEN = 1.0
# With very many trials, it writes less often rather than take more of a core than this.
_MAX_SHARE = 0.01
# A problem's label, and a contestant's.
_Names = tuple[str, str]


@dataclass
class _Job:
    shown: Running
    # When it had done `first_step` steps.
    since: float = field(default_factory=time.monotonic)
    first_step: int = 0


@dataclass
class _Pace:
    """The seconds of a trial's step. Those of a stack lie between its own step's, and each member's share of that."""

    low: float
    high: float


def _names(entry: PlannedEntry) -> _Names:
    return entry.problem.label, entry.label


class LiveStatus:
    """It writes while it is entered, for which the folder must be locked."""

    def __init__(self, folder: Path, suite: str) -> None:
        self._folder, self._suite, self._started = folder, suite, time.time()
        self._phase = _STARTING
        self._round: list[Trial] = []
        self._asked: dict[_Names, tuple[PlannedEntry, list[Trial]]] = {}
        self._outcomes: Outcomes = {}
        self._jobs: dict[str, _Job] = {}
        self._paces: dict[_Names, _Pace] = {}
        # The least and the most steps of the rounds after this one, or None where a length is still to be measured.
        self._to_come: dict[_Names, list[tuple[int, int]]] | None = None
        self._width = 1
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self.progress: RoundProgress | None = None
        # For the display: when the rounds began, the latest estimate of their earliest and latest end, and its bar.
        self._first_round_at: float | None = None
        self._ends: tuple[float, float] | None = None
        self._share_done = 0.0

    def __enter__(self) -> Self:
        self._earlier, self._owner = read_status(self._folder), Owner.this_process()
        self._write(self._snapshot())
        self._thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._ended.set()
        self._thread.join()
        status = self._snapshot()
        status.end("finished" if error is None else "failed" if isinstance(error, Exception) else "interrupted")
        status.error = str(error) or type(error).__name__ if isinstance(error, Exception) else None
        if self._phase != _STARTING:
            self._write(status)
        elif self._earlier:  # Nothing ran, so the folder is as the run before left it.
            self._write(self._earlier)
        else:
            with contextlib.suppress(OSError):
                (self._folder / STATUS).unlink()

    def begin_round(self, round_: Round, entries: list[RunningEntry], outcomes: Outcomes) -> None:
        to_come = {_names(entry.planned): [entry.steps_to_come(end) for end in (0, 1)] for entry in entries}
        with self._lock:
            self._phase, self._round = round_.title, [trial for _, trial in round_.wanted]
            self._outcomes, self.progress = outcomes, None
            self._first_round_at = self._first_round_at or time.monotonic()
            self._to_come = None if any(entry.planned.unmeasured for entry in entries) else to_come
            for entry, trial in round_.wanted:
                if trial.phase != "pilot":
                    self._asked.setdefault(_names(entry), (entry, []))[1].append(trial)

    def begin_wrapping_up(self, phase: str) -> None:
        with self._lock:
            self._phase, self._round, self.progress = phase, [], None
            self._ends, self._share_done = None, 1.0

    def glance(self) -> Glance:
        """An estimate counts down until there is a new one, and the bar never goes back."""
        with self._lock:
            now, left = time.monotonic(), None
            if self._ends and self._first_round_at:
                left = max(0.0, self._ends[0] - now), max(0.0, self._ends[1] - now)
                spent = now - self._first_round_at
                self._share_done = max(self._share_done, spent / (spent + statistics.fmean(left) + 1))
            trials = self.progress.glance() if self.progress else Glance(self._phase, 0, 0, 0.0, None)
            return replace(trials, share_done=self._share_done, seconds_left=left)

    def hear(self, entry: PlannedEntry, job: jobs.Job, event: jobs.Event) -> None:
        key = job.key
        with self._lock:
            match event, self._jobs.get(key):
                case jobs.Started(), _:
                    self._jobs[key] = _Job(Running(*_names(entry), len(job.trials), 0, job.trials[0].steps))
                    self._width = max(self._width, len(self._jobs))
                case jobs.Resumed(step), _Job() as found:
                    found.shown.step = found.first_step = step
                case jobs.Stepped(steps), _Job() as found:
                    self._advance(found, steps)
                case jobs.Finished(results), _Job() as found:
                    if all(result and result.outcome.status == "ok" for result in results):
                        self._advance(found, found.shown.steps)
                    del self._jobs[key]

    def _advance(self, job: _Job, step: int) -> None:
        job.shown.step = step
        each = (time.monotonic() - job.since) / max(1, step - job.first_step)
        self._paces[job.shown.problem, job.shown.optimizer] = _Pace(each / job.shown.trials, each)

    def _later_seconds(self) -> tuple[float, float] | None:
        """A contestant that hasn't run yet goes by the others on its problem, or else by all."""
        if self._to_come is None or not self._paces:
            return None
        by_problem: dict[str, list[_Pace]] = {}
        for (problem, _), pace in self._paces.items():
            by_problem.setdefault(problem, []).append(pace)
        low = high = 0.0
        for names, (least, most) in self._to_come.items():
            like = [self._paces[names]] if names in self._paces else by_problem.get(names[0]) or self._paces.values()
            stacked, alone = statistics.fmean(pace.low for pace in like), statistics.fmean(pace.high for pace in like)
            low += sum(least) * stacked
            high += most[0] * alone + most[1] * stacked
        return low / self._width, high / self._width

    def _snapshot(self) -> Status:
        status = Status(self._suite, "running", started=self._started, updated=time.time(), process=self._owner)
        with self._lock:
            outcomes, asked = self._outcomes, [(entry, list(trials)) for entry, trials in self._asked.values()]
            status.phase, status.running = self._phase, [Running(**vars(job.shown)) for job in self._jobs.values()]
            status.phase_trials, status.phase_trials_done = (
                len(self._round),
                sum(t.key in outcomes for t in self._round),
            )
            left, later = self.progress.seconds_left if self.progress else None, self._later_seconds()
            if left is not None and later:
                status.seconds_left, status.seconds_left_high = left + later[0], left + later[1]
                self._ends = time.monotonic() + status.seconds_left, time.monotonic() + status.seconds_left_high
        status.phase_seconds_left = left
        standings = [
            Standing(
                *_names(e), e.criterion, e.problem.maximize, [(t, outcomes[t.key]) for t in trials if t.key in outcomes]
            )
            for e, trials in asked
        ]
        add_standings(status, standings)
        return status

    def _write(self, status: Status) -> None:
        with contextlib.suppress(OSError):  # A full disk or a deleted folder is for the store to report.
            write_status(self._folder, status)

    def _keep_writing(self) -> None:
        took = 0.0
        while not self._ended.wait(max(_SECONDS_BETWEEN, took / _MAX_SHARE)):
            start = time.thread_time()
            self._write(self._snapshot())
            took = min(time.thread_time() - start, 0.2)  # A longer silence would look like a hang.
