"""Deciding whether fresh results are worse than their baseline."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from psgd_bench.results.analysis.direction import sign
from psgd_bench.results.analysis.statistics import Paired, holm_levels, rounding_floor, t_tail
from psgd_bench.results.formatting import number, size
from psgd_bench.results.storage.baseline import BaselineEntry, Seed

# The chance that noise alone fails a check on scores, however many contestants it has.
ALPHA = 0.004
_LARGEST_LOG = 700  # exp overflows a little above this
# A baseline that gained less than this share of its initial score has no progress to lose.
_REAL_PROGRESS = 0.1


@dataclass
class Finding:
    """What happened to one contestant on one problem. `now` is empty if it is missing."""

    before: BaselineEntry
    now: list[Seed]
    error: str | None = None
    maximize: bool = False
    # The mean scores, before and now, that `change` compares. They are geometric for a positive loss.
    means: tuple[float, float] | None = None
    change: str = "–"
    p_value: float | None = None
    # The seeds that show a regression, the worst first, and the command that runs that one.
    culprits: list[int] = field(default_factory=list)
    command: str | None = None
    regressions: list[str] = field(default_factory=list)
    improvements: list[str] = field(default_factory=list)


def _scores(seeds: Sequence[Seed], maximize: bool) -> list[float]:
    return [seed.rank_score(maximize) for seed in seeds]


def typical(seeds: Sequence[Seed], name: str, maximize: bool = False) -> float | None:
    """The median over seeds: of the score, with a lost seed as the worst, or of a cost, over those that ended well."""
    ended_well = (seed for seed in seeds if seed.status == "ok")
    values = _scores(seeds, maximize) if name == "score" else [getattr(seed, name) for seed in ended_well]
    measured = [value for value in values if value is not None]  # Only the first seeds are timed.
    return statistics.median(measured) if measured else None


def _tail(pair: Paired, direction: int) -> float:
    """The one-sided p-value that A differs from B in this direction.

    Entry helps when runs are reproducible, and pooling has twice the degrees of freedom when they are
    not, so the better of the two tests counts, at twice its p-value.
    """
    mean, count = direction * pair.mean, len(pair.a)
    if count < 2:
        return 1.0
    pooled = math.sqrt((np.var(pair.a, ddof=1) + np.var(pair.b, ddof=1)) / count)
    return min(1.0, 2 * min(pair.tail(direction), t_tail(mean, pooled, 2 * count - 2)))


def _lost_most_progress(finding: Finding, tolerance: float) -> bool:
    """Whether the best seed now gains under half of what the worst used to. This needs no test,
    so it works with few seeds."""
    before, maximize = finding.before.seeds, finding.maximize
    gains = [
        [sign(maximize) * ((old.initial_score or 0.0) - score) for old, score in zip(before, _scores(seeds, maximize))]
        for seeds in (before, finding.now)
    ]
    # A maximised score may well start from nothing, so its size is that at the end.
    scale = max(abs((seed.score if maximize else seed.initial_score) or math.inf) for seed in before)
    return min(gains[0]) > max(_REAL_PROGRESS, tolerance) * scale and max(gains[1]) < min(gains[0]) / 2


def _describe_change(finding: Finding, pair: Paired) -> None:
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
    _describe_change(finding, pair)
    finding.p_value = min(worse, better)
    if pair.mean > margin and (worse < levels[0] or pair.seeds == 1):
        certainty = (
            f"p = {number(worse, 2)}, where {number(levels[0], 2)} is needed"
            if pair.seeds > 1
            else "one seed, so no test"
        )
        finding.regressions.append(f"score worse: {finding.change} ({certainty})")
    elif pair.mean > margin and _lost_most_progress(finding, tolerance):
        finding.regressions.append(f"score worse: {finding.change} (every seed lost over half of its progress)")
    elif pair.mean < -margin and (better < levels[1] or pair.seeds == 1):
        finding.improvements.append(f"score better: {finding.change}")


def _judge_statuses(finding: Finding) -> Iterator[str]:
    if not finding.now:
        yield f"missing: {finding.error or 'the suite no longer has it'}"
    if count := sum(seed.status in ("failed", "timeout") for seed in finding.now):
        yield f"{count} of {len(finding.now)} seeds failed: {(finding.error or '?').strip().splitlines()[-1]}"
    before, now = (sum(seed.status == "diverged" for seed in seeds) for seeds in (finding.before.seeds, finding.now))
    # Where some seeds diverged already, which ones do is chance: only a clear rise counts.
    rose_clearly = now > before + 2 * math.sqrt(before)
    all_from_a_minority = now == len(finding.now) and now > 2 * before
    if rose_clearly or all_from_a_minority:
        yield f"new divergence: {now} of {len(finding.now)} seeds, up from {before}"


def _judge_costs(finding: Finding, tolerances: Mapping[str, float]) -> None:
    measures: list[tuple[str, str, float, Callable[[float], str]]] = [
        ("evaluations", "evaluations", tolerances["evaluations"], number),
        ("state_bytes", "memory", tolerances["memory"], size),
        ("relative_time", "speed", tolerances["speed"], lambda x: f"{x:.2f} gradients a step"),
    ]
    for name, word, tolerance, show in measures:
        before, now = typical(finding.before.seeds, name), typical(finding.now, name)
        if before is None or now is None:
            continue
        text = f"{show(before)} → {show(now)}" + (
            f" ({now / before - 1:+.0%}, tolerance {tolerance:.0%})" if before else ""
        )
        if now > before * (1 + tolerance):
            finding.regressions.append(f"{word} worse: {text}")
        elif now * (1 + tolerance) < before:
            finding.improvements.append(f"{word} better: {text}")


def _culprits(finding: Finding, tolerance: float) -> list[int]:
    """The seeds that were lost or got worse. Where none did, the regression is in a cost, which all show."""

    def harm(old: Seed, new: Seed) -> float:
        before, now = (seed.rank_score(finding.maximize) for seed in (old, new))
        if new.status in ("failed", "timeout"):
            return math.inf
        return sign(finding.maximize) * (now - before) / (abs(before) or 1.0) if old.status == "ok" else 0.0

    harms = {new.seed: harm(old, new) for old, new in zip(finding.before.seeds, finding.now)}
    if not any(text.startswith("score") for text in finding.regressions):
        return [seed for seed in harms if harms[seed] == math.inf] or list(harms)
    worst_first = sorted(harms, key=lambda seed: -harms[seed])
    return [seed for seed in worst_first if harms[seed] > tolerance] or worst_first[:1]


def judge(findings: list[Finding], tolerances: Mapping[str, float]) -> None:
    """Fill in the findings' regressions and improvements."""
    scored = []
    for finding in findings:
        finding.regressions += _judge_statuses(finding)
        _judge_costs(finding, tolerances)
        before, now = (_scores(seeds, finding.maximize) for seeds in (finding.before.seeds, finding.now))
        floor = rounding_floor(finding.before.suite.get("dtype", "float32"), finding.before.seeds[0].initial_score)
        pair = Paired.of(now, before, floor, ratio=True, maximize=finding.maximize) if now else None
        if pair and len(pair.a):
            scored.append((finding, pair))
    levels = [holm_levels([_tail(pair, direction) for _, pair in scored], ALPHA) for direction in (1, -1)]
    for (finding, pair), worse, better in zip(scored, *levels):
        _judge_score(finding, pair, tolerances["score"], (worse, better))
    for finding in findings:
        finding.culprits = _culprits(finding, tolerances["score"]) if finding.regressions else []
