"""Values with intervals or ranges, as traces."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from psgd_bench.results.analysis.comparison import Estimate
from psgd_bench.results.report.drawings.model import Trace


def with_intervals(
    label: str, mark: str, places: Sequence[float], estimates: Sequence[Estimate], notes: list[str], is_across: bool
) -> Iterator[Trace]:
    """`is_across` puts the values on the x axis. An arrow shows where an interval goes on."""

    def trace(mark: str, along: Sequence[float], values: Sequence[float], notes: Sequence[str] = ()) -> Trace:
        return Trace(label, mark, *((values, along) if is_across else (along, values)), notes=notes)

    yield trace(mark, places, [each.value for each in estimates], notes)
    bounded = [(place, each) for place, each in zip(places, estimates) if np.isfinite(each.low + each.high)]
    ends = [end for _, each in bounded for end in (each.low, each.high, math.nan)]
    yield trace("interval", [place for place, _ in bounded for _ in range(3)], ends)
    for place, each in zip(places, estimates):
        for end, side in each.arrows:
            yield trace((("down", "up"), ("left", "right"))[is_across][side > 0], [place], [end])
