"""One figure for a paper, at the size that was asked for."""

import math
import re
import textwrap
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from matplotlib.figure import Figure

from psgd_bench.common.files import replacing
from psgd_bench.common.names import chosen_label
from psgd_bench.results.analysis.caveats import warning_lines
from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.curves import metric_names
from psgd_bench.results.analysis.ladders import SPEEDUP
from psgd_bench.results.analysis.selection import Only, Selection
from psgd_bench.results.analysis.study import COSTS, Study
from psgd_bench.results.report import figures, tuning_figures
from psgd_bench.results.report.canvas import house_style, undrawable
from psgd_bench.results.report.diagnostic_drawings import by_steps, diagnostic_names, distinct, of_layers
from psgd_bench.results.report.drawings import Drawing, figure_of
from psgd_bench.results.report.scale_drawings import ablation_drawings, ladder_drawing
from psgd_bench.results.report.sheets import PAPER_LOOK, Inches, Paper, PaperFigure
from psgd_bench.results.storage.errors import StoreError, WriteError


@dataclass(frozen=True)
class _Kind:
    options: tuple[str, ...]
    # What the results must have for it.
    needs: str


_TIMED = "timed trials, if it is by seconds"
KINDS = {
    "curves": _Kind(("problem", "metric", "x"), f"final trials with that metric, and {_TIMED}"),
    "finals": _Kind(("problem", "metric"), "final trials"),
    "sensitivity": _Kind(("problem",), "a tuned learning rate"),
    "tuning": _Kind(("problem",), "tuning trials"),
    "scaling": _Kind(("problem",), "a suite with `reference` and `speedup`"),
    "profiles": _Kind(("x",), f"a target, and {_TIMED}"),
    "power_law": _Kind((), "a suite with a `power_law`, and a contestant that has an exponent"),
    "ladder": _Kind(
        ("problem", "metric"),
        "a problem with `transfer`, and final trials of a shown contestant that is no reference or ablation",
    ),
    "ablation": _Kind(("problem",), "final trials of an optimizer with `ablate`"),
    "diagnostics": _Kind(("problem", "metric"), "a suite with `diagnostics: true`"),
}
# By suffix, what keeps the date out of the file, so that the same results give the same bytes.
_FORMATS: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
_SIDES = (1.0, 30.0)  # inches
# In inches: the least width and height of the axes, and the least height of a line of their labels.
_LEAST_AXES, _LEAST_ROW = 0.8, 0.105
# For wrapping a label that is longer than its axis.
_CHARACTERS_AN_INCH, _SHORTEST_LINE = 17, 16


def _checked_size(size: Iterable[float]) -> Inches:
    try:
        width, height = map(float, size)
    except (TypeError, ValueError):
        width = height = math.nan
    if isinstance(size, str) or not all(_SIDES[0] <= side <= _SIDES[1] for side in (width, height)):
        raise StoreError(
            f"the size must be a width and a height of {_SIDES[0]:g} to {_SIDES[1]:g} inches, got {size!r}"
        )
    return width, height


def parsed_size(text: str) -> Inches:
    try:
        width, height = map(float, re.split("[x×]", text.lower().removesuffix("in")))
    except ValueError:
        raise StoreError(f"--size must be a width and a height in inches, such as 3.25x2.4, got {text!r}") from None
    return width, height


def chosen_problem(study: Study, problem: str | None) -> str:
    names = list(study.manifest.targets)
    if problem is None and len(names) > 1:
        raise StoreError(f"the suite has several problems; choose one with --problem: {', '.join(names)}")
    return chosen_label("problem", names[0] if problem is None else problem, names, StoreError)


def _ladder(contents: Contents, problem: str | None, metric: str | None) -> Drawing | None:
    """`problem` is the ladder's name, or any of its sizes."""
    by_name = {
        name: f.ladder for f in contents.ladders for name in [*(r.problem for r in f.ladder.rungs), f.ladder.name]
    }
    names = list(dict.fromkeys(ladder.name for ladder in by_name.values()))
    if not names:
        return None
    if problem is None and len(names) > 1:
        raise StoreError(f"the suite has several ladders; choose one with --problem: {', '.join(names)}")
    ladder = by_name[chosen_label("ladder", problem or names[0], by_name, StoreError)]
    own = {"speedup" if f.measure == SPEEDUP else "gap": f for f in contents.ladders if f.ladder is ladder}
    return ladder_drawing(contents.shown, own[chosen_label("metric", metric or next(iter(own)), own, StoreError)])


def _ablation(contents: Contents, problem: str | None) -> Drawing | None:
    drawings = list(ablation_drawings(contents.shown, problem and chosen_problem(contents.study, problem)))
    if len(drawings) > 1:
        raise StoreError(
            f"the problems have different scores; choose one with --problem: {', '.join(contents.problems)}"
        )
    return next(iter(drawings), None)


