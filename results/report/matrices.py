"""One number for each contestant on each problem, shaded from each problem's best to its worst."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from psgd_bench.results.analysis.selection import Selection
from psgd_bench.results.analysis.speedups import seconds_a_step
from psgd_bench.results.analysis.study import ScoredEntry
from psgd_bench.results.formatting import number, size
from psgd_bench.results.report.scales import ZERO_GAP


@dataclass
class Matrix:
    """`shades` is (contestant, problem), from 0 for the best to 1, and NaN where there is no number."""

    name: str
    title: str
    labels: list[str]
    headers: list[str]
    words: list[list[str]]
    shades: np.ndarray


def _short_number(x: float) -> str:
    """Losses such as 2.23 often differ only in their fourth digit."""
    return number(x, 4 if 1 <= abs(x) < 10 else 3)


def _shades(values: np.ndarray) -> np.ndarray:
    if values.min() >= 0 and values.max() > 0:
        logs = np.log(values[values > 0])
        of_zero = logs.min() - max(math.log(2), ZERO_GAP * np.ptp(logs))
        values = np.log(values, out=np.full_like(values, of_zero), where=values > 0)
    return (values - values.min()) / (np.ptp(values) or 1)


def _matrix(
    shown: Selection,
    name: str,
    title: str,
    value: Callable[[ScoredEntry], float | None],
    show: Callable[[float], str] = _short_number,
    rising: frozenset[str] = frozenset(),
) -> Matrix:
    study = shown.study
    cells: dict[tuple[str, str], tuple[str, float]] = {}
    for problem in study.ranked:
        for league in study.leagues(problem):
            values = np.array([value(entry) for entry in league], dtype=float)
            shades, is_finite = np.full_like(values, math.nan), np.isfinite(values)
            if is_finite.any():
                shades[is_finite] = _shades(-values[is_finite] if problem in rising else values[is_finite])
            for entry, x, shade in zip(league, values.tolist(), shades):
                cells[entry.label, problem] = "–" if math.isnan(x) else "no score" if math.isinf(x) else show(x), shade
    if any(len(study.leagues(problem)) > 1 for problem in study.ranked):
        title += ". Newton and whitening are shaded apart"
    labels = [label for label in shown.labels if any((label, problem) in cells for problem in study.ranked)]
    rows = [[cells.get((label, problem), ("–", math.nan)) for problem in study.ranked] for label in labels]
    headers = [problem + " ↑" * (problem in rising) for problem in study.ranked]
    words, shading = ([[cell[part] for cell in row] for row in rows] for part in (0, 1))
    return Matrix(name, title, labels, headers, words, np.array(shading))  # type: ignore[arg-type]


def _milliseconds_a_step(entry: ScoredEntry) -> float | None:
    seconds = seconds_a_step(entry)
    return None if seconds is None else 1000 * seconds


def matrices(shown: Selection) -> list[Matrix]:
    """The scores, the time of a step if that was measured, and the memory."""
    study = shown.study
    if not any(map(shown.ranked, study.ranked)):
        return []
    rising = frozenset(problem for problem in study.ranked if study.maximize[problem])
    title = "Median final score; " + ("higher is better where marked ↑" if rising else "lower is better")
    found = [_matrix(shown, "scores", title, lambda entry: entry.median, rising=rising)]
    if any(_milliseconds_a_step(entry) for entries in study.ranked.values() for entry in entries):
        found.append(_matrix(shown, "cost", "Milliseconds a step", _milliseconds_a_step))
    return [*found, _matrix(shown, "memory", "Optimizer state", lambda entry: entry.typical("state_bytes"), size)]
