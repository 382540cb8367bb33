"""A pool of workers on a Dask cluster. Results come back through the scheduler, so no files are shared."""

import contextlib
import getpass
import hashlib
import importlib.metadata
import importlib.util
import logging
import os
import pickle
import queue
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from psgd_bench.results.storage.errors import StoreError, WriteError
from psgd_bench.results.storage.records import Outcome, Result, digest
from psgd_bench.runners.progress import say
from psgd_bench.runners.training.jobs import Aborted, Event, Finished, Job
from psgd_bench.runners.workers import calls
from psgd_bench.runners.workers.local import Events, visible_gpus
from psgd_bench.runners.workers.worker import Worker
from psgd_bench.suites.errors import SuiteError, needs_extra

_WATCH_SECONDS = 2.0
_state = threading.local()


def code_version() -> dict[str, str]:
    """What must agree between the client and a worker. It imports no torch."""
    harness = Path(__file__).parents[2]
    optimizers = importlib.util.find_spec("psgd")
    assert optimizers and optimizers.origin
    folders = [*(harness / name for name in ("common", "runners", "suites", "results")), Path(optimizers.origin).parent]
    source = b"".join(
        path.read_bytes().replace(b"\r\n", b"\n") for folder in folders for path in sorted(folder.rglob("*.py"))
    )
    return {"psgd-bench source": hashlib.sha256(source).hexdigest()[:12], "torch": importlib.metadata.version("torch")}


@dataclass
class Shipment:
    """What a Dask worker needs besides the job: the user's files, by path below a common root."""

    run: str
    version: dict[str, str]
    files: dict[str, bytes]
    suite_folder: str

    def unpack(self, root: Path) -> Path:
        """Returns the folder that stands for the suite's."""
        for name, content in self.files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
        (root / self.suite_folder).mkdir(parents=True, exist_ok=True)
        return root / self.suite_folder


class _Slot:
    """The trial process of one Dask thread, for one run. It stops soon after the thread falls idle."""

    _IDLE_SECONDS = 10.0

    def __init__(self, shipment: Shipment, scratch: str) -> None:
        self.run, self.worker = shipment.run, Worker()
        self._folder = tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True)
        self.code = shipment.unpack(Path(self._folder.name))
        # The UUID of each GPU, by its name in CUDA_VISIBLE_DEVICES.
        self.gpus: dict[str, str] = {}
        self.timer = threading.Timer(0, self.worker.stop)

    def rest(self) -> None:
        self.timer = threading.Timer(self._IDLE_SECONDS, self.worker.stop)
        self.timer.daemon = True
        self.timer.start()


def free_gpu(uuids: dict[str, str], held: contextlib.ExitStack, locks: Path) -> str | None:
    """Take the first GPU that no trial on this host has, until `held` closes. Jobs may each call theirs 0."""
    for device, gpu in uuids.items():
        with contextlib.suppress(Timeout):
            held.enter_context(FileLock(locks / f"psgd-bench-gpu-{digest([getpass.getuser(), gpu])}.lock", timeout=0))
            return device
    return None


def _claim_gpu(held: contextlib.ExitStack, slot: _Slot) -> None:
    """Dask doesn't pin GPUs, so the trial process is pinned here. It keeps its last GPU if it can."""
    if not slot.gpus:
        uuids = slot.worker.call(calls.gpu_uuids)
        slot.gpus = dict(zip(visible_gpus(len(uuids)), uuids))
    if not slot.gpus:
        raise SuiteError("--device cuda: a Dask worker has no CUDA device")
    preferred = dict(sorted(slot.gpus.items(), key=lambda item: item[0] != slot.worker.gpu))
    while (device := free_gpu(preferred, held, Path(tempfile.gettempdir()))) is None:
        time.sleep(0.2)
    if device != slot.worker.gpu:
        slot.worker.stop()
        slot.worker.gpu = device


