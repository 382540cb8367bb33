"""report.html and its figures, from stored results alone."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from psgd_bench.common.files import replacing
from psgd_bench.results.analysis.comparison import all_verdicts
from psgd_bench.results.analysis.profiles import profiles
from psgd_bench.results.analysis.speedups import seconds_a_step, speedups
from psgd_bench.results.analysis.statistics import Verdict
from psgd_bench.results.analysis.study import COSTS, ScoredEntry, Study
from psgd_bench.results.analysis.targets import Race, races
from psgd_bench.results.formatting import file_stem, listed, number, size
from psgd_bench.results.report import figures, tuning_figures
from psgd_bench.results.report.canvas import house_style, save
from psgd_bench.results.report.styles import styles_for
from psgd_bench.results.storage.errors import write_error
from psgd_bench.results.storage.folder import FIGURES, REPORT
from psgd_bench.results.text.ranking import TEXT_COLUMNS, Ranking, metric_name, rankings
from psgd_bench.results.text.verdicts import sentence, tuning_text

_MAX_MATRIX = 40  # contestants; a wider table of verdicts can't be read
_MADE = ".made-by-report"


@dataclass
class _Section:
    ranking: Ranking
    finding: list[str]
    labels: list[str]
    verdicts: dict[tuple[str, str], Verdict]
    entries: dict[str, ScoredEntry] = field(default_factory=dict)
    reference: str | None = None
    looks: list[int] = field(default_factory=list)
    images: list[tuple[str, str]] = field(default_factory=list)


def _finding(study: Study, problem: str, verdicts: dict[tuple[str, str], Verdict]) -> list[str]:
    leagues = study.leagues(problem)
    headings = ["Newton: ", "Whitening: "] if len(leagues) > 1 else [""]
    lines = [heading + _leader(study, problem, entries, verdicts) for heading, entries in zip(headings, leagues)]
    return [*lines[:-1], f"{lines[-1]} {study.manifest.notes.get(problem, '')}".strip()]


def _leader(study: Study, problem: str, entries: list[ScoredEntry], verdicts: dict[tuple[str, str], Verdict]) -> str:
    best, *rest = entries
    if math.isinf(best.median):
        return "No contestant has a score: most seeds of each diverged or failed."
    words = {entry.label: verdicts[key].verdict for entry in rest if (key := (best.label, entry.label)) in verdicts}
    parts = [f"{best.label} ranks first, with a median {metric_name(study, problem)} of {number(best.median)}."]
    parts += ["Higher is better."] * study.maximize[problem]
    for word, wording in [
        ("better", "It is better than {}."),
        ("equivalent", "It is equivalent to {}."),
        ("worse", "Seed by seed, it is worse than {}."),
        ("inconclusive", "These seeds can't separate it from {}."),
    ]:
        if labels := [label for label, found in words.items() if found == word]:
            everyone = "any other" if word == "inconclusive" else "all the others"
            parts.append(wording.format(everyone if len(labels) == len(rest) > 1 else listed(labels)))
    if best.tune and not study.reference(problem):  # With a reference, each verdict says this itself.
        parts.append(f"Its {listed(best.tuned)} took {len(best.tune)} tuning trials; the table has the others'.")
    return " ".join(parts)


def _milliseconds_a_step(entry: ScoredEntry) -> float | None:
    seconds = seconds_a_step(entry)
    return None if seconds is None else 1000 * seconds


class _Gallery:
    """Saves figures, and removes those of an earlier report that this one doesn't have."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: list[str] = []

    def add(self, name: str, description: str, figure: Figure | None) -> list[tuple[str, str]]:
        if figure is None:
            return []
        self._names.append(name)
        return [(description, save(figure, self._folder, name))]

    def tidy(self) -> None:
        self._folder.mkdir(exist_ok=True)
        record = self._folder / _MADE
        for name in set(record.read_text().split() if record.is_file() else []) - set(self._names):
            for suffix in (".png", ".pdf"):
                (self._folder / Path(name + suffix).name).unlink(missing_ok=True)
        record.write_text("\n".join(self._names))


