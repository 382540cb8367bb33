"""Whether a contestant has come to cost more."""

import statistics
from collections.abc import Callable, Mapping

import numpy as np

from psgd_bench.results.analysis.gate.finding import Finding, measured, typical
from psgd_bench.results.formatting import number, size

# By their fields in a seed. Both are in units of the problem's plain gradient.
SPEEDS = {"relative_time": "typical step", "relative_mean_time": "mean step"}
_UNIT = "as multiples of a gradient's time"


def speed(finding: Finding, name: str) -> tuple[float, float] | None:
    """Before and now, if both were timed."""
    before, now = typical(finding.before.seeds, name), typical(finding.now + finding.retimed, name)
    return (before, now) if before and now else None


def needs_retiming(finding: Finding, tolerance: float) -> bool:
    ratios = [both[1] / both[0] for name in SPEEDS if (both := speed(finding, name))]
    return any(not 1 / (1 + tolerance) <= ratio <= 1 + tolerance / 2 for ratio in ratios)


def _change(before: float, now: float, tolerance: float, show: Callable[[float], str]) -> str:
    text = f"{show(before)} → {show(now)}"
    return f"{text} ({now / before - 1:+.0%}, tolerance {tolerance:.0%})" if before else text


def judge_counts(finding: Finding, tolerances: Mapping[str, float]) -> None:
    """The mean of the evaluations and the largest state, which a rise on a few seeds moves."""
    sound = [(old, new) for old, new in zip(finding.before.seeds, finding.now) if old.status == new.status == "ok"]
    measures: list[tuple[str, str, Callable[[list[float]], float], Callable[[float], str]]] = [
        ("evaluations", "evaluations", statistics.fmean, number),
        ("state_bytes", "memory", max, size),
    ]
    for name, word, summary, show in measures:
        old, new = (measured([pair[side] for pair in sound], name) for side in (0, 1))
        if not old or not new:
            continue
        before, now, tolerance = summary(old), summary(new), tolerances[word]
        if now > before * (1 + tolerance):
            finding.regressions.append(f"{word} worse: {_change(before, now, tolerance, show)}")
            rises = {b.seed: (getattr(b, name) or 0) - (1 + tolerance) * (getattr(a, name) or 0) for a, b in sound}
            finding.culprits += sorted((seed for seed in rises if rises[seed] > 0), key=lambda seed: -rises[seed])
        elif before and not now:  # Far likelier a fault than a saving, so it mustn't be frozen unseen.
            finding.notes.append(f"{word} fell from {show(before)} to nothing; is that meant?")
        elif now * (1 + tolerance) < before:
            finding.improvements.append(f"{word} better: {_change(before, now, tolerance, show)}")


def _least_believed(finding: Finding, name: str, threads: int) -> float:
    """The lower quartile of the timings, less what the machine may have added.

    Interruptions that the clock can't leave out raise the yardstick's mean over its median, and a mean step alike.
    They leave a median alone, unless threads have to wait for each other.
    """
    runs = finding.now + finding.retimed
    is_exposed = name == "relative_mean_time" or threads > 1
    unsteadiness = statistics.fmean(measured(runs, "unsteadiness") or [1.0]) if is_exposed else 1.0
    return float(np.quantile(measured(runs, name), 0.25)) / max(unsteadiness, 1.0)


def judge_speed(finding: Finding, tolerance: float, threads: int) -> None:
    worse: list[str] = []
    better: list[str] = []
    unsure: list[str] = []
    for name, words in SPEEDS.items():
        if not (both := speed(finding, name)):
            continue
        before, now = both
        text = f"{words} {_change(before, now, tolerance, '{:.2f}'.format)}"
        if now * (1 + tolerance) < before:
            better.append(text)
        elif now > before * (1 + tolerance):
            is_sure = _least_believed(finding, name, threads) > before * (1 + tolerance / 2)
            (worse if is_sure else unsure).append(text)
    if worse:
        finding.regressions.append(f"speed worse, {_UNIT}: {', '.join(worse)}")
        finding.culprits = finding.culprits or [run.seed for run in finding.now if run.relative_time]
    elif unsure:
        finding.notes.append(f"speed couldn't be judged, as the machine's timings are unsteady: {', '.join(unsure)}")
    elif better:
        finding.improvements.append(f"speed better, {_UNIT}: {', '.join(better)}")
