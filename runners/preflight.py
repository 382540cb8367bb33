"""Trying out models and optimizers before anything runs. This runs in a worker."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from psgd_bench.runners.building import is_psgd, make_model, make_problem, optimizer_arguments
from psgd_bench.runners.jobs import optimizer_reference, problem_reference
from psgd_bench.runners.plan import Pair, Task
from psgd_bench.runners.planning import blaming
from psgd_bench.suites.plugins import load, load_module
from psgd_bench.suites.problem import Problem

# A stack saves the fixed cost of each call, which only matters while a trial's tensors are small.
_WORTH_STACKING_BYTES = {"cpu": 2**22, "cuda": 2**28}
_STACK_BYTES = {"cpu": 2**28, "cuda": 2**31}


def _problem(task: Task, folder: Path) -> Problem:
    os.chdir(folder)
    return make_problem(problem_reference(task.name), task.options, task.dtype, "cpu", folder)


def _refusal(cls: Any, params: list[Any], options: dict[str, Any]) -> Exception | None:
    try:
        cls(params, **optimizer_arguments(cls, options, 0))
    except (ValueError, TypeError) as error:
        return error
    except (Exception, SystemExit):  # A crash is not a refusal: its trials will show the traceback.
        pass
    return None


def _settings(pair: Pair) -> list[dict[str, Any]]:
    """Enough settings to try every tuned value, or both ends of a range."""
    first = pair.options | {name: axis.values[0] for name, axis in pair.axes.items()}
    others = ((name, axis.values[-1:] if axis.scale else axis.values[1:]) for name, axis in pair.axes.items())
    return [first, *(first | {name: value} for name, values in others for value in values)]


def find_skips(_emit: Any, pairs: list[Pair], folder: Path, imports: list[str]) -> list[str | None]:
    """For each pair, why it can't run, or None. Options that suit no model at all raise SuiteError."""
    for module in imports:
        load_module(module, folder)
    reasons: list[str | None] = []
    task = None
    for pair in pairs:
        if pair.task is not task:
            task = pair.task
            with blaming(task.place):
                problem = _problem(task, folder)
                params = [p for p in make_model(problem, 0).parameters() if p.requires_grad]
                if not params:
                    raise ValueError("the model has no trainable parameters")
        cls, reason = load(optimizer_reference(pair.name), folder), None
        for options in _settings(pair):
            if error := _refusal(cls, params, options):
                if _refusal(cls, [torch.zeros(1, 1, requires_grad=True)], options):
                    with blaming(pair.place, pair.places):
                        raise error
                reason = str(error)
        if problem.score == "precond_error" and not is_psgd(cls):
            reason = "the score is the error of a PSGD preconditioner"
        reasons.append(reason)
    return reasons


def stack_budget(_emit: Any, task: Task, folder: Path) -> tuple[int, int, int]:
    """The bytes that a stack may take (0 if stacking wouldn't pay), a trial's activations, and its parameters."""
    problem, device = _problem(task, folder), task.context["device"]
    if not problem.stackable:
        return 0, 0, 0
    model = make_model(problem, 0)
    count, saved = sum(p.numel() for p in model.parameters()), {}
    if count * problem.dtype.itemsize > _WORTH_STACKING_BYTES[device]:
        return 0, 0, 0

    def note(x: Tensor) -> Tensor:
        saved[x.untyped_storage().data_ptr()] = x.nbytes
        return x.detach()

    try:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            problem.loss(model, tuple(map(problem.place, problem.batch(0, torch.Generator().manual_seed(0)))))
    except Exception:  # Its trials will show the traceback.
        return 0, 0, 0
    activations = sum(saved.values())
    return (_STACK_BYTES[device] if activations <= _WORTH_STACKING_BYTES[device] else 0), activations, count
