"""A look at what users' code computes, which sees a change by any route, and state that a trial leaves behind.

Data that is fetched only as it is needed is sampled, so a change elsewhere in it needs the problem's `fingerprint()`.
A look calls `evaluate` and `test` on throwaway models, so weights should be saved with `trial --save`, and not there.
"""

import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import Subset

import psgd
from psgd_bench.common.memory import memory_limit
from psgd_bench.results.storage.records import Trial, digest
from psgd_bench.runners.optimizers.conventions import constructor_parameters
from psgd_bench.runners.provenance import names
from psgd_bench.runners.provenance.machine import describe_machine
from psgd_bench.runners.provenance.names import UNKNOWN, UNSTEADY, Kind, Look
from psgd_bench.runners.training import snapshots
from psgd_bench.runners.training.building import DATA, Classes, forget_problems, make_problem, seed_batch
from psgd_bench.runners.training.jobs import Job
from psgd_bench.runners.training.parts import load_classes, optimizer_part, problem_part, problem_reference
from psgd_bench.runners.training.schedules import is_users, load_schedule, lr_factor
from psgd_bench.runners.training.solo import Solo
from psgd_bench.runners.training.trainee import Trainee
from psgd_bench.suites import plugins
from psgd_bench.suites.datasets import DatasetProblem, has_training_stream, splits_of
from psgd_bench.suites.plugins.importing import user_modules
from psgd_bench.suites.problem import Problem
from psgd_bench.suites.streams import Cursor, TrainingStream

_BATCHES, _HELD_OUT_BATCHES, _OPTIMIZER_STEPS, _SCHEDULE_POINTS = 8, 2, 3, 10_000
# A stream has to be read up to a batch, so a look keeps to so many at its start.
_STREAMED_BATCHES = 100
# Anything with more entries is data, and no counter or running mean.
_LARGEST_STATE = 1000


