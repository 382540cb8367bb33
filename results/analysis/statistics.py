"""Paired comparison of scores. An infinity stands for a diverged seed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy import special

ALPHA = 0.05
_MAX_SEEDS_ADVISED = 10_000  # the most that a suite may have
# Half precision rounds so coarsely that its floor would hide real differences, so it has that of float32.
_EPSILON, _DOUBLE_EPSILON = 2.0**-23, 2.0**-52
# However large the initial score, differences above this are never put down to rounding.
_HIGHEST_FLOOR = 1e-12
_DECADE = 10
# The most of a test's level that may go to a lead on every seed. The t tests must keep some.
_LEAD_SHARE = 0.7
# The share of the rest for the t tests that leave out a side's best seeds, and how many those leave out.
_TRIMMED_SHARE, _TRIMMED = 0.05, (1, 2, 4, 8)


def rounding_floor(dtype: str, initial: float | None) -> float:
    """ε²·(initial score): about the loss that rounding the solution leaves."""
    scale = abs(initial) if initial and math.isfinite(initial) else 1.0
    return min(_HIGHEST_FLOOR, (_DOUBLE_EPSILON if dtype == "float64" else _EPSILON) ** 2 * scale)


def holm_levels(p_values: Sequence[float], alpha: float) -> list[float]:
    """The level that Holm's procedure holds each test to: it rejects exactly where p < level."""
    levels, rejected = [0.0] * len(p_values), 0
    for i in sorted(range(len(p_values)), key=p_values.__getitem__):
        levels[i] = alpha / (len(p_values) - rejected)
        rejected += p_values[i] < levels[i]
    return levels


def t_tail(mean: float, error: float, freedom: int) -> float:
    """P(T ≥ mean/error) for Student's T."""
    if freedom < 1 or (error == 0 and mean <= 0):
        return 1.0
    return float(special.stdtr(freedom, -mean / error)) if error else 0.0


@lru_cache(maxsize=4096)
def t_quantile(freedom: int, level: float) -> float:
    """The t that is exceeded, in either direction, with that probability."""
    return -float(special.stdtrit(freedom, level / 2))


@lru_cache(maxsize=4096)
def _fisher_p_value(first: int, second: int, seeds: int) -> float:
    from scipy.stats import fisher_exact  # Importing it takes a second.

    return float(fisher_exact([[first, seeds - first], [second, seeds - second]]).pvalue)


def _half_width(deviation: float, seeds: int, level: float) -> float:
    return t_quantile(seeds - 1, level) * deviation / math.sqrt(seeds)


def _spread(values: list[float]) -> tuple[float, float]:
    """The mean and the standard deviation. For so few values, numpy's calls would be most of a simulation."""
    mean = math.fsum(values) / len(values)
    return mean, math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)


def _suits_ratios(both: np.ndarray, floor: float, initial: float | None) -> bool:
    """Whether scores span over a decade, or have all fallen by two. A few zeros among like scores are no decades."""
    above = both > floor
    if (above.any(1) & ~above.all(1)).any():
        return bool(both.max() > _DECADE**2 * both[above].min())
    return bool(both.max() > _DECADE * both.min() or _DECADE**2 * both.max() < (initial or 0))


