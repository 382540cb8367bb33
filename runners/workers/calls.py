"""Everything that runs in a worker starts here.

The main process names these functions, and must not import torch. So each imports what it needs when it is called.
"""

import contextlib
import gc
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from psgd_bench.results.storage.records import Inputs, Probe, Result, Trial
from psgd_bench.runners.planning.plan import Plan, PlannedEntry, PlannedProblem, Question, StackBudget
from psgd_bench.runners.training.jobs import Emit, Job
from psgd_bench.suites.format.schema import Suite
from psgd_bench.suites.variables import scrubbed


@dataclass
class Returned:
    value: Any


@dataclass
class Raised:
    error: BaseException


class HarnessCrash(RuntimeError):
    """A fault of our own in a worker. The message is the traceback."""


# A worker's main function points this at its parent.
emit: Emit = lambda event: None  # noqa: E731


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Collecting during a large import is a sixth of its time, and finds nothing."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def import_torch() -> None:
    import psgd_bench.runners.training.building  # noqa: F401
    from psgd_bench.runners.provenance import machine

    machine.make_gpu_exact()  # Before any of the user's code, which may choose otherwise.


def preload(modules: list[str]) -> None:
    """It gets no answer. Whatever needs a module that fails here will say so."""
    for module in modules:
        with importing(), contextlib.suppress(Exception):
            importlib.import_module(module)


def make_plan(suite: Suite, device: str, remote: bool) -> Plan:
    from psgd_bench.runners.planning import planner

    return planner.make_plan(suite, device, remote)


def find_skips(entries: list[PlannedEntry], folder: Path, imports: list[str]) -> list[str | None]:
    from psgd_bench.runners.planning import preflight

    return scrubbed(preflight.find_skips(entries, folder, imports))


def try_step(entry: PlannedEntry, folder: Path, imports: list[str]) -> None:
    from psgd_bench.runners.planning import preflight

    preflight.try_step(entry, folder, imports)


def find_invalid(asked: list[tuple[PlannedEntry, Trial]], folder: Path, imports: list[str]) -> list[str | None]:
    from psgd_bench.runners.planning import preflight

    return scrubbed(preflight.find_invalid(asked, folder, imports))


def propose(question: Question) -> list[list[float]]:
    from psgd_bench.runners.planning import sampler

    return sampler.propose(question)


def stack_budget(problem: PlannedProblem, folder: Path) -> StackBudget:
    from psgd_bench.runners.planning import preflight

    return preflight.stack_budget(problem, folder)


def probe(problem: PlannedProblem, folder: Path, imports: list[str], only_if_quick: bool) -> tuple[Probe, Inputs]:
    from psgd_bench.runners.planning import probe

    found, inputs = probe.probe(problem, folder, imports, only_if_quick)
    return Probe(**scrubbed(vars(found))), inputs


def data_digest(problem: PlannedProblem, folder: Path, frozen: str | None) -> str:
    from psgd_bench.runners.planning import data

    return data.data_digest(problem, folder, frozen)


def files_to_ship(suite: Suite) -> list[Path]:
    from psgd_bench.runners.planning import shipping

    return shipping.files_to_ship(suite)


def changes(records: list[Inputs], folder: Path) -> list[dict[str, list[str]]]:
    from psgd_bench.runners.provenance import stamps

    return stamps.changes(records, folder, folder)


def gpu_uuids() -> list[str]:
    import torch

    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]


def execute(job: Job) -> list[Result | None]:
    from psgd_bench.runners.training import execution

    return execution.execute(job, emit)
