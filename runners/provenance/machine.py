"""Where a trial runs, and how much it has to share that."""

import importlib.metadata
import platform
import sys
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


def describe_machine(device: str) -> str:
    threads = torch.get_num_threads()
    hardware = torch.cuda.get_device_name() if device == "cuda" else _processor()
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


def seconds_waiting() -> float | None:
    """How long this thread has been ready to run while other work held the cores. Only Linux tells."""
    try:
        with open("/proc/thread-self/schedstat", "rb") as file:
            return int(file.read().split()[1]) / 1e9
    except OSError:
        return None
