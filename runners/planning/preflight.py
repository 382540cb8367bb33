"""Trying out models and optimizers before anything runs. This runs in a worker."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from psgd._harness import criterion
from psgd_bench.results.storage.records import Trial
from psgd_bench.runners.planning.blame import blaming
from psgd_bench.runners.planning.models import load_problem, model_to_inspect, watching
from psgd_bench.runners.planning.plan import PlannedEntry, PlannedProblem, StackBudget
from psgd_bench.runners.provenance.watch import Watch
from psgd_bench.runners.training.building import Classes, make_model, make_optimizer
from psgd_bench.runners.training.parts import load_classes, load_imports, parts_of
from psgd_bench.suites.datasets import placed
from psgd_bench.suites.problem import Problem

# A stack saves the fixed cost of each call, which only matters while a trial's tensors are small.
_WORTH_STACKING_BYTES = {"cpu": 2**22, "cuda": 2**28}
_STACK_BYTES = {"cpu": 2**28, "cuda": 2**31}


def _refusal(build: Callable[..., Any], *arguments: Any) -> Exception | None:
    try:
        build(*arguments)
    except (ValueError, TypeError) as error:
        return error
    except (Exception, SystemExit):  # A crash is not a refusal: its trials will show the traceback.
        pass
    return None


def _on_any_model(trial: Trial, classes: Classes) -> None:
    """Build the optimizer for one small matrix: by itself, and as each group would have it."""
    model = nn.ParameterList([torch.zeros(1, 1)])
    for groups in [[], *([group | {"params": ["*"]}] for group in trial.groups)]:
        make_optimizer(Problem(), model, replace(trial, recipe={"groups": groups}), classes)


def _with_group_options(trial: Trial) -> list[Trial]:
    """torch's optimizers check their constructor's arguments, but not their groups'."""
    own = [group["options"] for group in trial.groups if group["options"] and "optimizer" not in group]
    return [replace(trial, options=trial.options | options, recipe={}) for options in own]


def _settings(entry: PlannedEntry) -> list[dict[str, Any]]:
    """Enough settings to try every tuned value, or both ends of a range."""
    first = {name: axis.values[0] for name, axis in entry.axes.items()}
    others = ((name, axis.values[-1:] if axis.scale else axis.values[1:]) for name, axis in entry.axes.items())
    return [first, *(first | {name: value} for name, values in others for value in values)]


def _skip_reason(entry: PlannedEntry, problem: Problem, model: nn.Module, folder: Path) -> str | None:
    reason, trials = None, [entry.trial(setting, 0, "tune") for setting in _settings(entry)]
    for trial in [*trials, *_with_group_options(trials[0])]:
        with Watch(parts_of(trial, stacked=False), folder, folder).observing():
            classes = load_classes(trial, folder)
            if error := _refusal(make_optimizer, problem, model, trial, classes):
                if general := _refusal(_on_any_model, trial, classes):
                    with blaming(entry.place, entry.places):
                        raise general
                reason = str(error) if trial in trials else reason
    if problem.score == "precond_error" and not criterion(classes[entry.name]):
        return "the score is the error of a PSGD preconditioner"
    return reason


def find_skips(entries: list[PlannedEntry], folder: Path, imports: list[str]) -> list[str | None]:
    """For each entry, why it can't run, or None. Options that suit no model at all raise SuiteError."""
    load_imports(imports, folder, folder)
    reasons = []
    for planned, on_problem in itertools.groupby(entries, lambda entry: entry.problem):
        with blaming(planned.place), watching(planned, folder):
            problem, model = model_to_inspect(planned, folder)
            if not any(p.requires_grad for p in model.parameters()):
                raise ValueError("the model has no trainable parameters")
        reasons += [_skip_reason(entry, problem, model, folder) for entry in on_problem]
    return reasons


def _activation_bytes(problem: Problem, model: torch.nn.Module) -> int:
    saved = {}

    def note(x: Tensor) -> Tensor:
        saved[x.untyped_storage().data_ptr()] = x.nbytes
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        problem.loss(model, placed(problem, problem.batch(0, torch.Generator().manual_seed(0))))
    return sum(saved.values())


def stack_budget(planned: PlannedProblem, folder: Path) -> StackBudget:
    device = planned.context["device"]
    with watching(planned, folder):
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
