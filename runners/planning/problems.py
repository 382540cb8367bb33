"""Planning one item of `problems`."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass

from psgd_bench.results.analysis.direction import by_name
from psgd_bench.runners.planning.blame import blaming
from psgd_bench.runners.planning.options import (
    Nodes,
    default_options,
    keys_of,
    label_of,
    read_option,
    registered,
    spelled,
    swept,
    taken,
    yielding_keys,
)
from psgd_bench.runners.planning.plan import PlannedProblem
from psgd_bench.runners.planning.recipes import Recipe, read_recipe
from psgd_bench.runners.planning.sources import Sources, expected, watch
from psgd_bench.runners.training.building import is_built_in, make_problem, problem_context
from psgd_bench.runners.training.parts import problem_part, problem_reference
from psgd_bench.suites import plugins
from psgd_bench.suites.errors import Place
from psgd_bench.suites.format.options import constructor_options, read_block, read_model
from psgd_bench.suites.format.schema import Item, ProblemSettings, Suite, Tuning, YieldingProblemSettings
from psgd_bench.suites.problem import Problem
from psgd_bench.suites.registry import PROBLEMS

MAX_PROBLEMS = 1000


@dataclass
class Arena:
    """A planned problem, and what its contestants inherit from it and from the suite."""

    problem: PlannedProblem
    schedule: str
    schedule_place: Place
    warmup: int | str
    recipe: Recipe
    overrides: list[Item]


def _direction(problem: Problem, settings: YieldingProblemSettings) -> bool | None:
    if settings.maximize is not None:
        return settings.maximize
    if problem.maximize not in (None, True, False):
        raise ValueError(f"maximize must be True, False or None, got {problem.maximize!r}")
    if settings.score is None or settings.score == problem.score:
        return False if is_built_in(problem) else problem.maximize
    # What the class declares is about its own score. That may still be this one, if it has named none.
    return problem.maximize if problem.score is None and by_name(settings.score) is None else None


class ProblemItem:
    """One item of `problems`, and the problems that its sweep makes. Only `arena` loads data."""

    def __init__(self, suite: Suite, item: Item, sources: Sources) -> None:
        self._suite, self.item, self._sources = suite, item, sources
        self._name = name = registered(item.name, item.place, "problem", PROBLEMS)
        with blaming(item.place), watch(problem_part(name, {}), sources.folder).observing():
            cls = plugins.load(problem_reference(name), sources.folder)
            if not (inspect.isclass(cls) and issubclass(cls, Problem)):
                raise ValueError(f"{name} is not a subclass of psgd_bench.suites.Problem")
        self._known = constructor_options(cls)
        self._yielding = yielding_keys(YieldingProblemSettings, ("tuning", "recipe"), self._known)
        self.keys = self._known | keys_of(ProblemSettings) | self._yielding

    def variations(self) -> Iterator[tuple[str, Nodes]]:
        """The label and the nodes of each."""
        fixed, sweep, _ = spelled(self.item, self.keys)
        for nodes, variation in swept(sweep, self.keys, MAX_PROBLEMS):
            yield label_of(read_model(ProblemSettings, fixed | nodes).label, self._name, variation), fixed | nodes

    def arena(self, label: str, nodes: Nodes, device: str, memory: float) -> Arena:
        suite, name, folder, nodes = self._suite, self._name, self._sources.folder, dict(nodes)
        places = suite.places | {key: node.place for key, node in nodes.items() if key in self._yielding}
        own = taken(nodes, self._yielding)
        tuning = read_block(Tuning, own.pop("tuning", None)).model_dump(exclude_unset=True)
        recipe = read_recipe(own.pop("recipe", None), self._sources).within(read_recipe(suite.recipe, self._sources))
        inner, settings = read_model(YieldingProblemSettings, own), read_model(ProblemSettings, nodes)
        written = {key: read_option(key, node, self._known) for key, node in nodes.items()}
        options = default_options(self._known, written, self.item.name, self.item.place) | written
        part = problem_part(name, options)
        with (
            blaming(self.item.place, {key: node.place for key, node in nodes.items()}),
            watch(part, folder).observing(),
        ):
            problem = make_problem(problem_reference(name), options, settings.dtype, "cpu", folder)
            context, maximize = problem_context(problem) | {"device": device}, _direction(problem, inner)
        planned = PlannedProblem(
            label=label,
            name=name,
            options=options,
            written=written,
            steps=settings.steps or suite.settings.steps,
            dtype=settings.dtype,
            eval_every=settings.eval_every,
            evaluations=problem.evaluations,
            seeds=inner.seeds or suite.settings.seeds,
            tuning=suite.tuning.model_copy(update=tuning),
            score=inner.score,
            maximize=maximize,
            built_in=is_built_in(problem),
            memory=memory,
            target=settings.target,
            timeout=None if settings.timeout == math.inf else settings.timeout,
            note=settings.note,
            context=context,
            expected=expected(part, folder),
            place=self.item.place,
        )
        schedule, place = inner.schedule or suite.settings.schedule, places.get("schedule", self.item.place)
        warmup = suite.settings.warmup if inner.warmup is None else inner.warmup
        return Arena(planned, schedule, place, warmup, recipe, self.item.overrides)
