"""A suite with every name and option resolved. It is plain data, so the main process needs no torch."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from psgd_bench.results.storage.records import Trial
from psgd_bench.runners.planning.axes import Axis, Setting
from psgd_bench.suites.errors import Place
from psgd_bench.suites.format.schema import MAX_SEEDS, Tuning

# Final seeds count from 0, so the two never meet.
FIRST_TUNING_SEED = MAX_SEEDS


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
    seeds: int
    tuning: Tuning
    # The metric that the suite chooses, if it does; and the score's direction, or None to go by its name.
    score: str | None
    maximize: bool | None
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
    warmup: int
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

    def __str__(self) -> str:
        return f"{self.label} on {self.problem.label}"

    def trial(self, setting: Setting, seed: int, phase: str, with_curve: bool = True) -> Trial:
        """Tuning needs only the final score, so unless the suite says otherwise it isn't evaluated on the way."""
        problem = self.problem
        evaluations = problem.evaluations if with_curve and phase == "final" else 1
        return Trial(
            problem=problem.name,
            problem_options=problem.options,
            optimizer=self.name,
            options=self.options | setting,
            seed=seed,
            phase=phase,
            steps=self.steps,
            dtype=problem.dtype,
            eval_every=problem.eval_every or math.ceil(self.steps / evaluations),
            schedule=self.schedule,
            warmup=self.warmup,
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


class StackBudget(NamedTuple):
    """The bytes that a stack may take, or 0 if stacking wouldn't pay; one trial's activation bytes and parameters."""

    limit: int = 0
    activations: int = 0
    parameters: int = 0
