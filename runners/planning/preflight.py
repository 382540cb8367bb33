"""Trying out models and optimizers before anything runs. This runs in a worker."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from psgd._harness import check_compiler, criterion, uncompiled
from psgd_bench.common.names import OWN
from psgd_bench.results.storage.records import Trial
from psgd_bench.runners.optimizers.axes import Setting, grid
from psgd_bench.runners.optimizers.calling import Convention
from psgd_bench.runners.optimizers.combined import parts_of as parts_in
from psgd_bench.runners.optimizers.conventions import convention
from psgd_bench.runners.optimizers.fitters import Fitter
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.optimizers.spaces import meaning
from psgd_bench.runners.planning.blame import blaming
from psgd_bench.runners.planning.models import load_problem, model_to_inspect, watching
from psgd_bench.runners.planning.plan import PlannedEntry, PlannedProblem, StackBudget
from psgd_bench.runners.provenance.watch import Watch
from psgd_bench.runners.training.building import Classes, make_model, make_optimizer
from psgd_bench.runners.training.parts import load_classes, load_imports, parts_of
from psgd_bench.runners.training.solo import Solo
from psgd_bench.suites.datasets import placed
from psgd_bench.suites.problem import Problem
from psgd_bench.suites.problems.tensor_decomposition import TensorDecomposition

# A stack saves the fixed cost of each call, which only matters while a trial's tensors are small.
_WORTH_STACKING_BYTES = {"cpu": 2**22, "cuda": 2**28}
_CPU_STACK_BYTES = 2**28
# A stack gets half of a GPU. The memory of a cluster's GPUs isn't known, so they count as small ones.
_GPU_SHARE, _SMALL_GPU_BYTES = 0.5, 2**34
_TINY_BYTES = 2**20
_TRIES = 200
# A new rate may take a few steps to show in the loss, and must have done so after some thousands.
_LAGGING_STEPS, _SCHEDULED_STEPS = 4, 5000


def _refusal(build: Callable[..., Any], *arguments: Any) -> Exception | None:
    try:
        build(*arguments)
    except (ValueError, TypeError) as error:
        return error
    except (Exception, SystemExit):  # A crash is not a refusal: `try_step` will show it.
        pass
    return None


def _on_its_model(problem: Problem, model: nn.Module, trial: Trial, classes: Classes) -> None:
    """The model is one to inspect. Its roles decide no refusal, so it isn't run."""
    make_optimizer(problem, model, trial, classes, may_run=False)


def _on_any_model(trial: Trial, classes: Classes) -> None:
    """Build the optimizer for one small matrix: by itself, and as each group would have it."""
    model = nn.ParameterList([torch.zeros(1, 1)])
    for groups in [[], *([group | {"params": ["*"]}] for group in trial.groups)]:
        make_optimizer(Problem(), model, replace(trial, recipe={"groups": groups}), classes)


def _with_group_options(trial: Trial) -> list[Trial]:
    """torch's optimizers check their constructor's arguments, but not their groups'."""
    own = [group["options"] for group in trial.groups if group["options"] and "optimizer" not in group]
    return [replace(trial, options=trial.options | options, recipe={}) for options in own]


def _settings(entry: PlannedEntry) -> Iterator[Setting]:
    """Enough to find a valid one if there are any: the first of a grid, and some all over the ranges."""
    axes, generator = entry.axes, random.Random(0)
    yield from itertools.islice(grid(axes), _TRIES)
    for _ in range(_TRIES if axes else 0):
        yield {name: axis.at(generator.random()) for name, axis in axes.items()}


def _observed(entry: PlannedEntry, folder: Path) -> AbstractContextManager[Any]:
    parts = parts_of(entry.trial(next(grid(entry.axes)), 0, "tune"), stacked=False)
    return Watch(parts, folder, folder).observing()


def _beyond_a_scripts_loop(optimizer: Any) -> str | None:
    """Why it can't be driven by `loss.backward()` and `optimizer.step()` alone."""
    if any(convention(part) != Convention() for part in parts_in(optimizer)):
        return "it needs a closure or the gradient's graph, which a script's loop doesn't give"
    if any(hasattr(part, "eval") for part in parts_in(optimizer)):
        return "it must switch the weights for each evaluation, which a script's loop doesn't do"
    return None


def _skip_reason(entry: PlannedEntry, problem: Problem, model: nn.Module, folder: Path) -> str | None:
    if entry.name == OWN:
        return None if entry.problem.is_script else "only a script has an optimizer of its own"
    trials = (entry.trial(setting, 0, "tune") for setting in _settings(entry))
    first = next(trials)
    with _observed(entry, folder):
        classes = load_classes(first, folder)

        def refusal(trial: Trial) -> Exception | None:
            return _refusal(_on_its_model, problem, model, trial, classes)

        valid = next((trial for trial in itertools.chain([first], trials) if not refusal(trial)), None)
        for trial in [*([] if valid else [first]), *_with_group_options(valid or first)]:
            if refusal(trial) and (general := _refusal(_on_any_model, trial, classes)):
                with blaming(entry.place, entry.places):
                    raise general
        reason = None if valid else str(refusal(first))
        if valid and entry.problem.is_script:
            with blaming(entry.place, entry.places):
                reason = _beyond_a_scripts_loop(make_optimizer(problem, model, valid, classes, may_run=False))
    cls = classes[entry.name]
    if criterion(cls) and first.options.get("compile") and entry.problem.context["device"] == "cpu":
        with blaming(entry.places.get("compile", entry.place)):
            check_compiler()  # Stacks aren't compiled, so only the final trials would find out.
    if problem.score == "precond_error" and not (criterion(cls) or Fitter in getattr(cls, "__mro__", ())):
        return "the score is the error of a PSGD preconditioner"
    return reason


