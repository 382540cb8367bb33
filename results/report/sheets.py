"""A titled sheet of drawings, which grows with its contestants.

It is laid out from the sizes of its text, since matplotlib's own layout would take longer than the drawing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from psgd_bench.results.report.canvas import text, text_inches
from psgd_bench.results.report.drawings.model import Drawing, Trace
from psgd_bench.results.report.painting import Scales, legend, marks_of, paint, slanted_inches
from psgd_bench.results.report.scales import fitted
from psgd_bench.results.report.styles import Styles
from psgd_bench.results.report.ticks import log_ticks, tick_text

_MOST_PANELS = 8
# In inches. The sizes of axes are by the number side by side.
_WIDTHS, _HEIGHT, _SMALL = {1: 4.2, 2: 3.2, 3: 2.8, 4: 2.2}, 2.1, 1.6
_LINE, _ROW, _LEGEND_ROW, _LEGEND_KEY, _GAP = 0.16, 0.2, 0.19, 0.75, 0.25
_CHARACTERS_AN_INCH = 12.5


@dataclass
class Cell:
    drawing: Drawing
    traces: list[Trace]
    scales: Scales
    heading: str = ""
    background: list[Trace] = field(default_factory=list)

    @classmethod
    def of(cls, drawing: Drawing, heading: str = "") -> "Cell":
        traces = drawing.drawn(drawing.labels)
        return cls(drawing, traces, fitted(drawing, traces), heading)

    @cached_property
    def ticks_inches(self) -> float:
        """The most that the ticks down its side can need."""
        scale = self.scales[1]
        low, high = map(float, map(scale.value, (scale.low, scale.high)))
        values = log_ticks(low, high, 8) if scale.is_log else MaxNLocator(9).tick_values(low, high)
        names = self.drawing.y.names or [max(map(tick_text, values), key=len, default="") + "0"]
        return 0.1 + max(text_inches(text(name)) for name in names)


def lines_in(names: Sequence[str]) -> int:
    return sum(text(name).count("\n") + 1 for name in names)


@dataclass
class _Row:
    """Cells side by side, with one legend. The sizes are in inches."""

    cells: list[Cell]
    width: float

    @cached_property
    def labels(self) -> list[str]:
        traces = [trace for cell in self.cells if not cell.drawing.row_labels for trace in cell.traces]
        return list(dict.fromkeys(trace.label for trace in traces))

    @cached_property
    def height(self) -> float:
        rows = lines_in(self.cells[0].drawing.y.names)
        own = _ROW * (rows + 2) if rows else _HEIGHT if self.width > _SMALL else _SMALL
        return max(own, _LEGEND_ROW * lines_in(self.labels) - 0.3)

    @cached_property
    def above(self) -> float:
        return 0.1 + 1.5 * _LINE * any(cell.heading for cell in self.cells)

    @cached_property
    def below(self) -> float:
        axes = [cell.drawing.x for cell in self.cells]
        return 0.33 + max(_LINE * lines_in([axis.title]) + slanted_inches(axis, self.width) for axis in axes)

    def shares_y(self, column: int) -> bool:
        before, cell = self.cells[column - 1], self.cells[column]
        return column > 0 and (before.drawing.y, before.scales[1]) == (cell.drawing.y, cell.scales[1])

    def left_of(self, column: int) -> float:
        if column >= len(self.cells) or self.shares_y(column):
            return _GAP
        cell = self.cells[column]
        return _GAP + cell.ticks_inches + _LINE * len(text(cell.drawing.y.title, 30).splitlines())


def _paint_row(figure: Figure, row: _Row, lefts: list[float], bottom: float, styles: Styles) -> None:
    width, height = figure.get_size_inches()
    for column, (cell, left) in enumerate(zip(row.cells, lefts)):
        axes = figure.add_axes((left / width, bottom / height, row.width / width, row.height / height))
        paint(axes, cell.drawing, cell.traces, cell.scales, styles, cell.background)
        # Given places save measuring the axes.
        axes.set_title(text(cell.heading, 30), y=1)
        axes.xaxis.set_label_coords(0.5, -(_GAP + slanted_inches(cell.drawing.x, row.width)) / row.height)
        axes.yaxis.set_label_coords(-cell.ticks_inches / row.width, 0.5)
        if row.shares_y(column):
            axes.set_ylabel("")
            axes.tick_params(labelleft=False)
    if row.labels:
        place = (lefts[len(row.cells) - 1] + row.width + 0.1) / width, (bottom + row.height) / height
        legend(figure, row.labels, styles, 44, loc="upper left", bbox_to_anchor=place, borderaxespad=0, borderpad=0)


def sheet(title: str, cells: list[list[Cell]], styles: Styles, caption: str | None = None) -> Figure:
    """Without a `caption`, it has that of its first drawing."""
    columns, every = max(map(len, cells)), [cell for row in cells for cell in row]
    is_small = columns > 4 or (columns > 1 and len(cells) > 4)
    rows = [_Row(row, _SMALL if is_small else _WIDTHS[columns]) for row in cells]
    lefts, right = [], 0.0
    for column in range(columns):
        lefts.append(right + max(row.left_of(column) for row in rows))
        right = lefts[-1] + rows[0].width
    width = right + max((_LEGEND_KEY + text_inches(text(label)) for row in rows for label in row.labels), default=0.35)
    marks = {mark for cell in every for mark in marks_of(cell.drawing, cell.traces, cell.scales)}
    heading = text(f"{title}. {caption or every[0].drawing.caption(marks)}", int(width * _CHARACTERS_AN_INCH))
    width = max(width, text_inches(heading) + 0.2)
    top = sum(row.above + row.height + row.below for row in rows)
    figure = Figure((width, top + _LINE * len(heading.splitlines()) + 0.15))
    figure.text(0.08, top + 0.05, heading, va="bottom", transform=figure.dpi_scale_trans)
    for row in rows:
        top -= row.above + row.height
        _paint_row(figure, row, lefts, top, styles)
        top -= row.below
    return figure


def in_panels(drawings: Sequence[Drawing], styles: Styles) -> Figure:
    """Drawings side by side, with a row for each set of contestants that can be told apart."""
    first = drawings[0]
    labels, title, wholes = first.labels, first.title, [Cell.of(drawing) for drawing in drawings]
    always = [label for label, owners in first.shown_with.items() if not owners]
    panels = [members for panel in styles.panels if (members := [x for x in labels if x in panel and x not in always])]
    if first.row_labels or len(panels) < 2:
        return sheet(title, [wholes], styles)
    if len(panels) > _MOST_PANELS:
        title += f" (the {_MOST_PANELS} leading sets of {len(panels)})"
        panels = sorted(panels, key=lambda members: labels.index(members[0]))[:_MOST_PANELS]

    def cells(drawing: Drawing, whole: Cell) -> list[Cell]:
        parts = [drawing.drawn(members + always) for members in panels]
        scales = fitted(drawing, [trace for part in parts for trace in part])
        return [Cell(drawing, part, scales, background=whole.traces) for part in parts]

    return sheet(title, list(map(list, zip(*map(cells, drawings, wholes)))), styles)
