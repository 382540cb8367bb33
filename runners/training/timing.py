"""What makes a solo trial's seconds mean something: a warm-up, a yardstick, and a note of the load."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from psgd._harness import BaseOptimizer
from psgd_bench.results.storage.records import Outcome, Trial
from psgd_bench.runners.optimizers.conventions import is_rate
from psgd_bench.runners.provenance import machine
from psgd_bench.runners.training.building import Classes, make_model
from psgd_bench.runners.training.solo import Solo
from psgd_bench.runners.training.trainee import Trainee
from psgd_bench.suites.problem import Problem

# The first step makes the state, and the second is like all that follow.
_WARM_UP_STEPS = 2
# Timing the gradient after every step would triple the cost of a check.
_STEPS_FOR_A_GRADIENT = 4
_warmed: set[tuple[Any, ...]] = set()


def finish_imports(classes: Classes) -> None:
    """So that they don't count against the timeout."""
    if not all(isinstance(cls, type) and issubclass(cls, BaseOptimizer) for cls in classes.values()):
        torch.optim.SGD([torch.zeros(1)])  # The first of torch's optimizers imports its compiler.


def _structure(value: Any) -> Any:
    """Rates are only numbers. Any other option may bring set-up of its own, as `compile` does."""
    if isinstance(value, dict):
        return {name: _structure(item) for name, item in value.items() if name != "seed" and not is_rate(item)}
    return list(map(_structure, value)) if isinstance(value, list) else value


def warm_up(problem: Problem, trial: Trial, classes: Classes) -> None:
    """Throwaway steps, once for each kind of trial, keep lazy set-up out of the seconds."""
    shared = (trial.problem, str(trial.problem_options), trial.dtype, str(_structure(trial.recipe)), trial.diagnostics)
    kind = (*shared, trial.optimizer, str(_structure(trial.options)))
    if kind not in _warmed:
        trainee = Solo(problem, trial, classes)
        for step in range(min(_WARM_UP_STEPS, trial.steps)):
            trainee.step(step)
        _warmed.add(kind)


@contextmanager
def on_threads(count: int | None) -> Iterator[None]:
    """None leaves them as they are.

    On a busy machine, threads that spin as they wait make a check several times as long. OMP_WAIT_POLICY=passive helps.
    """
    usual = torch.get_num_threads()
    if count is None or count == usual:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


class Yardstick:
    """Times the problem's plain gradient between a trial's steps, so that both feel the same machine."""

    def __init__(self, solo: Solo, problem: Problem) -> None:
        if solo.problem.device.type == "cpu":  # A GPU works on while this thread waits.
            solo.clock = machine.seconds_not_waiting
        self._solo, self._problem, self._model = solo, problem, make_model(problem, 0)
        self._params = [p for p in self._model.parameters() if p.requires_grad]
        self._before = solo.seconds
        self._steps: list[float] = []
        self._gradients: list[float] = []

    def measure(self) -> None:
        solo = self._solo
        self._steps.append(solo.seconds - self._before)
        self._before = solo.seconds
        if len(self._steps) % _STEPS_FOR_A_GRADIENT == 1:
            for _ in range(2):  # The first refills the caches that the optimizer has emptied.
                start = solo.now()
                torch.autograd.grad(solo.loss(self._problem, self._model, solo.batch), self._params, allow_unused=True)
            self._gradients.append(solo.now() - start)

    def record(self, outcome: Outcome) -> None:
        if self._steps:
            unit = statistics.median(self._gradients)
            outcome.relative_time = statistics.median(self._steps) / unit
            outcome.relative_mean_time = statistics.fmean(self._steps) / unit
            outcome.unsteadiness = statistics.fmean(self._gradients) / unit


class LoadMeter:
    """How much of a trainee's seconds went on waiting for a core. `earlier` is that of a checkpoint."""

    def __init__(self, trainee: Trainee, earlier: float | None) -> None:
        self._trainee, self._earlier = trainee, earlier or 0.0
        self._seconds, self._clock, self._waiting = trainee.seconds, time.perf_counter(), machine.seconds_waiting()

    def seconds_waiting(self) -> float | None:
        waiting = machine.seconds_waiting()
        if waiting is None or self._waiting is None or not self._trainee.timed:
            return None
        # Asking at every step would slow it, so the steps get the share of the whole, evaluation included.
        share = (waiting - self._waiting) / (time.perf_counter() - self._clock)
        return self._earlier + min(share, 1.0) * (self._trainee.seconds - self._seconds)
