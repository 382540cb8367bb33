"""Whether a contestant's mean score has changed."""

import math

import numpy as np

from psgd_bench.results.analysis.direction import sign
from psgd_bench.results.analysis.gate.finding import Finding
from psgd_bench.results.analysis.statistics import Paired, holm_levels, rounding_floor, t_tail
from psgd_bench.results.formatting import number

# The chance that noise alone fails a check on mean scores, however many contestants it has.
ALPHA = 0.004
# A result that fails at this share of it, on the suite's own seeds, is spared its reserve.
EARLY_SHARE = 0.1
# A result within this factor of failing passes with a note.
_NEAR_MISS = 10
_MANY_SEEDS = 30
_LARGEST_LOG = 700  # exp overflows a little above this
# A baseline that gained less than this share of its initial score has no progress to lose.
_REAL_PROGRESS = 0.1


def floor_of(finding: Finding) -> float:
    return rounding_floor(finding.before.suite.get("dtype", "float32"), finding.before.seeds[0].initial_score)


def pair_of(finding: Finding) -> Paired:
    before, now = finding.scores()
    return Paired.of(now, before, floor_of(finding), ratio=True, maximize=finding.maximize)


def _survivors(finding: Finding) -> Paired:
    """Without the seeds that either side lost, as those are judged by their number."""
    kept = [both for both in zip(*finding.scores()) if all(map(math.isfinite, both))]
    before, now = np.reshape(kept, (-1, 2)).T.tolist()
    return Paired.of(now, before, floor_of(finding), ratio=True, maximize=finding.maximize)


def leans_worse(finding: Finding, tolerance: float) -> bool:
    pair = _survivors(finding)
    return pair.mean > pair.margin(tolerance) / 2


def _tail(pair: Paired, direction: int) -> float:
    """The one-sided p-value that A differs from B in this direction.

    Pairing helps when runs are reproducible, and pooling has twice the degrees of freedom when they are
    not. So with few seeds, the better of the two tests counts, at twice its p-value.
    """
    mean, count = direction * pair.mean, len(pair.a)
    if count < 2:
        return 1.0
    if count >= _MANY_SEEDS:
        return pair.tail(direction)
    pooled = math.sqrt((np.var(pair.a, ddof=1) + np.var(pair.b, ddof=1)) / count)
    return min(1.0, 2 * min(pair.tail(direction), t_tail(mean, pooled, 2 * count - 2)))


def _lost_most_progress(finding: Finding, tolerance: float) -> bool:
    """Whether the best seed now gains under half of what the worst used to. This needs no test,
    so it works with few seeds."""
    before, maximize = finding.before.seeds, finding.maximize
    gains = [
        [sign(maximize) * ((old.initial_score or 0.0) - score) for old, score in zip(before, scores)]
        for scores in finding.scores()
    ]
    # A maximised score may well start from nothing, so its size is that at the end.
    scale = max(abs((seed.score if maximize else seed.initial_score) or math.inf) for seed in before)
    return min(gains[0]) > max(_REAL_PROGRESS, tolerance) * scale and max(gains[1]) < min(gains[0]) / 2


def _describe_change(finding: Finding, pair: Paired) -> None:
    finding.survivors = len(pair.a)
    before, now = float(pair.b.mean()), float(pair.b.mean()) + pair.mean
    if pair.ratio:
        finding.means = math.exp(before), math.exp(min(now, _LARGEST_LOG))
        factor = math.exp(min(pair.mean, _LARGEST_LOG))
        finding.change = f"{number(factor, 3)}×" if abs(pair.mean) > math.log(2) else f"{factor - 1:+z.1%}"
    else:
        way = sign(finding.maximize)
        finding.means = way * before, way * now
        finding.change = f"{way * pair.mean / abs(before):+z.1%}" if before else number(way * now)


def _judge_score(finding: Finding, pair: Paired, tolerance: float, levels: tuple[float, float]) -> None:
    margin, worse, better = pair.margin(tolerance), _tail(pair, 1), _tail(pair, -1)
    finding.p_value = min(worse, better)
    test = f"p = {number(worse, 2)}, {'under' if worse < levels[0] else 'over'} the limit of {number(levels[0], 2)}"
    if worse < levels[0]:
        evidence = test
    elif len(finding.now) == 1 and not finding.before.reserve:
        evidence = "one seed, so no test"
    else:
        evidence = "every seed lost over half of its progress" * _lost_most_progress(finding, tolerance)
    if pair.mean > margin and evidence:
        finding.regressions.append(f"score worse: {finding.change} ({evidence})")
        finding.culprits += _worsened(finding, tolerance)
    elif pair.mean > margin and worse < _NEAR_MISS * levels[0]:
        finding.notes.append(f"the score may be worse: {finding.change} ({test})")
    elif pair.mean < -margin and (better < levels[1] or len(finding.paired) == 1):
        finding.improvements.append(f"score better: {finding.change}")


def _worsened(finding: Finding, tolerance: float) -> list[int]:
    """The seeds that are past the tolerance, the worst first."""
    harms = {
        seed: sign(finding.maximize) * (new - old) / (abs(old) or 1.0)
        for seed, (old, new) in enumerate(zip(*finding.scores()))
        if math.isfinite(old)
    }
    worst_first = sorted(harms, key=lambda seed: -harms[seed])
    return [seed for seed in worst_first if harms[seed] > tolerance] or worst_first[:1]


def judge_means(findings: list[Finding], tolerance: float, share: float) -> None:
    scored = [(finding, pair) for finding in findings if len((pair := _survivors(finding)).a)]
    for finding, pair in scored:
        _describe_change(finding, pair)
    # A result that has no seed past the tolerance, either way, can't fail. So it needs no share of the level.
    moved = [(finding, pair) for finding, pair in scored if abs(pair.a - pair.b).max() > pair.margin(tolerance)]
    levels = [holm_levels([_tail(pair, direction) for _, pair in moved], share * ALPHA) for direction in (1, -1)]
    for (finding, pair), worse, better in zip(moved, *levels):
        _judge_score(finding, pair, tolerance, (worse, better))
