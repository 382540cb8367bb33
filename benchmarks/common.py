"""What the benchmarks share."""

import importlib.util
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch


def load_reference(path: Path) -> ModuleType:
    """Xi-Lin Li's psgd.py, under a name that doesn't collide with our package."""
    sys.dont_write_bytecode = True
    spec = importlib.util.spec_from_file_location("reference_psgd", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise SystemExit(f"{path} is not a Python file")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def hardware() -> str:
    return f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"


def table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print(flush=True)


def interleaved(functions: dict[str, Callable[[], object]], rounds: int, burst: int = 1) -> dict[str, float]:
    """The median seconds of each function. They take turns, so that all feel the same machine."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            for _ in range(burst):
                start = time.perf_counter()
                function()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def paired(first: Callable[[], float], second: Callable[[], float], rounds: int) -> tuple[float, float, float]:
    """The medians of two measures, and the median of their ratio within a round, which a drifting machine
    disturbs less. Their order swaps every round."""
    pairs = [(second(), first())[::-1] if index % 2 else (first(), second()) for index in range(rounds)]
    firsts, seconds = zip(*pairs)
    return statistics.median(firsts), statistics.median(seconds), statistics.median(a / b for a, b in pairs)


def seconds_of(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def command(*arguments: object) -> list[str]:
    return [str(Path(sys.executable).with_name("psgd-bench")), *map(str, arguments)]


def quietly(arguments: list[str]) -> None:
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
