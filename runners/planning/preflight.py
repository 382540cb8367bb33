"""Trying out models and optimizers before anything runs. This runs in a worker."""

import itertools
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from psgd._harness import criterion
from psgd_bench.runners.optimizers.registry import record_of
from psgd_bench.runners.planning.blame import blaming
from psgd_bench.runners.planning.plan import PlannedEntry, PlannedProblem, StackBudget
from psgd_bench.runners.provenance.watch import Watch
from psgd_bench.runners.training.building import make_model, make_problem, optimizer_arguments
from psgd_bench.runners.training.parts import import_parts, optimizer_part, problem_part, problem_reference
from psgd_bench.suites import plugins
from psgd_bench.suites.problem import Problem

# A stack saves the fixed cost of each call, which only matters while a trial's tensors are small.
_WORTH_STACKING_BYTES = {"cpu": 2**22, "cuda": 2**28}
_STACK_BYTES = {"cpu": 2**28, "cuda": 2**31}


def load_problem(planned: PlannedProblem, folder: Path) -> Problem:
    os.chdir(folder)
    return make_problem(problem_reference(planned.name), planned.options, planned.dtype, "cpu", folder)


def _watching(planned: PlannedProblem, folder: Path) -> AbstractContextManager[None]:
    """This worker goes on to run trials, which must know of all that it has read."""
    return Watch([problem_part(planned.name, planned.options)], folder, folder).observing()


def _refusal(cls: Any, params: list[Any], options: dict[str, Any]) -> Exception | None:
    try:
        cls(params, **optimizer_arguments(cls, options, 0))
    except (ValueError, TypeError) as error:
        return error
    except (Exception, SystemExit):  # A crash is not a refusal: its trials will show the traceback.
        pass
    return None


def _settings(entry: PlannedEntry) -> list[dict[str, Any]]:
    """Enough settings to try every tuned value, or both ends of a range."""
    first = entry.options | {name: axis.values[0] for name, axis in entry.axes.items()}
    others = ((name, axis.values[-1:] if axis.scale else axis.values[1:]) for name, axis in entry.axes.items())
    return [first, *(first | {name: value} for name, values in others for value in values)]


def _skip_reason(entry: PlannedEntry, problem: Problem, params: list[Any], folder: Path) -> str | None:
    reason = None
    for options in _settings(entry):
        with Watch([optimizer_part(entry.name, options)], folder, folder).observing():
            cls = plugins.load(record_of(entry.name).reference, folder)
            if error := _refusal(cls, params, options):
                if _refusal(cls, [torch.zeros(1, 1, requires_grad=True)], options):
                    with blaming(entry.place, entry.places):
                        raise error
                reason = str(error)
    if problem.score == "precond_error" and not criterion(cls):
        return "the score is the error of a PSGD preconditioner"
    return reason


def find_skips(entries: list[PlannedEntry], folder: Path, imports: list[str]) -> list[str | None]:
    """For each entry, why it can't run, or None. Options that suit no model at all raise SuiteError."""
    with Watch(import_parts(imports), folder, folder).observing():
        for source in imports:
            plugins.load_shared(source, folder)
    reasons = []
    for planned, on_problem in itertools.groupby(entries, lambda entry: entry.problem):
        with blaming(planned.place), _watching(planned, folder):
            problem = load_problem(planned, folder)
            params = [p for p in make_model(problem, 0).parameters() if p.requires_grad]
            if not params:
                raise ValueError("the model has no trainable parameters")
        reasons += [_skip_reason(entry, problem, params, folder) for entry in on_problem]
    return reasons


def _activation_bytes(problem: Problem, model: torch.nn.Module) -> int:
    saved = {}

    def note(x: Tensor) -> Tensor:
        saved[x.untyped_storage().data_ptr()] = x.nbytes
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        problem.loss(model, tuple(map(problem.place, problem.batch(0, torch.Generator().manual_seed(0)))))
    return sum(saved.values())


def stack_budget(planned: PlannedProblem, folder: Path) -> StackBudget:
    device = planned.context["device"]
    with _watching(planned, folder):
        try:
            problem = load_problem(planned, folder)
            if not problem.stackable:
                return StackBudget()
            model = make_model(problem, 0)
            parameters = sum(p.numel() for p in model.parameters())
            if parameters * problem.dtype.itemsize > _WORTH_STACKING_BYTES[device]:
                return StackBudget()
            activations = _activation_bytes(problem, model)
        except Exception:  # Its trials will show the traceback.
            return StackBudget()
    limit = _STACK_BYTES[device] if activations <= _WORTH_STACKING_BYTES[device] else 0
    return StackBudget(limit, activations, parameters)
