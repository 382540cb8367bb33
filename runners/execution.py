"""Running a job inside a worker process."""

import os
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from psgd_bench.results.records import Outcome, Point, Result, Trial
from psgd_bench.results.store import StoreError, WriteError
from psgd_bench.runners import checkpoints
from psgd_bench.runners.building import make_model, make_problem
from psgd_bench.runners.context import optimizer_context, problem_context
from psgd_bench.runners.jobs import Job, Results, optimizer_reference, problem_reference
from psgd_bench.runners.optimizers import OPTIMIZERS
from psgd_bench.runners.trainees import Solo, Stack
from psgd_bench.runners.training import Training
from psgd_bench.suites.plugins import load, load_module
from psgd_bench.suites.problem import Problem

Emit = Callable[[str, Any], None]
_PROGRESS_SECONDS = 0.5
_warmed: set[tuple[Any, ...]] = set()


@cache
def _import_torch_fully() -> None:
    torch.optim.SGD([torch.zeros(1)])  # The first of torch's optimizers imports its compiler.


def _warm_up(problem: Problem, trial: Trial, cls: Any) -> None:
    """Two throwaway steps, once for each kind of trial, keep lazy set-up out of the seconds."""
    kind = (trial.problem, str(trial.problem_options), trial.dtype, trial.optimizer, trial.options.get("dQ"))
    if kind not in _warmed:
        trainee = Solo(problem, trial, cls)
        for step in range(min(2, trial.steps)):
            trainee.step(step)
        _warmed.add(kind)


class _Yardstick:
    """Times the problem's plain gradient between a trial's steps, so that both feel the same machine."""

    def __init__(self, solo: Solo) -> None:
        self._solo, self._model = solo, make_model(solo.problem, 0)
        self._params = [p for p in self._model.parameters() if p.requires_grad]
        self._before = solo.seconds
        self._steps: list[float] = []
        self._gradients: list[float] = []

    def measure(self) -> None:
        solo = self._solo
        self._steps.append(solo.seconds - self._before)
        self._before = solo.seconds
        if len(self._steps) % 4 == 1:
            for _ in range(2):  # The first refills the caches that the optimizer has emptied.
                start = solo.now()
                torch.autograd.grad(solo.problem.loss(self._model, solo.batch), self._params, allow_unused=True)
            self._gradients.append(solo.now() - start)

    def ratio(self) -> float | None:
        """The median step over the median gradient."""
        return statistics.median(self._steps) / statistics.median(self._gradients) if self._steps else None


def _train(job: Job, emit: Emit, on_point: Callable[[Outcome, Point], None]) -> Results:
    trial = job.trials[0]
    for module in job.imports:
        load_module(module, job.code)
    problem = make_problem(
        problem_reference(trial.problem), trial.problem_options, trial.dtype, trial.context["device"], job.code
    )
    cls = load(optimizer_reference(trial.optimizer), job.code)
    here = problem_context(trial.problem, trial.problem_options, problem, job.code)
    here |= optimizer_context(trial.optimizer, trial.options, job.imports, job.code)
    if changed := [name for name, value in here.items() if trial.context[name] != value]:
        raise RuntimeError(f"this worker's {' and '.join(changed)} differs from what the run was planned with")
    if len(job.trials) == 1 and not cls.__module__.startswith("psgd."):
        _import_torch_fully()
    emit("started", None)
    trainee: Solo | Stack
    if len(job.trials) > 1:
        trainee = Stack(problem, job.trials, cls, load(OPTIMIZERS[trial.optimizer].stacked or "", job.code))
    else:
        _warm_up(problem, trial, cls)
        trainee = Solo(problem, trial, cls)
    training = Training(trainee, on_point)
    path = job.checkpoint if job.checkpoints and job.checkpoints.is_dir() and hasattr(cls, "state_dict") else None
    if path and (saved := checkpoints.load(path)):
        training.load_state_dict(saved)
        emit("resumed", training.step)
    yardstick = _Yardstick(trainee) if job.yardstick and isinstance(trainee, Solo) else None
    reported = kept = time.monotonic()

    def after_step() -> None:
        nonlocal reported, kept
        if yardstick:
            yardstick.measure()
        now = time.monotonic()
        if now - reported > _PROGRESS_SECONDS:
            emit("step", training.step)
            reported = now
        if path and now - kept > job.checkpoint_every:
            checkpoints.save(path, training.state_dict())
            kept = time.monotonic()

    results = training.run(after_step)
    if yardstick and results[0]:
        results[0].outcome.relative_time = yardstick.ratio()
    return results


def execute(emit: Emit, job: Job) -> Results:
    """A trial that raises becomes a failed result; if it is in a stack, all its trials are run again alone."""
    os.chdir(job.folder if job.folder.is_dir() else job.code)
    alone = len(job.trials) == 1
    partial = Result(job.trials[0], Outcome("failed"))

    def on_point(outcome: Outcome, point: Point) -> None:
        if alone:
            partial.outcome = outcome
            partial.curve.append(point)
            emit("point", (outcome, point))

    try:
        return _train(job, emit, on_point)
    except (StoreError, WriteError):
        raise
    except (Exception, SystemExit):
        partial.outcome = replace(partial.outcome, status="failed", score=None, error=traceback.format_exc())
        return [partial] if alone else [None] * len(job.trials)
