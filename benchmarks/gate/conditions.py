"""Changes that harm nothing: other rounding, noise, threads and instructions, and a busy machine."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from psgd_bench.results.storage.baseline import Baseline

# They end with this process, however it ends.
_LOOP = f"import numpy, os\na, b = numpy.ones((2, 2**25))\nwhile os.getppid() == {os.getpid()}: "
_SPIN, _COPY = _LOOP + "sum(range(10**6))", _LOOP + "a[:] = b"
# Threads that spin as they wait make a check on a busy machine six times as long.
_TWO_THREADS = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
_OLDER_INSTRUCTIONS = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
# Harmless checks take turns among these.
ENVIRONMENTS = ({}, _OLDER_INSTRUCTIONS, _TWO_THREADS, {}, _OLDER_INSTRUCTIONS)


@contextmanager
def busy_machine(is_busy: bool = True) -> Iterator[None]:
    """A process for each core. Every other one copies 256 MB over and over."""
    programs = [(_COPY, _SPIN)[core % 2] for core in range(os.cpu_count() or 1) if is_busy]
    # Linux shares the cores out by session, and each worker has its own.
    processes = [subprocess.Popen([sys.executable, "-c", program], start_new_session=True) for program in programs]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def harmless(baseline: Baseline, index: int) -> Baseline:
    """Its learning rates are off by a few ulps, and unless the index divides by 4, its noise streams are others."""
    changed = baseline.model_copy(deep=True)
    for entry in changed.entries:
        entry.options["lr"] *= 1 + (index + 1) * 1.2e-7
        if index % 4 and re.match("kron|lra|dense|noisy", entry.optimizer):
            entry.options["burnt" if entry.optimizer == "noisy_sign" else "seed"] = index
    return changed
