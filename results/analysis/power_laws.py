"""How the steps that a contestant needs grow with an option of the problem, such as its condition number."""

from dataclasses import dataclass, field

import numpy as np

from psgd_bench.results.analysis.statistics import ALPHA
from psgd_bench.results.analysis.study import ScoredEntry, Study

_RESAMPLES = 2000


@dataclass
class PowerLaw:
    """steps ≈ factor·option^exponent, for the steps that lower the score by a factor of e."""

    label: str
    published: float | None
    options: list[float] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)
    exponent: float | None = None
    factor: float = 1.0
    interval: tuple[float, float] | None = None
    # Why there is none.
    obstacle: str | None = None


def _rates(entry: ScoredEntry) -> np.ndarray | None:
    """(log f₀ − log f_t)/t for each seed, if all have one. A finite blow-up has a negative one."""
    ends = np.array([[run.outcome.initial_score, run.outcome.score] for run in entry.final], float)
    if entry.maximize or not (np.isfinite(ends) & (ends > 0)).all():
        return None
    return -np.diff(np.log(ends))[:, 0] / entry.steps


def _interval(log_options: np.ndarray, rates: list[np.ndarray]) -> tuple[float, float] | None:
    """A seed has like draws on every problem, so where the problems have the same seeds, they share a resample."""
    counts = {len(each) for each in rates}
    picks = {count: np.random.default_rng(count).integers(count, size=(_RESAMPLES, count)) for count in counts}
    means = np.array([each[picks[len(each)]].mean(1) for each in rates])
    if min(counts) < 2 or means.min() <= 0:
        return None
    low, high = np.quantile(np.polyfit(log_options, -np.log(means), 1)[0], [ALPHA / 2, 1 - ALPHA / 2])
    return float(low), float(high)


def _fitted(study: Study, label: str, option: str, published: float | None) -> PowerLaw:
    entries, points = {e.problem: e for e in study.entries if e.label == label and e.final}, []
    for problem in study.manifest.targets:
        if problem not in entries:
            return PowerLaw(label, published, obstacle=f"it has no results on {problem}")
        if (found := _rates(entries[problem])) is None:
            return PowerLaw(
                label, published, obstacle=f"a seed has no finite, positive and minimised score on {problem}"
            )
        if found.mean() <= 0:
            return PowerLaw(label, published, obstacle=f"its score doesn't fall on {problem}")
        points.append((entries[problem].final[0].trial.problem_options[option], found))
    points.sort(key=lambda point: point[0])
    options, rates = [point[0] for point in points], [point[1] for point in points]
    steps = [1 / float(each.mean()) for each in rates]
    exponent, intercept = np.polyfit(np.log(options), np.log(steps), 1).tolist()
    return PowerLaw(
        label, published, options, steps, exponent, float(np.exp(intercept)), _interval(np.log(options), rates)
    )


def power_laws(study: Study) -> list[PowerLaw]:
    """One for each contestant, if the suite asks for them."""
    asked = study.manifest.power_law
    return (
        [_fitted(study, label, asked.option, asked.published.get(label)) for label in study.contestants]
        if asked
        else []
    )