def run_remotely(job: Job, shipment: Shipment) -> list[Result | None]:
    """The Dask task. It hands the job to a trial process of its own, as a local run does."""
    from distributed import get_worker

    host = get_worker()
    slot = getattr(_state, "slot", None)
    if slot is None or slot.run != shipment.run:
        if (here := code_version()) != shipment.version:
            raise SuiteError(f"the Dask worker {host.address} has other code: {here}, against {shipment.version} here")
        if slot:
            slot.worker.close()
        slot = _state.slot = _Slot(shipment, host.local_directory)
    slot.timer.cancel()
    key, finished = host.get_current_task(), threading.Event()

    def watch() -> None:
        """Dask can't stop a running task, so the trial process is stopped when its client has gone."""
        while not finished.wait(_WATCH_SECONDS):
            task = host.state.tasks.get(key)
            if task is None or task.state == "cancelled":
                slot.worker.stop()

    def emit(event: Event) -> None:
        host.log_event(shipment.run, pickle.dumps((job.key, event)))

    threading.Thread(target=watch, daemon=True).start()
    try:
        with contextlib.ExitStack() as stack:
            if job.trials[0].context["device"] == "cuda":
                _claim_gpu(stack, slot)
            return slot.worker.run(replace(job, code=slot.code), emit)
    finally:
        finished.set()
        slot.rest()


def _shipment(folder: Path, user_files: list[Path]) -> Shipment:
    folder = folder.resolve()
    root = Path(os.path.commonpath([folder, *(path.parent for path in user_files)]))
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in user_files}
    return Shipment(f"psgd-bench-{uuid.uuid4().hex}", code_version(), files, folder.relative_to(root).as_posix())


class ClusterPool:
    def __init__(self, address: str, folder: Path, user_files: list[Path]) -> None:
        try:
            from distributed import Client
        except ModuleNotFoundError:
            raise SuiteError(needs_extra("--scheduler", "dask")) from None
        self.events: Events = queue.Queue()
        self._shipment = _shipment(folder, user_files)
        self._futures: dict[str, Any] = {}
        logging.getLogger("distributed").setLevel(logging.ERROR)
        try:
            self._client = Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise SuiteError(f"can't reach a Dask scheduler at {address}: {error}") from None
        try:
            self._check_workers()
        except BaseException:
            self._client.close()
            raise
        self._client.subscribe_topic(self._shipment.run, self._on_event)

    def _check_workers(self) -> None:
        versions = self._client.run(code_version, on_error="return")
        for address, version in versions.items():
            if version != self._shipment.version:
                raise SuiteError(
                    f"the Dask worker {address} has other code: {version!r}, against {self._shipment.version} here"
                )
        if not versions:
            say("the cluster has no workers yet; waiting for them")

    def _on_event(self, event: tuple[float, Any]) -> None:
        self.events.put(pickle.loads(event[1]))

    def submit(self, job: Job) -> None:
        key = f"trial-{job.key}-{uuid.uuid4().hex[:8]}"
        # In a closure, Dask doesn't look into the job for graph keys to replace.
        shipment = self._shipment
        self._futures[key] = self._client.submit(lambda: run_remotely(job, shipment), key=key)
        self._futures[key].add_done_callback(lambda future: self._on_done(job, future))

    def _on_done(self, job: Job, future: Any) -> None:
        from distributed import KilledWorker

        event: Event
        try:
            event = Finished(future.result())
        except KilledWorker as error:  # Dask has already retried it on other workers.
            event = Finished(job.ended(Result(job.trials[0], Outcome("failed", error=str(error)))))
        except (SuiteError, StoreError, WriteError, calls.HarnessCrash) as error:
            event = Aborted(error)
        except BaseException as error:  # Cancellation is not an Exception.
            event = Aborted(WriteError(f"lost the cluster: {error!r}. The same command continues"))
        self._futures.pop(future.key, None)
        self.events.put((job.key, event))

    def close(self) -> None:
        with contextlib.suppress(OSError, TimeoutError):
            self._client.close(timeout=5)
