"""Which device a suite runs on."""

import math

import torch

from psgd_bench.common.memory import memory_limit
from psgd_bench.common.names import SCRIPT
from psgd_bench.runners.planning.preflight import is_tiny
from psgd_bench.runners.planning.problems import ProblemItem
from psgd_bench.runners.planning.sources import Sources
from psgd_bench.runners.progress import say
from psgd_bench.suites.errors import SuiteError
from psgd_bench.suites.format.schema import Suite


def _is_all_tiny(suite: Suite, sources: Sources) -> bool:
    if any(item.name == SCRIPT for item in suite.problems):
        return False
    items = (ProblemItem(suite, item, sources) for item in suite.problems)
    arenas = (item.arena(*each, "cpu", memory_limit()) for item in items for each in item.variations())
    return all(is_tiny(arena.problem, sources.folder) for arena in arenas)


def choose_device(wanted: str, remote: bool, suite: Suite, sources: Sources) -> tuple[str, float]:
    """The device, and its memory in bytes. That of a cluster's workers isn't known.

    A tiny step is all calls and no arithmetic. A GPU makes none of those quicker, and has one worker for many cores.
    For a cluster, `auto` goes by whether the submitting machine has a GPU.
    """
    has_gpu = torch.cuda.is_available()
    if wanted == "cuda" and not remote and not has_gpu:
        raise SuiteError("--device cuda: torch finds no CUDA device")
    if wanted == "auto":
        wanted = "cuda" if has_gpu and (remote or not _is_all_tiny(suite, sources)) else "cpu"
        if has_gpu and wanted == "cpu":
            say("every problem is tiny, so this runs on the CPU; --device cuda takes the GPU")
    if remote:
        return wanted, math.inf
    return wanted, torch.cuda.get_device_properties(0).total_memory if wanted == "cuda" else memory_limit()
