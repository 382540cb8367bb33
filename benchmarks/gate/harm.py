"""Which mutants harm a suite, by a run with many more seeds than a check has, and none of the same."""

import math
import multiprocessing
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from benchmarks.gate.mutants import ROOT, Mutant
from benchmarks.gate.planting import plant
from psgd_bench.results.analysis.statistics import Paired, rounding_floor
from psgd_bench.results.storage.baseline import Baseline
from psgd_bench.runners.regression.matching import restored
from psgd_bench.runners.training.execution import execute
from psgd_bench.runners.training.jobs import Job, TrialFailed
from psgd_bench.runners.workers.calls import make_plan
from psgd_bench.suites import Suite

# A few seeds choose the results that look worst, and many others then decide.
_SCOUTING, _DECIDING = range(1000, 1032), range(2000, 2256)
_RESULTS_DECIDED = 5
# In standard errors: what shows harm, and what is worth deciding before the other results are scouted.
_SHOWN, _GLARING = 3.1, 5.0
_in_use: "LargeRun"


class LargeRun:
    def __init__(self, suite: Suite, baseline: Baseline) -> None:
        self._plan, self._tolerance = make_plan(suite, "cpu", False), suite.tolerances.score
        planned = {(entry.problem.label, entry.label): entry for entry in self._plan.entries}
        pairs = [(planned[frozen.problem, frozen.optimizer], frozen) for frozen in baseline.entries]
        self._results = [(entry, frozen) for entry, frozen in pairs if entry.per_trial is not None]
        self.lines = [self._lines_run(index) for index in range(len(self._results))]
        self._sound = {
            (index, seeds): self._scores(index, seeds)
            for index in range(len(self._results))
            for seeds in (_SCOUTING, _DECIDING)
        }

    def _scores(self, index: int, seeds: range) -> list[float]:
        """A trial that has to leave its stack, for a gradient that is not finite, counts as diverged."""
        (entry, frozen), folder = self._results[index], self._plan.folder
        options, maximize = entry.defaults | restored(frozen.options), bool(frozen.maximize)
        job = Job([entry.trial(options, seed, "final", with_curve=False) for seed in seeds], folder, folder)
        return [
            r.outcome.judged(maximize).rank_score(maximize) if r else math.inf for r in execute(job, lambda _: None)
        ]

    def _lines_run(self, index: int) -> set[tuple[str, int]]:
        lines = set()

        def trace(frame: FrameType, *_: Any) -> Any:
            if frame.f_code.co_filename.startswith(f"{ROOT}/"):
                lines.add((frame.f_code.co_filename, frame.f_lineno))
                return trace
            return None

        sys.settrace(trace)
        self._scores(index, _SCOUTING[:3])
        sys.settrace(None)
        return {(Path(file).relative_to(ROOT).as_posix(), line) for file, line in lines}

    def _evidence(self, index: int, seeds: range) -> tuple[float, str]:
        """By how many standard errors it is past the tolerance, or diverges more."""
        frozen = self._results[index][1]
        floor = rounding_floor(frozen.suite["dtype"], frozen.seeds[0].initial_score)
        pair = Paired.of(self._scores(index, seeds), self._sound[index, seeds], floor, True, bool(frozen.maximize))
        (now, before), errors = pair.diverged, -math.inf
        if len(pair.a) > 1:
            errors = (pair.mean - pair.margin(self._tolerance)) * math.sqrt(len(pair.a)) / (pair.deviation or 1e-12)
        if now > before:
            errors = max(errors, (now - before) / math.sqrt(now + before))
        change = f"{math.exp(min(pair.mean, 700)):.3g}×" if pair.ratio else f"by {pair.mean:.3g}"
        return errors, f"{frozen.optimizer} on {frozen.problem} is worse {change}, and {now} seeds diverge"

    def harm(self, mutant: Mutant) -> str | None:
        """It plants the mutant for good. One that raises an error is too easy to count."""
        plant(mutant)
        touched = [index for index, lines in enumerate(self.lines) if (mutant.file, mutant.span[0]) in lines]
        random.Random(0).shuffle(touched)
        scouted = {}
        try:
            for index in touched:
                scouted[index] = self._evidence(index, _SCOUTING)[0]
                if scouted[index] > _GLARING and (found := self._evidence(index, _DECIDING))[0] > _SHOWN:
                    return found[1]
            for index in sorted(scouted, key=lambda index: -scouted[index])[:_RESULTS_DECIDED]:
                if scouted[index] > -_SHOWN and (found := self._evidence(index, _DECIDING))[0] > _SHOWN:
                    return found[1]
        except TrialFailed:
            pass
        return None

    def harms(self, candidates: list[Mutant], workers: int) -> Iterator[str | None]:
        """Each in a copy of this process."""
        global _in_use
        _in_use = self
        with multiprocessing.get_context("fork").Pool(workers, maxtasksperchild=1) as pool:
            yield from pool.imap(_harm, candidates)


def _harm(mutant: Mutant) -> str | None:
    return _in_use.harm(mutant)
