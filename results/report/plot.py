"""`psgd-bench plot`: from its options to a drawing, and from that to a file."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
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
from psgd_bench.results.report.canvas import undrawable
from psgd_bench.results.report.drawings import across, diagnostics, finals, tuning
from psgd_bench.results.report.drawings.model import Drawing
from psgd_bench.results.report.paper import Inches, PaperFigure, on_paper
from psgd_bench.results.report.scales import SCALES
from psgd_bench.results.report.styles import styles_for
from psgd_bench.results.storage.errors import StoreError, WriteError


@dataclass(frozen=True)
class _Kind:
    options: tuple[str, ...]
    # What the results must have for it.
    needs: str


_TIMED = "timed trials, if it is by seconds"
KINDS = {
    "curves": _Kind(("problem", "metric", "x", "scale", "seeds"), f"final trials with that metric, and {_TIMED}"),
    "finals": _Kind(("problem", "metric", "scale"), "final trials"),
    "wins": _Kind((), "several problems, and several contestants with final trials"),
    "sensitivity": _Kind(("problem", "x", "scale"), "a tuned learning rate, or another tuned setting as --x"),
    "tuning": _Kind(("problem", "scale"), "tuning trials"),
    "scaling": _Kind(("problem", "scale"), "a suite with `reference` and `speedup`"),
    "profiles": _Kind(("x",), f"a target, and {_TIMED}"),
    "power_law": _Kind((), "a suite with a `power_law`, and a contestant that has an exponent"),
    "ladder": _Kind(
        ("problem", "metric"),
        "a problem with `transfer`, and final trials of a shown contestant that is no reference or ablation",
    ),
    "ablation": _Kind(("problem", "metric"), "final trials of an optimizer with `ablate`"),
    "diagnostics": _Kind(("problem", "metric", "scale"), "a suite with `diagnostics: true`"),
}
# By suffix, what keeps the date out of the file, so that the same results give the same bytes.
_FORMATS: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
_SIDES = (1.0, 30.0)  # inches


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
    return across.ladder(contents, own[chosen_label("metric", metric or next(iter(own)), own, StoreError)])


def _ablation(contents: Contents, problem: str | None, metric: str | None) -> Drawing | None:
    drawings = across.ablations(contents, problem and chosen_problem(contents.study, problem))
    if not (by_score := {drawing.options["metric"]: drawing for drawing in drawings}):
        return None
    if len(by_score) > 1 and not metric:
        raise StoreError(
            f"the problems have different scores; choose one with --problem: {', '.join(contents.problems)}"
        )
    return by_score[chosen_label("score", metric or next(iter(by_score)), by_score, StoreError)]


def _diagnostic(problem: str, seeds: finals.Curves, metric: str | None) -> Drawing | None:
    """A quantity's name gives its layers side by side, and a curve's name its course."""
    layers = {drawing.options["metric"]: drawing for drawing in diagnostics.of_layers(problem, seeds)}
    if not (names := [*layers, *diagnostics.diagnostic_names(seeds)]):
        return None
    name = chosen_label("diagnostic", metric or names[0], names, StoreError)
    return layers.get(name) or diagnostics.by_steps(problem, seeds, name)


def _cost(x: str | None) -> str:
    return chosen_label("axis", "steps" if x is None else x, COSTS, StoreError)


def _of_problem(contents: Contents, kind: str, problem: str, metric: str | None, x: str | None) -> Drawing | None:
    if problem not in contents.problems:
        raise StoreError(f"{problem} has no final trials{' of those contestants' * contents.shown.is_narrowed}")
    if kind == "sensitivity":
        setting = x and chosen_label("tuned setting", x, tuning.tuned_names(contents, problem), StoreError)
        return tuning.sensitivity(contents, problem, setting)
    if kind in ("scaling", "tuning"):
        return (finals.scaling if kind == "scaling" else tuning.progress)(contents, problem)
    seeds = contents.curves(problem)
    if kind == "diagnostics":
        return _diagnostic(problem, diagnostics.distinct(seeds), metric)
    known = metric_names([curve for curves in seeds.values() for curve in curves])
    metric = contents.study.metric(problem) if metric is None else chosen_label("metric", metric, known, StoreError)
    if kind == "finals":
        return finals.finals(contents, problem, seeds, metric)
    return finals.curves(contents, problem, seeds, metric).get(_cost(x))


def _drawing(contents: Contents, kind: str, problem: str | None, metric: str | None, x: str | None) -> Drawing | None:
    if kind in ("power_law", "wins"):
        return across.wins(contents) if kind == "wins" else across.power_law(contents)
    if kind in ("ladder", "ablation"):
        return (_ladder if kind == "ladder" else _ablation)(contents, problem, metric)
    if kind == "profiles":
        return across.profiles(contents).get(_cost(x))
    return _of_problem(contents, kind, chosen_problem(contents.study, problem), metric, x)


def plot(
    study: Study,
    kind: str,
    problem: str | None,
    only: Only,
    metric: str | None,
    x: str | None,
    size: Iterable[float] | None,
    scale: str | None,
    seeds: bool,
) -> Figure:
    kind = chosen_label("kind", kind, KINDS, StoreError)
    for name, value in {"problem": problem, "metric": metric, "x": x, "scale": scale, "seeds": seeds or None}.items():
        if value is not None and name not in KINDS[kind].options:
            takers = ", ".join(other for other, each in KINDS.items() if name in each.options)
            raise StoreError(f"{kind} takes no --{name}; that is for {takers}")
    scale = chosen_label("scale", "automatic" if scale is None else scale, SCALES, StoreError)
    inches, contents = None if size is None else _checked_size(size), Contents(Selection(study, only))
    drawing = _drawing(contents, kind, problem, metric, x)
    if not (drawing and (drawing.traces or drawing.row_labels)):
        raise StoreError(f"these results can't give the figure {kind}, which needs {KINDS[kind].needs}")
    figure = on_paper(drawing, styles_for(study.contestants), inches, scale, seeds)
    labels = set(contents.shown.labels)
    ablations = {
        label: each.full for design in study.manifest.designs.values() for label, each in design.ablations.items()
    }
    labels |= {label for label, full in ablations.items() if kind == "ablation" and full in labels}
    lines = warning_lines(study, contents.races, labels)
    is_across = "problem" not in KINDS[kind].options or kind == "ladder" or (kind == "ablation" and not problem)
    problems = list(lines) if is_across else [chosen_problem(study, problem)]
    figure.warnings = [f"{name}: {line}" for name in problems for line in lines[name]]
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
