"""A pool of workers on a Dask cluster. Results come back through the scheduler, so no files are shared."""

import contextlib
import logging
import os
import pickle
import queue
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from psgd_bench.results.storage.errors import StoreError, WriteError
from psgd_bench.results.storage.records import Outcome, Result
from psgd_bench.runners.progress import say
from psgd_bench.runners.training.jobs import Aborted, Event, Finished, Job, Resumed
from psgd_bench.runners.workers import calls
from psgd_bench.runners.workers.local import Events
from psgd_bench.runners.workers.remote import Evicted, Shipment, code_version, run_remotely
from psgd_bench.suites.errors import SuiteError, needs_extra
from psgd_bench.suites.variables import for_workers

_COUNT_SECONDS = 2.0
_MOST_LOSSES = 5
_GAVE_UP = (
    f"it lost {_MOST_LOSSES} workers in a row without getting further. Give workers a longer life, or let them see the "
    "--out folder and set checkpoint_every well below their life"
)


def _shipment(folder: Path, user_files: list[Path]) -> Shipment:
    folder = folder.resolve()
    root = Path(os.path.commonpath([folder, *(path.parent for path in user_files)]))
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in user_files}
    run = f"psgd-bench-{uuid.uuid4().hex}"
    return Shipment(run, code_version(), files, folder.relative_to(root).as_posix(), for_workers())


@dataclass
class _Task:
    """A job on its way through workers. `starts` counts those since it last resumed from a later step than before."""

    job: Job
    events: Events
    future: Any = None
    starts: int = 0
    furthest: int = 0


class ClusterPool:
    size = float("inf")  # The scheduler has a queue of its own.

    def __init__(self, address: str, folder: Path, user_files: list[Path]) -> None:
        try:
            from distributed import Client
        except ModuleNotFoundError:
            raise SuiteError(needs_extra("--scheduler", "dask")) from None
        self.events: Events = queue.Queue()
        self._shipment = _shipment(folder, user_files)
        self._tasks: dict[str, _Task] = {}
        self._done: queue.SimpleQueue[tuple[_Task, Any] | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        logging.getLogger("distributed").setLevel(logging.ERROR)
        try:
            self._client = Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise SuiteError(f"can't reach a Dask scheduler at {address}: {error}") from None
        self._client.subscribe_topic(self._shipment.run, self._on_event)
        threading.Thread(target=self._count_workers, daemon=True).start()
        threading.Thread(target=self._collect, daemon=True).start()

    def _count_workers(self) -> None:
        """A batch queue may bring more at any time, so an empty cluster is no error."""
        before: bool | None = None
        while True:
            try:
                has_any = bool(self._client.nthreads())
            except Exception:  # The tasks report a lost scheduler.
                return
            if has_any and before is False:
                say("the cluster has workers now")
            elif not has_any and before is not False:
                say(
                    f"the cluster has no workers {'left' if before else 'yet'}; waiting for some. "
                    "If you stop this run, the same command continues it"
                )
            before = has_any
            if self._closed.wait(_COUNT_SECONDS):
                return

    def _on_event(self, logged: tuple[float, Any]) -> None:
        key, event = pickle.loads(logged[1])
        if (task := self._tasks.get(key)) is None:
            return
        if event is None:
            task.starts += 1
            if task.starts > _MOST_LOSSES:
                self._end(task, Finished(task.job.ended(Result(task.job.trials[0], Outcome("failed", error=_GAVE_UP)))))
            return
        if isinstance(event, Resumed) and event.step > task.furthest:
            task.starts, task.furthest = 1, event.step
        task.events.put((key, event))

    def submit(self, job: Job) -> None:
        self._tasks[job.key] = _Task(job, self.events)
        self._send(self._tasks[job.key])

    def run_now(self, job: Job) -> list[Result | None]:
        task = self._tasks[job.key] = _Task(job, queue.Queue())
        self._send(task)
        while True:
            match task.events.get()[1]:
                case Finished(results):
                    return results
                case Aborted(error):
                    raise error

    def _send(self, task: _Task) -> None:
        # In a closure, Dask doesn't look into the job for graph keys to replace.
        job, shipment = task.job, self._shipment
        key = f"trial-{job.key}-{uuid.uuid4().hex[:8]}"
        task.future = self._client.submit(lambda: run_remotely(job, shipment), key=key)
        task.future.add_done_callback(lambda future: self._done.put((task, future)))

    def _collect(self) -> None:
        """Fetching from a client that is closing may never return, and Python's exit waits for Dask's own thread."""
        while (done := self._done.get()) and not self._closed.is_set():
            self._on_done(*done)

    def _on_done(self, task: _Task, future: Any) -> None:
        from distributed import KilledWorker

        try:
            try:
                self._end(task, Finished(future.result()))
            except (KilledWorker, Evicted):
                if self._tasks.get(task.job.key) is task:
                    self._send(task)
        except (SuiteError, StoreError, WriteError, calls.HarnessCrash) as error:
            self._end(task, Aborted(error))
        except BaseException as error:  # Cancellation is not an Exception.
            self._end(task, Aborted(WriteError(f"lost the cluster: {error!r}. The same command continues")))

    def _end(self, task: _Task, event: Event) -> None:
        """Only the first end counts. Releasing a future stops its trial."""
        if self._tasks.pop(task.job.key, None):
            task.future.release()
            task.events.put((task.job.key, event))

    def close(self) -> None:
        self._closed.set()
        self._done.put(None)
        with contextlib.suppress(OSError, TimeoutError):
            self._client.close(timeout=5)
