"""The handle on a worker process. Trials run in one, so that a crash or a hang costs only that trial."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import IO, Any

from psgd_bench.results.records import Outcome, Result
from psgd_bench.runners.jobs import Event, Job, Results

_DEFAULT_ENVIRONMENT = {
    # One thread a trial makes results independent of the number of workers.
    "OMP_NUM_THREADS": "1",
    # glibc would return a step's activations to the system, and the next step would fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
}


class WorkerLost(RuntimeError):
    pass


def kill_group(process: "subprocess.Popen[Any]") -> None:
    """End a process that was started in a session of its own, with its children."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if hasattr(os, "killpg") and process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
    process.wait()


def _relay(stream: IO[bytes], replies: "queue.SimpleQueue[tuple[str, Any]]") -> None:
    with stream, contextlib.suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
        while True:
            replies.put(pickle.load(stream))
    replies.put(("lost", None))


class Worker:
    """Starts its process when first called, and again after losing it."""

    def __init__(self, gpu: str | None = None) -> None:
        self.gpu = gpu
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._closed = False

    def start(self) -> "subprocess.Popen[bytes]":
        with self._lock:
            if self._closed:
                raise WorkerLost("the worker was closed")
            if self._process is None:
                environment = {**_DEFAULT_ENVIRONMENT, **os.environ, "PYTHONHASHSEED": "0"}
                if self.gpu is not None:
                    environment["CUDA_VISIBLE_DEVICES"] = self.gpu
                # -P keeps the working directory, which may have a psgd.py of its own, off the import path.
                command = [sys.executable, "-P", "-m", "psgd_bench.runners.worker_main"]
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True
                )
                self._replies: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
                threading.Thread(target=_relay, args=(self._process.stdout, self._replies), daemon=True).start()
            return self._process

    def stop(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process:
            kill_group(process)
            with contextlib.suppress(OSError):
                assert process.stdin
                process.stdin.close()

    def close(self) -> None:
        self._closed = True
        self.stop()

    def _reply(self, process: "subprocess.Popen[bytes]", deadline: float | None) -> tuple[str, Any]:
        while deadline is None or time.monotonic() < deadline:
            try:
                return self._replies.get(timeout=0.2)
            except queue.Empty:
                if process.poll() is not None:  # A child of its own may still hold the pipe open.
                    return "lost", None
        self.stop()
        raise TimeoutError

    def call(
        self,
        function: str,
        *arguments: Any,
        listen: Callable[[str, Any], None] | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Run `module:function` of the runners. The timeout counts from its "started" event."""
        if self._process and self._process.poll() is not None:
            self.stop()
        process, deadline = self.start(), None
        assert process.stdin
        with contextlib.suppress(OSError, ValueError):
            process.stdin.write(pickle.dumps(pickle.dumps((function, arguments))))
            process.stdin.flush()
        while True:
            kind, payload = self._reply(process, deadline)
            if kind == "return":
                return payload
            if kind == "raise":
                raise payload
            if kind == "lost":
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                self.stop()
                code = process.returncode
                cause = f"signal {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
                raise WorkerLost(f"the worker died with {cause}" + (", perhaps out of memory" if code == -9 else ""))
            if kind == "started" and timeout:
                deadline = time.monotonic() + timeout
            if listen:
                listen(kind, payload)

    def run(self, job: Job, emit: Callable[[Event], None]) -> Results:
        """A solo trial that is lost keeps the curve it had sent. A lost stack's trials run again alone."""
        key, partial = job.key, Result(job.trials[0], Outcome("failed"))

        def listen(kind: str, payload: Any) -> None:
            if kind == "point":
                partial.outcome = payload[0]
                partial.curve.append(payload[1])
            emit(Event(kind, key, payload))

        try:
            return self.call("execution:execute", job, listen=listen, timeout=job.timeout)
        except TimeoutError:
            status, error = "timeout", f"stopped at the timeout of {job.timeout:g} s"
        except WorkerLost as lost:
            status, error = "failed", str(lost)
        partial.outcome = replace(partial.outcome, status=status, score=None, error=error)
        return [partial] if len(job.trials) == 1 else [None] * len(job.trials)
