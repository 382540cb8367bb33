"""A suite with every name and option resolved. It is plain data, so the main process needs no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from psgd_bench.results.storage.records import Trial
from psgd_bench.runners.planning.axes import Axis, Setting
from psgd_bench.suites.errors import Place
from psgd_bench.suites.format.schema import MAX_SEEDS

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
    eval_every: int
    # Tuning needs only the final score, so unless the suite says otherwise its trials aren't evaluated on the way.
    tuning_eval_every: int
    target: float | None
    timeout: float | None
    note: str | None
    context: dict[str, str]
    # The stamps of the user's code and data that loading it took.
    expected: dict[str, str]
    place: Place


@dataclass
class PlannedEntry:
    """A contestant on a problem. `options` are all the fixed ones; `written` are those that the suite gives."""

    problem: PlannedProblem
    label: str
    name: str
    options: dict[str, Any]
    written: dict[str, Any]
    # The options that only repeat a default of the constructor.
    defaulted: list[str]
    axes: dict[str, Axis]
    schedule: str
    warmup: int
    criterion: str | None
    context: dict[str, str]
    expected: dict[str, str]
    # The options that may differ within a stack, or None if this optimizer can't be stacked.
    per_trial: frozenset[str] | None
    place: Place
    places: dict[str, Place] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.label} on {self.problem.label}"

    def trial(self, setting: Setting, seed: int, phase: str) -> Trial:
        problem = self.problem
        return Trial(
            problem=problem.name,
            problem_options=problem.options,
            optimizer=self.name,
            options=self.options | setting,
            seed=seed,
            phase=phase,
            steps=problem.steps,
            dtype=problem.dtype,
            eval_every=problem.eval_every if phase == "final" else problem.tuning_eval_every,
            schedule=self.schedule,
            warmup=self.warmup,
            context=problem.context | self.context,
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
