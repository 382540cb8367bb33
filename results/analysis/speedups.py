"""Speed-ups: how long the reference has to train, with a whole schedule, to end where a contestant ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from psgd_bench.results.analysis.direction import sign
from psgd_bench.results.analysis.once import once_per_problem
from psgd_bench.results.analysis.statistics import ALPHA, rounding_floor, t_quantile
from psgd_bench.results.analysis.study import ScoredEntry, Study
from psgd_bench.results.storage.store import StoredTrial

_RESAMPLES = 1000
_JOINING_POINTS = 13
# By seed, with the worst infinity for a divergence. Seeds that crashed are left out.
Scores = dict[int, float]


@dataclass
class Speedup:
    """The reference's cost over a contestant's, with a 95% interval, which one seed doesn't give (NaN).

    Only speed-ups from `least` to `most` can be measured. Above those it is infinity, and below them 0.
    The interval is over seeds. It leaves out the luck of tuning, and the error of the cubic that joins the lengths.
    """

    value: float
    low: float
    high: float
    least: float
    most: float
    # The seconds of the reference's step over those of the contestant's, if both were timed.
    step_ratio: float | None = None
    # Half the width of the 95% interval of that ratio's logarithm.
    step_ratio_error: float = math.nan

    @property
    def is_measured(self) -> bool:
        return 0 < self.value < math.inf

    @property
    def clamped(self) -> float:
        return min(max(self.value, self.least), self.most)

    def by_seconds(self) -> "Speedup | None":
        """S·R, of the speed-up by steps and the step ratio. Their errors are independent, and add as squares.

        An end E of S's interval becomes S·R·exp(±√(ln²(E/S) + h²)), where h is R's error. Past the measured lengths,
        the last one stands for S and E, which can only move the end outwards. An open end stays open.
        """
        if not (ratio := self.step_ratio):
            return None

        def widened(end: float, side: int) -> float:
            if math.isnan(end) or math.isnan(self.step_ratio_error):
                return math.nan
            if end == math.inf**side:
                return end
            by_steps = math.log(min(max(end, self.least), self.most) / self.clamped)
            return self.clamped * ratio * math.exp(side * math.hypot(by_steps, self.step_ratio_error))

        low, high = widened(self.low, -1), widened(self.high, 1)
        return Speedup(self.value * ratio, low, high, self.least * ratio, self.most * ratio)


def _scores(runs: list[StoredTrial], maximize: bool) -> Scores:
    return {run.trial.seed: run.outcome.rank_score(maximize) for run in runs if run.outcome.finished}


def scaling_curve(reference: ScoredEntry) -> dict[int, Scores]:
    """Its final scores at each length, from the shortest."""
    runs: dict[int, list[StoredTrial]] = {}
    for run in reference.final + reference.speedup:
        if not run.trial.is_tuning:
            runs.setdefault(run.trial.steps, []).append(run)
    return {steps: scores for steps in sorted(runs) if (scores := _scores(runs[steps], reference.maximize))}


def _matching(log_lengths: np.ndarray, curve: np.ndarray, score: float) -> float:
    """The log length at which the curve first falls to the score, or an infinity past its ends."""
    from scipy.interpolate import PchipInterpolator

    reached = np.flatnonzero(curve <= score)
    if not len(reached):
        return math.inf
    first = last = end = int(reached[0])
    if curve[end] == score < math.inf or (end and curve[end - 1] == math.inf):
        return float(log_lengths[end])
    if end == 0:
        return -math.inf
    while first and curve[first] < curve[first - 1] < math.inf:
        first -= 1
    while last + 1 < len(curve) and curve[last + 1] < curve[last]:
        last += 1
    # A monotone cubic follows the bend of the curve, where straight pieces would cut across it.
    cubic = PchipInterpolator(log_lengths[first : last + 1], curve[first : last + 1])
    between = np.linspace(log_lengths[end - 1], log_lengths[end])
    return float(np.interp(-score, -cubic(between), between))


def _resampled_centres(scores: np.ndarray) -> np.ndarray:
    """(column, seed) → (the data and then its resamples, column). A column with a divergence has its median.

    With few seeds a bootstrap is too narrow, so its means are spread by t/z·√(n/(n − 1)), as a t interval would be.
    """
    count = scores.shape[1]
    picks = np.vstack([np.arange(count), np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))])
    widening = (
        t_quantile(count - 1, ALPHA) / -special.ndtri(ALPHA / 2) * math.sqrt(count / (count - 1)) if count > 1 else 0
    )

    def centres(column: np.ndarray) -> np.ndarray:
        if not np.isfinite(column).all():
            return np.median(column[picks], axis=1)
        means = column[picks].mean(1)
        return means[0] + widening * (means - means[0])

    return np.stack([centres(column) for column in scores], axis=1)


def _on_their_scale(table: np.ndarray, maximize: bool, floor: float) -> tuple[np.ndarray, bool]:
    """Scores where lower is better, and whether they are logarithms: losses tend to fall as a power of the length."""
    is_log = not maximize and bool(table.min() >= 0)
    return np.log(table.clip(floor)) if is_log else sign(maximize) * table, is_log


def speedup(curve: dict[int, Scores], scores: Scores, steps: int, maximize: bool, floor: float) -> Speedup | None:
    """Of a contestant with those scores after that many steps, on the seeds that it shares with the whole curve."""
    seeds = sorted(set(scores).intersection(*curve.values()))
    if len(curve) < 2 or not seeds:
        return None
    rows = [[each[seed] for seed in seeds] for each in [*curve.values(), scores]]
    table, _ = _on_their_scale(np.array(rows), maximize, floor)
    centres, log_ratios = _resampled_centres(table), np.log(np.array(list(curve)) / steps)
    if np.isinf(centres[0, :-1]).all() or np.isinf(centres[0, -1]):
        return None
    value, *resampled = np.exp([_matching(log_ratios, row[:-1], row[-1]) for row in centres])
    ordered, cut = sorted(resampled), round(_RESAMPLES * ALPHA / 2)
    low, high = (min(value, ordered[cut]), max(value, ordered[-1 - cut])) if len(seeds) > 1 else (math.nan, math.nan)
    return Speedup(float(value), float(low), float(high), min(curve) / steps, max(curve) / steps)


def seconds_a_step(entry: ScoredEntry) -> float | None:
    seconds = entry.typical("seconds")
    return None if seconds is None else seconds / entry.steps


def ratio_error(first: Sequence[float], second: Sequence[float]) -> float:
    """Half the width of the 95% interval of ln(median(first) / median(second)), or NaN if either has one value.

    It is Welch's, t·√(v₁ + v₂), with a median's variance v = (π/2)·s²/n, where s² is that of the logarithms.
    """
    counts = np.array([len(first), len(second)])
    if counts.min() < 2:
        return math.nan
    variances = math.pi / 2 * np.array([np.log(each).var(ddof=1) for each in (first, second)]) / counts
    if not (total := variances.sum()):
        return 0.0
    freedom = 1 / ((variances / total) ** 2 / (counts - 1)).sum()
    return t_quantile(int(freedom), ALPHA) * math.sqrt(total)


def _timings(entry: ScoredEntry) -> list[float]:
    return [run.outcome.seconds for run in entry.final if run.outcome.status == "ok" and run.outcome.seconds]


def _floor(reference: ScoredEntry) -> float:
    first = reference.final[0]
    return rounding_floor(first.trial.dtype, first.outcome.initial_score)


@dataclass
class Scaling:
    """What speed-ups are read from: the reference's lowest, mean and highest score by length, and rivals' means."""

    reference: ScoredEntry
    steps: list[int]
    low: list[float]
    middle: list[float]
    high: list[float]
    rivals: dict[str, float]
    # The curve that joins the means, as steps and scores.
    joined: tuple[list[float], list[float]]


def _joined(log_lengths: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points along the monotone cubic of `_matching`. No cubic passes through a divergence."""
    from scipy.interpolate import PchipInterpolator

    if not np.isfinite(centres).all():
        return log_lengths, centres
    between = np.unique(np.linspace(log_lengths[:-1], log_lengths[1:], _JOINING_POINTS))
    return between, PchipInterpolator(log_lengths, centres)(between)