@dataclass
class Paired:
    """The scores of A and B on the seeds that both survived, and how many seeds each lost.

    Scores are logarithms if `ratio`, with a floor at rounding level. Maximised ones are negated, so that here
    lower is always better.
    """

    a: np.ndarray
    b: np.ndarray
    ratio: bool
    seeds: int
    diverged: tuple[int, int]
    # A and B on the seeds that either survived, with infinity for the other.
    with_lost: np.ndarray

    @classmethod
    def of(
        cls,
        a: Sequence[float],
        b: Sequence[float],
        floor: float,
        ratio: bool | None = None,
        maximize: bool = False,
        initial: float | None = None,
    ) -> "Paired":
        scores = np.array([a, b], dtype=float)
        lost = ~np.isfinite(scores)
        scores, survived = np.where(lost, np.inf, -scores if maximize else scores), ~lost.any(0)
        # An accuracy near zero is no more telling than any other, so maximised scores are never ratios.
        if maximize or not survived.any() or scores.min() < 0:
            ratio = False
        else:
            scores = scores.clip(floor)
            ratio = _suits_ratios(scores[:, survived], floor, initial) if ratio is None else ratio
        scores = np.log(scores) if ratio else scores
        first, second = scores[:, survived]
        return cls(first, second, ratio, len(a), (int(lost[0].sum()), int(lost[1].sum())), scores[:, ~lost.all(0)])

    @cached_property
    def _differences(self) -> np.ndarray:
        """A − B. A seed that only one side lost counts as that side's worst difference.

        So a divergence weighs against its side, but is no outlier that could hide a real gap. The interval is thus
        about trials that don't diverge, and a finite outlier can weigh more than a divergence.
        """
        seen, either = self.a - self.b, self.seeds - len(self.a)
        only_a, only_b = either - self.diverged[1], either - self.diverged[0]
        return np.concatenate([seen, [seen.max()] * only_a, [seen.min()] * only_b]) if len(seen) else seen

    @cached_property
    def mean(self) -> float:
        return float(self._differences.mean()) if len(self.a) else math.nan

    @cached_property
    def deviation(self) -> float:
        return _spread(self._differences.tolist())[1] if len(self.a) > 1 else math.inf

    def tail(self, direction: int) -> float:
        """The one-sided p-value for the sign of A − B. Only seeds with both scores add certainty."""
        count = len(self.a)
        return t_tail(direction * self.mean, self.deviation / math.sqrt(max(count, 1)), count - 1)

    def _lead_bounds(self, level: float) -> tuple[float, float, float]:
        """Bounds on A − B that assume no distribution, and the part of the level that they take.

        Among equals, one side leads on all n seeds with probability 2/2ⁿ, and its worst seed beats the other's
        best with at most 2/C(2n, n).
        """
        (a, b), count = self.with_lost, self.with_lost.shape[1]
        if (chance := 2.0 ** (1 - count)) <= _LEAD_SHARE * level:
            return float((a - b).min()), float((a - b).max()), chance
        if (chance := 2 / math.comb(2 * count, count)) <= _LEAD_SHARE * level:
            return float(a.min() - b.max()), float(a.max() - b.min()), chance
        return -math.inf, math.inf, 0.0

    @cached_property
    def _trimmed(self) -> list[tuple[int, tuple[float, float], tuple[float, float]]]:
        """For each number left out, the mean and deviation without the highest differences, and without the lowest."""
        ordered, count = sorted(self._differences.tolist()), len(self.a)
        cuts = [cut for cut in _TRIMMED if count - cut >= 3 and cut <= max(2, count // 4)]
        return [(cut, _spread(ordered[:-cut]), _spread(ordered[cut:])) for cut in cuts]

    def interval(self, level: float) -> tuple[float, float]:
        """For A − B, from three kinds of bound that share the level, so each end is the tightest of them.

        A t interval alone widens when one of the leader's seeds gets better still. So there are also the bounds of a
        lead on every seed, and t bounds without the k seeds that most favour the leader, corrected for the
        C(n, k) ways to choose those.

        With few seeds or a narrow lead, an outlier in the leader's favour can still leave a verdict open. No test at
        5% can avoid that, unless it never gives a verdict on 3 seeds.
        """
        count = len(self.a)
        if not count:
            return -math.inf, math.inf
        low, high, taken = self._lead_bounds(level)
        level -= taken
        if count < 2:
            return low, high
        half = _half_width(self.deviation, count, level * (1 - _TRIMMED_SHARE * bool(self._trimmed)))
        low, high = max(low, self.mean - half), min(high, self.mean + half)
        for cut, (lower, lower_deviation), (upper, upper_deviation) in self._trimmed:
            share = level * _TRIMMED_SHARE / len(self._trimmed) / math.comb(count, cut)
            low = max(low, lower - _half_width(lower_deviation, count - cut, share))
            high = min(high, upper + _half_width(upper_deviation, count - cut, share))
        return low, high

    def diverges_more(self, level: float, is_last_look: bool) -> bool:
        """Whether one side does, by Fisher's exact test. In the end, all of three or more against none counts too."""
        fewer, more = sorted(self.diverged)
        if fewer == 0 and more == self.seeds >= 3 and is_last_look:
            return True
        return fewer < more and _fisher_p_value(fewer, more, self.seeds) < level

    def margin(self, fraction: float) -> float:
        if self.ratio or not len(self.a):
            return math.log1p(fraction)
        return fraction * float(np.mean(np.abs([self.a, self.b])))


@dataclass
class Verdict:
    """Said of A. `difference` is the mean of A − B, or of log₁₀(A/B) if `scale` is "log10 ratio"."""

    verdict: str
    difference: float
    low: float
    high: float
    scale: str
    seeds: int
    seeds_needed: int | None
    diverged: tuple[int, int]

    @property
    def rules_out_zero(self) -> bool:
        return self.verdict in ("better", "worse") or self.low > 0 or self.high < 0


def _seeds_needed(pair: Paired, margin: float, level: float) -> int | None:
    """How many seeds would settle it, if the mean and spread stayed as they are."""
    size, deviation = abs(pair.mean), pair.deviation
    room = size if size > margin else margin - size
    seeds = pair.seeds + 1
    while seeds <= _MAX_SEEDS_ADVISED and _half_width(deviation, seeds, level) >= room:
        seeds += 1 + seeds // 10
    return seeds if seeds <= _MAX_SEEDS_ADVISED else None


def _verdict(pair: Paired, fraction: float, level: float, is_last_look: bool) -> Verdict:
    mean, margin, needed = pair.mean, pair.margin(fraction), None
    low, high = pair.interval(level)
    excess = pair.diverged[0] - pair.diverged[1]
    # Better scores don't make up for diverging on over a quarter of the seeds more.
    unreliable = excess * mean < 0 and 4 * abs(excess) > pair.seeds
    if pair.diverges_more(level, is_last_look):
        word = "worse" if excess > 0 else "better"
    elif (low > 0 or high < 0) and abs(mean) > margin and not unreliable:
        word = "worse" if mean > 0 else "better"
    elif -margin <= low and high <= margin and not any(pair.diverged):
        word = "equivalent"
    else:
        word = "inconclusive"
        settles = not unreliable and (abs(mean) > margin or not any(pair.diverged))
        needed = _seeds_needed(pair, margin, level) if settles and len(pair.a) > 1 and is_last_look else None
    unit, scale = (math.log(10), "log10 ratio") if pair.ratio else (1.0, "difference")
    return Verdict(word, mean / unit, low / unit, high / unit, scale, pair.seeds, needed, pair.diverged)


def verdicts(
    pairs: Sequence[Paired], margin: float, alpha: float = ALPHA, others: int = 0, is_last_look: bool = True
) -> list[Verdict]:
    """One family of comparisons, by Holm's method: a pair that is found to differ passes its share of `alpha` on.

    `others` more comparisons belong to the family, and keep their shares.
    """
    found: dict[int, Verdict] = {}
    undecided = list(range(len(pairs)))
    while undecided:
        level = alpha / (len(undecided) + others)
        found |= {i: _verdict(pairs[i], margin, level, is_last_look) for i in undecided}
        before, undecided = len(undecided), [i for i in undecided if not found[i].rules_out_zero]
        if len(undecided) == before:
            break
    return [found[i] for i in range(len(pairs))]
