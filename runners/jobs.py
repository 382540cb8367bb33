"""What is sent to a worker, and what comes back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from psgd_bench.results.files import unfinished
from psgd_bench.results.records import Result, Trial, digest
from psgd_bench.runners.optimizers import OPTIMIZERS
from psgd_bench.suites.registry import PROBLEMS


def problem_reference(name: str) -> str:
    return PROBLEMS.get(name, name)


def optimizer_reference(name: str) -> str:
    return OPTIMIZERS[name].reference if name in OPTIMIZERS else name


@dataclass
class Job:
    """One trial, or several to be run as a stack."""

    trials: list[Trial]
    # The suite's folder, from which data is found, and the one with the user's code. A cluster moves the latter.
    folder: Path
    code: Path
    # Modules to import first, for the geometries that they register.
    imports: list[str] = field(default_factory=list)
    timeout: float | None = None
    checkpoints: Path | None = None
    checkpoint_every: float = 60.0
    # Also time the step against the problem's plain gradient.
    yardstick: bool = False

    @property
    def key(self) -> str:
        return digest([trial.key for trial in self.trials])

    @property
    def checkpoint(self) -> Path | None:
        return self.checkpoints / f"{self.key}.pt" if self.checkpoints else None

    def discard_checkpoint(self) -> None:
        if path := self.checkpoint:
            path.unlink(missing_ok=True)
            unfinished(path).unlink(missing_ok=True)  # Left by a kill in the middle of saving.


@dataclass
class Event:
    """News of a job: "started"; "resumed" or "step", with the steps done; "point", with a solo trial's
    (outcome, point); or "done", with each trial's Result, or None for one that must be run again alone."""

    kind: str
    job: str
    payload: Any = None


Results = list[Result | None]