def scaling(study: Study, problem: str, faster: dict[str, Speedup]) -> Scaling | None:
    reference = study.reference(problem)
    curve = scaling_curve(reference) if reference and reference.speedup else {}
    if not reference or len(curve) < 2:
        return None
    rivals = {e.label: _scores(e.final, e.maximize) for e in study.ranked[problem] if e.label in faster}
    columns = [list(scores.values()) for scores in [*curve.values(), *rivals.values()]]
    flat, is_log = _on_their_scale(np.concatenate(columns), reference.maximize, _floor(reference))
    parts = np.split(flat, np.cumsum(list(map(len, columns)))[:-1])
    centres = np.array([_resampled_centres(part[None])[0, 0] for part in parts])
    log_lengths, along = _joined(np.log(list(curve)), centres[: len(curve)])
    means, line = ((np.exp(x) if is_log else sign(reference.maximize) * x).tolist() for x in (centres, along))
    low, high = ([end(scores.values()) for scores in curve.values()] for end in (min, max))
    of_rivals, joined = dict(zip(rivals, means[len(curve) :])), (np.exp(log_lengths).tolist(), line)
    # A speed-up is from shared seeds alone. Where those aren't all, it tells a rival's level without the seeds' luck.
    for entry in (entry for entry in study.ranked[problem] if entry.label in faster):
        found, seeds = faster[entry.label], rivals[entry.label].keys()
        if found.is_measured and np.isfinite(along).all() and any(each.keys() != seeds for each in curve.values()):
            of_rivals[entry.label] = float(np.interp(math.log(entry.steps * found.value), log_lengths, line))
    return Scaling(reference, list(curve), low, means[: len(curve)], high, of_rivals, joined)


@once_per_problem
def speedups(study: Study, problem: str) -> dict[str, Speedup]:
    """By label, for the reference's rivals."""
    reference = study.reference(problem)
    if not (reference and reference.speedup):
        return {}
    curve, floor, found = scaling_curve(reference), _floor(reference), {}
    (league,) = (league for league in study.leagues(problem) if any(entry is reference for entry in league))
    for entry in (entry for entry in league if entry is not reference):
        if estimate := speedup(curve, _scores(entry.final, entry.maximize), entry.steps, entry.maximize, floor):
            theirs, ours = seconds_a_step(reference), seconds_a_step(entry)
            if theirs and ours:
                estimate.step_ratio = theirs / ours
                estimate.step_ratio_error = ratio_error(_timings(reference), _timings(entry))
            found[entry.label] = estimate
    return found
