"""Time to target."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from psgd_bench.results.analysis.direction import sign
from psgd_bench.results.analysis.study import COSTS, Study, cost
from psgd_bench.results.storage.store import StoredTrial

# Costs within this ratio of the lowest count as a tie.
_NEAR_TIE = 1.1
_FLOAT32_ROUNDING = 2.0**-23


@dataclass
class Race:
    """One problem's target, and by cost axis and contestant, each seed's cost to reach it.

    A miss is infinite. An axis is absent if it wasn't measured.
    """

    target: float
    derived: bool
    times: dict[str, dict[str, list[float]]]

    def medians(self, axis: str) -> dict[str, float]:
        return {label: statistics.median(times) for label, times in self.times[axis].items()}

    def axis_winners(self, labels: list[str]) -> dict[str, str]:
        """The fastest of those on each axis, unless one is within 10% of the fastest on all."""
        medians = {axis: {k: t for k, t in self.medians(axis).items() if k in labels} for axis in self.times}
        leaders = [{label for label, t in m.items() if t <= _NEAR_TIE * min(m.values())} for m in medians.values()]
        return {} if set.intersection(*leaders) else {axis: min(m, key=m.__getitem__) for axis, m in medians.items()}


def _meets(value: float | None, target: float, maximize: bool) -> bool:
    return value is not None and (value >= target if maximize else value <= target)


def _first_hit(run: StoredTrial, target: float, maximize: bool) -> dict[str, float | None]:
    if run.trial.dtype != "float64":  # 90 of 100 is 0.89999998 in float32.
        target += sign(maximize) * _FLOAT32_ROUNDING * abs(target)
    if run.outcome.status == "ok":  # A trial that went on to diverge has reached nothing.
        for point in run.curve():
            if _meets(point.get(run.outcome.metric or ""), target, maximize):
                return {axis: cost(point, axis) for axis in COSTS}
    return dict.fromkeys(COSTS, math.inf)


def _middle(scores: Iterable[float], maximize: bool) -> float:
    """The easier of two."""
    return statistics.median_low(scores) if maximize else statistics.median_high(scores)


def _attainments(study: Study, problem: str) -> dict[str, float]:
    """By label, the final scores that no untrained model meets."""
    entries, maximize = study.ranked[problem], study.maximize[problem]
    starts = [run.outcome.initial_score for entry in entries for run in entry.final]
    scores = {entry.label: _middle(entry.scores, maximize) for entry in entries if math.isfinite(entry.median)}
    return {name: score for name, score in scores.items() if not any(_meets(x, score, maximize) for x in starts)}


def learned_nothing(study: Study, problem: str) -> bool:
    """Whether there are scores, and an untrained model meets them all."""
    return any(math.isfinite(entry.median) for entry in study.ranked[problem]) and not _attainments(study, problem)


def _derived_target(study: Study, problem: str) -> float | None:
    """The reference's final score, or else the middle contestant's."""
    scores, reference = _attainments(study, problem), study.reference(problem)
    if reference and reference.label in scores:
        return scores[reference.label]
    return _middle(scores.values(), study.maximize[problem]) if scores else None


def target_remark(study: Study, problem: str, race: Race | None) -> str:
    """Why a derived target isn't the usual one, or nothing."""
    reference = study.reference(problem)
    if race is None:
        return "There is no target, as no score beats an untrained model's." * learned_nothing(study, problem)
    if race.derived and reference and reference.label not in _attainments(study, problem):
        cause = (
            "an untrained model meets the reference's" if math.isfinite(reference.median) else "the reference has none"
        )
        return f"That is the middle contestant's score, as {cause}."
    return ""


def races(study: Study) -> dict[str, Race]:
    found = {}
    for problem, entries in study.ranked.items():
        given, maximize = study.manifest.targets.get(problem), study.maximize[problem]
        target = _derived_target(study, problem) if given is None else given
        if target is None:
            continue
        hits = {entry.label: [_first_hit(run, target, maximize) for run in entry.final] for entry in entries}
        timed = all(run.outcome.seconds is not None for c in entries for run in c.final if run.outcome.status == "ok")
        times = {
            axis: {label: [hit[axis] or 0.0 for hit in seeds] for label, seeds in hits.items()}
            for axis in COSTS
            if timed or axis != "seconds"
        }
        found[problem] = Race(target, given is None, times)
    return found
