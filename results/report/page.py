"""report.html, from stored results alone. Its text and tables are plain HTML, and scripts add the figures."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from plotly.offline import get_plotlyjs

from psgd_bench.common.files import replacing
from psgd_bench.common.names import family
from psgd_bench.results.analysis.comparison import MAX_PAIRED
from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.selection import Only, Selection
from psgd_bench.results.analysis.study import ScoredEntry, Study
from psgd_bench.results.formatting import file_stem
from psgd_bench.results.report import page_data, page_figures
from psgd_bench.results.report.drawings import across
from psgd_bench.results.report.gallery import write_gallery
from psgd_bench.results.report.matrices import matrices
from psgd_bench.results.report.page_figures import MOST_ROWS, Menu
from psgd_bench.results.report.styles import for_page, styles_for
from psgd_bench.results.storage.errors import write_error
from psgd_bench.results.storage.folder import FIGURES, REPORT
from psgd_bench.results.text import answer, tally
from psgd_bench.results.text.ablations import ablation_tables
from psgd_bench.results.text.commands import around_trial_id
from psgd_bench.results.text.endings import ending
from psgd_bench.results.text.ladders import ladder_tables
from psgd_bench.results.text.power_laws import exponent_tables
from psgd_bench.results.text.ranking import Ranking, common_warnings, rankings
from psgd_bench.results.text.verdicts import sentence, tuning_text

_WEB = Path(__file__).with_name("web")
# They run as one module, in this order.
_SCRIPTS = ["data", "address", "card", "tables", "scale", "ticks", "layout", "saving", "chart", "controls"]


@dataclass
class _Figure:
    name: str
    heading: str
    data: str


@dataclass
class _Section:
    ranking: Ranking
    anchor: str
    brief: str
    answer: list[str]
    entries: list[ScoredEntry]
    figures: list[_Figure]
    # By label, how its first trial that failed did so, and the command that replays it.
    failures: dict[str, tuple[str, str]]


def _figure(contents: Contents, menu: Menu) -> _Figure | None:
    return _Figure(menu.name, menu.heading, page_data.of_menu(contents, menu)) if menu.choices else None


def _overviews(contents: Contents) -> Iterator[tuple[Ranking, _Figure | None]]:
    """Each table that goes across problems, with its figure."""
    study, shown = contents.study, contents.shown
    for table, found in zip(ladder_tables(study), contents.ladders):
        if any(lead.label in shown for lead in found.leads):
            yield table, _figure(contents, Menu.of(table.problem, "", "", {"": across.ladder(contents, found)}))
    for table in ablation_tables(study):
        if not shown.is_narrowed or any(row[1] in shown for row in table.rows):
            drawings = {drawing.options["metric"]: drawing for drawing in across.ablations(contents)}
            yield table, _figure(contents, Menu.of("ablation", "", "Score", drawings))
    for table in exponent_tables(study):
        yield table, _figure(contents, Menu.of("power_law", "", "", {"": across.power_law(contents)}))


def _failures(contents: Contents, problem: str) -> dict[str, tuple[str, str]]:
    found = {}
    for entry, run in contents.study.runs():
        is_news = entry.problem == problem and entry.label in contents.shown and entry.label not in found
        if is_news and not run.outcome.finished:
            command = run.id.join(around_trial_id(contents.study, problem, entry.label))
            found[entry.label] = " ".join(ending(run)), command
    return found


def _section(contents: Contents, ranking: Ranking) -> _Section:
    problem = ranking.problem
    figures = [figure for menu in page_figures.of_problem(contents, problem) if (figure := _figure(contents, menu))]
    words = answer.briefly(contents, problem), answer.of_problem(contents, problem)
    entries, failures = contents.shown.ranked(problem), _failures(contents, problem)
    return _Section(ranking, f"problem-{file_stem(problem)}", *words, entries, figures, failures)


def _shared_warnings(sections: list[_Section]) -> dict[str, list[str]]:
    """Warnings by problem, with those that hold for every problem said once, under ""."""
    tables = [section.ranking for section in sections]
    common = common_warnings(tables)
    return {"": common} | {table.problem: [line for line in table.warnings if line not in common] for table in tables}


def _by_sweep(labels: list[str]) -> list[list[str]]:
    found: dict[str, list[str]] = {}
    for label in labels:
        found.setdefault(family(label), []).append(label)
    return list(found.values())


def _shading(shade: float) -> str:
    """The style of a cell, as the heat maps in figures/ have it."""
    colour = matplotlib.colors.to_hex(matplotlib.colormaps["cividis_r"](float(shade)))
    return f"background:{colour};color:{'white' if shade > 0.5 else 'black'}" if shade >= 0 else ""


def _rendered(contents: Contents) -> str:
    study, shown = contents.study, contents.shown
    sections = [_section(contents, ranking) for ranking in rankings(study, contents.races, shown.labels)]
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_WEB), autoescape=True, trim_blocks=True)
    helpers: dict[str, Any] = {"sentence": sentence, "tuning_text": tuning_text, "shading": _shading, "family": family}
    templates.globals |= helpers | {"contents": contents, "study": study, "shown": shown, "max_paired": MAX_PAIRED}
    templates.globals["who"] = {label: place for place, label in enumerate(study.contestants)}
    return templates.get_template("page.html.j2").render(
        overall=answer.overall(contents),
        sweep_sentences=tally.sweep_sentences(contents),
        tally=tally.tally_table(contents),
        wins=_figure(contents, Menu.of("wins", "", "", {"": across.wins(contents, MOST_ROWS)})),
        trials=sum(1 for _ in study.runs()),
        sections=sections,
        warnings=_shared_warnings(sections),
        overviews=list(_overviews(contents)),
        matrices=matrices(shown),
        profiles={axis: {each.label: each for each in found} for axis, found in contents.profiles.items()},
        race=_figure(contents, Menu("profiles", "", "", {"": found} if (found := across.profiles(contents)) else {})),
        sweeps=_by_sweep(shown.labels),
        styles={label: for_page(style) for label, style in styles_for(study.contestants).line.items()},
        data=page_data.of_page(contents),
        css=(_WEB / "page.css").read_text("utf-8"),
        plotly=get_plotlyjs(),
        script="\n".join((_WEB / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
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
