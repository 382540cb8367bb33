"""Turning a suite into a plan. This imports torch and the user's code, so it runs in a worker."""

import inspect
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import psgd
from psgd import _harness
from psgd_bench.common.names import match, unknown
from psgd_bench.runners.optimizers.registry import OPTIMIZERS, record_of
from psgd_bench.runners.planning.axes import Axis
from psgd_bench.runners.planning.blame import blaming
from psgd_bench.runners.planning.options import (
    DEFAULT_POINTS,
    optimizer_options,
    read_axis,
    read_option,
    spelled,
    swept,
)
from psgd_bench.runners.planning.plan import Plan, PlannedEntry, PlannedProblem
from psgd_bench.runners.provenance import machine, names
from psgd_bench.runners.provenance.names import Kind
from psgd_bench.runners.provenance.watch import Part, Watch
from psgd_bench.runners.training.building import make_problem, problem_context
from psgd_bench.runners.training.parts import import_parts, optimizer_part, problem_part, problem_reference
from psgd_bench.suites import plugins
from psgd_bench.suites.errors import Place, SuiteError, needs_extra
from psgd_bench.suites.format.document import Node
from psgd_bench.suites.format.options import REQUIRED, Option, as_json, constructor_options, read_model
from psgd_bench.suites.format.schema import MAX_TRIALS, Item, OptimizerSettings, ProblemSettings, Suite
from psgd_bench.suites.problem import Problem
from psgd_bench.suites.registry import PROBLEMS

MAX_PROBLEMS = 1000


def _name(item: Item, kind: str, registry: Any) -> str:
    name = item.name if ":" in item.name else match(item.name, registry)
    if name is None:
        raise item.place.error(f"{unknown(kind, item.name, registry)}; or your own, as file.py:Class")
    return name


def _defaults(options: dict[str, Option], given: Any, item: Item) -> dict[str, Any]:
    if missing := [name for name, option in options.items() if option.default is REQUIRED and name not in given]:
        raise item.place.error(f"{item.name} needs the option {missing[0]!r}")
    plain = {name: option for name, option in options.items() if option.has_plain_default}
    # A default of 0 must have the key of a written 0, which is read as 0.0.
    return {name: float(o.default) if o.kind is float else as_json(o.default) for name, o in plain.items()}


def _label(label: str | None, name: str, variation: dict[str, str]) -> str:
    stem = label or name.rpartition(":")[2]
    return f"{stem}[{', '.join(f'{key}={value}' for key, value in variation.items())}]" if variation else stem


def _watch(part: Part, folder: Path) -> Watch:
    return Watch([part], folder, folder)


def _expected(part: Part, folder: Path) -> dict[str, str]:
    """The user's code and data as they are now, which every worker must find too."""
    stamps = {} if part.built_in else names.flattened(_watch(part, folder).inputs(own_files=False))
    return {name: stamp for name, stamp in stamps.items() if names.split(name)[0] in (Kind.CODE, Kind.FILE, Kind.TREE)}


@dataclass
class _Imports:
    """The suite's `imports`. One that registers a geometry counts only where that may be used; others, everywhere."""

    sources: list[str]
    of_geometries: set[str]
    expected: dict[str, str]

    @classmethod
    def load(cls, suite: Suite) -> "_Imports":
        found, folder = cls([node.text() for node in suite.imports], set(), {}), suite.path.parent
        for node, part in zip(suite.imports, import_parts(found.sources)):
            before = psgd.geometries()
            with blaming(node.place), _watch(part, folder).observing():
                plugins.load_shared(part.source, folder)
            if psgd.geometries() != before:
                found.of_geometries.add(part.source)
            found.expected |= _expected(part, folder)
        return found

    def context(self, may_use_geometries: bool) -> dict[str, str]:
        used = [source for source in self.sources if may_use_geometries or source not in self.of_geometries]
        return {"imports": json.dumps(used)} if used else {}


def _problems(suite: Suite, item: Item, device: str) -> Iterator[PlannedProblem]:
    name, folder = _name(item, "problem", PROBLEMS), suite.path.parent
    with blaming(item.place), _watch(problem_part(name, {}), folder).observing():
        cls = plugins.load(problem_reference(name), folder)
        if not (inspect.isclass(cls) and issubclass(cls, Problem)):
            raise ValueError(f"{name} is not a subclass of psgd_bench.suites.Problem")
    known = constructor_options(cls)
    common = {key: Option(field.rebuild_annotation(), None) for key, field in ProblemSettings.model_fields.items()}
    fixed, sweep, _ = spelled(item, known | common)
    for nodes, variation in swept(sweep, known | common, MAX_PROBLEMS):
        nodes = fixed | nodes
        settings = read_model(ProblemSettings, nodes)
        options = _defaults(known, nodes, item) | {key: read_option(key, node, known) for key, node in nodes.items()}
        part, places = problem_part(name, options), {key: node.place for key, node in nodes.items()}
        with blaming(item.place, places), _watch(part, folder).observing():
            problem = make_problem(problem_reference(name), options, settings.dtype, "cpu", folder)
            context = problem_context(problem) | {"device": device}
        steps = settings.steps or suite.settings.steps
        yield PlannedProblem(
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
            expected=_expected(part, folder),
            place=item.place,
        )


