"""What a figure is made of: two axes, and traces whose marks have a common look."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

# More would hide each other.
MOST_BANDS = 10


@dataclass(frozen=True)
class Look:
    """`width` and `size` are multiples of a contestant's own line and marker. The symbol "own" is that marker."""

    width: float = 0
    symbol: str | None = None
    size: float = 1
    opacity: float = 1
    colour: str | None = None
    is_solid: bool = False
    is_stepped: bool = False
    is_filled: bool = False
    # Off the chart, it goes to the edge, where an own marker becomes a cross.
    is_kept: bool = False
    # Whether the page describes its points.
    answers: bool = False


MARKS = {
    "line": Look(1, "own", answers=True),
    "steps": Look(1, "own", is_stepped=True, answers=True),
    "path": Look(0.8),
    "seed": Look(0.5, opacity=0.55, answers=True),
    "band": Look(opacity=0.12, is_filled=True),
    "interval": Look(0.8, is_solid=True),
    "baseline": Look(2, opacity=0.3, is_solid=True),
    "trials": Look(symbol="own", size=1.2, opacity=0.7, is_kept=True, answers=True),
    "points": Look(symbol="own", size=1.3, is_kept=True, answers=True),
    "cross": Look(symbol="x", size=1.7, is_kept=True, answers=True),
    "ring": Look(symbol="ring", size=2.6, is_kept=True),
    "median": Look(symbol="|", size=2.5, colour="#000000"),
    "end": Look(symbol="|", size=2),
    "better": Look(colour="#0072B2", is_filled=True),
    "equivalent": Look(colour="#8c8c8c", is_filled=True),
    "inconclusive": Look(colour="#e2e2e2", is_filled=True),
    "worse": Look(colour="#E69F00", is_filled=True),
    **{side: Look(symbol=side, size=1.7) for side in ("up", "down", "left", "right")},
}


@dataclass
class Axis:
    """`scales.fitted` gives it its range.

    A "value" axis follows the reader's choice of scale. A "cost" and a "count" start at 0, and with log-log, a cost
    has a log scale.
    """

    title: str
    role: Literal["value", "cost", "count", "fixed"] = "fixed"
    scale: Literal["linear", "log", "automatic"] = "linear"
    # Whether higher is better. Values on the bad side of `limit` would flatten the rest, and are off the chart.
    rises: bool = False
    limit: float | None = None
    # Values that the range always has.
    includes: list[float] = field(default_factory=list)
    # The only ticks that there are.
    ticks: list[float] = field(default_factory=list)
    # With names, the values count those from 0. Down the side, they are rows from the top.
    names: list[str] = field(default_factory=list)


class Trace:
    """One contestant's marks of one kind. `x` and `y` are (points,): NaN is a gap, and an infinity is at the edge.

    The rest is for the page's cards. `trials` has an id for each point, or one for all. `notes` describe each point
    in place of its coordinates, and `remark` follows either.
    """

    def __init__(
        self,
        label: str,
        mark: str,
        x: ArrayLike,
        y: ArrayLike,
        trials: Iterable[str] = (),
        notes: Iterable[str] = (),
        remark: str = "",
    ) -> None:
        self.label, self.mark, self.x, self.y = label, mark, np.asarray(x, float), np.asarray(y, float)
        self.trials, self.notes, self.remark = list(trials), list(notes), remark


@dataclass
class Drawing:
    # The arguments of `psgd-bench plot` that draw it.
    kind: str
    options: dict[str, str]
    title: str
    x: Axis
    y: Axis
    traces: list[Trace]
    # The caption: by mark, the words that explain it, with "" for those that always stand. The remark follows.
    key: dict[str, str]
    remark: str = ""
    # Lines across the values: a solid one for no difference, and a dotted one for the target.
    level: float | None = None
    target: float | None = None
    # If the rows name the contestants, their labels. It then has no legend.
    row_labels: list[str] = field(default_factory=list)
    # By label, the contestants whose showing shows it, if that is not itself alone. With none, it is always shown.
    shown_with: dict[str, list[str]] = field(default_factory=dict)

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(trace.label for trace in self.traces))

    def drawn(self, labels: Collection[str], seeds: bool = False) -> list[Trace]:
        """The traces of those contestants. Single seeds take the place of ranges."""
        traces = [trace for trace in self.traces if trace.label in labels and (seeds or trace.mark != "seed")]
        has_seeds = any(trace.mark == "seed" for trace in traces)
        has_bands = not has_seeds and sum(trace.mark == "band" for trace in traces) <= MOST_BANDS
        return [trace for trace in traces if has_bands or trace.mark != "band"]

    def caption(self, marks: Collection[str]) -> str:
        words = "; ".join(text for mark, text in self.key.items() if not mark or mark in marks)
        return f"{words}. {self.remark}".strip()


def score_axis(title: str, rises: bool, values: Iterable[float], starts: Iterable[float], multiple: float = 3) -> Axis:
    """The limit is a multiple of a falling score's start, or twice as far below a rising one's as its best is above."""
    values, starts = (np.fromiter(each, float) for each in (values, starts))
    values, starts = values[np.isfinite(values)], starts[np.isfinite(starts)]
    limit = None
    if len(values) and len(starts) and rises and values.max() > starts.min():
        limit = float(starts.min() - 2 * (values.max() - starts.min()))
    elif len(values) and len(starts) and not rises and values.min() >= 0 and starts.max() > 0:
        limit = float(multiple * starts.max())
    return Axis(title + "; higher is better" * rises, "value", "automatic", rises, limit)


def outline(label: str, places: ArrayLike, low: ArrayLike, high: ArrayLike, is_across: bool = False) -> Trace:
    """The band between two lines. `is_across` puts the values on the x axis."""
    along, values = np.concatenate([places, np.flip(places)]), np.concatenate([low, np.flip(high)])
    return Trace(label, "band", *((values, along) if is_across else (along, values)))


def with_gaps(values: ArrayLike) -> np.ndarray:
    """For a line that ends where its values stop being finite."""
    return np.where(np.isfinite(values), values, math.nan)


def spread(count: int, order: int, width: float) -> float:
    """An offset that keeps the marks of several traces at one place apart."""
    return width * (order - (count - 1) / 2) / max(count, 3)
