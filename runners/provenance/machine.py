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

from psgd_bench.runners.provenance import gpu_modes


@cache
def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        name = platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def describe_machine(device: str) -> str:
    threads = torch.get_num_threads()
    hardware = f"{torch.cuda.get_device_name()} ({gpu_modes.in_words()})" if device == "cuda" else _processor()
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
