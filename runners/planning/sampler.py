"""Optuna's proposals for a budgeted search. This imports torch, so it runs in a worker."""

import warnings
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from psgd_bench.runners.planning.plan import Question

# A Gaussian process costs the cube of its points. With this many, the cheaper TPE has enough to go on.
_MAX_GAUSSIAN_POINTS = 128


def _distribution(choices: int, is_ordered: bool) -> BaseDistribution:
    if not choices:
        return FloatDistribution(0.0, 1.0)
    return IntDistribution(0, choices - 1) if is_ordered else CategoricalDistribution(list(range(choices)))


def propose(question: Question) -> list[list[float]]:
    """Points of the unit cube. The study is made anew from the question, so that nothing else can change them."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {str(index): _distribution(*axis) for index, axis in enumerate(question.axes)}
    counts = [choices for choices, _ in question.axes]
    kind: Any = optuna.samplers.GPSampler if len(question.told) <= _MAX_GAUSSIAN_POINTS else optuna.samplers.TPESampler
    with warnings.catch_warnings(action="ignore"):
        study = optuna.create_study(sampler=kind(seed=question.seed, n_startup_trials=1))
        for point, value in question.told:
            params = {name: int(u * count) if count else u for name, u, count in zip(space, point, counts)}
            study.add_trial(optuna.create_trial(params=params, distributions=space, value=value))
        # Trials that have been asked for and not told keep the later ones of the round away from them.
        asked = [study.ask(space).params for _ in range(question.count)]
    return [
        [(params[name] + 0.5) / count if count else params[name] for name, count in zip(space, counts)]
        for params in asked
    ]
