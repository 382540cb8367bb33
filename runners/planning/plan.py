"""A suite with every name and option resolved. It is plain data, so the main process needs no torch."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from psgd_bench.results.storage.records import AskedPowerLaw, Design, Trial
from psgd_bench.runners.optimizers.axes import Axis, Setting
from psgd_bench.runners.optimizers.registry import record_of
from psgd_bench.suites.errors import Place
from psgd_bench.suites.format.schema import Tuning, warmup_steps


def with_setting(options: dict[str, Any], setting: Setting) -> dict[str, Any]:
    """The options with those values, where a name such as `betas.0` replaces one element."""
    options = options | {name: value for name, value in setting.items() if "." not in name}
    for name in (name for name in setting if "." in name):
        option, _, index = name.rpartition(".")
        options[option] = [setting[name] if i == int(index) else x for i, x in enumerate(options[option])]
    return options


@dataclass
class PlannedProblem:
    """A problem with its options. `written` are those that the suite gives."""

    label: str
    name: str
    options: dict[str, Any]
    written: dict[str, Any]
    steps: int
    dtype: str
    # As the suite gives it; or else final trials have `evaluations` of them.
    eval_every: int | None
    evaluations: int
    design: Design
    tuning: Tuning
    # The metric that the suite chooses, if it does.
    score: str | None
    # Until `has_direction`, the probe has yet to settle `maximize`.
    maximize: bool
    has_direction: bool
    # Whether the suite gives the dtype.
    has_dtype: bool
    built_in: bool
    # The bytes that training may take where it runs.
    memory: float
    target: float | None
    timeout: float | None
    note: str | None
    context: dict[str, str]
    # The stamps of the user's code and data that loading it took.
    expected: dict[str, str]
    place: Place
    # The roles that differ from the default ones. They are known only if an entry needs them.
    roles: dict[str, str] = field(default_factory=dict)

    @property
    def seeds(self) -> int:
        """The most final seeds that a contestant may get."""
        return self.design.looks[-1]


@dataclass
class PlannedEntry:
    """A contestant on a problem. `options` are all the fixed ones; `written` are those that the suite gives."""

    problem: PlannedProblem
    label: str
    name: str
    options: dict[str, Any]
    written: dict[str, Any]
    # The options that only repeat a default of the constructor, and all its defaults.
    defaulted: list[str]
    defaults: dict[str, Any]
    axes: dict[str, Axis]
    steps: int
    schedule: str
    # In steps or percent.
    written_warmup: int | str
    # Whether a setting called `warmup` is its constructor's option.
    has_own_warmup: bool
    # As a trial has it, and as the suite gives it, without presets and defaults.
    recipe: dict[str, Any]
    written_recipe: dict[str, Any]
    criterion: str | None
    context: dict[str, str]
    expected: dict[str, str]
    # The options that may differ within a stack, or None if this optimizer can't be stacked.
    per_trial: frozenset[str] | None
    place: Place
    places: dict[str, Place] = field(default_factory=dict)
    # Why its recipe can't be stacked, though its optimizer could.
    unstackable: str | None = None
    # Where it doesn't run as the suite seems to say.
    remarks: list[str] = field(default_factory=list)
    # For each group of its recipe, the parameters that it has on this problem.
    members: list[list[str]] = field(default_factory=list)
    # Where its parameters are shared out, the names that each optimizer or role has.
    routing: dict[str, list[str]] = field(default_factory=dict)
    # The preset's values of the tuned settings, where it has any.
    start: Setting = field(default_factory=dict)
    # The cost that its steps must come to, for as long as they haven't been measured.
    unmeasured: dict[str, float] = field(default_factory=dict)
    # The options that the preset has chosen for this length.
    for_length: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.label} on {self.problem.label}"

    @property
    def warmup(self) -> int:
        return warmup_steps(self.written_warmup, self.steps)

    def warmup_remark(self) -> str | None:
        is_tuned = "warmup" in self.axes and not self.has_own_warmup
        if self.warmup < self.steps + (self.schedule == "constant") or is_tuned or self.unmeasured:
            return None
        return f"the warm-up of {self.warmup:,} steps takes all of the {self.steps:,}, so the schedule never begins"

    def lasting(self, steps: int) -> "PlannedEntry":
        """The same contestant, with a whole schedule and a preset for that length."""
        preset = record_of(self.name).preset_for_length(steps, warmup_steps(self.written_warmup, steps))
        preset = {name: value for name, value in preset.items() if name not in self.written | self.axes}
        options = self.options | {name: self.defaults[name] for name in self.for_length} | preset
        defaulted = [name for name in self.defaulted + self.for_length if name not in preset]
        return replace(self, steps=steps, options=options, defaulted=defaulted, for_length=list(preset), unmeasured={})

    def trial(self, setting: Setting, seed: int, phase: str, with_curve: bool = True) -> Trial:
        """Tuning needs only the final score, so unless the suite says otherwise it isn't evaluated on the way."""
        problem, setting = self.problem, dict(setting)
        warmup = self.written_warmup if self.has_own_warmup else setting.pop("warmup", self.written_warmup)
        evaluations = problem.evaluations if with_curve and phase == "final" else 1
        return Trial(
            problem=problem.name,
            problem_options=problem.options,
            optimizer=self.name,
            options=with_setting(self.options, setting),
            seed=seed,
            phase=phase,
            steps=self.steps,
            dtype=problem.dtype,
            eval_every=problem.eval_every or math.ceil(self.steps / evaluations),
            schedule=self.schedule,
            warmup=warmup_steps(warmup, self.steps),
            context=problem.context | self.context,
            recipe=self.recipe,
            score=problem.score,
        )


@dataclass
class Plan:
    folder: Path
    imports: list[str]
    problems: list[PlannedProblem]
    entries: list[PlannedEntry]
    versions: dict[str, str]
    # Of the planning process. A cluster's workers have their own.
    hardware: dict[str, str | int]
    gpus: int
    power_law: AskedPowerLaw | None = None


class StackBudget(NamedTuple):
    """The bytes that a stack may take, or 0 if stacking wouldn't pay; one trial's activation bytes and parameters."""

    limit: int = 0
    activations: int = 0
    parameters: int = 0


@dataclass
class Question:
    """What a budgeted search asks of its sampler: `count` more points, given those that it has tried."""

    # For each axis, its number of choices, or 0 for a range; and whether they are in order.
    axes: list[tuple[int, bool]]
    # Points of the unit cube, each with a value to minimise.
    told: list[tuple[list[float], float]]
    count: int
    seed: int
