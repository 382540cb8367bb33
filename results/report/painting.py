"""A drawing on matplotlib's axes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon

from psgd_bench.results.report.canvas import text, text_inches
from psgd_bench.results.report.drawings.model import MARKS, Axis, Drawing, Trace
from psgd_bench.results.report.scales import Scale
from psgd_bench.results.report.styles import SYMBOLS, Styles
from psgd_bench.results.report.ticks import LogTicks, tick_text

Scales = tuple[Scale, Scale]
_BACKGROUND: dict[str, Any] = {"color": "#dcdcdc", "linewidth": 0.7, "zorder": 1}
_LINE_POINTS, _MARKER_POINTS = 1.2, 3.3
# A longer line has about five markers.
_ALL_MARKED = 12


def _is_off(trace: Trace, scales: Scales) -> np.ndarray:
    look = MARKS[trace.mark]
    return (scales[0].is_off(trace.x) | scales[1].is_off(trace.y)) & (look.is_kept and look.symbol == "own")


def marks_of(drawing: Drawing, traces: list[Trace], scales: Scales) -> set[str]:
    """What a caption has to explain."""
    marks = {trace.mark for trace in traces} | {"off" for trace in traces if _is_off(trace, scales).any()}
    return marks | ({"target"} if _level(drawing.target, scales[1]) is not None else set())


def _level(value: float | None, scale: Scale) -> float | None:
    """Where a line at that value lies, if that is on the chart."""
    place = math.nan if value is None else float(scale.placed(np.array(value), False))
    return place if scale.value(scale.low) <= place <= scale.value(scale.high) else None


def _paint_trace(axes: Axes, trace: Trace, scales: Scales, style: dict[str, Any], order: int) -> None:
    look = MARKS[trace.mark]
    x, y = scales[0].placed(trace.x, look.is_kept), scales[1].placed(trace.y, look.is_kept)
    # The leaders come first, and lie on top.
    common: dict[str, Any] = {"color": look.colour or style["color"], "alpha": look.opacity, "zorder": 3 - order / 1e4}
    if look.is_filled:
        common["zorder"] = 1.5
        axes.add_artist(Polygon(np.transpose([x, y]), linewidth=0, **common))
        return
    spacing = len(x) // 5 if look.width and len(x) > _ALL_MARKED else 1
    options: dict[str, Any] = {
        "linewidth": _LINE_POINTS * look.width,
        "linestyle": "none" if not look.width else "-" if look.is_solid else style["linestyle"],
        "drawstyle": "steps-post" if look.is_stepped else "default",
        "marker": style["marker"] if look.symbol == "own" else SYMBOLS[look.symbol][0] if look.symbol else "none",
        "markersize": _MARKER_POINTS * look.size,
        "markevery": (order % spacing, spacing),
        "markeredgewidth": 0 if look.opacity < 1 else 1.1,
        "fillstyle": "none" if look.symbol == "ring" else "full",
        "clip_on": not look.is_kept,
    }
    if (is_off := _is_off(trace, scales)).any():
        cross: dict[str, Any] = {"marker": "x", "markeredgewidth": 1.1, "markersize": 1.5 * _MARKER_POINTS, "alpha": 1}
        axes.add_artist(Line2D(x[is_off], y[is_off], **common | options | cross))
    if not is_off.all():
        axes.add_artist(Line2D(x[~is_off], y[~is_off], **common | options))


def _paint_background(axes: Axes, traces: Sequence[Trace], scales: Scales) -> None:
    """As one line, since each artist costs time."""
    lines = [trace for trace in traces if trace.mark in ("line", "steps", "path")]
    if lines:
        x, y = (np.concatenate([[*getattr(trace, name), math.nan] for trace in lines]) for name in "xy")
        shape: Any = "steps-post" if MARKS[lines[0].mark].is_stepped else "default"
        axes.add_artist(Line2D(scales[0].placed(x, False), scales[1].placed(y, False), drawstyle=shape, **_BACKGROUND))


def slanted_inches(axis: Axis, width: float) -> float:
    """The further height that the names along an x axis need, where they only fit at a slant."""
    longest = max((text_inches(text(name, 24)) for name in axis.names), default=0)
    return 0.71 * longest if (longest + 0.05) * len(axis.names) > width else 0


def _set_axis(axes: Axes, name: str, axis: Axis, scale: Scale) -> None:
    line, ends = getattr(axes, f"{name}axis"), scale.value(np.array([scale.low, scale.high]))
    inches = axes.get_position().width * axes.figure.bbox.width / axes.figure.dpi
    if scale.is_log:
        axes.set(**{f"{name}scale": "log"})
        line.set_major_locator(locator := LogTicks(None if scale.zero is None else float(scale.value(scale.zero))))
        line.set(major_formatter=ticker.FuncFormatter(locator.text), minor_locator=ticker.NullLocator())
    else:
        most: Any = min(6, max(3, int(inches / 0.55))) if name == "x" else "auto"
        is_count = axis.role in ("cost", "count") and ends[1] > 2
        line.set_major_locator(ticker.MaxNLocator(most, steps=[1, 2, 5, 10], integer=is_count))
        line.set_major_formatter(ticker.FuncFormatter(lambda value, _: tick_text(value)))
    if axis.ticks:
        line.set_ticks(axis.ticks, list(map(tick_text, axis.ticks)))
    elif axis.names and name == "y":
        line.set_ticks(range(len(axis.names)), list(map(text, axis.names)))
        line.set_tick_params(length=0)
        ends = ends[::-1]
    elif axis.names:
        places = range(0, len(axis.names), math.ceil(len(axis.names) * 0.22 / inches))
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if slanted_inches(axis, inches) else {}
        line.set_ticks(places, [text(axis.names[place], 24) for place in places], **slant)
    axes.set(**{f"{name}lim": tuple(ends), f"{name}label": text(axis.title, 44 if name == "x" else 30)})


def paint(
    axes: Axes, drawing: Drawing, traces: list[Trace], scales: Scales, styles: Styles, background: Sequence[Trace] = ()
) -> None:
    """The lines of the `background` are grey."""
    _set_axis(axes, "x", drawing.x, scales[0])
    _set_axis(axes, "y", drawing.y, scales[1])
    for order, (label, own) in enumerate(itertools.groupby(traces, lambda trace: trace.label)):
        for trace in own:
            _paint_trace(axes, trace, scales, styles.line[label], order)
    _paint_background(axes, background, scales)
    across, scale = (axes.axvline, scales[0]) if drawing.y.names else (axes.axhline, scales[1])
    for value, dashes in ((drawing.level, "-"), (drawing.target, (0, (2, 3)))):
        if (place := _level(value, scale)) is not None:
            across(place, color="#555555", linewidth=0.7, linestyle=dashes, zorder=2)
    for line in axes.lines:
        line.set_in_layout(False)  # Markers on the frame must not push it inwards.


def legend(owner: Any, labels: Sequence[str], styles: Styles, width: int, **options: Any) -> Legend:
    box = owner.legend([Line2D([], [], **styles.line[label]) for label in labels], ["x"] * len(labels), **options)
    for entry, label in zip(box.get_texts(), labels):  # Set late: a leading underscore would hide the entry.
        entry.set_text(text(label, width))
    return box
