"""Paired comparison of scores. An infinity stands for a diverged seed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

ALPHA = 0.05
_MAX_SEEDS_ADVISED = 10_000  # the most that a suite may have
_EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def rounding_floor(dtype: str, initial: float | None) -> float:
    """ε²·(initial score): about the loss that rounding the solution to the dtype leaves."""
    return _EPSILON[dtype] ** 2 * (abs(initial) if initial and math.isfinite(initial) else 1.0)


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


@dataclass
class Paired:
    """The scores of A and B on the seeds that both survived, and how many seeds each lost.

    Scores are logarithms if they span more than a decade (`ratio`), with a floor at rounding level.
    Maximised ones are negated, so that here lower is always better.
    """

    a: np.ndarray
    b: np.ndarray
    ratio: bool
    seeds: int
    diverged: tuple[int, int]

    @classmethod
    def of(
        cls, a: Sequence[float], b: Sequence[float], floor: float, ratio: bool | None = None, maximize: bool = False
    ) -> "Paired":
        both = np.array([a, b], dtype=float)
        lost = ~np.isfinite(both)
        both = both[:, ~lost.any(0)]
        if maximize:  # An accuracy near zero is no more telling than any other, so these are never ratios.
            both, ratio = -both, False
        elif both.size == 0 or both.min() < 0:
            ratio = False
        else:
            both = both.clip(floor)
            ratio = bool(both.max() > 10 * both.min()) if ratio is None else ratio
        first, second = np.log(both) if ratio else both
        return cls(first, second, ratio, len(a), (int(lost[0].sum()), int(lost[1].sum())))

    @cached_property
    def _differences(self) -> np.ndarray:
        """A − B. A seed that only one side lost counts as that side's worst difference.

        So a divergence weighs against its side, but is no outlier that could hide a real gap.
        """
        seen, either = self.a - self.b, self.seeds - len(self.a)
        only_a, only_b = either - self.diverged[1], either - self.diverged[0]
        return np.concatenate([seen, [seen.max()] * only_a, [seen.min()] * only_b]) if len(seen) else seen

    @cached_property
    def mean(self) -> float:
        return float(self._differences.mean()) if len(self.a) else math.nan

    @cached_property
    def deviation(self) -> float:
        return float(self._differences.std(ddof=1)) if len(self.a) > 1 else math.inf

    def tail(self, direction: int) -> float:
        """The one-sided p-value for the sign of A − B. Only seeds with both scores add certainty."""
        count = len(self.a)
        return t_tail(direction * self.mean, self.deviation / math.sqrt(max(count, 1)), count - 1)

    @cached_property
    def divergence_p_value(self) -> float:
        """Fisher's exact test that both diverge equally often. All of three or more against none counts as sure."""
        fewer, total, count = min(self.diverged), sum(self.diverged), self.seeds
        if fewer == 0 and total == count >= 3:
            return 0.0
        tail = sum(math.comb(count, k) * math.comb(count, total - k) for k in range(fewer + 1))
        return min(1.0, 2 * tail / math.comb(2 * count, total))

    @cached_property
    def p_value(self) -> float:
        return min(2 * self.tail(1 if self.mean > 0 else -1), self.divergence_p_value)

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


def _half_width(deviation: float, seeds: int, level: float) -> float:
    return float(special.stdtrit(seeds - 1, 1 - level / 2)) * deviation / math.sqrt(seeds)


def _seeds_needed(pair: Paired, margin: float, level: float) -> int | None:
    """How many seeds would settle it, if the mean and spread stayed as they are."""
    size, deviation = abs(pair.mean), pair.deviation
    room = size if size > margin else margin - size
    seeds = pair.seeds + 1
    while seeds <= _MAX_SEEDS_ADVISED and _half_width(deviation, seeds, level) >= room:
        seeds += 1 + seeds // 10
    return seeds if seeds <= _MAX_SEEDS_ADVISED else None


def _verdict(pair: Paired, fraction: float, level: float) -> Verdict:
    mean, margin, needed = pair.mean, pair.margin(fraction), None
    half = _half_width(pair.deviation, len(pair.a), level) if len(pair.a) > 1 else math.inf
    excess = pair.diverged[0] - pair.diverged[1]
    # Better scores don't make up for diverging on over a quarter of the seeds more.
    unreliable = excess * mean < 0 and 4 * abs(excess) > pair.seeds
    if pair.divergence_p_value < level:
        word = "worse" if excess > 0 else "better"
    elif abs(mean) > max(half, margin) and not unreliable:
        word = "worse" if mean > 0 else "better"
    elif abs(mean) + half <= margin and not any(pair.diverged):
        word = "equivalent"
    else:
        word = "inconclusive"
        settles = not unreliable and (abs(mean) > margin or not any(pair.diverged))
        needed = _seeds_needed(pair, margin, level) if settles and half < math.inf else None
    unit, scale = (math.log(10), "log10 ratio") if pair.ratio else (1.0, "difference")
    return Verdict(
        word, mean / unit, (mean - half) / unit, (mean + half) / unit, scale, pair.seeds, needed, pair.diverged
    )


def verdicts(pairs: Sequence[Paired], margin: float) -> list[Verdict]:
    """Paired t-tests over one family of comparisons, each with its interval at its Holm level."""
    levels = holm_levels([pair.p_value for pair in pairs], ALPHA)
    return [_verdict(pair, margin, level) for pair, level in zip(pairs, levels)]
