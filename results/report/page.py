"""report.html, from stored results alone. Its text and tables are plain HTML, and scripts add the figures."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from plotly.offline import get_plotlyjs

from psgd_bench.common.files import replacing
from psgd_bench.common.names import family
from psgd_bench.results.analysis.contents import MAX_PAIRED, Contents
from psgd_bench.results.analysis.selection import Only, Selection
from psgd_bench.results.analysis.study import ScoredEntry, Study
from psgd_bench.results.report import page_data
from psgd_bench.results.report.diagnostic_drawings import distinct, of_layers, of_roles
from psgd_bench.results.report.gallery import write_gallery
from psgd_bench.results.report.matrices import matrices
from psgd_bench.results.report.scale_drawings import ablation_drawings, ladder_drawing
from psgd_bench.results.report.styles import for_page, styles_for
from psgd_bench.results.storage.errors import write_error
from psgd_bench.results.storage.folder import FIGURES, REPORT
from psgd_bench.results.text import answer
from psgd_bench.results.text.ablations import ablation_tables
from psgd_bench.results.text.ladders import ladder_tables
from psgd_bench.results.text.power_laws import exponent_tables
from psgd_bench.results.text.ranking import Ranking, rankings
from psgd_bench.results.text.verdicts import sentence, tuning_text

_WEB = Path(__file__).with_name("web")
# They run as one module, in this order.
_SCRIPTS = ["data.js", "card.js", "tables.js", "chart.js", "final_figures.js", "tuning_figures.js"]
_SCRIPTS += ["drawings.js", "controls.js"]


@dataclass
class _Section:
    ranking: Ranking
    answer: list[str]
    entries: list[ScoredEntry]
    data: str | None
    diagnostics: str | None


def _diagnostics(contents: Contents, problem: str) -> str | None:
    if not any(entry.final[0].trial.diagnostics for entry in contents.shown.ranked(problem)):
        return None
    seeds = distinct(contents.curves(problem))
    layers = [replace(drawing, title=f"{drawing.title}, by layer") for drawing in of_layers(seeds)]
    return page_data.of_drawings(contents, [*itertools.chain(*of_roles(seeds)), *layers])


def _overviews(contents: Contents) -> Iterator[tuple[Ranking, str | None]]:
    """Each table that goes across problems, with its drawings."""
    study, shown = contents.study, contents.shown
    for table, found in zip(ladder_tables(study), contents.ladders):
        if any(lead.label in shown for lead in found.leads):
            yield table, page_data.of_drawings(contents, list(filter(None, [ladder_drawing(shown, found)])))
    for table in (
        table for table in ablation_tables(study) if not shown.is_narrowed or any(row[1] in shown for row in table.rows)
    ):
        yield table, page_data.of_drawings(contents, list(ablation_drawings(shown)))
    for table in exponent_tables(study):
        yield replace(table, caption=f"{table.caption} The folder figures/ has the fit, as power-law.png."), None


def _sections(contents: Contents) -> list[_Section]:
    shown = contents.shown
    return [
        _Section(
            ranking,
            answer.of_problem(contents, ranking.problem),
            entries := shown.ranked(ranking.problem),
            page_data.packed(page_data.of_problem(contents, ranking.problem)) if entries else None,
            _diagnostics(contents, ranking.problem),
        )
        for ranking in rankings(contents.study, contents.races, shown.labels)
    ]


def _shared_warnings(sections: list[_Section]) -> dict[str, list[str]]:
    """Warnings by problem, with those that hold for every problem said once."""
    lists = {section.ranking.problem: section.ranking.warnings for section in sections}
    common = [w for w in sections[0].ranking.warnings if len(lists) > 1 and all(w in other for other in lists.values())]
    own = {problem: [w for w in found if w not in common] for problem, found in lists.items()}
    return {heading: found for heading, found in ({"Every problem": common} | own).items() if found}


def _by_sweep(labels: list[str]) -> list[list[str]]:
    found: dict[str, list[str]] = {}
    for label in labels:
        found.setdefault(family(label), []).append(label)
    return list(found.values())


def _column_order(header: list[str]) -> list[int]:
    """A wide table scrolls, so the verdict and the speed-up follow the score."""
    return sorted(range(len(header)), key=lambda i: 0 if i < 3 else 1 if header[i] in ("verdict", "speed-up") else 2)


def _shading(shade: float) -> str:
    """The style of a cell, as the heat maps in figures/ have it."""
    colour = matplotlib.colors.to_hex(matplotlib.colormaps["cividis_r"](float(shade)))
    return f"background:{colour};color:{'white' if shade > 0.5 else 'black'}" if shade >= 0 else ""


def _rendered(contents: Contents) -> str:
    study, shown, sections = contents.study, contents.shown, _sections(contents)
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_WEB), autoescape=True, trim_blocks=True)
    helpers: dict[str, Any] = {"sentence": sentence, "tuning_text": tuning_text, "shading": _shading, "family": family}
    return templates.get_template("page.html.j2").render(
        contents=contents,
        study=study,
        shown=shown,
        overall=answer.overall(contents),
        trials=sum(1 for _ in study.runs()),
        sections=sections,
        warnings=_shared_warnings(sections),
        overviews=list(_overviews(contents)),
        matrices=matrices(shown),
        profiles={axis: {each.label: each for each in found} for axis, found in contents.profiles.items()},
        sweeps=_by_sweep(shown.labels),
        who={label: place for place, label in enumerate(shown.labels)},
        styles={label: for_page(styles_for(shown.study.contestants).line[label]) for label in shown.labels},
        column_order=_column_order,
        max_paired=MAX_PAIRED,
        data=page_data.packed(page_data.of_page(contents)),
        css=(_WEB / "page.css").read_text("utf-8"),
        plotly=get_plotlyjs(),
        script="\n".join((_WEB / name).read_text("utf-8") for name in _SCRIPTS),
        **helpers,
    )


def write_report(study: Study, only: Only = None) -> Path:
    """The page comes first, so that it can be opened while figures/ is drawn."""
    contents, folder = Contents(Selection(study, only)), study.store.folder
    page, path = _rendered(contents), folder / REPORT
    try:
        with replacing(path) as file:
            file.write(page.encode(errors="backslashreplace"))
        write_gallery(contents, folder / FIGURES)
    except OSError as error:
        raise write_error(path, error, folder) from None
    return path
