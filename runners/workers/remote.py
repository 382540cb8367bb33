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
from psgd_bench.runners.workers.local import visible_gpus
from psgd_bench.runners.workers.process import ProcessLost, ProcessTerminated
from psgd_bench.runners.workers.worker import Worker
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
            if job.trials[0].context["device"] == "cuda":
                _claim_gpu(stack, slot)
            return slot.worker.run(replace(job, code=slot.code), emit, on_loss)
    except ProcessTerminated:
        raise Evicted from None
    finally:
        finished.set()
        slot.rest()
