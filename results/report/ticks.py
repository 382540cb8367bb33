"""Ticks for matplotlib's log scales, as many as have room."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import ticker

from psgd_bench.results.formatting import number

_MULTIPLES = ((1, 2, 5), (1, 3), (1,))
_FEWEST = 3


def log_ticks(low: float, high: float, most: int) -> list[float]:
    """Round numbers between two positive ones. Over a short stretch, they are evenly spaced."""
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for multiples in _MULTIPLES:
        ticks = [x for decade in decades for each in multiples if low <= (x := float(f"{each}e{decade}")) <= high]
        if multiples == _MULTIPLES[0] and len(ticks) < _FEWEST:
            even = ticker.MaxNLocator(most - 1, steps=[1, 2, 5, 10]).tick_values(low, high)
            ticks = [float(x) for x in even if low <= x <= high]
            return ticks[:: math.ceil(len(ticks) / most)]
        if len(ticks) <= most:
            return ticks
    stride = math.ceil(len(ticks) / most)
    return [x for x in ticks if round(math.log10(x)) % stride == 0]


def tick_text(value: float) -> str:
    mantissa, exponent = f"{value:.9e}".split("e")
    if value and not -4 <= int(exponent) <= 5:
        return f"{float(mantissa):.10g}e{int(exponent)}"
    return number(value, 10)


class LogTicks(ticker.Locator):
    """`zero` is where the scale has its 0, which the other ticks keep clear of."""

    def __init__(self, zero: float | None) -> None:
        self._zero = zero

    def __call__(self) -> Sequence[float]:
        assert self.axis
        low, high = sorted(self.axis.get_view_interval())
        most = int(np.clip(self.axis.get_tick_space() * 0.8, _FEWEST, 8))
        if self._zero is None:
            return log_ticks(low, high, most)
        return [self._zero, *log_ticks(self._zero * (high / low) ** (0.7 / most), high, most - 1)]

    def text(self, value: float, _: int | None = None) -> str:
        return "0" if value == self._zero else tick_text(value)