def find_invalid(asked: list[tuple[PlannedEntry, Trial]], folder: Path, imports: list[str]) -> list[str | None]:
    """For each trial, why its optimizer refuses its settings, or None."""
    load_imports(imports, folder, folder)
    reasons: list[str | None] = []
    for planned, on_problem in itertools.groupby(asked, lambda item: item[0].problem):
        if planned.is_script and not planned.facts:
            reasons += [None for _ in on_problem]
            continue
        with blaming(planned.place), watching(planned, folder):
            problem, model = model_to_inspect(planned, folder)
        for entry, of_entry in itertools.groupby(on_problem, lambda item: item[0]):
            trials = [trial for _, trial in of_entry]
            with _observed(entry, folder):
                classes = load_classes(trials[0], folder)
                errors = [_refusal(_on_its_model, problem, model, trial, classes) for trial in trials]
            reasons += [None if error is None else str(error) or type(error).__name__ for error in errors]
    return reasons


def find_skips(entries: list[PlannedEntry], folder: Path, imports: list[str]) -> list[str | None]:
    """For each entry, why it can't run, or None. Options that suit no model at all raise SuiteError."""
    load_imports(imports, folder, folder)
    reasons: list[str | None] = []
    for planned, on_problem in itertools.groupby(entries, lambda entry: entry.problem):
        if planned.is_script and not planned.facts:
            reasons += [None for _ in on_problem]
            continue
        with blaming(planned.place), watching(planned, folder):
            problem, model = model_to_inspect(planned, folder)
            if not any(p.requires_grad for p in model.parameters()):
                raise ValueError("the model has no trainable parameters")
        reasons += [_skip_reason(entry, problem, model, folder) for entry in on_problem]
    return reasons


def _ignores_schedule(trial: Trial, classes: Classes) -> bool:
    """Whether it trains a small model alike at any factor of its rate. Its own warm-up may hide that for a while."""
    with suppress(Exception):  # It may need the real model, and a very short trial can't tell.
        usual, slowed = (Solo(TensorDecomposition(), replace(trial, recipe={}, context={}), classes) for _ in range(2))
        losses: list[float] = []
        for step in range(min(trial.steps, _SCHEDULED_STEPS)):
            slowed.adapter.scale_lr(1e-6 if step else 1.0)
            losses += usual.step(step)
            if losses[-1:] != slowed.step(step):
                return False
        return abs(losses[-1] / losses[_LAGGING_STEPS] - 1) > 1e-5  # Rounding may hide a smaller move.
    return False


def _refuse_ignored_schedule(entry: PlannedEntry, trial: Trial, classes: Classes) -> None:
    facts, cure = entry.problem.facts, "Have its step read `lr` from `param_groups`"
    if facts:
        is_scheduled, cause = len({x for _, x in facts.factors}) > 1, f"it ignores the script's schedule. {cure}"
    else:
        is_scheduled = entry.schedule != "constant"
        cause = f"it ignores the schedule {entry.schedule}. {cure}, or give this optimizer `schedule: constant`"
    has_rate = "lr" in map(meaning, trial.options)
    if is_scheduled and has_rate and entry.name not in OPTIMIZERS and _ignores_schedule(trial, classes):
        raise replace(entry.place, key=entry.label).error(cause)


def try_step(entry: PlannedEntry, folder: Path, imports: list[str]) -> None:
    """Raises SuiteError for an error that every trial would meet. A model that is large is left to its trials."""
    load_imports(imports, folder, folder)
    planned, device = entry.problem, entry.problem.context["device"]
    with (
        blaming(replace(entry.place, key=f"{entry} fails at its first step, so mend it or leave it out")),
        _observed(entry, folder),
    ):
        problem, model = model_to_inspect(planned, folder)
        is_at_hand = not any(p.is_meta for p in model.parameters()) and (device == "cpu" or torch.cuda.is_available())
        if not (is_at_hand or planned.is_script):
            return
        for trial in (entry.trial(setting, 0, "tune") for setting in _settings(entry)):
            if not _refusal(_on_its_model, problem, model, trial, classes := load_classes(trial, folder)):
                with uncompiled():
                    if not planned.is_script:
                        Solo(load_problem(planned, folder, device), trial, classes).step(0)
                    _refuse_ignored_schedule(entry, trial, classes)
                return


def _activation_bytes(problem: Problem, model: torch.nn.Module) -> int:
    saved = {}

    def note(x: Tensor) -> Tensor:
        saved[x.untyped_storage().data_ptr()] = x.nbytes
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        problem.loss(model, placed(problem, problem.batch(0, torch.Generator().manual_seed(0))))
    return sum(saved.values())


def is_tiny(planned: PlannedProblem, folder: Path) -> bool:
    """Whether its parameters and a batch's activations are each within a megabyte."""
    with watching(planned, folder):
        try:
            problem = load_problem(planned, folder)
            model = make_model(problem, 0)
            return sum(p.nbytes for p in model.parameters()) <= _TINY_BYTES >= _activation_bytes(problem, model)
        except Exception:  # It may need a GPU. If not, its trials will show the traceback.
            return False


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
    memory = planned.memory if math.isfinite(planned.memory) else _SMALL_GPU_BYTES
    limit = int(_GPU_SHARE * memory) if device == "cuda" else _CPU_STACK_BYTES
    return StackBudget(limit if activations <= _WORTH_STACKING_BYTES[device] else 0, activations, parameters)
