"""The common look of figures, their grids of panels, and saving them."""

import base64
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from psgd_bench.results.formatting import number
from psgd_bench.results.report.styles import Styles

_FALLBACK_FONTS = ["Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "Arial Unicode MS"]
_PANEL = (2.9, 2.35)  # inches
_MAX_ROWS = 8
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
    "text.usetex": False,
}


@contextmanager
def house_style() -> Iterator[None]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    fonts = ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed)]
    with matplotlib.rc_context({**_LOOK, "font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def text(label: str, width: int = _LABEL_CHARACTERS) -> str:
    """A label as literal text, which matplotlib would otherwise read as mathematics between dollar signs."""
    return textwrap.fill(label, width).replace("$", r"\$")


def label_inches(labels: Iterable[str]) -> float:
    """The width that the longest label needs."""
    return _CHARACTER_INCHES * min(_LABEL_CHARACTERS, max(map(len, labels)))


def legend(axes: Axes, labels: Sequence[str], styles: Styles) -> None:
    """Outside the axes, on the right."""
    handles = [Line2D([], [], **styles.line[label]) for label in labels]
    box = axes.legend(handles, ["x"] * len(labels), loc="center left", bbox_to_anchor=(1.02, 0.5))
    for entry, label in zip(box.get_texts(), labels):  # Set late: a leading underscore would hide the entry.
        entry.set_text(text(label))


def panel_grid(
    title: str, labels: Sequence[str], styles: Styles, columns: int, share_y: bool = True
) -> tuple[Figure, list[tuple[list[str], Any]]]:
    """A row of axes and a legend for each panel of contestants, in the order of `labels`.

    Past eight rows, only the panels of the leading contestants are drawn.
    """
    panels = [members for panel in styles.panels if (members := [label for label in labels if label in panel])]
    if len(panels) > _MAX_ROWS:
        title += f" (the {_MAX_ROWS} leading sets of {len(panels)})"
        panels = sorted(panels, key=lambda members: labels.index(members[0]))[:_MAX_ROWS]
    legend_width = 0.7 + label_inches(labels)
    width = max(_PANEL[0] * columns, 4.2) + legend_width
    figure = Figure((width, _PANEL[1] * len(panels) + 0.55), layout="constrained")
    figure.suptitle(text(title, int(width * 13)), x=0.008, ha="left", fontsize=9.5)
    rows = figure.subplots(len(panels), columns, sharex="col", sharey=share_y, squeeze=False)
    for members, row in zip(panels, rows):
        legend(row[-1], members, styles)
    return figure, list(zip(panels, rows))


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
        if high > 4 * low:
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


def save(figure: Figure, folder: Path, name: str) -> str:
    """Write name.png and name.pdf, and return the PNG as a data URL."""
    folder.mkdir(exist_ok=True)
    for line in (line for axes in figure.axes for line in axes.lines):
        line.set_in_layout(False)  # Markers on the frame must not push it inwards.
    figure.savefig(folder / f"{name}.png", dpi=160)
    figure.set_layout_engine("none")  # The layout is done, and is most of the cost.
    figure.savefig(folder / f"{name}.pdf", metadata={"CreationDate": None})
    return "data:image/png;base64," + base64.b64encode((folder / f"{name}.png").read_bytes()).decode()
