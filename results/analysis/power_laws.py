"""How the steps that a contestant needs grow with an option of the problem, such as its condition number."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from psgd_bench.results.analysis.statistics import ALPHA, t_quantile
from psgd_bench.results.analysis.study import ScoredEntry, Study
from psgd_bench.results.storage.records import AskedPowerLaw
from psgd_bench.results.storage.store import StoredTrial

_RESAMPLES = 2000
# The least shares of a geometric fall that the late parts of a run must have. See `_levels_off`.
_OF_USUAL_QUARTER, _OF_HALF = 0.5, 0.8
FEWEST_EVALUATIONS = 4
ASSUMPTION = "a power law needs a score that falls geometrically towards zero"


@dataclass
class PowerLaw:
    """steps ≈ factor·option^exponent, for the steps that lower the score by a factor of e.

    The interval is a bootstrap over the final seeds. It leaves out the luck of tuning, and doesn't say whether the
    points lie on a line. The figure shows that.
    """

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


def _log_scores(run: StoredTrial, marks: Sequence[float]) -> np.ndarray:
    """At the start, at the marks of the schedule, and at the end."""
    trial, metric = run.trial, run.outcome.metric or ""
    steps, scores = np.array([(p["step"], p[metric]) for p in run.curve() if (p.get(metric) or 0) > 0]).T
    at = [0, *(trial.warmup + share * max(0, trial.steps - trial.warmup) for share in marks), trial.steps]
    return np.interp(at, steps, np.log(scores))


def _levels_off(logs: np.ndarray) -> bool:
    """Of each seed's log scores, before and after each quarter of the summed learning rate: (seeds, 5).

    In a geometric fall, the quarters' drops d₁ … d₄ are equal, though easy directions may add to d₁. So it takes
    d₃, d₄ ≥ 0.5·(d₂ + d₃ + d₄)/3, which also finds a floor of noise that a decaying rate lowers at the end; and
    d₃ + d₄ ≥ min(0.8·Σd/2, ln 2), which excuses a quick start only if the score then still halves.
    One of these must fail at 95% confidence over the seeds.
    """
    drops, count = -np.diff(logs).T, len(logs)
    of_half = np.minimum(_OF_HALF * drops.sum(0) / 2, np.log(2)) - drops[2:].sum(0)
    shortfalls = np.vstack([_OF_USUAL_QUARTER * drops[1:].mean(0) - drops[2:], of_half])
    error = t_quantile(count - 1, 2 * ALPHA) * shortfalls.std(1, ddof=1) / np.sqrt(count) if count > 1 else 0
    return bool((shortfalls.mean(1) > error).any())


def _why_not_geometric(entry: ScoredEntry, asked: AskedPowerLaw) -> str | None:
    """A floor would give a tight exponent that means nothing. One that the run is too short to near can't be seen."""
    trial = entry.final[0].trial
    if FEWEST_EVALUATIONS * trial.eval_every > trial.steps:
        return f"it has too few evaluations on {entry.problem} to show how its score falls"
    marks = asked.marks.get(trial.schedule, (0.25, 0.5, 0.75))
    if _levels_off(np.array([_log_scores(run, marks) for run in entry.final])):
        return f"its score falls unevenly or levels off on {entry.problem}, as a loss with a floor does"
    return None


def _interval(log_options: np.ndarray, rates: list[np.ndarray]) -> tuple[float, float] | None:
    """A seed has like draws on every problem, so where the problems have the same seeds, they share a resample."""
    counts = {len(each) for each in rates}
    picks = {count: np.random.default_rng(count).integers(count, size=(_RESAMPLES, count)) for count in counts}
    means = np.array([each[picks[len(each)]].mean(1) for each in rates])
    if min(counts) < 2 or means.min() <= 0:
        return None
    low, high = np.quantile(np.polyfit(log_options, -np.log(means), 1)[0], [ALPHA / 2, 1 - ALPHA / 2])
    return float(low), float(high)


def _fitted(study: Study, label: str, asked: AskedPowerLaw) -> PowerLaw:
    option, published = asked.option, asked.published.get(label)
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
        if cause := _why_not_geometric(entries[problem], asked):
            return PowerLaw(label, published, obstacle=f"{cause}; {ASSUMPTION}")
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
    return [_fitted(study, label, asked) for label in study.contestants] if asked else []
