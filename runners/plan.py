"""A suite with every name and option resolved. It is plain data, so the main process needs no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from psgd_bench.results.records import Trial
from psgd_bench.runners.search import Axis, Setting
from psgd_bench.suites.errors import Place
from psgd_bench.suites.schema import MAX_SEEDS

# Final seeds count from 0, so the two never meet.
FIRST_TUNING_SEED = MAX_SEEDS


@dataclass
class Task:
    """A problem with its options."""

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
    place: Place


@dataclass
class Pair:
    """A contestant on a problem. `options` are all the fixed ones; `written` are those that the suite gives."""

    task: Task
    label: str
    name: str
    options: dict[str, Any]
    written: dict[str, Any]
    # The options that only repeat a default of the constructor.
    defaulted: list[str]
    axes: dict[str, Axis]
    schedule: str
    warmup: int
    context: dict[str, str]
    # The options that may differ within a stack, or None if this optimizer can't be stacked.
    per_trial: frozenset[str] | None
    place: Place
    places: dict[str, Place] = field(default_factory=dict)

    def trial(self, setting: Setting, seed: int, phase: str) -> Trial:
        task = self.task
        return Trial(
            problem=task.name,
            problem_options=task.options,
            optimizer=self.name,
            options=self.options | setting,
            seed=seed,
            phase=phase,
            steps=task.steps,
            dtype=task.dtype,
            eval_every=task.eval_every if phase == "final" else task.tuning_eval_every,
            schedule=self.schedule,
            warmup=self.warmup,
            context=task.context | self.context,
        )


@dataclass
class Plan:
    folder: Path
    imports: list[str]
    tasks: list[Task]
    pairs: list[Pair]
    environment: dict[str, Any]
    gpus: int
    # The user's modules that the trials import.
    user_files: list[Path]
