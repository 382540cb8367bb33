"""Trying a user's problem briefly, to see whether it keeps the promises that the verdicts rest on."""

import math
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import psgd
from psgd_bench.results.storage.records import Inputs, Probe, Trial, digest
from psgd_bench.runners.planning.models import load_problem, model_to_inspect
from psgd_bench.runners.planning.plan import PlannedProblem
from psgd_bench.runners.planning.preflight import stack_budget
from psgd_bench.runners.provenance.watch import Watch, loop_inputs
from psgd_bench.runners.training import snapshots
from psgd_bench.runners.training.building import Stream, forget_problems, seed_batch, seed_everything, stream_seed
from psgd_bench.runners.training.metrics import UnknownScore
from psgd_bench.runners.training.parts import import_parts, load_imports, problem_part
from psgd_bench.runners.training.solo import Solo
from psgd_bench.runners.training.stack import Stack
from psgd_bench.runners.training.trainee import Trainee
from psgd_bench.suites.datasets import DatasetProblem, placed, splits_of
from psgd_bench.suites.problem import Problem

# Any optimizer that stacks would do. This one doesn't import torch's compiler.
_CLASSES = {"accsgd": psgd.AccSGD}
_STEPS = 2
# The seeds that batches are drawn for, and how many. Seed 0 comes back after 7 and 12, so no cycle fits both.
_DRAWS = ((0, 5), (1, 2), (0, 5), (0, 5))
_SAMPLED_EXAMPLES = {"train": 20_000, "validation": 500, "test": 500}
_SAMPLING_SECONDS = 1.0  # for each split
_MAX_TOLERANCE = 0.1
# From the warning of torch's regression losses, as for a prediction of shape (n, 1) and a target of shape (n,).
_BROADCAST = "incorrect results due to broadcasting"


def _digest(value: Any) -> str:
    return digest(snapshots.contents(value))


def _batches(problem: Problem, seed: int, count: int) -> list[str]:
    generator, found = torch.Generator().manual_seed(stream_seed(seed, Stream.BATCHES)), []
    for index in range(count):
        seed_batch(seed, index)
        found.append(_digest(placed(problem, problem.batch(index, generator))))
    return found


_UNREPEATABLE_BATCHES = (
    "`batch` gives other data when it is asked again, as an iterator or DataLoader does, so contestants don't "
    "train on the same batches and verdicts can't be trusted. Use DatasetProblem, or draw from the given generator"
)


def _batch_warning(problem: Problem) -> str | None:
    try:
        first, other, *again = [_batches(problem, *draw) for draw in _DRAWS]
    except StopIteration:
        return _UNREPEATABLE_BATCHES
    if any(batches != first for batches in again):
        return _UNREPEATABLE_BATCHES
    if other == first[: len(other)] and len(set(first)) > 1 and _batches(problem, 1, len(first)) == first:
        return "`batch` gives every seed the same batches, so intervals leave out their luck; use the given generator"
    return None


def _examples(dataset: Any, limit: int) -> list[str]:
    deadline, found = time.monotonic() + _SAMPLING_SECONDS, []
    for index in range(min(limit, len(dataset))):
        seed_everything(0)  # An example is then augmented alike wherever it stands.
        found.append(_digest(dataset[index]))
        if time.monotonic() > deadline:
            break
    return found


def _leaks(problem: DatasetProblem) -> Iterator[str]:
    """Judged from the first examples of each split."""
    splits = {name: dataset for name, dataset in splits_of(problem).items() if dataset is not None}
    seen = {name: _examples(dataset, _SAMPLED_EXAMPLES[name]) for name, dataset in splits.items()}
    for held_out, other in (("validation", "train"), ("test", "train"), ("test", "validation")):
        distinct = set(seen.get(held_out, []))
        shared, sampled_share = len(distinct & set(seen[other])), len(seen[other]) / len(splits[other])
        # Where examples repeat within a split, there are few possible ones, and overlap is no mistake.
        if shared >= 3 and 4 * shared > len(distinct) * sampled_share and len(distinct) > 0.9 * len(seen[held_out]):
            yield f"`dataset` gives many of the same examples for {held_out} as for {other}, so it isn't held out"


@dataclass
class _Trace:
    """What a few steps of one trial showed."""

    losses: Tensor
    gradient: Tensor
    metrics: Tensor


def _traces(trainee: Trainee) -> list[_Trace]:
    """The gradient is of the last step, as each parameter's norm."""
    count = len(trainee.trials)
    losses = torch.tensor([trainee.step(step) for step in range(_STEPS)], dtype=torch.float64)
    rows = [p.grad.to_dense().reshape(count, -1) for p in trainee.params if p.grad is not None]
    gradient = torch.stack([row.abs().double().norm(dim=1).cpu() for row in rows] or [torch.zeros(count)])
    metrics = torch.tensor(list(trainee.evaluate(_STEPS, test=False)[1].values()), dtype=torch.float64)
    return [_Trace(losses[:, i], gradient[:, i], metrics[:, i]) for i in range(count)]


def _agree(a: Tensor, b: Tensor, tolerance: float, together: bool = False) -> bool:
    """`together` measures by the largest entry, as one that should be zero is all rounding."""
    scale = float(b.nan_to_num(0, 0, 0).abs().max()) if together else 0.0
    return a.shape == b.shape and torch.allclose(a, b, tolerance, tolerance * scale + 1e-12, equal_nan=True)


def _difference(a: _Trace, b: _Trace, tolerance: float) -> str | None:
    if not (_agree(a.losses, b.losses, tolerance) and _agree(a.gradient, b.gradient, tolerance, together=True)):
        return "loss"
    return None if _agree(a.metrics, b.metrics, tolerance) else "evaluate"


