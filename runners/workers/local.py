"""A pool of workers on this machine."""

import os
import queue
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

from psgd_bench.results.storage.records import Result
from psgd_bench.runners.training.jobs import Aborted, Event, Finished, Job
from psgd_bench.runners.workers.worker import NO_GPU, Worker

# Each worker holds its own torch and data, so a large machine's memory would run out before its cores.
_MAX_DEFAULT_WORKERS = 8
# Each event, with the key of its job.
Events = queue.Queue[tuple[str, Event]]


class Pool(Protocol):
    """Every job ends in a `Finished` or an `Aborted` event."""

    events: Events
    # How many ranks it can run at once. Most jobs have one.
    size: float

    def submit(self, job: Job) -> None: ...

    def run_now(self, job: Job) -> list[Result | None]:
        """Wait for it, and report no events. The pool must have room."""

    def close(self) -> None: ...


def visible_gpus(count: int) -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def default_workers() -> int:
    cores = len(usable_cores())
    threads = os.environ.get("OMP_NUM_THREADS", "1")
    return max(1, min(_MAX_DEFAULT_WORKERS, cores // max(1, int(threads) if threads.isdigit() else 1)))


class LocalPool:
    """A thread for each worker. `first` has made the plan, and `spares` are for the CPU. Others start when needed."""

    def __init__(self, first: Worker, size: int | None, gpus: int, spares: Sequence[Worker] = ()) -> None:
        self.events: Events = queue.Queue()
        self._gpus = devices = visible_gpus(gpus)
        size = size or len(devices) or default_workers()
        # The first worker sees every GPU, and uses the first.
        others = (Worker(devices[i % len(devices)] if devices else NO_GPU) for i in range(1 + len(spares), size))
        self._workers = [first, *spares, *others]
        self.size: float = size
        # A process ends with the thread that started it, so each worker keeps to one.
        self._threads = {worker: ThreadPoolExecutor(1) for worker in self._workers}
        # Each worker that has a job, with those whose devices the job has: itself, and one for each further rank.
        self._busy: dict[Worker, list[Worker]] = {}
        self._jobs: dict[Worker, Job] = {}
        self._queued: deque[Job] = deque()
        self._lock = threading.Lock()

    def idle(self) -> list[Worker]:
        """They stay so until the next `submit`. Those that are likeliest to have started come first."""
        with self._lock:
            return [worker for worker in self._workers if worker not in self._busy]

    def _room_for(self, job: Job) -> list[Worker]:
        """A free worker for each of its ranks, on GPUs that differ; or all, if there are fewer; or none for now."""
        free = [worker for worker in self._workers if not any(worker in held for held in self._busy.values())]
        if self._gpus:
            free = [worker for worker in free if self._may_join(job, self._gpu_of(worker))]
            free = list({self._gpu_of(worker): worker for worker in reversed(free)}.values())
            free.sort(key=self._workers.index)
        return free[: job.ranks] if len(free) >= job.ranks or not self._busy else []

    def _may_join(self, job: Job, gpu: str) -> bool:
        """A trial whose seconds count has its GPU to itself, and stacks share the memory that is set aside for one."""
        there = [self._jobs[worker] for worker in self._busy if gpu in self._gpus_for(worker)]
        together = [job, *there]
        return not there or not (any(x.is_timed for x in together) or sum(x.stack_share for x in together) > 1)

    def _gpus_for(self, worker: Worker) -> list[str]:
        """Those of its job, which takes more than its workers' if there are too few of them."""
        held, ranks = self._busy[worker], self._jobs[worker].ranks
        return list(map(self._gpu_of, held)) if len(held) == ranks else self._gpus[:ranks]

    def _gpu_of(self, worker: Worker) -> str:
        return worker.gpu or self._gpus[0]

    def _start_queued(self) -> None:
        """In order, so that a job with many ranks isn't passed for ever."""
        while self._queued and (held := self._room_for(self._queued[0])):
            job, worker = self._queued.popleft(), held[0]
            self._busy[worker], self._jobs[worker] = held, job
            if job.script and self._gpus:
                job = replace(job, script=replace(job.script, gpus=self._gpus_for(worker)))
            self._threads[worker].submit(self._run, worker, job)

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
            del self._busy[worker], self._jobs[worker]
            self._start_queued()
        emit(end)

    def submit(self, job: Job) -> None:
        with self._lock:
            self._queued.append(job)
            self._start_queued()

    def run_now(self, job: Job) -> list[Result | None]:
        return self.idle()[0].run(job, lambda _: None)

    def close(self) -> None:
        with self._lock:
            self._queued.clear()
        for worker, thread in self._threads.items():
            worker.close()
            thread.shutdown(wait=False)
