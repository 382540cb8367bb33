"""Time to target, performance profiles, and AlgoPerf's score (Dahl et al., arXiv:2306.07179)."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from psgd_bench.results.study import COSTS, Run, Study, cost

MAX_RATIO = 4.0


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

    def axis_winners(self) -> dict[str, str]:
        """The fastest on each axis, unless one contestant is within 10% of the fastest on all."""
        medians = {axis: self.medians(axis) for axis in self.times}
        leaders = [{label for label, t in m.items() if t <= 1.1 * min(m.values())} for m in medians.values()]
        return {} if set.intersection(*leaders) else {axis: min(m, key=m.__getitem__) for axis, m in medians.items()}


def _first_hit(run: Run, target: float) -> dict[str, float | None]:
    if run.outcome.status == "ok":  # A trial that went on to diverge has reached nothing.
        for point in run.curve():
            value = point.get(run.outcome.metric or "")
            if value is not None and value <= target:
                return {axis: cost(point, axis) for axis in COSTS}
    return dict.fromkeys(COSTS, math.inf)


def races(study: Study) -> dict[str, Race]:
    """Where the suite sets no target, it is the final median score of the middle contestant."""
    found = {}
    for problem, cells in study.ranked.items():
        given = study.manifest.targets.get(problem)
        medians = [statistics.median_high(cell.scores) for cell in cells if cell.median < math.inf]
        if given is None and not medians:
            continue
        target = statistics.median_high(medians) if given is None else given
        hits = {cell.label: [_first_hit(run, target) for run in cell.final] for cell in cells}
        timed = all(run.outcome.seconds is not None for c in cells for run in c.final if run.outcome.status == "ok")
        times = {
            axis: {label: [hit[axis] or 0.0 for hit in seeds] for label, seeds in hits.items()}
            for axis in COSTS
            if timed or axis != "seconds"
        }
        found[problem] = Race(target, given is None, times)
    return found


def _ratios(medians: np.ndarray) -> np.ndarray:
    """r = time / the best contestant's time, along the last axis. A miss stays infinite."""
    best = medians.min(-1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(np.isinf(medians), np.inf, np.where(medians == best, 1.0, medians / best))


@dataclass
class Profile:
    """A contestant's ratio r on each problem, and the mean of max(0, (4 − r)/3) with a 95% interval."""

    label: str
    ratios: list[float]
    score: float
    low: float
    high: float


def profiles(all_races: dict[str, Race], labels: list[str], axis: str, resamples: int = 1000) -> list[Profile]:
    """Best first. The bootstrap resamples seeds, keeping them paired; problems and targets are fixed.

    A contestant that didn't run on a problem has missed it.
    """
    if not all_races or any(axis not in race.times for race in all_races.values()):
        return []
    generator, ratios = np.random.default_rng(0), []
    for race in all_races.values():
        seeds = max(map(len, race.times[axis].values()))
        times = np.array([(race.times[axis].get(label, []) + [math.inf] * seeds)[:seeds] for label in labels]).T
        picks = np.vstack([np.arange(seeds), generator.integers(seeds, size=(resamples, seeds))])
        ratios.append(_ratios(np.median(times[picks], axis=1)))
    stacked = np.stack(ratios)  # (problem, the data and then its resamples, contestant)
    scores = np.clip((MAX_RATIO - stacked) / (MAX_RATIO - 1), 0, None).mean(0)
    low, high = np.quantile(scores[1:], [0.025, 0.975], axis=0)
    found = [
        Profile(label, stacked[:, 0, i].tolist(), float(scores[0, i]), float(low[i]), float(high[i]))
        for i, label in enumerate(labels)
    ]
    return sorted(found, key=lambda profile: -profile.score)
