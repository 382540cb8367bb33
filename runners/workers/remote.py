"""What runs on a Dask worker: it hands each job to a trial process of its own, as a local run does."""

import contextlib
import getpass
import hashlib
import importlib.metadata
import importlib.util
import os
import pickle
import tempfile
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from psgd_bench.results.storage.records import Result, digest
from psgd_bench.runners.training.jobs import Event, Job
from psgd_bench.runners.workers import calls
from psgd_bench.runners.workers.local import usable_cores, visible_gpus
from psgd_bench.runners.workers.process import ProcessLost, ProcessTerminated
from psgd_bench.runners.workers.worker import NO_GPU, Worker
from psgd_bench.suites.errors import SuiteError

_WATCH_SECONDS = 2.0
# A batch system that ends a job may reach the trial's process a moment before the Dask worker.
_GRACE_SECONDS = 2.0
# Dask's nanny sets this, and it slows a step by a quarter.
_NANNYS_SETTING = ("MALLOC_TRIM_THRESHOLD_", "65536")
_state = threading.local()


class Evicted(Exception):
    """The trial's process was ended along with its Dask worker, so the job should run elsewhere."""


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
    # What its trial processes need in their environment.
    variables: dict[str, str]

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
        self.run = shipment.run
        inherited = dict(item for item in os.environ.items() if item != _NANNYS_SETTING)
        self.worker = Worker(inherited=inherited | shipment.variables)
        self._folder = tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True)
        self.code = shipment.unpack(Path(self._folder.name))
        # The UUID of each GPU, by its name in CUDA_VISIBLE_DEVICES.
        self.gpus: dict[str, str] = {}
        self.timer = threading.Timer(0, self.worker.stop)

    def rest(self) -> None:
        self.timer = threading.Timer(self._IDLE_SECONDS, self.worker.stop)
        self.timer.daemon = True
        self.timer.start()


def _lock(locks: Path, name: object, timeout: float) -> FileLock:
    return FileLock(locks / f"psgd-bench-gpu-{digest([getpass.getuser(), name])}.lock", timeout=timeout)


def free_devices(uuids: dict[str, str], count: int, held: contextlib.ExitStack, locks: Path) -> list[str]:
    """Take so many that no trial on this host has, until `held` closes; or none. Jobs may each call their GPU 0."""
    found: list[str] = []
    with contextlib.ExitStack() as taken:
        for device, uuid in uuids.items():
            with contextlib.suppress(Timeout):
                taken.enter_context(_lock(locks, uuid, timeout=0))
                found.append(device)
            if len(found) == count:
                held.enter_context(taken.pop_all())
                return found
    return []


def _claim(uuids: dict[str, str], count: int, held: contextlib.ExitStack) -> list[str]:
    """Trials wait one at a time, so that one with many ranks isn't passed for ever."""
    locks = Path(tempfile.gettempdir())
    with _lock(locks, sorted(uuids.values()), timeout=-1):
        while not (devices := free_devices(uuids, count, held, locks)):
            time.sleep(0.2)
    return devices


def _with_devices(job: Job, held: contextlib.ExitStack, slot: _Slot) -> Job:
    """Dask doesn't pin GPUs, nor know of ranks. A trial process is pinned here, and keeps its last GPU if it can."""
    if job.trials[0].context["device"] != "cuda":
        slot.worker.gpu = NO_GPU  # A run has one device, so this is before the process starts.
        cores = {str(core): f"core {core}" for core in usable_cores()}
        if job.script:
            _claim(cores, min(job.ranks, len(cores)), held)
        return job
    if not slot.gpus:
        uuids = slot.worker.call(calls.gpu_uuids)
        slot.gpus = dict(zip(visible_gpus(len(uuids)), uuids))
    if not slot.gpus:
        raise SuiteError("--device cuda: a Dask worker has no CUDA device")
    if len(slot.gpus) < job.ranks:
        raise SuiteError(f"each of {job.ranks} ranks needs a GPU, and a Dask worker has {len(slot.gpus)}")
    gpus = _claim(dict(sorted(slot.gpus.items(), key=lambda item: item[0] != slot.worker.gpu)), job.ranks, held)
    if job.script:
        return replace(job, script=replace(job.script, gpus=gpus))
    if gpus[0] != slot.worker.gpu:
        slot.worker.stop()
        slot.worker.gpu = gpus[0]
    return job


def run_remotely(job: Job, shipment: Shipment) -> list[Result | None]:
    """The Dask task. It logs the job's events under the run's name, after a None that marks its start."""
    from distributed import Status, get_worker

    host = get_worker()

    def emit(event: Event | None) -> None:
        host.log_event(shipment.run, pickle.dumps((job.key, event)))

    emit(None)
    slot = getattr(_state, "slot", None)
    if slot is None or slot.run != shipment.run:
        if (here := code_version()) != shipment.version:
            raise SuiteError(f"the Dask worker {host.address} has other code: {here}, against {shipment.version} here")
        if slot:
            slot.worker.close()
        slot = _state.slot = _Slot(shipment, host.local_directory)
    slot.timer.cancel()
    key, finished = host.get_current_task(), threading.Event()

    def is_unwanted() -> bool:
        task = host.state.tasks.get(key)
        return task is None or task.state == "cancelled" or host.status in (Status.closing, Status.closed)

    def watch() -> None:
        """Dask can't stop a running task, so the trial process is stopped when its client or its worker goes."""
        while not finished.wait(_WATCH_SECONDS):
            if is_unwanted():
                slot.worker.stop()

    def on_loss(lost: ProcessLost) -> None:
        time.sleep(_GRACE_SECONDS)
        if isinstance(lost, ProcessTerminated) or is_unwanted():
            raise Evicted

    threading.Thread(target=watch, daemon=True).start()
    try:
        with contextlib.ExitStack() as stack:
            return slot.worker.run(replace(_with_devices(job, stack, slot), code=slot.code), emit, on_loss)
    except ProcessTerminated:
        raise Evicted from None
    finally:
        finished.set()
        slot.rest()