def _has_modes(model: nn.Module) -> bool:
    return any(
        hasattr(module, "track_running_stats") or "Dropout" in type(module).__name__ for module in model.modules()
    )


class _Examination:
    def __init__(self, planned: PlannedProblem, problem: Problem) -> None:
        self._planned, self._problem = planned, problem
        self.probe = Probe()
        # Kernels may sum in any order on a GPU, and in a stack.
        self._rounding = min(_MAX_TOLERANCE, 10 * torch.finfo(problem.dtype).eps ** 0.5)
        self._exactly = 0.0 if problem.device.type == "cpu" else self._rounding

    def _trial(self, seed: int) -> Trial:
        planned, options = self._planned, {"lr": 1e-4}
        settings = (_STEPS, planned.dtype, _STEPS, "constant", 0, planned.context, {"clip": 1.0}, planned.score)
        return Trial(planned.name, planned.options, "accsgd", options, seed, "tune", *settings)

    def _solo(self, seed: int) -> tuple[str, _Trace]:
        """The initial weights, and the trace."""
        solo = Solo(self._problem, self._trial(seed), _CLASSES)
        if not any(module.training for module in solo.model.modules()) and _has_modes(solo.model):
            self._warn("`model` is all in eval mode, so it trains without dropout or batch statistics; call train()")
        weights = _digest([x for x in solo.model.state_dict().values() if not nn.parameter.is_lazy(x)])
        with warnings.catch_warnings(record=True) as caught:  # Its trials will show the other warnings.
            warnings.simplefilter("always")
            (trace,) = _traces(solo)
        if shapes := next((each.message for each in caught if _BROADCAST in str(each.message)), None):
            self._warn(f"a loss broadcasts its target, so the scores are likely wrong. torch says: {shapes}")
        if all(p.grad is None for p in solo.params):
            self._warn("`loss` doesn't depend on the parameters of the model that it is given, so nothing trains")
        return weights, trace

    def _warn(self, warning: str, unstackable: str | None = None) -> None:
        if warning not in self.probe.warnings:
            self.probe.warnings.append(warning)
        self.probe.unstackable = self.probe.unstackable or unstackable

    def _reseeds(self) -> bool:
        seed_everything(1)
        self._problem.model()
        return torch.initial_seed() != 1

    def _check_trials(self, batches_repeat: bool) -> list[_Trace]:
        (weights, first), (other_weights, other), (weights_again, again) = (self._solo(seed) for seed in (0, 1, 0))
        if weights != weights_again:
            cause = "`model` gives other weights for the same seed, so contestants don't start alike"
            self._warn(f"{cause}; use the global generators, which are seeded for it", "its models don't repeat")
        elif batches_repeat and (method := _difference(first, again, self._exactly)):
            cause = f"`{method}` gives other values when a trial is repeated, so verdicts can't be trusted"
            self._warn(f"{cause}. Keep no state in the problem, and use the global generators", "it doesn't repeat")
        elif weights == other_weights and not _difference(first, other, self._exactly):
            self._warn("every seed gives the same trial, so intervals and verdicts rest on one run")
        elif weights == other_weights and self._reseeds():
            self._warn("`model` sets torch's seed itself, so every seed starts from the same weights")
        return [first, other]

    def _stack_fault(self, alone: list[_Trace]) -> str | None:
        try:
            stacked = _traces(Stack(self._problem, [self._trial(0), self._trial(1)], _CLASSES, _CLASSES))
        except Exception as error:
            return _first_line(error)
        method = next(filter(None, (_difference(*both, self._rounding) for both in zip(stacked, alone))), None)
        return method and f"`{method}` gives other values in a stack than alone"

    def run(self, would_stack: bool) -> None:
        if self._planned.built_in:  # Only the name of its score is in doubt.
            Solo(self._problem, self._trial(0), _CLASSES).evaluate(0, test=False)
            return
        if hasattr(self._problem, "maximise"):
            self._warn("its `maximise` is not read; the name is `maximize`")
        if warning := _batch_warning(self._problem):
            self._warn(warning, "its batches don't repeat" if warning == _UNREPEATABLE_BATCHES else None)
        for leak in _leaks(self._problem) if isinstance(self._problem, DatasetProblem) else []:
            self._warn(leak)
        alone = self._check_trials(batches_repeat=not self.probe.unstackable)
        if would_stack and not self.probe.unstackable:
            self.probe.unstackable = self._stack_fault(alone)


def _first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def probe(planned: PlannedProblem, folder: Path, imports: list[str], only_if_quick: bool) -> tuple[Probe, Inputs]:
    """Raises SuiteError if the problem has no metric with its score's name."""
    load_imports(imports, folder, folder)
    device = planned.context["device"] if torch.cuda.is_available() else "cpu"
    watch = Watch([problem_part(planned.name, planned.options), *import_parts(imports)], folder, folder)
    with watch.observing():
        is_remote = planned.memory == math.inf
        if (only_if_quick or is_remote) and any(p.is_meta for p in model_to_inspect(planned, folder)[1].parameters()):
            skipped = Probe(complete=False)
            return skipped if only_if_quick else skipped.cut_short("its model may be too large for this machine"), {}
        examination = _Examination(planned, load_problem(planned, folder, device))
        try:
            examination.run(would_stack=stack_budget(planned, folder).limit > 0)
        except UnknownScore as error:
            raise planned.place.error(str(error)) from None
        except (Exception, SystemExit) as error:  # Its trials will show the traceback.
            examination.probe.cut_short(f"{type(error).__name__}: {_first_line(error)}")
        if examination.probe.unstackable:  # The try may have used up its data.
            forget_problems()
    return examination.probe, watch.inputs() | loop_inputs(__name__)
