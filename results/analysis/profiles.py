"""Performance profiles, and AlgoPerf's score (Dahl et al., arXiv:2306.07179)."""

import math
from dataclasses import dataclass

import numpy as np

from psgd_bench.results.analysis.targets import Race

MAX_RATIO = 4.0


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

    def steps(self) -> tuple[list[float], list[float]]:
        """Each τ at which the profile may rise, and the share of problems with r ≤ τ."""
        taus = sorted({1.0, MAX_RATIO, *(r for r in self.ratios if r <= MAX_RATIO)})
        return taus, [sum(r <= tau for r in self.ratios) / len(self.ratios) for tau in taus]


def profiles(all_races: dict[str, Race], labels: list[str], axis: str, resamples: int = 1000) -> list[Profile]:
    """Best first. The bootstrap resamples seeds, in pairs where their numbers agree; problems and targets are fixed.

    A contestant that didn't run on a problem has missed it.
    """
    if not all_races or any(axis not in race.times for race in all_races.values()):
        return []
    generator, ratios = np.random.default_rng(0), []
    for race in all_races.values():
        times = [np.array(race.times[axis].get(label, [math.inf])) for label in labels]
        picks = {
            count: np.vstack([np.arange(count), generator.integers(count, size=(resamples, count))])
            for count in sorted({len(seeds) for seeds in race.times[axis].values()})
        } | {1: np.zeros((1 + resamples, 1), dtype=int)}
        ratios.append(_ratios(np.stack([np.median(own[picks[len(own)]], axis=1) for own in times], axis=1)))
    stacked = np.stack(ratios)  # (problem, the data and then its resamples, contestant)
    scores = np.clip((MAX_RATIO - stacked) / (MAX_RATIO - 1), 0, None).mean(0)
    low, high = np.quantile(scores[1:], [0.025, 0.975], axis=0)
    found = [
        Profile(label, stacked[:, 0, i].tolist(), float(scores[0, i]), float(low[i]), float(high[i]))
        for i, label in enumerate(labels)
    ]
    return sorted(found, key=lambda profile: -profile.score)