class _Descent(psgd.AccSGD):
    """Stands in for any optimizer in a look at a problem. torch's own take seconds to import its compiler."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            p -= p.grad.to_dense() * (0.01 / (1 + p.grad.to_dense().norm()))


@dataclass
class _Known:
    """What this process has found out about one look."""

    stamp: str
    is_repeated: bool = False
    # Whether the code keeps state outside its model and optimizer, so that it must be loaded anew for each use.
    is_stateful: bool = False


_known: dict[tuple[str, str], _Known] = {}


def _spread(end: int, count: int) -> list[int]:
    return sorted({index * (end - 1) // (count - 1) for index in range(count)})


def _weights(trainee: Trainee) -> dict[str, str]:
    return snapshots.contents(trainee.params)


def stamp_of(trainee: Trainee, numbers: list[float], start: Any = None) -> str:
    """Of the steps that it has just taken. On a GPU, gradients need not repeat to the last bit."""
    device = trainee.problem.device.type
    exact = [start, [numbers, _weights(trainee)] if device == "cpu" else None]
    return Look(digest(exact), describe_machine(device), numbers, sum(p.nbytes for p in trainee.params)).stamp()


@contextmanager
def _sampled(problem: Problem) -> Iterator[list[int]]:
    """Within this, held-out splits have a few batches from across their length. It gives the true lengths."""
    splits = splits_of(problem) if isinstance(problem, DatasetProblem) else {}
    whole = {name: split for name, split in splits.items() if not isinstance(split, TrainingStream | None)}
    for name in whole.keys() - {"train"}:
        rows = _spread(len(whole[name]), _HELD_OUT_BATCHES * problem.batch_size)  # type: ignore[attr-defined]
        splits[name] = whole[name] if len(rows) == len(whole[name]) else Subset(whole[name], rows)
    try:
        yield [len(split) for split in whole.values()]
    finally:
        splits.update(whole)


def _metrics(solo: Solo, test: bool) -> list[float]:
    try:
        with _sampled(solo.problem) as lengths:
            return [*lengths, *(value for (value,) in solo.evaluate(1, test)[1].values())]
    except Exception:  # It may count on whole splits.
        return [value for (value,) in solo.evaluate(1, test)[1].values()]


def _untuned(cls: Any, options: dict[str, Any]) -> dict[str, Any]:
    """With rates at their defaults where they have any, so that the settings of a search share one look."""
    defaults = {name: each.default for name, each in constructor_parameters(cls).items()}
    rates = {name: x for name, x in defaults.items() if isinstance(x, float | tuple) and x}
    rates = {"lr": 1e-3, "weight_decay": 1e-3, "momentum": 0.5} | rates
    is_rate = {name for name, x in options.items() if x and isinstance(x[0] if isinstance(x, list) else x, float)}
    return options | {name: rates[name] for name in is_rate & rates.keys()}


@dataclass
class Behaviour:
    """The looks that a job's trials need. Those of a stack differ only in their rates, and so share them."""

    job: Job
    # By an input's name, the function that gives its stamp.
    _looks: dict[str, Callable[[], str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        trial, classes = self.job.trials[0], load_classes(self.job.trials[0], self.job.code)
        plain = replace(trial, seed=0, twin=0, phase="tune", steps=1, eval_every=1, schedule="constant", warmup=0)
        plain = replace(plain, select="last", diagnostics=False)
        if not problem_part(trial.problem, {}).built_in:
            bare = replace(plain, optimizer="accsgd", options={"lr": 1.0}, recipe={})
            count = trial.steps * trial.recipe.get("accumulate", 1)
            self._add(trial.problem, self._training, replace(bare, steps=count))
            self._add(trial.problem, self._evaluation, replace(bare, phase="final") if trial.phase == "final" else bare)
        parts = [optimizer_part(name, {}) for name in trial.optimizers]
        if "imports" in trial.context or any(not part.built_in and part.top != "torch" for part in parts):
            groups = [
                {key: value for key, value in group.items() if key != "lr_scale"}
                | {"options": _untuned(classes[group.get("optimizer", trial.optimizer)], group["options"])}
                for group in trial.groups
            ]
            options = _untuned(classes[trial.optimizer], trial.options)
            self._add(trial.optimizer, self._optimizer, replace(plain, options=options, recipe={"groups": groups}))
        if is_users(trial.schedule):
            timetable = Trial("", {}, "", {}, 0, "", trial.steps, "", 1, trial.schedule, trial.warmup, {})
            self._add(trial.schedule, self._schedule, timetable)

    def _add(self, subject: str, look: Callable[[Trial], str], trial: Trial) -> None:
        self._looks[f"{Kind.LOOK}:{subject}@{look.__name__[1:]} {trial.identity}"] = partial(look, trial)

    def _problem(self) -> Problem:
        trial = self.job.trials[0]
        reference, device = problem_reference(trial.problem), trial.context["device"]
        return make_problem(reference, trial.problem_options, trial.dtype, device, self.job.code)

    def _solo(self, trial: Trial, classes: Classes | None = None) -> Solo:
        return Solo(self._problem(), trial, classes or {trial.optimizer: _Descent})

    def _training(self, trial: Trial) -> str:
        """The first weights, the data that is held, batches from across the trial, and its first and last step."""
        solo, generator, batches = self._solo(trial), Cursor().manual_seed(0), []
        end = min(trial.steps, _STREAMED_BATCHES) if has_training_stream(solo.problem) else trial.steps
        for index in _spread(end, _BATCHES):
            seed_batch(0, index)
            batches.append(snapshots.contents(solo.problem.batch(index, generator)))
        # A batch may carry its files' paths, and a project may move.
        drawn = json.dumps(batches).replace(os.path.realpath(self.job.folder), "")
        start = [_weights(solo), vars(solo.problem)[DATA], drawn]
        return stamp_of(solo, [loss for index in _spread(end, 2) for loss in solo.step(index)], start)

    def _evaluation(self, trial: Trial) -> str:
        """After a step, as a model that starts at zero gives the same for any data."""
        solo = self._solo(trial)
        return stamp_of(solo, solo.step(0) + _metrics(solo, test=trial.phase == "final"))

    def _optimizer(self, trial: Trial) -> str:
        solo = self._solo(trial, load_classes(trial, self.job.code))
        return stamp_of(solo, [loss for index in range(_OPTIMIZER_STEPS) for loss in solo.step(index)])

    def _schedule(self, trial: Trial) -> str:
        schedule = load_schedule(trial.schedule, self.job.code)
        return digest([f"{lr_factor(trial, schedule, step):.12g}" for step in _spread(trial.steps, _SCHEDULE_POINTS)])

    def _take(self, name: str, anew: bool = False) -> str:
        if anew:
            self.load_anew()
        try:
            with warnings.catch_warnings(action="ignore"):  # The trials will show them, and any error.
                return self._looks[name]()
        except (Exception, SystemExit):
            return UNKNOWN

    def _key(self, name: str) -> tuple[str, str]:
        return name, f"{self.job.code} {self.job.yardstick_threads} {self.job.trials[0].context}"

    @staticmethod
    def load_anew() -> None:
        plugins.forget()
        forget_problems()

    def loose_state(self, problem: Problem | None = None) -> dict[str, str]:
        """The small values in the problem, and in the globals, classes and closures of users' modules."""
        if not self._looks:
            return {}
        owners: dict[str, Any] = {}
        with suppress(Exception):  # The trial will say why it can't be loaded.
            owners["the problem"] = vars(self._problem() if problem is None else problem)
        for path, module in user_modules().items():
            file = os.path.relpath(path, self.job.code)
            classes = [x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module.__name__]
            owners |= {file: vars(module)} | {f"{file}:{cls.__name__}": vars(cls) for cls in classes}
        return {
            f"{name}{path} of {owner}": text
            for owner, attributes in owners.items()
            for name, value in list(attributes.items())
            for path, text in snapshots.contents(None if name.startswith("__") else value, _LARGEST_STATE).items()
        }

    def moved_since(self, before: dict[str, str], problem: Problem | None = None) -> str | None:
        """A cache or a log that has only been filled is no state."""
        now = self.loose_state(problem)
        return next((name for name, text in before.items() if text not in ("None", now.get(name, text))), None)

    @property
    def is_stateful(self) -> bool:
        return any(_known[self._key(name)].is_stateful for name in self._looks)

    def before_training(self) -> dict[str, str]:
        """The stamps, as they are from a clean start. Each is taken twice, once in a process."""
        for name in self._looks:
            known = _known.get(self._key(name))
            if known and known.is_repeated:
                continue
            first, state = self._take(name), self.loose_state()
            repeats = names.agree(first, self._take(name)) or first == UNKNOWN
            known = _known[self._key(name)] = _Known(first, True, not repeats or bool(self.moved_since(state)))
            if known.is_stateful:
                known.stamp = self._take(name, anew=True)
                if not (repeats or names.agree(known.stamp, self._take(name, anew=True))):
                    known.stamp, known.is_stateful = UNKNOWN, False
        return {name: _known[self._key(name)].stamp for name in self._looks}

    def after_training(self, state: dict[str, str]) -> dict[str, str]:
        """The stamps to store. `state` is from before the trial, which may have shown the code to be stateful."""
        found, has_moved = {}, bool(self.moved_since(state))
        for name in self._looks:
            known = _known[self._key(name)]
            known.is_stateful |= has_moved
            found[name] = known.stamp
            if known.stamp == UNKNOWN or names.agree(known.stamp, self._take(name, anew=known.is_stateful)):
                continue
            if not known.is_stateful and names.agree(known.stamp, self._take(name, anew=True)):
                known.is_stateful = True
            else:
                found[name], known.is_repeated = UNSTEADY, False
        return found

    def present(self, stored: dict[str, list[str]]) -> dict[str, str]:
        """The stamps to compare stored ones with. One look is enough where it gives one of those."""
        if any(2 * look.size > memory_limit() for name in self._looks for look in map(Look.of, stored[name]) if look):
            return dict.fromkeys(self._looks, UNKNOWN)
        for name in self._looks:
            if self._key(name) not in _known:
                _known[self._key(name)] = _Known(self._take(name))
        found = {name: _known[self._key(name)].stamp for name in self._looks}
        is_stored = all(any(names.agree(found[name], stamp) for stamp in stored[name]) for name in found)
        return found if is_stored else self.before_training()
