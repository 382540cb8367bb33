"""An axis's scale and range, and where values lie on it. web/scale.js does the same as the reader changes the view."""

import math
from dataclasses import dataclass

import numpy as np

from psgd_bench.results.report.drawings.model import Axis, Drawing, Trace

SCALES = ("automatic", "linear", "log", "log-log")
# Scores get a log scale where the highest is over this many times the lowest.
LOG_FROM = 4
# As shares of the range: the margin around the values, the way in to marks that are off the chart, and the gap
# that sets a log scale's 0 apart.
PAD, INSET, ZERO_GAP = 0.06, 0.018, 0.14
# In ranges. A renderer can't take any number, and past this a line's slope looks the same.
FARTHEST = 1e4


@dataclass(frozen=True)
class Scale:
    """`low` and `high` are logarithms on a log scale, and so is `zero`, which is where it has its tick for 0."""

    is_log: bool
    low: float
    high: float
    rises: bool = False
    zero: float | None = None

    def value(self, position: np.ndarray | float) -> np.ndarray:
        return 10.0 ** np.clip(position, -307, 308) if self.is_log else np.asarray(position)

    def _position(self, values: np.ndarray) -> np.ndarray:
        if not self.is_log:
            return values
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = np.where(values < 0, -math.inf, np.log10(values))
        return logs if self.zero is None else np.where(values == 0, self.zero, logs)

    def is_off(self, values: np.ndarray) -> np.ndarray:
        positions = self._position(values)
        return np.isinf(values) | (positions < self.low if self.rises else positions > self.high)

    def placed(self, values: np.ndarray, is_kept: bool) -> np.ndarray:
        """Infinities go to the edge. So do all values that are off the chart, if they are to be kept."""
        positions, length = self._position(values), self.high - self.low
        inset = INSET * length * is_kept
        is_moved = self.is_off(values) if is_kept else np.isinf(values)
        near = positions.clip(self.low - FARTHEST * length, self.high + FARTHEST * length)
        moved = np.where(is_moved, positions.clip(self.low + inset, self.high - inset), near)
        return np.where(moved == positions, np.where(values == 0, self.value(moved), values), self.value(moved))


def _is_log(axis: Axis, values: np.ndarray, choice: str) -> bool:
    positive = values[values > 0]
    if values.min() < 0 or not len(positive):
        return False
    if axis.role == "cost":
        return choice == "log-log"
    if axis.role == "value" and choice != "automatic":
        return choice != "linear"
    spans = not axis.rises and positive.max() > LOG_FROM * positive.min()
    return bool(spans) if axis.scale == "automatic" else axis.scale == "log"


def _fitted(axis: Axis, lines: list[np.ndarray], choice: str) -> Scale:
    if axis.names:
        return Scale(False, -0.6, len(axis.names) - 0.4)
    values = np.concatenate([*lines, axis.includes, axis.ticks])
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.ones(1)
    if axis.limit is not None:
        within = values[values >= axis.limit if axis.rises else values <= axis.limit]
        values = within if len(within) else values
    is_log, zero = _is_log(axis, values, choice), None
    positions = np.log10(values[values > 0]) if is_log else values
    low, high = float(positions.min()), float(positions.max())
    if is_log and values.min() == 0:
        low = zero = low - (ZERO_GAP * (high - low) or 1)
    is_from_zero = axis.role in ("cost", "count")
    low = 0 if is_from_zero and not is_log else low
    pad = PAD * (high - low) or 0.05 * abs(high) or 1.0
    return Scale(is_log, low - pad / (3 if is_from_zero else 1), high + pad, axis.rises, zero)


def fitted(drawing: Drawing, traces: list[Trace], choice: str = "automatic") -> tuple[Scale, Scale]:
    """For x and y. `choice` is one of SCALES."""
    return _fitted(drawing.x, [t.x for t in traces], choice), _fitted(drawing.y, [t.y for t in traces], choice)
