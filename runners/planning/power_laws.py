"""A suite's `power_law`, and the problems that are known before training to have none."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from pydantic import FiniteFloat

from psgd_bench.common.names import match, unknown
from psgd_bench.results.analysis.power_laws import ASSUMPTION, FEWEST_EVALUATIONS
from psgd_bench.results.storage.records import AskedPowerLaw
from psgd_bench.runners.planning.plan import PlannedProblem
from psgd_bench.suites.format.document import Node
from psgd_bench.suites.format.options import read

_SCHEDULE_POINTS = 200


def refuse_unfit_score(problem: PlannedProblem) -> None:
    """Any other floor shows only in the curves."""
    if problem.has_direction and problem.maximize:
        cause = "its score is maximised. Give it a `score` that is such a loss"
    elif problem.built_in and "dataset" in problem.options:
        cause = "its score is on held-out data, so it has a floor. Compare sizes with `speedup` in place of `power_law`"
    elif problem.eval_every and FEWEST_EVALUATIONS * problem.eval_every > problem.steps:
        cause = f"it takes {FEWEST_EVALUATIONS} evaluations to check that. Leave out `eval_every`"
    else:
        return
    raise replace(problem.place, key=problem.label).error(f"{ASSUMPTION}, but {cause}")


def _marks(schedule: Callable[[float], float]) -> list[float]:
    """The p at which ∫₀ᵖ schedule is ¼, ½ and ¾ of ∫₀¹ schedule."""
    ends = np.linspace(0, 1, _SCHEDULE_POINTS + 1)
    summed = np.cumsum([0, *map(schedule, ((ends[:-1] + ends[1:]) / 2).tolist())])
    return np.interp(summed[-1] * np.array([0.25, 0.5, 0.75]), summed, ends).tolist()


def read_power_law(
    node: Node, problems: list[PlannedProblem], labels: list[str], schedules: dict[str, Callable[[float], float]]
) -> AskedPowerLaw:
    keys = node.mapping(["option", "published"])
    if "option" not in keys:
        raise node.error("say which option of the problems it is in, as in {option: condition}")
    written, shared = keys["option"], [name for name in problems[0].options if all(name in p.options for p in problems)]
    if not (option := match(written.text(), shared)):
        raise written.error(unknown("option of every problem", written.text(), shared))
    values = [problem.options[option] for problem in problems]
    if not all(type(value) in (int, float) and 0 < value < math.inf for value in values):
        raise written.error(f"{option} must be a positive number on every problem")
    if not 2 <= len(set(values)) == len(values):
        raise written.error(f"a power law needs two or more problems, each with a value of {option} of its own")
    published = {}
    for name, exponent in keys["published"].mapping().items() if "published" in keys else []:
        if not (label := match(name, labels)):
            raise exponent.error(unknown("label", name, labels))
        published[label] = read(exponent, FiniteFloat)
    for problem in problems:
        refuse_unfit_score(problem)
    return AskedPowerLaw(option, published, {name: _marks(schedule) for name, schedule in schedules.items()})
