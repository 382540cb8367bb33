"""The folder figures/: every figure of a report, as PNG and PDF."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import joblib
from matplotlib.figure import Figure

from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.ladders import SPEEDUP
from psgd_bench.results.formatting import file_stem, listed
from psgd_bench.results.report.canvas import house_style
from psgd_bench.results.report.drawings import across, diagnostics, finals, tuning
from psgd_bench.results.report.drawings.model import Drawing
from psgd_bench.results.report.heat_maps import heat_map
from psgd_bench.results.report.matrices import matrices
from psgd_bench.results.report.sheets import Cell, in_panels, sheet
from psgd_bench.results.report.styles import Styles, styles_for

_MADE = ".made-by-report"
_MOST_ROWS = 40
_DOTS_AN_INCH = 160
# Starting a process takes as long as a few figures.
_MOST_PROCESSES, _FIGURES_FOR_A_PROCESS = 8, 8
# A figure's name, and what makes it.
_Job = tuple[str, Callable[[], Figure]]


def save(name: str, make: Callable[[], Figure], folder: Path) -> str:
    folder.mkdir(exist_ok=True)
    with house_style():
        figure = make()
        figure.savefig(folder / f"{name}.png", dpi=_DOTS_AN_INCH, pil_kwargs={"compress_level": 3})
        figure.savefig(folder / f"{name}.pdf", metadata={"CreationDate": None})
    return name


def _side_by_side(name: str, styles: Styles, *drawings: Drawing | None) -> Iterator[_Job]:
    """Without single seeds, which no sheet draws, so that the jobs stay small."""
    found = [replace(each, traces=[t for t in each.traces if t.mark != "seed"]) for each in drawings if each]
    if found:
        yield name, partial(in_panels, found, styles)


def _of_settings(contents: Contents, problem: str, styles: Styles) -> Iterator[_Job]:
    if rows := tuning.mattered(contents, problem):
        title = f"{problem}: which settings mattered, with each one's rough share of the variation among the trials"
        if few := [label for label, shares in contents.importances[problem].items() if not shares]:
            title += f" (too few trials to tell for {listed(few)})"
        yield "settings", partial(sheet, title, [list(map(Cell.of, row)) for row in rows], styles)


def _of_diagnostics(problem: str, seeds: finals.Curves, styles: Styles) -> Iterator[_Job]:
    if rows := diagnostics.of_roles(problem, seeds):
        cells = [[Cell.of(drawing, drawing.title.rpartition("/")[2]) for drawing in row] for row in rows]
        yield "diagnostics", partial(sheet, problem, cells, styles, "The median and range over the seeds.")
    if layers := list(map(Cell.of, diagnostics.of_layers(problem, seeds))):
        yield "layers", partial(sheet, problem, [layers], styles)


def _of_problem(contents: Contents, problem: str, styles: Styles) -> Iterator[_Job]:
    where, seeds, metric = (contents, problem), contents.curves(problem), contents.study.metric(problem)
    yield from _side_by_side("finals", styles, finals.finals(*where, seeds, metric, _MOST_ROWS))
    yield from _side_by_side("curves", styles, *finals.curves(*where, seeds, metric).values())
    if metric != "precond_error":
        yield from _side_by_side("preconditioner", styles, *finals.curves(*where, seeds, "precond_error").values())
    yield from _side_by_side("scaling", styles, finals.scaling(*where))
    if any(entry.searches for entry in contents.shown.ranked(problem)):  # A grid has no order to speak of.
        yield from _side_by_side("tuning", styles, tuning.progress(*where))
    yield from _side_by_side("sensitivity", styles, tuning.sensitivity(*where))
    yield from _of_settings(*where, styles)
    yield from _of_diagnostics(problem, diagnostics.distinct(seeds), styles)


def _jobs(contents: Contents) -> Iterator[_Job]:
    styles, notes = styles_for(contents.study.contestants), contents.study.manifest.notes
    for problem in contents.problems:
        yield from ((f"{file_stem(problem)}-{name}", make) for name, make in _of_problem(contents, problem, styles))
    yield from ((matrix.name, partial(heat_map, matrix, notes)) for matrix in matrices(contents.shown))
    yield from _side_by_side("wins", styles, across.wins(contents, _MOST_ROWS))
    yield from _side_by_side("power-law", styles, across.power_law(contents))
    for found in contents.ladders:
        name = f"ladder-{file_stem(found.ladder.name)}" + ("-speedup" if found.measure == SPEEDUP else "")
        yield from _side_by_side(name, styles, across.ladder(contents, found))
    for place, drawing in enumerate(across.ablations(contents), 1):
        yield from _side_by_side(f"ablation-{place}" if place > 1 else "ablation", styles, drawing)
    yield from _side_by_side("profiles", styles, *across.profiles(contents).values())


def write_gallery(contents: Contents, folder: Path) -> None:
    """It also removes the figures of an earlier report that this one doesn't have."""
    folder.mkdir(exist_ok=True)
    jobs, record = list(_jobs(contents)), folder / _MADE
    processes = max(1, min(joblib.cpu_count(), _MOST_PROCESSES, len(jobs) // _FIGURES_FOR_A_PROCESS))
    in_parallel = joblib.Parallel(processes, backend="loky", batch_size=1, max_nbytes=None, idle_worker_timeout=2)
    names = in_parallel(joblib.delayed(save)(name, make, folder.absolute()) for name, make in jobs)
    for name in set(record.read_text().split() if record.is_file() else []) - set(names):
        for suffix in (".png", ".pdf"):
            (folder / Path(name + suffix).name).unlink(missing_ok=True)
    record.write_text("\n".join(names))
