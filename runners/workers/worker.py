"""The handle on a worker process. Trials run in one, so that a crash or a hang costs only that trial."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from psgd_bench.results.storage.records import Outcome, Result
from psgd_bench.runners.training import jobs
from psgd_bench.runners.training.jobs import Emit, Event, Job, TrialFailed
from psgd_bench.runners.workers import calls
from psgd_bench.runners.workers.process import Child, ProcessLost, ProcessTerminated
from psgd_bench.suites.variables import for_workers

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

ENVIRONMENT = {
    # One thread a trial makes results independent of the number of workers.
    "OMP_NUM_THREADS": "1",
    # glibc would return a step's activations to the system, and the next step would fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    # Huge pages for the heap, where the system gives them only on request.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
# A worker's `gpu` if it is for the CPU. torch's optimizers and autograd would start CUDA on any GPU that they see.
NO_GPU = ""


class _Attempt:
    """What a job has reported so far, which is all that is left of it if it fails."""

    def __init__(self, job: Job, emit: Emit) -> None:
        self._job, self._emit = job, emit
        self._partial = Result(job.trials[0], Outcome("failed"))
        self._deadline: float | None = None
        self.is_at_old_checkpoint = False

    def hear(self, event: Event) -> None:
        if isinstance(event, jobs.Started):
            self._partial = Result(self._job.trials[0], Outcome("failed"))
            timeout = None if self._job.script else self._job.timeout  # The worker ends a script, and lives on.
            self._deadline = time.monotonic() + timeout if timeout else None
        elif isinstance(event, jobs.Evaluated):
            self._partial.outcome = event.outcome
            self._partial.curve.append(event.point)
        elif isinstance(event, jobs.Resumed | jobs.Checkpointed | jobs.DroppedCheckpoint):
            self.is_at_old_checkpoint = isinstance(event, jobs.Resumed)
        self._emit(event)

    def seconds_left(self) -> float | None:
        left = None if self._deadline is None else self._deadline - time.monotonic()
        if left is not None and left <= 0:
            raise TimeoutError
        return left

    def ended(self, status: str, error: str) -> list[Result | None]:
        if len(self._job.trials) > 1:
            self._emit(jobs.Unstacked(error.strip().splitlines()[-1]))
        outcome = replace(self._partial.outcome, status=status, score=None, error=error)
        return self._job.ended(replace(self._partial, outcome=outcome))


class Worker:
    """Starts its process when first called, and again after losing it. Without a `gpu`, it sees them all."""

    def __init__(self, gpu: str | None = None, inherited: Mapping[str, str] | None = None) -> None:
        self.gpu, self._inherited = gpu, os.environ if inherited is None else inherited
        self._child: Child | None = None
        self._lock = threading.Lock()
        self._closed = False

    def start(self) -> Child:
        with self._lock:
            if self._closed:
                raise ProcessLost("was closed")
            if self._child and not self._child.alive:
                self._child.stop()
                self._child = None
            if self._child is None:
                environment = {**ENVIRONMENT, **self._inherited, **for_workers(), "PYTHONHASHSEED": "0"}
                if self.gpu is not None:
                    environment["CUDA_VISIBLE_DEVICES"] = self.gpu
                self._child = Child(f"{__package__}.main", environment)
            return self._child

    def preload(self, modules: list[str]) -> None:
        """Start, and import them, without waiting for either."""
        self.start().send((calls.preload, (modules,), {}))

    def stop(self) -> None:
        with self._lock:
            child, self._child = self._child, None
        if child:
            child.stop()

    def close(self) -> None:
        self._closed = True
        self.stop()

    def _answer(self, request: Any, hear: Emit, seconds_left: Callable[[], float | None]) -> Any:
        child = self.start()
        child.send(request)
        while True:
            message = child.receive(seconds_left())
            if isinstance(message, calls.Returned):
                return message.value
            if isinstance(message, Exception):
                raise message
            hear(message)

    def call(
        self, function: Callable[Arguments, Value], *arguments: Arguments.args, **options: Arguments.kwargs
    ) -> Value:
        """Run one of `calls` in the worker. Raises ProcessLost if that dies."""
        return self._answer((function, arguments, options), lambda event: None, lambda: None)

    def call_within(
        self,
        seconds: float | None,
        function: Callable[Arguments, Value],
        *arguments: Arguments.args,
        **options: Arguments.kwargs,
    ) -> Value:
        """As `call`, but after that long it stops the worker and raises TimeoutError."""
        try:
            return self._answer((function, arguments, options), lambda event: None, lambda: seconds)
        except TimeoutError:
            self.stop()
            raise

    def _shed_other_problems_modes(self, job: Job) -> None:
        """A problem may switch on TF32 as it is imported. Only a new process undoes that, and lets it choose anew."""
        trains_on_gpu = job.trials[0].context["device"] == "cuda" and not job.script
        if trains_on_gpu and self._child and self.call(calls.has_other_gpu_modes, job.problem):
            self.stop()

    def run(self, job: Job, emit: Emit, on_loss: Callable[[ProcessLost], None] | None = None) -> list[Result | None]:
        """An error, a death or a timeout becomes the job's result. `on_loss` hears of a death first, and may raise."""
        attempt = _Attempt(job, emit)
        try:
            self._shed_other_problems_modes(job)
            return self._answer((calls.execute, (job,), {}), attempt.hear, attempt.seconds_left)
        except TrialFailed as error:
            if job.trials[0].context["device"] == "cuda":  # After a CUDA fault, every later call would fail too.
                self.stop()
            return attempt.ended("failed", str(error))
        except TimeoutError:
            self.stop()
            return attempt.ended("timeout", f"stopped at the timeout of {job.timeout:g} s")
        except ProcessLost as lost:
            if on_loss:
                on_loss(lost)
            # Unless it was stopped, the checkpoint may be what killed it, and would at every retry.
            if attempt.is_at_old_checkpoint and self._child is not None and not isinstance(lost, ProcessTerminated):
                job.discard_checkpoint()
            return attempt.ended("failed", f"the worker {lost}")