class _Contestants:
    """One item of `optimizers`, and the contestants that its sweep makes."""

    def __init__(self, suite: Suite, item: Item, imports: _Imports) -> None:
        self.suite, self.item, self.imports = suite, item, imports
        self.name = _name(item, "optimizer", OPTIMIZERS)
        self.record = record = record_of(self.name)
        part, folder = optimizer_part(self.name, {}), suite.path.parent
        with blaming(item.place), _watch(part, folder).observing():
            try:
                cls = plugins.load(record.reference, folder)
            except ModuleNotFoundError:
                if record.extra:
                    raise ValueError(needs_extra(self.name, record.extra)) from None
                raise
            self.known = optimizer_options(cls)
            stacked_cls = plugins.load(record.stacked, folder) if record.stacked else None
        self.per_trial = _harness.per_trial_options(stacked_cls) if stacked_cls else None
        self.criterion = _harness.criterion(cls)
        self.expected = imports.expected | _expected(part, folder)
        own = {key: Option(field.rebuild_annotation(), None) for key, field in OptimizerSettings.model_fields.items()}
        self.fixed, sweep, self.tune = spelled(item, self.known | own)
        self._check_tunable(self.tune)
        self.variations = []
        for nodes, variation in swept(sweep, self.known | own, MAX_TRIALS):
            nodes = self.fixed | nodes
            settings = read_model(OptimizerSettings, nodes)
            self.variations.append((_label(settings.label, self.name, variation), settings, nodes))

    def _check_tunable(self, tune: dict[str, Node]) -> None:
        for key, node in tune.items():
            if key not in self.known:
                raise node.error("can be swept, but not tuned")

    def _may_use_geometries(self, options: dict[str, Any], axes: dict[str, Axis]) -> bool:
        """Whether it may use one that isn't built in. A user's optimizer may choose one itself."""
        chosen: list[Any] = axes["dQ"].values if "dQ" in axes else [options.get("dQ")]
        if chosen == [None]:
            return self.name not in OPTIMIZERS
        return not all(map(_harness.is_built_in_geometry, chosen))

    def names(self, label: str) -> list[str]:
        """What an override may call a contestant, from the general to the particular."""
        return [self.name, label.partition("[")[0], label]

    def entries(self, problem: PlannedProblem, overrides: list[Item]) -> Iterator[PlannedEntry]:
        for label, settings, fixed in self.variations:
            tune = self.tune
            for name in dict.fromkeys(self.names(label)):
                for override in (override for override in overrides if match(override.name, [name])):
                    new_fixed, _, new_tune = spelled(override, self.known)
                    fixed = {key: node for key, node in fixed.items() if key not in new_tune} | new_fixed
                    tune = {key: node for key, node in tune.items() if key not in new_fixed} | new_tune
            yield self._entry(problem, label, settings, fixed, tune)

    def _entry(
        self,
        problem: PlannedProblem,
        label: str,
        settings: OptimizerSettings,
        fixed: dict[str, Node],
        tune: dict[str, Node],
    ) -> PlannedEntry:
        record = self.record
        written = {key: read_option(key, node, self.known) for key, node in fixed.items()}
        axes = {key: read_axis(key, node, self.known) for key, node in tune.items()}
        if "lr" in self.known and "lr" not in written | axes:
            axes["lr"] = Axis.spanning(*record.lr_range, DEFAULT_POINTS, "log")
        chosen = record.preset | written
        defaults = _defaults(self.known, chosen | axes, self.item)
        options = {key: value for key, value in (defaults | chosen).items() if key not in axes}
        return PlannedEntry(
            problem=problem,
            label=label,
            name=self.name,
            options=options,
            written=written,
            defaulted=[key for key in options if key not in chosen],
            axes=axes,
            schedule=settings.schedule or record.schedule or self.suite.settings.schedule,
            warmup=self.suite.settings.warmup,
            criterion=self.criterion,
            context=self.imports.context(self._may_use_geometries(options, axes)),
            expected=self.expected,
            per_trial=self.per_trial,
            place=self.item.place,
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


def _contestants(suite: Suite, imports: _Imports) -> list[_Contestants]:
    found: list[_Contestants] = []
    for item in suite.optimizers:
        found.append(_Contestants(suite, item, imports))
        if sum(len(each.variations) for each in found) * suite.settings.seeds > MAX_TRIALS:
            raise item.place.error(f"the suite has more than the limit of {MAX_TRIALS:,} trials")
    _check_unique([(label, each.item.place) for each in found for label, _, _ in each.variations])
    return found


def _trial_count(suite: Suite, entry: PlannedEntry) -> int:
    grid = suite.tuning.trials or math.prod(len(axis.values) for axis in entry.axes.values())
    return suite.settings.seeds + (grid * suite.tuning.seeds if entry.axes else 0)


def make_plan(suite: Suite, device: str, remote: bool) -> Plan:
    folder = suite.path.parent
    os.chdir(folder)
    device, imports = _device(device, remote), _Imports.load(suite)
    # Optimizers come first: their mistakes then show before any data is loaded.
    contestants = _contestants(suite, imports)
    known = [name for each in contestants for label, _, _ in each.variations for name in each.names(label)]
    problems: list[PlannedProblem] = []
    entries: list[PlannedEntry] = []
    trials = 0
    for item in suite.problems:
        for override in item.overrides:
            if not match(override.name, known):
                raise override.place.error(unknown("optimizer of this suite", override.name, known))
        for problem in _problems(suite, item, device):
            problems.append(problem)
            for entry in (entry for each in contestants for entry in each.entries(problem, item.overrides)):
                entries.append(entry)
                trials += _trial_count(suite, entry)
                if trials > MAX_TRIALS or len(problems) > MAX_PROBLEMS:
                    raise entry.place.error(
                        f"the suite has more than the limit of {MAX_TRIALS:,} trials or {MAX_PROBLEMS:,} problems"
                    )
    _check_unique([(problem.label, problem.place) for problem in problems])
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    return Plan(folder, imports.sources, problems, entries, machine.versions(), machine.hardware(device), gpus)
