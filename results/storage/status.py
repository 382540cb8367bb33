"""The small file in which a run says how far it is. Reading that can't hold the run up, as reading its store could."""

import json
import os
import socket
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil
from pydantic import TypeAdapter, ValidationError

from psgd_bench.results.storage.folder import STATUS
from psgd_bench.results.storage.records import finite_or_none

# A run writes about once a second. This leaves room for a slow shared disk, and for clocks that differ.
_SILENT_SECONDS = 60.0


@dataclass
class Running:
    """One trial, or a stack of `trials`."""

    problem: str
    optimizer: str
    trials: int
    step: int
    steps: int


@dataclass
class Failure:
    """A contestant's first trial on a problem that failed or timed out, with the last line of its error."""

    problem: str
    optimizer: str
    seed: int
    error: str


@dataclass
class Leader:
    """`score` is over its `trials`: the best of them if `phase` is "tune", and their median if it is "final"."""

    problem: str
    optimizer: str
    rank: int
    score: float
    metric: str
    phase: str
    trials: int


@dataclass
class Owner:
    """A process. Its id means something only in the same `place`, and only with the same time of birth."""

    host: str
    place: str
    pid: int
    born: float

    @classmethod
    def this_process(cls) -> "Owner":
        namespace = Path("/proc/self/ns/pid")  # Containers may share a host's name, but not its process ids.
        place = os.readlink(namespace) if namespace.exists() else ""
        return cls(socket.gethostname(), place, os.getpid(), psutil.Process().create_time())

    def is_surely_gone(self) -> bool:
        here = Owner.this_process()
        if (here.host, here.place) != (self.host, self.place):
            return False
        try:
            process = psutil.Process(self.pid)
            # A time of birth moves when the clock is set.
            return process.status() == psutil.STATUS_ZOMBIE or process.create_time() > self.born + _SILENT_SECONDS
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)


@dataclass
class Status:
    """What `status --json` prints. Programs read it, so these fields and states are a format.

    state:
        running: The run is under way.
        finished: It has ended and written its report, even if trials failed.
        interrupted: It was stopped by Ctrl-C or SIGTERM.
        failed: The run itself broke off, and `error` says why.
        killed: Its process is gone and said nothing, as after `kill -9` or a lack of memory.
        unresponsive: It has written nothing for a minute. It is suspended, or was killed on another machine.
        unfinished: There is no status file, and the store has an incomplete run.
    phase: What the run is doing, in words, such as the title of a round.
    started, updated: Unix times.
    trials_done, diverged, failed: Counts over the run, stored trials included. A timeout counts as failed.
    phase_trials, phase_trials_done, phase_seconds_left: These are of the present round.
    seconds_left, seconds_left_high: A rough range for all the training that is left, without the report. It is null
        until there is a pace, and wide while the number of trials is open or only stacks have run.
    running: The trials and stacks under way.
    failures: Those of up to five contestants.
    leaders: Up to three for each problem, or for each criterion where the score is `precond_error`.
    process: The run's process. In a folder that was used before, the earlier run shows until the new one has written
        its first status, and `pid` tells them apart.

    Without a status file, the counts, failures and leaders come from the store, and the times and process are null.
    """

    suite: str
    state: str
    phase: str | None = None
    started: float | None = None
    updated: float | None = None
    trials_done: int = 0
    phase_trials_done: int = 0
    phase_trials: int = 0
    phase_seconds_left: float | None = None
    seconds_left: float | None = None
    seconds_left_high: float | None = None
    running: list[Running] = field(default_factory=list)
    diverged: int = 0
    failed: int = 0
    failures: list[Failure] = field(default_factory=list)
    leaders: list[Leader] = field(default_factory=list)
    error: str | None = None
    process: Owner | None = None

    def as_json(self) -> str:
        return json.dumps(finite_or_none(asdict(self)), indent=1)

    def end(self, state: str) -> None:
        self.state, self.phase_seconds_left, self.seconds_left, self.seconds_left_high = state, None, None, None


def write_status(folder: Path, status: Status) -> None:
    """Whole or not at all, but not flushed to the disk, which would slow the store's own writes."""
    partial = folder / f"{STATUS}.part"
    partial.write_text(status.as_json(), "ascii")
    partial.replace(folder / STATUS)


def _written(folder: Path) -> Status | None:
    try:
        return TypeAdapter(Status).validate_python(json.loads((folder / STATUS).read_bytes()))
    except (OSError, ValidationError, ValueError):
        return None


def read_status(folder: Path) -> Status | None:
    """None if there is none to be read. One that says "running" is checked against its process and the clock."""
    status = _written(folder)
    if status and status.state == "running" and status.process and status.process.is_surely_gone():
        status = _written(folder)  # It may have ended since.
        if status and status.state == "running" and status.process and status.process.is_surely_gone():
            status.end("killed")
    if status and status.state == "running" and time.time() - (status.updated or 0) > _SILENT_SECONDS:
        status.end("unresponsive")
    return status
