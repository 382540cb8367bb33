"""Turning a suite into a plan. This imports torch and the user's code, so it runs in a worker."""

import inspect
import itertools
import math
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from psgd_bench.runners.building import make_problem
from psgd_bench.runners.context import environment, optimizer_context, problem_context
from psgd_bench.runners.jobs import optimizer_reference, problem_reference
from psgd_bench.runners.optimizers import DEFAULT_LR_RANGE, OPTIMIZERS
from psgd_bench.runners.plan import Pair, Plan, Task
from psgd_bench.runners.resolving import DEFAULT_POINTS, optimizer_options, read_axis, read_option, spelled, swept
from psgd_bench.runners.search import Axis
from psgd_bench.suites import plugins
from psgd_bench.suites.document import Node
from psgd_bench.suites.errors import Place, SuiteError, match, needs_extra, unknown
from psgd_bench.suites.options import REQUIRED, Option, as_json, constructor_options, read_model
from psgd_bench.suites.problem import Problem
from psgd_bench.suites.registry import PROBLEMS
from psgd_bench.suites.schema import MAX_TRIALS, Entry, OptimizerSettings, ProblemSettings, Suite

MAX_PROBLEMS = 1000


@contextmanager
def blaming(place: Place, places: dict[str, Place] | None = None) -> Iterator[None]:
    """Report any error as bad input, at the option that its message names first, or else at `place`."""
    try:
        yield
    except SuiteError:
        raise
    except (Exception, SystemExit) as error:
        cause = str(error)
        frames = [f for f in traceback.extract_tb(error.__traceback__) if plugins.is_users(Path(f.filename))]
        if frames or not isinstance(error, ValueError | LookupError | FileNotFoundError):
            cause = f"{type(error).__name__}: {cause}" + "".join(f" (at {f.filename}:{f.lineno})" for f in frames[-1:])
        words = str(error).lower().replace("learning rate", "lr").replace(":", " ").replace(".", " ").split()
        by_word = {name.lower(): at for name, at in (places or {}).items()}
        raise next((by_word[word] for word in words if word in by_word), place).error(cause) from None


def _name(entry: Entry, kind: str, registry: Any) -> str:
    name = entry.name if ":" in entry.name else match(entry.name, registry)
    if name is None:
        raise entry.place.error(f"{unknown(kind, entry.name, registry)}; or your own, as file.py:Class")
    return name


def _defaults(options: dict[str, Option], given: Any, entry: Entry) -> dict[str, Any]:
    if missing := [name for name, option in options.items() if option.default is REQUIRED and name not in given]:
        raise entry.place.error(f"{entry.name} needs the option {missing[0]!r}")
    plain = {name: option for name, option in options.items() if option.has_plain_default}
    # A default of 0 must have the key of a written 0, which is read as 0.0.
    return {name: float(o.default) if o.kind is float else as_json(o.default) for name, o in plain.items()}


def _label(label: str | None, name: str, variation: dict[str, str]) -> str:
    stem = label or name.rpartition(":")[2]
    return f"{stem}[{', '.join(f'{key}={value}' for key, value in variation.items())}]" if variation else stem


def _tasks(suite: Suite, entry: Entry, device: str) -> Iterator[Task]:
    name, folder = _name(entry, "problem", PROBLEMS), suite.path.parent
    with blaming(entry.place):
        cls = plugins.load(problem_reference(name), folder)
        if not (inspect.isclass(cls) and issubclass(cls, Problem)):
            raise ValueError(f"{name} is not a subclass of psgd_bench.suites.Problem")
    known = constructor_options(cls)
    common = {key: Option(field.rebuild_annotation(), None) for key, field in ProblemSettings.model_fields.items()}
    fixed, sweep, _ = spelled(entry, known | common)
    for nodes, variation in swept(sweep, known | common, MAX_PROBLEMS):
        nodes = fixed | nodes
        settings = read_model(ProblemSettings, nodes)
        options = _defaults(known, nodes, entry) | {key: read_option(key, node, known) for key, node in nodes.items()}
        with blaming(entry.place, {key: node.place for key, node in nodes.items()}):
            problem = make_problem(problem_reference(name), options, settings.dtype, "cpu", folder)
            context = problem_context(name, options, problem, folder) | {"device": device}
        steps = settings.steps or suite.settings.steps
        yield Task(
            label=_label(settings.label, name, variation),
            name=name,
            options=options,
            written={key: options[key] for key in nodes},
            steps=steps,
            dtype=settings.dtype,
            eval_every=settings.eval_every or math.ceil(steps / problem.evaluations),
            tuning_eval_every=settings.eval_every or steps,
            target=settings.target,
            timeout=None if settings.timeout == math.inf else settings.timeout,
            note=settings.note,
            context=context,
            place=entry.place,
        )


