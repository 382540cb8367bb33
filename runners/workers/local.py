"""A pool of workers on this machine."""

import os
import queue
import threading
from typing import Protocol

from psgd_bench.runners.training.jobs import Aborted, Event, Finished, Job
from psgd_bench.runners.workers.worker import Worker

# Each worker holds its own torch and data, so a large machine's memory would run out before its cores.
_MAX_DEFAULT_WORKERS = 8
# Each event, with the key of its job.
Events = queue.Queue[tuple[str, Event]]


class Pool(Protocol):
    """Every job ends in a `Finished` or an `Aborted` event."""

    events: Events

    def submit(self, job: Job) -> None: ...

    def close(self) -> None: ...


def visible_gpus(count: int) -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = os.environ.get("OMP_NUM_THREADS", "1")
    return max(1, min(_MAX_DEFAULT_WORKERS, cores // max(1, int(threads) if threads.isdigit() else 1)))


class LocalPool:
    """A thread for each worker. `first` has made the plan, so it is warm; the others start when needed."""

    def __init__(self, first: Worker, size: int | None, gpus: int) -> None:
        self.events: Events = queue.Queue()
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        devices = visible_gpus(gpus)
        size = size or len(devices) or default_workers()
        # The first worker sees every GPU, and uses the first.
        self.workers = [first, *(Worker(devices[i % len(devices)] if devices else None) for i in range(1, size))]
        self._serving = 0

    def _serve(self, worker: Worker) -> None:
        while job := self._jobs.get():
            self._run(worker, job)

    def _run(self, worker: Worker, job: Job) -> None:
        key = job.key

        def emit(event: Event) -> None:
            self.events.put((key, event))

        try:
            emit(Finished(worker.run(job, emit)))
        except Exception as error:
            emit(Aborted(error))

    def submit(self, job: Job) -> None:
        self._jobs.put(job)
        if self._serving < len(self.workers):
            threading.Thread(target=self._serve, args=(self.workers[self._serving],), daemon=True).start()
            self._serving += 1

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
            self._jobs.put(None)
