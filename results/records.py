"""The records that are stored. Their fields are a file format: add new ones with defaults, and remove none."""

import hashlib
import json
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

AXES = ("step", "gradients", "hvps", "seconds")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def finite_or_none(value: Any) -> Any:
    """For strict JSON: the same value, with None for every number in it that isn't finite."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: finite_or_none(item) for key, item in value.items()}
    return [finite_or_none(item) for item in value] if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Trial:
    """Everything that decides the outcome of one training run.

    `context` is the part that the suite doesn't spell out: device, versions, and hashes of data and source.
    """

    problem: str
    problem_options: dict[str, Any]
    optimizer: str
    options: dict[str, Any]
    seed: int
    phase: str
    steps: int
    dtype: str
    eval_every: int
    schedule: str
    warmup: int
    context: dict[str, str]

    @cached_property
    def identity(self) -> str:
        """A hash of the settings alone, which finds earlier runs of them in another context."""
        return digest({name: getattr(self, name) for name in self.__dataclass_fields__ if name != "context"})

    @cached_property
    def key(self) -> str:
        return digest([self.identity, self.context])

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


@dataclass
class Outcome:
    """How a trial ended. `metric` names the score; `seconds` is None for a trial that ran in a stack."""

    status: str
    score: float | None = None
    initial_score: float | None = None
    metric: str | None = None
    steps: int = 0
    gradients: int = 0
    hvps: int = 0
    seconds: float | None = None
    state_bytes: int | None = None
    skipped_steps: int = 0
    relative_time: float | None = None
    error: str | None = None

    @property
    def finished(self) -> bool:
        return self.status in ("ok", "diverged")

    @property
    def rank_score(self) -> float:
        """The score, or infinity for a trial that has none, so that it ranks last."""
        return self.score if self.status == "ok" and self.score is not None else math.inf


# One evaluation: the AXES, and the metrics by name.
Point = dict[str, Any]


@dataclass
class Result:
    trial: Trial
    outcome: Outcome
    curve: list[Point] = field(default_factory=list)


def searched_rate(tuned: Collection[str]) -> str | None:
    """Which tuned option is the learning rate: `lr`, or where that is fixed, the preconditioner's."""
    return next((name for name in ("lr", "lr_preconditioner") if name in tuned), None)


@dataclass
class Pairing:
    """One contestant on one problem, in the suite as last run. Trials are named by their keys."""

    problem: str
    optimizer: str
    tune: list[str] = field(default_factory=list)
    final: list[str] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    tuned: list[str] = field(default_factory=list)
    edge: str | None = None
    skipped: str | None = None


@dataclass
class Manifest:
    """The suite as last run in a folder."""

    name: str
    text: str
    environment: dict[str, Any]
    margin: float
    targets: dict[str, float | None]
    pairings: list[Pairing]
    notes: dict[str, str] = field(default_factory=dict)
    wandb: dict[str, Any] = field(default_factory=dict)
    complete: bool = False
