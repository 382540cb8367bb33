"""One drawing for a paper, at the size that was asked for: its legend below, and no title, which a caption replaces."""

import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from psgd_bench.results.report.canvas import house_style, text
from psgd_bench.results.report.drawings.model import Drawing
from psgd_bench.results.report.painting import legend, marks_of, paint
from psgd_bench.results.report.scales import fitted
from psgd_bench.results.report.sheets import lines_in
from psgd_bench.results.report.styles import Styles
from psgd_bench.results.storage.errors import StoreError

Inches = tuple[float, float]
# Small, but no smaller than most journals allow.
_PAPER_LOOK: dict[str, Any] = {
    "font.size": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.handlelength": 2.4,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.0,
    "legend.labelspacing": 0.25,
    "legend.borderpad": 0.1,
    "legend.borderaxespad": 0,
    "savefig.dpi": 300,
}
_FOOTNOTE_POINTS = 6.5
_CHARACTERS_AN_INCH = 18  # of a footnote or a legend, with room to spare
_SHORTEST_LINE = 16  # characters, for wrapping a label that is longer than its axis
# In inches.
_EDGE, _DEFAULT_WIDTH, _DEFAULT_HEIGHT_OF_AXES = 0.04, 5.5, 2.9
_LEAST_AXES, _LEAST_ROW, _DEFAULT_ROW = 0.8, 0.105, 0.2


class PaperFigure(Figure):
    """matplotlib reads its settings for size and fonts when a figure is saved, so this one brings its own."""

    # Those that the report gives beside the same results.
    warnings: list[str]

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with house_style(**_PAPER_LOOK):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png", dpi=150)
        return image.getvalue()


def _add_foot(figure: Figure, caption: str, labels: Sequence[str], styles: Styles) -> float:
    """The footnote, and the legend above it. Returns their height."""
    width, inches = figure.get_figwidth(), figure.dpi_scale_trans
    wrap = int(_CHARACTERS_AN_INCH * width)
    note = figure.text(_EDGE, _EDGE, text(caption, wrap), size=_FOOTNOTE_POINTS, va="bottom", transform=inches)
    note.set(color="#444444", in_layout=False)
    foot = note.get_window_extent().height / figure.dpi + 2 * _EDGE
    if not labels:
        return foot
    place = {"loc": "lower center", "bbox_to_anchor": (width / 2, foot), "bbox_transform": inches}
    for rows in itertools.count(1):
        box = legend(figure, labels, styles, wrap - 8, ncols=-(-len(labels) // rows), **place)
        extent = box.get_window_extent()
        if extent.width / figure.dpi <= width - 2 * _EDGE or rows == len(labels):
            break
        box.remove()
    return foot + extent.height / figure.dpi


def _lay_out(figure: Figure, foot: float) -> None:
    """Raises StoreError where the axes would be squeezed away, or text cut off."""
    (axes,), (width, height) = figure.axes, figure.get_size_inches()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "constrained_layout not applied")
        figure.draw_without_rendering()
        label, room = axes.yaxis.label, axes.get_window_extent().height
        if label.get_window_extent().height > room:
            characters = max(_SHORTEST_LINE, int(room / figure.dpi * (_CHARACTERS_AN_INCH - 1)))
            label.set_text(textwrap.fill(label.get_text(), characters, break_long_words=False))
            figure.draw_without_rendering()
    inside = axes.get_window_extent().transformed(figure.dpi_scale_trans.inverted())
    around = axes.get_tightbbox().transformed(figure.dpi_scale_trans.inverted())  # type: ignore[union-attr]
    lines = sum(label.get_text().count("\n") + 1 for label in axes.get_yticklabels()) if axes.yaxis_inverted() else 0
    tallest = max(_LEAST_AXES, _LEAST_ROW * lines, axes.yaxis.label.get_window_extent().height / figure.dpi - 0.2)
    widest = max(_LEAST_AXES, axes.xaxis.label.get_window_extent().width / figure.dpi - 0.2)
    needed = (
        max(width, widest + inside.x0 - around.x0 + 0.15),
        max(height, tallest + foot + inside.y0 - around.y0 + 0.12),
    )
    if needed != (width, height):
        advice = "x".join(
            f"{side if side == old else math.ceil(10 * side + 1) / 10:g}" for side, old in zip(needed, (width, height))
        )
        raise StoreError(
            f"at {width:g}x{height:g} inches, the legend and labels leave no room for the figure. "
            f"Show fewer contestants with --only, or try --size {advice}"
        )


def on_paper(drawing: Drawing, styles: Styles, size: Inches | None, scale: str, seeds: bool) -> PaperFigure:
    """Without a size, it fits its content."""
    traces, rows = drawing.drawn(drawing.labels, seeds), lines_in(drawing.y.names)
    scales = fitted(drawing, traces, scale)
    width, height = size or (_DEFAULT_WIDTH, 0.8 + _DEFAULT_ROW * max(rows, 4) if rows else _DEFAULT_HEIGHT_OF_AXES)
    with house_style(**_PAPER_LOOK):
        figure, caption = PaperFigure((width, height)), drawing.caption(marks_of(drawing, traces, scales))
        if scale.startswith("log") and not (scales[0] if rows else scales[1]).is_log:
            caption += " The scale is linear, as some values are negative."
        foot = _add_foot(figure, caption, [] if drawing.row_labels else drawing.labels, styles)
        height += 0 if size else foot
        figure.set_size_inches(width, height)
        below = min(foot / height, 0.9)
        figure.set_layout_engine("constrained", rect=(0, below, 1, 1 - below))
        paint(figure.subplots(), drawing, traces, scales, styles)
        _lay_out(figure, foot)
    return figure
