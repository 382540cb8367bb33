"""What can change a trial besides its settings: the device, versions, data and source."""

import hashlib
import importlib.metadata
import os
import platform
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch

from psgd._geometry import _BUILT_IN
from psgd_bench.runners.jobs import optimizer_reference, problem_reference
from psgd_bench.runners.optimizers import OPTIMIZERS
from psgd_bench.suites.plugins import load_module, module_of, source_hash
from psgd_bench.suites.problem import Problem

_LOOP = "psgd_bench.runners.training"


@cache
def _content_hash(path: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts):
            with file.open("rb") as stream:
                digest.update(os.fsencode(file.relative_to(path)) + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def problem_context(name: str, options: dict[str, Any], problem: Problem, code: Path) -> dict[str, str]:
    data = problem.fingerprint()
    if not data:
        named = [x for value in options.values() for x in (value if isinstance(value, list) else [value])]
        data = "".join(_content_hash(Path(x).absolute()) for x in named if isinstance(x, str) and os.path.exists(x))
    return {
        "device": problem.device.type,
        "torch version": str(torch.__version__),
        "data": hashlib.sha256(data.encode()).hexdigest()[:16],
        "problem source": source_hash(module_of(problem_reference(name), code)),
        "training loop source": source_hash(_LOOP, without="psgd"),
    }


def optimizer_context(name: str, options: dict[str, Any], imports: list[str], code: Path) -> dict[str, str]:
    references = [optimizer_reference(name)]
    if name in OPTIMIZERS and (stacked := OPTIMIZERS[name].stacked):
        references.append(stacked)
    modules = [module_of(reference, code) for reference in references]
    # A built-in geometry owes nothing to the suite's imports.
    if (
        imports
        and options.get("dQ") not in [geometry.name for geometry in _BUILT_IN]
        and (name not in OPTIMIZERS or "dQ" in options)
    ):
        modules += [load_module(module, code).__name__ for module in imports]
    return {"optimizer source": source_hash(*modules)}


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        return platform.processor() or platform.machine()


def environment(device: str) -> dict[str, Any]:
    return {
        "psgd-bench": importlib.metadata.version("psgd-bench"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "system": f"{sys.platform} {platform.machine()}",
        "processor": f"{_processor()} ({torch.backends.cpu.get_cpu_capability()})",
        "device": torch.cuda.get_device_name() if device == "cuda" and torch.cuda.is_available() else device,
        "threads per trial": torch.get_num_threads(),
    }


def gpu_count(_emit: Any) -> int:
    return torch.cuda.device_count()
