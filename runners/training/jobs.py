"""What is sent to a worker, and the news that comes back. This imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from psgd_bench.common.files import remove_unfinished
from psgd_bench.results.storage.records import Inputs, Outcome, Point, Result, ScriptFacts, Trial, digest

# How far a script is checked: its first steps; also one whole run; or also its seeds, and whether it repeats.
Depth = Literal["look", "length", "all"]


@dataclass
class ScriptJob:
    """What a job needs if its problem is a script."""

    # From the check, or from an earlier one if this job is the check.
    facts: ScriptFacts | None
    # The trial's own folder. Without it, nothing is kept.
    place: Path | None = None
    # The longest that the script may go without a sign of progress, in seconds.
    patience: float | None = None
    # When the check ended, as time.time_ns(). A file that is newer may be another trial's.
    checked_at: int = 0
    # If given, the job checks the script, to that depth, and its one result is `Examined`.
    check: Depth | None = None
    # The GPUs that the pool has reserved.
    gpus: list[str] | None = None


@dataclass
class Examined(Result):
    facts: ScriptFacts | None = None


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
    # If given, the step is also timed against the problem's plain gradient, on this many threads.
    yardstick_threads: int | None = None
    # The stamps of the user's code and data as the run was planned. A worker that finds others refuses the job.
    expected: dict[str, str] = field(default_factory=dict)
    # If given, nothing is trained. These are the inputs of stored runs of the trials, and the results have only their
    # present behaviour.
    stored: list[Inputs] | None = None
    script: ScriptJob | None = None
    # Whether its seconds may be compared with another trial's.
    is_timed: bool = False
    # For a stack, how much it takes of the memory that one may have.
    stack_share: float = 0.0

    @property
    def ranks(self) -> int:
        """How many devices it takes."""
        return self.trials[0].problem_options.get("ranks", 1) if self.script else 1

    @property
    def problem(self) -> str:
        """A digest of it and its options."""
        return digest([self.trials[0].problem, self.trials[0].problem_options])

    @property
    def key(self) -> str:
        keys = [trial.key for trial in self.trials]
        return digest(keys if self.stored is None else {"behaviour": keys})

    @property
    def checkpoint(self) -> Path | None:
        return self.checkpoints / f"{self.key}.pt" if self.checkpoints else None

    def ended(self, partial: Result) -> list[Result | None]:
        """The results of a job that broke off. A solo trial keeps what it had; a stack's trials run again alone."""
        return [partial] if len(self.trials) == 1 else [None] * len(self.trials)

    def discard_checkpoint(self) -> None:
        if (path := self.checkpoint) and path.parent.is_dir():
            path.unlink(missing_ok=True)
            remove_unfinished(path)


class TrialFailed(Exception):
    """The problem or the optimizer raised. The message is the traceback."""


@dataclass
class Started:
    """Loading is done, and the timeout counts from here. It comes again if the job starts over."""


@dataclass
class Began:
    """A script is at its first step. The stamp is of its weights and gradients, before any optimizer acts."""

    stamp: str


@dataclass
class Resumed:
    step: int


@dataclass
class DroppedCheckpoint:
    cause: str


@dataclass
class Unstacked:
    """A stack broke off, and its trials will run alone."""

    cause: str


@dataclass
class Checkpointed:
    pass


@dataclass
class Stepped:
    steps: int


@dataclass
class Evaluated:
    """A solo trial's latest point, and its outcome so far."""

    outcome: Outcome
    point: Point


@dataclass
class Finished:
    """A result for each trial, or None for one that must be run again alone."""

    results: list[Result | None]


@dataclass
class Aborted:
    """The whole run must stop with this error."""

    error: BaseException


Event = (
    Started | Began | Resumed | DroppedCheckpoint | Unstacked | Checkpointed | Stepped | Evaluated | Finished | Aborted
)
Emit = Callable[[Event], None]
