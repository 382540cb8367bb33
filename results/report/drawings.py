"""A figure as plain traces, which both matplotlib and the page draw."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from psgd_bench.results.analysis.comparison import Estimate
from psgd_bench.results.analysis.selection import Selection
from psgd_bench.results.formatting import number
from psgd_bench.results.report.canvas import label_inches, text
from psgd_bench.results.report.sheets import Sheet, Titled, legend
from psgd_bench.results.report.styles import Styles, styles_for

_ROW_INCHES = 0.2


@dataclass
class Trace:
    """One contestant's estimates, at places along the drawing."""

    label: str
    places: list[float]
    estimates: list[Estimate]


@dataclass
class Drawing:
    """Values against places. With `rows`, the places count those from the top, and the values go across."""

    title: str
    # The key to its marks.
    caption: str
    place_name: str
    value_name: str
    traces: list[Trace]
    is_log: bool = False
    # The only places that there are. They get a log scale.
    ticks: list[float] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)
    # The value that stands for no difference.
    level: float | None = None
    # "bars" for intervals, "bands" for ranges along a line, and "dots" for intervals that no line joins.
    style: str = "bars"


def _draw_trace(axes: Any, drawing: Drawing, trace: Trace, style: dict[str, Any]) -> None:
    def oriented(places: Any, values: Any) -> tuple[Any, Any]:
        return (values, places) if drawing.rows else (places, values)

    places, colour = np.array(trace.places), style["color"]
    value, low, high = np.array([(each.value, each.low, each.high) for each in trace.estimates]).T
    line = style | ({"linestyle": "none"} if drawing.style == "dots" else {})
    spacing = max(1, len(places) // 5) if drawing.style == "bands" and not drawing.rows else 1
    axes.plot(*oriented(places, value), markevery=spacing, **line)
    known = np.isfinite(low + high)
    if drawing.style == "bands":
        (axes.fill_betweenx if drawing.rows else axes.fill_between)(places, low, high, color=colour, alpha=0.12, lw=0)
    else:
        (axes.hlines if drawing.rows else axes.vlines)(places[known], low[known], high[known], colour, linewidth=1)
    for place, each in zip(places, trace.estimates):
        for end, side in each.arrows:
            axes.plot(place, end, marker=10 if side > 0 else 11, color=colour, markersize=6)


def _draw(axes: Any, drawing: Drawing, styles: Styles) -> None:
    along, values = (axes.yaxis, axes.xaxis) if drawing.rows else (axes.xaxis, axes.yaxis)
    for trace in drawing.traces:
        _draw_trace(axes, drawing, trace, styles.line[trace.label])
    if drawing.level is not None:
        (axes.axvline if drawing.rows else axes.axhline)(drawing.level, color="#555555", linewidth=0.7, zorder=1)
    if drawing.is_log:
        axes.set(**{f"{values.axis_name}scale": "log"})
        low, high = values.get_view_interval()
        if high < 100 * low:
            decades = ticker.LogLocator(subs=(1, 3) if high > 20 * low else (1, 2, 5))
            values.set_major_locator(decades if high > 5 * low else ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
            values.set_major_formatter(ticker.FuncFormatter(lambda value, _: number(float(value), 3)))
        values.set_minor_locator(ticker.NullLocator())
    if drawing.ticks:
        axes.set_xscale("log")
        along.set_ticks(drawing.ticks, list(map(number, drawing.ticks)))
        along.set_minor_locator(ticker.NullLocator())
    if drawing.rows:
        along.set_ticks(range(len(drawing.rows)), list(map(text, drawing.rows)))
        axes.set_ylim(len(drawing.rows) - 0.4, -0.6)
        axes.tick_params(axis="y", length=0)
    along.set_label_text(text(drawing.place_name))
    values.set_label_text(text(drawing.value_name, 44 if drawing.rows else 30))


def _labels(drawings: Sequence[Drawing]) -> list[str]:
    return list(dict.fromkeys(trace.label for drawing in drawings for trace in drawing.traces))


def _rows_inches(drawing: Drawing) -> float:
    return 0.8 + _ROW_INCHES * max(4, sum(text(row).count("\n") + 1 for row in drawing.rows))


def figure_of(shown: Selection, sheet: Sheet, drawing: Drawing) -> Figure:
    if drawing.style == "dots":  # Its rows name the contestants.
        natural = 4.2 + label_inches(drawing.rows), _rows_inches(drawing)
        axes = (figure := sheet.plain(drawing.title, [drawing.caption], natural)).subplots()
    else:
        styles = Styles(styles_for(shown.study.contestants).line, [labels := _labels([drawing])])
        height = _rows_inches(drawing) if drawing.rows else None
        figure, ((_, (axes,)),) = sheet.panels(drawing.title, [drawing.caption], labels, styles, height=height)
    _draw(axes, drawing, styles_for(shown.study.contestants))
    return figure


def grid_of(shown: Selection, title: str, rows: list[list[Drawing]]) -> Figure:
    """Small drawings of one kind, with one legend. Each is headed by the end of its title."""
    every, columns = [drawing for row in rows for drawing in row], max(map(len, rows))
    first, labels = every[0], _labels(every)
    margin = label_inches(first.rows) if first.rows else 0.3
    size = max(4.2, 2.3 * columns) + margin + 0.7 + label_inches(labels), (_rows_inches(first) if first.rows else 1.9)
    figure = Titled().plain(title, [first.caption], (size[0], max(size[1] * len(rows), 0.2 * len(labels)) + 0.4))
    for row, cells in zip(rows, figure.subplots(len(rows), columns, squeeze=False)):
        for column, (drawing, axes) in enumerate(zip(row, cells)):
            _draw(axes, drawing, styles_for(shown.study.contestants))
            if not drawing.rows:
                axes.set(title=text(drawing.title.rpartition("/")[2]), ylabel="" if column else axes.get_ylabel())
            elif column and drawing.rows == first.rows:
                axes.set_yticklabels([])
        for axes in cells[len(row) :]:
            axes.remove()
    legend(figure, labels, styles_for(shown.study.contestants), 44, loc="outside right center")
    return figure


def spread(count: int, order: int, width: float) -> float:
    """An offset that keeps the intervals of several traces at one place apart."""
    return width * (order - (count - 1) / 2) / max(count, 3)
