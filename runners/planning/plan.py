"""A suite with every name and option resolved. It is plain data, so the main process needs no torch."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from psgd_bench.common.names import OWN, SCRIPT
from psgd_bench.results.storage.records import (
    OF_GROUP,
    AskedPowerLaw,
    Design,
    Ladder,
    ScriptFacts,
    Trial,
    digest,
    group_setting,
)
from psgd_bench.runners.optimizers.axes import Axis, Setting
from psgd_bench.runners.optimizers.registry import record_of
from psgd_bench.runners.optimizers.scaling import Rule, Size
from psgd_bench.runners.training.jobs import Depth, Job, ScriptJob
from psgd_bench.suites.errors import Place
from psgd_bench.suites.format.schema import Tuning, warmup_steps
from psgd_bench.suites.format.script import Script


def with_setting(options: dict[str, Any], setting: Setting) -> dict[str, Any]:
    """The options with those values, where a name such as `betas.0` replaces one element."""
    options = options | {name: value for name, value in setting.items() if "." not in name}
    for name in (name for name in setting if "." in name):
        option, _, index = name.rpartition(".")
        options[option] = [setting[name] if i == int(index) else x for i, x in enumerate(options[option])]
    return options


def with_elements(options: dict[str, Any]) -> Setting:
    """The options, and each element of their lists under a name such as `betas.0`."""
    lists = {name: value for name, value in options.items() if isinstance(value, list)}
    return options | {f"{name}.{index}": x for name, value in lists.items() for index, x in enumerate(value)}


def _with_own_setting(group: dict[str, Any], options: dict[str, Any], setting: Setting) -> dict[str, Any]:
    """The group with those of the values that are named for it. `options` are the contestant's."""
    named = ((name, name.partition(OF_GROUP)[0]) for name in setting)
    own = {option: setting[name] for name, option in named if name == group_setting(option, group["params"])}
    scale = {"lr_scale": own.pop("lr_scale")} if "lr_scale" in own else {}
    inherited = {name: options[name] for name in options.keys() & {each.rpartition(".")[0] for each in own}}
    return group | scale | {"options": with_setting(inherited | group["options"], own)}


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
    # Whether its budget is the default one, which is only for contestants whose learning rate isn't fixed.
    has_implied_budget: bool = False
    # Whether the suite gives its seeds.
    has_seeds: bool = True
    # Whether a trial's score is that of its best evaluation, and whether final trials record diagnostics.
    selects_best: bool = False
    diagnostics: bool = False
    # For a script that has been checked: what that has found, and how long a trial may go without a step.
    facts: ScriptFacts | None = None
    patience: float | None = None
    # On a ladder: its width and batch size.
    size: Size = field(default_factory=Size)

    @property
    def is_script(self) -> bool:
        return self.name == SCRIPT

    @property
    def script_key(self) -> str:
        """What its facts are stored under."""
        return digest([self.name, self.options, self.score, self.context])

    def check_job(self, folder: Path, known: ScriptFacts | None, depth: Depth) -> Job:
        trial = Trial(SCRIPT, self.options, OWN, {}, 0, "tune", 1, "", 1, "", 0, self.context, score=self.score)
        return Job([trial], folder, folder, timeout=self.timeout, script=ScriptJob(known, check=depth))

    def nearest_length(self, steps: int) -> int:
        """That it can train for. A script's argument for its length may count in larger units."""
        if not self.is_script:
            return steps
        return max(1, round(self.steps * Script(**self.options).nearest_multiple(steps / self.steps)))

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
    # Settings that did well on other problems, for a budgeted search to begin with. They may lack some values.
    starts: list[Setting] = field(default_factory=list)
    # The tuned settings that the suite names, and those of them that are in its groups.
    written_tuned: list[str] = field(default_factory=list)
    tuned_in_groups: list[str] = field(default_factory=list)
    # Whether a budget tunes all its main settings.
    has_budget: bool = False
    # The numbers that its constructor takes, and a budget leaves as they are.
    untuned: list[str] = field(default_factory=list)
    # As far as is known: only a user's optimizer with a budget is tried for it.
    multiplies_in_bfloat16: bool = False
    # The cost that its steps must come to, for as long as they haven't been measured.
    unmeasured: dict[str, float] = field(default_factory=dict)
    # The options that the preset has chosen for this length.
    for_length: list[str] = field(default_factory=list)
    # The labels of the problem and the contestant whose winner it starts from; and on a ladder, the rule for that.
    source: tuple[str, str] | None = None
    rule: Rule | None = None

    def __str__(self) -> str:
        return f"{self.label} on {self.problem.label}"

    @property
    def is_ablation(self) -> bool:
        return self.label in self.problem.design.ablations

    @property
    def size(self) -> Size:
        own = self.problem.size
        return Size(own.width, own.batch * self.recipe.get("accumulate", 1), self.steps)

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

    def _recipe_with(self, options: dict[str, Any], of_groups: Setting) -> dict[str, Any]:
        """A role's factor of 1 is left out, so that the optimizer is built as without it."""
        recipe, grouped = dict(self.recipe), {name: x for name, x in of_groups.items() if name in self.tuned_in_groups}
        if grouped:
            recipe["groups"] = [_with_own_setting(group, options, grouped) for group in recipe["groups"]]
        scales = {name.partition(OF_GROUP)[2]: x for name, x in of_groups.items() if name not in grouped and x != 1}
        return recipe | ({"lr_scales": dict(sorted(scales.items()))} if scales else {})

    def trial(self, setting: Setting, seed: int, phase: str, with_curve: bool = True) -> Trial:
        """Tuning needs only the score, so it is evaluated on the way only for the best one, or if the suite says so."""
        problem, setting = self.problem, dict(setting)
        warmup = self.written_warmup if self.has_own_warmup else setting.pop("warmup", self.written_warmup)
        is_reported, selects_best = with_curve and phase == "final", problem.selects_best and phase != "pilot"
        evaluations = problem.evaluations if is_reported or selects_best else 1
        of_groups = {name: value for name, value in (self.options | setting).items() if OF_GROUP in name}
        fixed, tuned = ({name: own[name] for name in own if name not in of_groups} for own in (self.options, setting))
        options = with_setting(fixed, tuned)
        return Trial(
            problem=problem.name,
            problem_options=problem.options,
            optimizer=self.name,
            options=options,
            seed=seed,
            phase=phase,
            steps=self.steps,
            dtype=problem.dtype,
            eval_every=problem.eval_every or math.ceil(self.steps / evaluations),
            schedule=self.schedule,
            warmup=warmup_steps(warmup, self.steps),
            context=problem.context | self.context,
            recipe=self._recipe_with(options, of_groups),
            score=problem.score,
            select=("highest" if problem.maximize else "lowest") if selects_best else "last",
            diagnostics=problem.diagnostics and is_reported,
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
    ladders: list[Ladder] = field(default_factory=list)
    # Whether the planning process sees a GPU, though the trials are for the CPU.
    has_idle_gpu: bool = False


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
