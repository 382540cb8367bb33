"""The folder figures/: every figure of a report, as PNG and PDF."""

from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.ladders import SPEEDUP
from psgd_bench.results.formatting import file_stem
from psgd_bench.results.report import figures, tuning_figures
from psgd_bench.results.report.canvas import house_style
from psgd_bench.results.report.diagnostic_drawings import distinct, of_layers, of_roles
from psgd_bench.results.report.drawings import figure_of, grid_of
from psgd_bench.results.report.matrices import matrices
from psgd_bench.results.report.scale_drawings import ablation_drawings, ladder_drawing
from psgd_bench.results.report.sheets import Titled

_MADE = ".made-by-report"
_MAX_FINALS = 40


def save(figure: Figure, folder: Path, name: str) -> None:
    folder.mkdir(exist_ok=True)
    for line in (line for axes in figure.axes for line in axes.lines):
        line.set_in_layout(False)  # Markers on the frame must not push it inwards.
    # The layout is most of the cost. With an engine, `savefig` would lay it out for each file, and draw twice.
    if engine := figure.get_layout_engine():
        figure.set_dpi(160)
        engine.execute(figure)
        figure.set_layout_engine(None)
    figure.savefig(folder / f"{name}.png", pil_kwargs={"compress_level": 3})
    figure.savefig(folder / f"{name}.pdf", metadata={"CreationDate": None})


def _of_problem(contents: Contents, problem: str) -> Iterator[tuple[str, Figure | None]]:
    where = contents.shown, Titled(), problem
    seeds, metric = contents.curves(problem), contents.study.metric(problem)
    yield "finals", figures.finals(*where, seeds, metric, _MAX_FINALS)
    yield "curves", figures.curves(*where, seeds, metric, contents.target(problem))
    if metric != "precond_error":
        yield "preconditioner", figures.curves(*where, seeds, "precond_error")
    yield "scaling", tuning_figures.scaling(*where, contents.speedups[problem])
    if any(entry.searches for entry in contents.shown.ranked(problem)):  # A grid has no order to speak of.
        yield "tuning", tuning_figures.progress(*where)
    yield "settings", tuning_figures.mattered(*where, contents.importances[problem])
    yield "sensitivity", tuning_figures.sensitivity(*where)
    for name, rows in (("diagnostics", of_roles(distinct(seeds))), ("layers", [of_layers(distinct(seeds))])):
        yield name, grid_of(contents.shown, problem, rows) if any(rows) else None


def _figures(contents: Contents) -> Iterator[tuple[str, Figure | None]]:
    for problem in contents.problems:
        yield from ((f"{file_stem(problem)}-{name}", figure) for name, figure in _of_problem(contents, problem))
    yield from ((matrix.name, figures.heat_map(contents.study, matrix)) for matrix in matrices(contents.shown))
    yield "power-law", figures.power_law(contents.shown, Titled())
    for found in contents.ladders:
        name = f"ladder-{file_stem(found.ladder.name)}" + ("-speedup" if found.measure == SPEEDUP else "")
        drawing = ladder_drawing(contents.shown, found)
        yield name, figure_of(contents.shown, Titled(), drawing) if drawing else None
    for place, drawing in enumerate(ablation_drawings(contents.shown), 1):
        yield f"ablation-{place}" if place > 1 else "ablation", figure_of(contents.shown, Titled(), drawing)
    if contents.profiles:
        yield "profiles", figures.performance_profiles(contents.shown, Titled(), contents.profiles)


def write_gallery(contents: Contents, folder: Path) -> None:
    """It also removes the figures of an earlier report that this one doesn't have."""
    folder.mkdir(exist_ok=True)
    names, record = [], folder / _MADE
    with house_style():
        for name, figure in _figures(contents):
            if figure:
                save(figure, folder, name)
                names.append(name)
    for name in set(record.read_text().split() if record.is_file() else []) - set(names):
        for suffix in (".png", ".pdf"):
            (folder / Path(name + suffix).name).unlink(missing_ok=True)
    record.write_text("\n".join(names))