def _sections(study: Study, all_races: dict[str, Race], gallery: _Gallery) -> list[_Section]:
    styles, sections = styles_for(study.contestants), []
    for ranking in rankings(study, all_races):
        problem = ranking.problem
        if problem not in study.ranked:
            sections.append(_Section(ranking, ["There are no results for this problem."], [], {}))
            continue
        verdicts, metric, stem = all_verdicts(study, problem), study.metric(problem), file_stem(problem)
        entries, reference = {entry.label: entry for entry in study.ranked[problem]}, study.reference(problem)
        finding = _finding(study, problem, verdicts) + ranking.findings
        section = _Section(ranking, finding, list(entries)[:_MAX_MATRIX], verdicts, entries)
        section.reference, section.looks = reference.label if reference else None, study.design(problem).looks
        target = all_races[problem].target if problem in all_races else None
        section.images += gallery.add(f"{stem}-finals", "Final scores", figures.finals(study, problem, styles))
        section.images += gallery.add(
            f"{stem}-curves", "Curves", figures.curves(study, problem, metric, styles, target)
        )
        if metric != "precond_error":
            errors = figures.curves(study, problem, "precond_error", styles, None)
            section.images += gallery.add(f"{stem}-preconditioner", "Preconditioner error", errors)
        scaling = tuning_figures.scaling(study, problem, styles, speedups(study, problem))
        section.images += gallery.add(f"{stem}-scaling", "The reference at each length", scaling)
        for name, description, draw in [
            ("tuning", "The best score against trials spent", tuning_figures.progress),
            ("settings", "Which settings mattered", tuning_figures.mattered),
            ("sensitivity", "Learning-rate sensitivity", tuning_figures.sensitivity),
        ]:
            section.images += gallery.add(f"{stem}-{name}", description, draw(study, problem, styles))
        sections.append(section)
    return sections


def _overview(study: Study, all_races: dict[str, Race], gallery: _Gallery) -> dict[str, Any]:
    if not study.ranked:
        return {"profiles": {}}
    by_axis = {axis: found for axis in COSTS if (found := profiles(all_races, study.contestants, axis))}
    scores = figures.heat_map(study, "Median final score", lambda entry: entry.median, of_scores=True)
    costs = gallery.add(
        "memory", "Memory", figures.heat_map(study, "Optimizer state", lambda c: c.typical("state_bytes"), size)
    )
    if any(map(_milliseconds_a_step, study.entries)):
        costs = (
            gallery.add("cost", "Cost", figures.heat_map(study, "Milliseconds a step", _milliseconds_a_step)) + costs
        )
    drawn = figures.performance_profiles(by_axis, styles_for(study.contestants)) if by_axis else None
    return {
        # The lab is tuned for its final error, so a race to a loose target is no headline.
        "is_lab": any(study.metric(problem) == "precond_error" for problem in study.ranked),
        "heat_map": gallery.add("scores", "Scores by problem", scores),
        "costs": costs,
        "profile_images": gallery.add("profiles", "Performance profiles", drawn),
        "profiles": {axis: {profile.label: profile for profile in found} for axis, found in by_axis.items()},
    }


def _shared_warnings(sections: list[_Section]) -> dict[str, list[str]]:
    """Warnings by problem, with those that hold for every problem said once."""
    lists = {section.ranking.problem: section.ranking.warnings for section in sections}
    common = [w for w in sections[0].ranking.warnings if len(lists) > 1 and all(w in other for other in lists.values())]
    own = {problem: [w for w in found if w not in common] for problem, found in lists.items()}
    return {heading: found for heading, found in ({"Every problem": common} | own).items() if found}


def write_report(study: Study) -> Path:
    folder, all_races = study.store.folder, races(study)
    gallery, path = _Gallery(folder / FIGURES), folder / REPORT
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    try:
        with house_style():
            sections, overview = _sections(study, all_races, gallery), _overview(study, all_races, gallery)
        gallery.tidy()
        page = templates.get_template("page.html.j2").render(
            manifest=study.manifest,
            environment=study.environment(),
            trials=sum(1 for _ in study.runs()),
            contestants=study.contestants,
            sections=sections,
            warnings=_shared_warnings(sections),
            text_columns=TEXT_COLUMNS,
            sentence=sentence,
            tuning_text=tuning_text,
            styles=styles_for(study.contestants).line,
            **overview,
        )
        with replacing(path) as file:
            file.write(page.encode())
        return path
    except OSError as error:
        raise write_error(path, error, folder) from None