class _Contestants:
    """One entry of `optimizers`."""

    def __init__(self, suite: Suite, entry: Entry, imports: list[str]) -> None:
        self.suite, self.entry, self.imports, self.folder = suite, entry, imports, suite.path.parent
        self.name = _name(entry, "optimizer", OPTIMIZERS)
        self.recipe = recipe = OPTIMIZERS.get(self.name)
        with blaming(entry.place):
            try:
                self.known = optimizer_options(plugins.load(optimizer_reference(self.name), self.folder))
            except ModuleNotFoundError:
                if recipe and recipe.extra:
                    raise ValueError(needs_extra(self.name, recipe.extra)) from None
                raise
        self.per_trial = plugins.load(recipe.stacked, self.folder)._per_trial if recipe and recipe.stacked else None
        own = {key: Option(field.rebuild_annotation(), None) for key, field in OptimizerSettings.model_fields.items()}
        self.fixed, sweep, self.tune = spelled(entry, self.known | own)
        self._check_tunable(self.tune)
        self.variations = []
        for nodes, variation in swept(sweep, self.known | own, MAX_TRIALS):
            nodes = self.fixed | nodes
            settings = read_model(OptimizerSettings, nodes)
            self.variations.append((_label(settings.label, self.name, variation), settings, nodes))
        self._contexts: dict[Any, dict[str, str]] = {}

    def _check_tunable(self, tune: dict[str, Node]) -> None:
        for key, node in tune.items():
            if key not in self.known:
                raise node.error("can be swept, but not tuned")

    def names(self, label: str) -> list[str]:
        """What an override may call a contestant, from the general to the particular."""
        return [self.name, label.partition("[")[0], label]

    def pairs(self, task: Task, overrides: list[Entry]) -> Iterator[Pair]:
        for label, settings, fixed in self.variations:
            tune = self.tune
            for name in dict.fromkeys(self.names(label)):
                for override in (override for override in overrides if match(override.name, [name])):
                    new_fixed, _, new_tune = spelled(override, self.known)
                    fixed = {key: node for key, node in fixed.items() if key not in new_tune} | new_fixed
                    tune = {key: node for key, node in tune.items() if key not in new_fixed} | new_tune
            yield self._pair(task, label, settings, fixed, tune)

    def _pair(
        self, task: Task, label: str, settings: OptimizerSettings, fixed: dict[str, Node], tune: dict[str, Node]
    ) -> Pair:
        recipe = self.recipe
        written = {key: read_option(key, node, self.known) for key, node in fixed.items()}
        axes = {key: read_axis(key, node, self.known) for key, node in tune.items()}
        if "lr" in self.known and "lr" not in written | axes:
            axes["lr"] = Axis.spanning(*(recipe.lr_range if recipe else DEFAULT_LR_RANGE), DEFAULT_POINTS, "log")
        chosen = (recipe.preset if recipe else {}) | written
        defaults = _defaults(self.known, chosen | axes, self.entry)
        options = {key: value for key, value in (defaults | chosen).items() if key not in axes}
        geometry = options.get("dQ")
        if geometry not in self._contexts:
            probe = options | ({"dQ": None} if "dQ" in axes else {})
            self._contexts[geometry] = optimizer_context(self.name, probe, self.imports, self.folder)
        return Pair(
            task=task,
            label=label,
            name=self.name,
            options=options,
            written=written,
            defaulted=[key for key in options if key not in chosen],
            axes=axes,
            schedule=settings.schedule or (recipe and recipe.schedule) or self.suite.settings.schedule,
            warmup=self.suite.settings.warmup,
            context=self._contexts[geometry],
            per_trial=self.per_trial,
            place=self.entry.place,
            places={key: node.place for key, node in (fixed | tune).items()},
        )


def _check_unique(labelled: list[tuple[str, Place]]) -> None:
    seen: dict[str, Place] = {}
    for label, place in labelled:
        if label in seen:
            raise place.error(f"duplicate label {label!r}, also on line {seen[label].line}; give one a `label`")
        seen[label] = place


def _device(wanted: str, remote: bool) -> str:
    if wanted == "cuda" and not remote and not torch.cuda.is_available():
        raise SuiteError("--device cuda: torch finds no CUDA device")
    return ("cuda" if torch.cuda.is_available() else "cpu") if wanted == "auto" else wanted


def make_plan(_emit: Any, suite: Suite, device: str, remote: bool) -> Plan:
    folder = suite.path.parent
    os.chdir(folder)
    device, imports = _device(device, remote), [node.text() for node in suite.imports]
    for node in suite.imports:
        with blaming(node.place):
            plugins.load_module(node.text(), folder)
    # Optimizers come first: their mistakes then show before any data is loaded.
    entrants: list[_Contestants] = []
    for entry in suite.optimizers:
        entrants.append(_Contestants(suite, entry, imports))
        if sum(len(entrant.variations) for entrant in entrants) * suite.settings.seeds > MAX_TRIALS:
            raise entry.place.error(f"the suite has more than the limit of {MAX_TRIALS:,} trials")
    _check_unique([(label, e.entry.place) for e in entrants for label, _, _ in e.variations])
    names = list(dict.fromkeys(name for e in entrants for label, _, _ in e.variations for name in e.names(label)))
    tasks, pairs, trials = [], [], 0
    for entry in suite.problems:
        for override in entry.overrides:
            if not match(override.name, names):
                raise override.place.error(unknown("optimizer of this suite", override.name, names))
        for task in _tasks(suite, entry, device):
            tasks.append(task)
            for pair in itertools.chain.from_iterable(e.pairs(task, entry.overrides) for e in entrants):
                pairs.append(pair)
                grid = suite.tuning.trials or math.prod(len(axis.values) for axis in pair.axes.values())
                trials += suite.settings.seeds + (grid * suite.tuning.seeds if pair.axes else 0)
                if trials > MAX_TRIALS or len(tasks) > MAX_PROBLEMS:
                    raise pair.place.error(
                        f"the suite has more than the limit of {MAX_TRIALS:,} trials or {MAX_PROBLEMS:,} problems"
                    )
    _check_unique([(task.label, task.place) for task in tasks])
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    return Plan(folder, imports, tasks, pairs, environment(device), gpus, plugins.users_files())
