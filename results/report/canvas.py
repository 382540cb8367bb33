"""The common look of figures: their fonts, text and scales."""

import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure
from matplotlib.text import Text

from psgd_bench.results.formatting import number

_FALLBACK_FONTS = ["Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "Arial Unicode MS"]
# Scores get a log scale where the highest is over this many times the lowest.
LOG_FROM = 4
_LABEL_CHARACTERS = 44  # Longer labels wrap.
_CHARACTER_INCHES = 0.068  # on average, in the font below
_LOOK: Any = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#ececec",
    "axes.axisbelow": True,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.handlelength": 3.0,
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
    "svg.hashsalt": "psgd-bench",
}


@cache
def _fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed)]


@contextmanager
def house_style(**changes: Any) -> Iterator[None]:
    """It starts from matplotlib's defaults, as a user's `savefig.bbox` or `text.usetex` would spoil the figures."""
    with matplotlib.style.context(["default", _LOOK | {"font.family": _fonts()} | changes]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def undrawable(figure: Figure) -> str:
    """The characters of its text that none of the fonts has."""
    characters = {c for each in figure.findobj(Text) for c in each.get_text() if not c.isspace()}
    fonts = [font_manager.get_font(font_manager.findfont(name)) for name in _fonts()]
    return "".join(sorted(c for c in characters if not any(font.get_char_index(ord(c)) for font in fonts)))


def text(label: str, width: int = _LABEL_CHARACTERS) -> str:
    """A label as literal text, which matplotlib would otherwise read as mathematics between dollar signs."""
    return textwrap.fill(label, width).replace("$", r"\$")


def label_inches(labels: Iterable[str]) -> float:
    """The width that the longest label needs."""
    return _CHARACTER_INCHES * min(_LABEL_CHARACTERS, max(map(len, labels)))


def fit_rising_scores(axis: Axis, values: Iterable[float], start: float) -> float:
    """Choose the limits for maximised scores. Returns the low end, at which those off the chart are to be drawn."""
    finite = np.array([value for value in values if math.isfinite(value)] or [start])
    high = finite.max()
    # A score that fell far below its start would flatten the rest.
    low = max(finite.min(), start - 2 * abs(high - start)) if high > start else finite.min()
    pad = 0.04 * (high - low) or 0.05 * abs(high) or 1.0
    axis.axes.set(**{f"{'x' if isinstance(axis, XAxis) else 'y'}lim": (low - pad, high + pad)})
    return float(low - pad)


def fit_scores(axis: Axis, values: Iterable[float], ceiling: float = math.inf) -> float:
    """Choose the scale and limits for these scores. Returns the low end, at which zeros are to be drawn."""
    finite = np.array([value for value in values if math.isfinite(value)] or [1.0])
    positive, name = finite[finite > 0], "x" if isinstance(axis, XAxis) else "y"
    if finite.min() >= 0 and len(positive):
        low, high = positive.min(), max(min(positive.max(), ceiling), positive.min())
        if high > LOG_FROM * low:
            pad = 10 ** (0.04 * (math.log10(high) - math.log10(low)))
            axis.axes.set(**{f"{name}scale": "log", f"{name}lim": (low / pad, high * pad)})
            if high < 100 * low:
                axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
                axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: number(float(value), 2)))
            axis.set_minor_locator(ticker.NullLocator())
            return float(low)
    low, high = finite.min(), max(min(finite.max(), ceiling if finite.min() >= 0 else math.inf), finite.min())
    pad = 0.04 * (high - low) or 0.05 * abs(high) or 1.0
    axis.axes.set(**{f"{name}lim": (low - pad, high + pad)})
    return -math.inf
