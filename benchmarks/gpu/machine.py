"""The hardware and the versions."""

import importlib.metadata
import importlib.util
import os
import platform

import torch

from benchmarks.common import hardware
from benchmarks.gpu.records import emit


def describe(device: str) -> None:
    facts = {"Host": f"{hardware()}, {os.cpu_count()} cores, {platform.platform()}, Python {platform.python_version()}"}
    if device == "cuda":
        if not torch.cuda.is_available():
            raise SystemExit("torch finds no CUDA device. `--device cpu` rehearses without one.")
        gpu = torch.cuda.get_device_properties()
        facts["GPU"] = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    # The first of a name is the one that is imported.
    versions = {each.name: each.version for each in reversed(list(importlib.metadata.distributions()))}
    facts["Packages"] = ", ".join(sorted((f"{name} {version}" for name, version in versions.items()), key=str.lower))
    emit("machine", **facts)

    from benchmarks.peers import PEERS  # If this fails, the other parts can still run.

    for name, (module, *_) in PEERS.items():
        emit("peer", name=name, is_installed=bool(importlib.util.find_spec(module.partition(".")[0])))
