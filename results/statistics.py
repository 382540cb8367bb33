"""Paired comparison of scores, where lower is better and infinity stands for a diverged seed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

ALPHA = 0.05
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
    """The scores of A and B on the same seeds, on the scale where they are compared.

    That is their logarithm if they span more than a decade (`ratio`), with a floor at rounding level.
    """

    a: np.ndarray
    b: np.ndarray
    ratio: bool
    diverged: tuple[int, int]

    @classmethod
    def of(cls, a: Sequence[float], b: Sequence[float], floor: float, ratio: bool | None = None) -> "Paired":
        """A diverged seed gets the worst finite score of either side: it counts against its own side, and
        can't hide a real gap by being an outlier."""
        both = np.array([a, b], dtype=float)
        lost = ~np.isfinite(both)
        finite = both[~lost] if not lost.all() else np.ones(1)
        both[lost] = finite.max()
        if finite.min() < 0:
            ratio = False
        else:
            both = both.clip(floor)
            ratio = bool(both.max() > 10 * both.min()) if ratio is None else ratio
        first, second = np.log(both) if ratio else both
        return cls(first, second, ratio, (int(lost[0].sum()), int(lost[1].sum())))

    @property
    def seeds(self) -> int:
        return len(self.a)

    @property
    def mean(self) -> float:
        return float(np.mean(self.a - self.b))

    @property
    def error(self) -> float:
        """The standard error of the mean difference."""
        return float(np.std(self.a - self.b, ddof=1)) / math.sqrt(self.seeds) if self.seeds > 1 else math.inf

    @property
    def wiped_out(self) -> int:
        """+1 if A diverged on every one of at least 3 seeds and B on none, −1 if the reverse, else 0."""
        return {(self.seeds, 0): 1, (0, self.seeds): -1}.get(self.diverged, 0) if self.seeds >= 3 else 0

    @property
    def p_value(self) -> float:
        if self.seeds in self.diverged:  # One side has no scores at all, so the t-test has nothing to work on.
            return 0.0 if self.wiped_out else 1.0
        return min(1.0, 2 * t_tail(abs(self.mean), self.error, self.seeds - 1))

    def margin(self, fraction: float) -> float:
        return math.log1p(fraction) if self.ratio else fraction * float(np.mean(np.abs([self.a, self.b])))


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
    size, deviation = abs(pair.mean), pair.error * math.sqrt(pair.seeds)
    room = size if size > margin else margin - size
    seeds = pair.seeds + 1
    while seeds <= 10_000 and _half_width(deviation, seeds, level) >= room:
        seeds += 1 + seeds // 10
    return seeds if seeds <= 10_000 else None


def _verdict(pair: Paired, fraction: float, level: float) -> Verdict:
    mean, margin, needed = pair.mean, pair.margin(fraction), None
    half = _half_width(pair.error * math.sqrt(pair.seeds), pair.seeds, level) if pair.seeds > 1 else math.inf
    if pair.seeds in pair.diverged:
        word, mean, half = ("inconclusive", "worse", "better")[pair.wiped_out], math.nan, math.nan
    elif pair.p_value < level and abs(mean) > margin:
        word = "worse" if mean > 0 else "better"
    elif abs(mean) + half <= margin and not any(pair.diverged):
        word = "equivalent"
    else:
        word = "inconclusive"
        needed = _seeds_needed(pair, margin, level) if abs(mean) > margin or not any(pair.diverged) else None
    unit, scale = (math.log(10), "log10 ratio") if pair.ratio else (1.0, "difference")
    return Verdict(
        word, mean / unit, (mean - half) / unit, (mean + half) / unit, scale, pair.seeds, needed, pair.diverged
    )


def verdicts(pairs: Sequence[Paired], margin: float) -> list[Verdict]:
    """Paired t-tests over one family of comparisons, each with its interval at its Holm level."""
    levels = holm_levels([pair.p_value for pair in pairs], ALPHA)
    return [_verdict(pair, margin, level) for pair, level in zip(pairs, levels)]
