"""A pool of workers on this machine."""

import os
import queue
import threading
from typing import Protocol

from psgd_bench.runners.jobs import Event, Job
from psgd_bench.runners.worker import Worker

_MAX_DEFAULT_WORKERS = 8


class Pool(Protocol):
    """Every job ends in a "done" event, or in an "error" event with an exception that stops the run."""

    events: "queue.Queue[Event]"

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
        self.events: queue.Queue[Event] = queue.Queue()
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        devices = visible_gpus(gpus)
        size = size or len(devices) or default_workers()
        # The first worker sees every GPU, and uses the first.
        self._workers = [first, *(Worker(devices[i % len(devices)] if devices else None) for i in range(1, size))]
        self._serving = 0

    def _serve(self, worker: Worker) -> None:
        while job := self._jobs.get():
            try:
                self.events.put(Event("done", job.key, worker.run(job, self.events.put)))
            except Exception as error:
                self.events.put(Event("error", job.key, error))

    def submit(self, job: Job) -> None:
        self._jobs.put(job)
        if self._serving < len(self._workers):
            threading.Thread(target=self._serve, args=(self._workers[self._serving],), daemon=True).start()
            self._serving += 1

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
            self._jobs.put(None)
