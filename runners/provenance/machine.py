"""Where a trial runs, and how much it has to share that."""

import importlib.metadata
import os
import platform
import sys
import threading
import time
from functools import cache
from pathlib import Path

import torch


@cache
def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        name = platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def make_gpu_exact() -> None:
    """By torch's defaults, float32 convolutions are rounded to TF32, and a run doesn't repeat."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False


def _gpu_modes() -> str:
    kinds = {"products": torch.backends.cuda.matmul, "convolutions": torch.backends.cudnn.conv}  # type: ignore[attr-defined]
    rounded = [name for name, backend in kinds.items() if backend.fp32_precision == "tf32"]
    repeats = torch.backends.cudnn.deterministic and not torch.backends.cudnn.benchmark
    return (f"TF32 {' and '.join(rounded)}" if rounded else "no TF32") + ", deterministic cuDNN" * repeats


def describe_machine(device: str) -> str:
    threads = torch.get_num_threads()
    hardware = f"{torch.cuda.get_device_name()} ({_gpu_modes()})" if device == "cuda" else _processor()
    return f"{hardware}, {threads} thread{'s' * (threads > 1)}"


def versions() -> dict[str, str]:
    """What is the same for all of a run's workers."""
    return {
        "psgd-bench": importlib.metadata.version("psgd-bench"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }


def hardware(device: str) -> dict[str, str | int]:
    """Of this process, for a baseline or a check, whose trials all run here."""
    return {
        "system": f"{sys.platform} {platform.machine()}",
        "processor": _processor(),
        "device": torch.cuda.get_device_name() if device == "cuda" and torch.cuda.is_available() else device,
        "threads per trial": torch.get_num_threads(),
    }


@cache
def _schedule_statistics(_thread: int) -> int | None:
    """It stays open, as it may be read at every step."""
    try:
        return os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        return None


def seconds_waiting() -> float | None:
    """How long this thread has been ready to run while other work held the cores. Only Linux tells."""
    file = _schedule_statistics(threading.get_native_id())
    return None if file is None else int(os.pread(file, 100, 0).split()[1]) / 1e9


def seconds_not_waiting() -> float:
    """A clock that stops while this thread waits for a core. Unlike processor time, it runs on through a sleep."""
    while True:
        waited, now = seconds_waiting(), time.perf_counter()
        if seconds_waiting() == waited:
            return now - (waited or 0.0)
