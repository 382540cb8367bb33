"""Which drawings the page has, and the menus that choose among them."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.curves import metric_names
from psgd_bench.results.report.drawings import diagnostics, finals, tuning
from psgd_bench.results.report.drawings.model import Drawing

MOST_ROWS = 100


@dataclass
class Menu:
    """One figure of the page. `choices` has its drawings by their name in the menu, and then by cost."""

    # For the page's address. It holds for as long as the problem keeps its name.
    name: str
    heading: str
    question: str
    choices: Mapping[str, Mapping[str, Drawing]]
    problem: str | None = None

    @classmethod
    def of(
        cls, name: str, heading: str, question: str, drawings: Mapping[str, Drawing | None], problem: str | None = None
    ) -> "Menu":
        """For drawings that have no choice of cost."""
        return cls(name, heading, question, {key: {"": each} for key, each in drawings.items() if each}, problem)


def _moves(by_cost: Mapping[str, Drawing]) -> bool:
    """A test metric has a single point."""
    return any(trace.mark == "line" and len(trace.x) > 1 for drawing in by_cost.values() for trace in drawing.traces)


def _of_finals(contents: Contents, problem: str) -> Iterator[Menu]:
    seeds, score = contents.curves(problem), contents.study.metric(problem)
    metrics = dict.fromkeys([score, *metric_names(list(itertools.chain(*seeds.values())))])
    ends = {metric: finals.finals(contents, problem, seeds, metric, MOST_ROWS) for metric in metrics}
    yield Menu.of(f"finals:{problem}", "Each seed's result", "Metric", ends, problem)
    curves = {metric: finals.curves(contents, problem, seeds, metric) for metric in metrics}
    curves = {metric: found for metric, found in curves.items() if found and (metric == score or _moves(found))}
    yield Menu(f"curves:{problem}", "Training", "Metric", curves, problem)
    own = diagnostics.distinct(seeds)
    watched = itertools.chain(*diagnostics.of_roles(problem, own), diagnostics.of_layers(problem, own))
    yield Menu.of(f"diagnostics:{problem}", "Diagnostics", "Show", {each.title: each for each in watched})


def _of_tuning(contents: Contents, problem: str) -> Iterator[Menu]:
    scaling = finals.scaling(contents, problem)
    yield Menu.of(f"scaling:{problem}", "The reference at other lengths", "", {"": scaling})
    rate = tuning.sensitivity(contents, problem)
    drawings = {rate.x.title: rate} if rate else {}
    others = [name for name in tuning.tuned_names(contents, problem) if name not in drawings]
    settings = {name: tuning.sensitivity(contents, problem, name) for name in others}
    spent = {"trials spent": tuning.progress(contents, problem)}
    yield Menu.of(f"tuning:{problem}", "Tuning", "Score against", drawings | settings | spent, problem)


def of_problem(contents: Contents, problem: str) -> list[Menu]:
    """Each seed's result comes first."""
    menus = itertools.chain(_of_finals(contents, problem), _of_tuning(contents, problem))
    return [menu for menu in menus if menu.choices] if problem in contents.problems else []
