"""Runs parts, each in its own process and within its own time, whatever becomes of the others."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.gpu.records import VARIABLE, Record, read

ROOT = Path(__file__).parents[2]
PASSED, FAILED, TIMED_OUT, STOPPED, NOT_RUN = "passed", "failed", "timed out", "stopped", "not run"
RUNNING = "started"


@dataclass
class Part:
    """A command with its limit in seconds, and what has become of it."""

    name: str
    command: list[str]
    limit: float
    status: str = NOT_RUN
    seconds: float = 0.0
    output: str = ""
    records: list[Record] = field(default_factory=list)


class _Process:
    def __init__(self, part: Part, environment: dict[str, str], deadline: float) -> None:
        self.part, self._start = part, time.monotonic()
        self._end = min(self._start + part.limit, deadline)
        self._folder = tempfile.TemporaryDirectory()
        self._log, self._records = Path(self._folder.name, "log"), Path(self._folder.name, "records")
        self._records.touch()
        self._is_late = False
        with self._log.open("w") as log:
            self._popen = subprocess.Popen(
                part.command,
                cwd=ROOT,
                env=environment | {VARIABLE: str(self._records)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        part.status = RUNNING

    def _signal(self, number: int) -> None:
        """To all that it has started, too: a worker that lived on would disturb the next timing."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._popen.pid, number)

    def is_over(self, grace: float) -> bool:
        """A late process is interrupted first, which makes it say where it was."""
        if self._popen.poll() is not None:
            return True
        if time.monotonic() > self._end and not self._is_late:
            self._is_late = True
            self._signal(signal.SIGINT)
        return time.monotonic() > self._end + grace

    def finish(self, is_stopped: bool = False) -> None:
        self._signal(signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver may never end.
            self._popen.wait(5)
        part, code = self.part, self._popen.returncode
        part.status = STOPPED if is_stopped else TIMED_OUT if self._is_late else PASSED if code == 0 else FAILED
        part.seconds, part.records = time.monotonic() - self._start, read(self._records)
        part.output = self._log.read_text("utf-8", errors="replace")
        if part.status == FAILED:
            part.output += f"\nExit code {code}" if code > 0 else f"\nEnded by a signal: {signal.strsignal(-code)}"
        self._folder.cleanup()


def run(
    parts: Sequence[Part],
    environment: dict[str, str],
    deadline: float,
    changed: Callable[[Part], None],
    at_once: int = 1,
    grace: float = 3.0,
) -> None:
    """`deadline` is by `time.monotonic`. Parts that it leaves no time for stay `NOT_RUN`."""
    waiting, running = list(parts), list[_Process]()
    try:
        while running or (waiting and time.monotonic() < deadline):
            if waiting and len(running) < at_once and time.monotonic() < deadline:
                part = waiting.pop(0)
                try:
                    running.append(_Process(part, environment, deadline))
                except OSError as error:
                    part.status, part.output = FAILED, str(error)
                changed(part)
            for process in [process for process in running if process.is_over(grace)]:
                running.remove(process)
                process.finish()
                changed(process.part)
            time.sleep(0.02)
    finally:
        for process in running:
            process.finish(is_stopped=True)
            changed(process.part)
