"""A pool of workers on this machine."""

import os
import queue
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from psgd_bench.results.storage.records import Result
from psgd_bench.runners.training.jobs import Aborted, Event, Finished, Job
from psgd_bench.runners.workers.worker import Worker

# Each worker holds its own torch and data, so a large machine's memory would run out before its cores.
_MAX_DEFAULT_WORKERS = 8
# Each event, with the key of its job.
Events = queue.Queue[tuple[str, Event]]


class Pool(Protocol):
    """Every job ends in a `Finished` or an `Aborted` event."""

    events: Events
    # How many jobs it can run at once.
    size: float

    def submit(self, job: Job) -> None: ...

    def run_now(self, job: Job) -> list[Result | None]:
        """Wait for it, and report no events. The pool must have room."""

    def close(self) -> None: ...


def visible_gpus(count: int) -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = os.environ.get("OMP_NUM_THREADS", "1")
    return max(1, min(_MAX_DEFAULT_WORKERS, cores // max(1, int(threads) if threads.isdigit() else 1)))


class LocalPool:
    """A thread for each worker. `first` has made the plan, and `spares` are for the CPU. Others start when needed."""

    def __init__(self, first: Worker, size: int | None, gpus: int, spares: Sequence[Worker] = ()) -> None:
        self.events: Events = queue.Queue()
        devices = visible_gpus(gpus)
        size = size or len(devices) or default_workers()
        # The first worker sees every GPU, and uses the first.
        others = (Worker(devices[i % len(devices)] if devices else None) for i in range(1 + len(spares), size))
        self._workers = [first, *spares, *others]
        self.size: float = size
        # A process ends with the thread that started it, so each worker keeps to one.
        self._threads = {worker: ThreadPoolExecutor(1) for worker in self._workers}
        self._busy: set[Worker] = set()
        self._queued: deque[Job] = deque()
        self._lock = threading.Lock()

    def idle(self) -> list[Worker]:
        """They stay so until the next `submit`. Those that are likeliest to have started come first."""
        with self._lock:
            return [worker for worker in self._workers if worker not in self._busy]

    def _run(self, worker: Worker, job: Job) -> None:
        key = job.key

        def emit(event: Event) -> None:
            self.events.put((key, event))

        end: Event
        try:
            end = Finished(worker.run(job, emit))
        except Exception as error:
            end = Aborted(error)
        with self._lock:  # Whoever hears of the end may count on the worker.
            if self._queued:
                self._threads[worker].submit(self._run, worker, self._queued.popleft())
            else:
                self._busy.remove(worker)
        emit(end)

    def submit(self, job: Job) -> None:
        with self._lock:
            if (worker := next((each for each in self._workers if each not in self._busy), None)) is None:
                self._queued.append(job)
                return
            self._busy.add(worker)
        self._threads[worker].submit(self._run, worker, job)

    def run_now(self, job: Job) -> list[Result | None]:
        return self.idle()[0].run(job, lambda _: None)

    def close(self) -> None:
        with self._lock:
            self._queued.clear()
        for worker, thread in self._threads.items():
            worker.close()
            thread.shutdown(wait=False)