def _diagnostic(seeds: figures.Curves, metric: str | None) -> Drawing | None:
    """A quantity's name gives its layers side by side, and a curve's name its course."""
    layers, names = {drawing.title: drawing for drawing in of_layers(seeds)}, diagnostic_names(seeds)
    if not names:
        return None
    name = chosen_label("diagnostic", metric or next(iter([*layers, *names])), [*layers, *names], StoreError)
    if name in layers:
        return layers[name]
    drawing = by_steps(seeds, name)  # A paper's figure has no title to name the role or layer.
    return replace(drawing, caption=f"{name}. {drawing.caption}") if drawing.traces else None


def _drawn(
    contents: Contents, sheet: Paper, kind: str, problem: str | None, metric: str | None, x: str
) -> Figure | None:
    shown, study = contents.shown, contents.study
    if kind == "power_law":
        return figures.power_law(shown, sheet)
    if kind in ("ladder", "ablation"):
        drawing = _ladder(contents, problem, metric) if kind == "ladder" else _ablation(contents, problem)
        return figure_of(shown, sheet, drawing) if drawing else None
    if kind == "profiles":
        return figures.performance_profiles(shown, sheet, {x: contents.profiles[x]}) if x in contents.profiles else None
    problem = chosen_problem(study, problem)
    if problem not in contents.problems:
        raise StoreError(f"{problem} has no final trials{' of those contestants' * shown.is_narrowed}")
    where = shown, sheet, problem
    if kind == "scaling":
        return tuning_figures.scaling(*where, contents.speedups[problem])
    if kind in ("sensitivity", "tuning"):
        return (tuning_figures.progress if kind == "tuning" else tuning_figures.sensitivity)(*where)
    seeds, score = contents.curves(problem), study.metric(problem)
    if kind == "diagnostics":
        return figure_of(shown, sheet, drawing) if (drawing := _diagnostic(distinct(seeds), metric)) else None
    known = metric_names([curve for curves in seeds.values() for curve in curves])
    metric = score if metric is None else chosen_label("metric", metric, known, StoreError)
    if kind == "finals":
        return figures.finals(*where, seeds, metric)
    return figures.curves(*where, seeds, metric, contents.target(problem) if metric == score else None, [x])


def _lay_out(figure: Figure, foot: float) -> None:
    """Raises StoreError where the axes would be squeezed away, or text cut off."""
    (axes,), (width, height) = figure.axes, figure.get_size_inches()
    for line in axes.lines:
        line.set_in_layout(False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "constrained_layout not applied")
        figure.draw_without_rendering()
        label, room = axes.yaxis.label, axes.get_window_extent().height
        if label.get_window_extent().height > room:
            characters = max(_SHORTEST_LINE, int(room / figure.dpi * _CHARACTERS_AN_INCH))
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


def plot(
    study: Study,
    kind: str,
    problem: str | None,
    only: Only,
    metric: str | None,
    x: str | None,
    size: Iterable[float] | None,
) -> Figure:
    kind = chosen_label("kind", kind, KINDS, StoreError)
    for name, value in {"problem": problem, "metric": metric, "x": x}.items():
        if value is not None and name not in KINDS[kind].options:
            takers = ", ".join(other for other, each in KINDS.items() if name in each.options)
            raise StoreError(f"{kind} takes no --{name}; that is for {takers}")
    axis = chosen_label("axis", "steps" if x is None else x, COSTS, StoreError)
    sheet = Paper(None if size is None else _checked_size(size))
    with house_style(**PAPER_LOOK):
        contents = Contents(Selection(study, only))
        figure = _drawn(contents, sheet, kind, problem, metric, axis)
        if figure is None:
            raise StoreError(f"these results can't give the figure {kind}, which needs {KINDS[kind].needs}")
        _lay_out(figure, sheet.foot)
    labels = set(contents.shown.labels)
    ablations = {
        label: each.full for design in study.manifest.designs.values() for label, each in design.ablations.items()
    }
    labels |= {label for label, full in ablations.items() if kind == "ablation" and full in labels}
    lines = warning_lines(study, contents.races, labels)
    is_across = "problem" not in KINDS[kind].options or kind == "ladder" or (kind == "ablation" and not problem)
    problems = list(lines) if is_across else [chosen_problem(study, problem)]
    cast(PaperFigure, figure).warnings = [f"{name}: {line}" for name in problems for line in lines[name]]
    return figure


def cautions(figure: Figure) -> list[str]:
    """What an author should know of a figure from `plot`: the warnings on its results, and text that it can't show."""
    missing = undrawable(figure)
    return cast(PaperFigure, figure).warnings + [f"no installed font has {missing}, so boxes stand for them"] * bool(
        missing
    )


def write_figure(figure: Figure, path: Path) -> None:
    format = path.suffix[1:].lower()
    if format not in _FORMATS:
        raise StoreError(f"the figure's file must end in .pdf, .svg or .png, got {path.name!r}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            figure.savefig(file, format=format, metadata=_FORMATS[format])
    except OSError as error:
        raise WriteError(f"can't write {path}: {error.strerror}") from None
