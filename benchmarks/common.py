"""What the benchmarks share."""

import importlib.util
import platform
import sys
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
