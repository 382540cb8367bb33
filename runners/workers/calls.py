"""Everything that runs in a worker starts here.

The main process names these functions, and must not import torch. So a function's module is imported at its call.
"""

import contextlib
import gc
import importlib
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from psgd_bench.results.storage.records import Inputs, Probe, Result, ScriptFacts, Trial
from psgd_bench.runners.planning.plan import Plan, PlannedEntry, PlannedProblem, Question, StackBudget
from psgd_bench.runners.training.jobs import Emit, Job
from psgd_bench.suites.format.schema import Suite
from psgd_bench.suites.variables import scrubbed


@dataclass
class Returned:
    value: Any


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
    import psgd_bench.runners.provenance.machine
    import psgd_bench.runners.training.building  # noqa: F401

    _call("provenance.gpu_modes:make_gpu_exact")  # Before any of the user's code, which may choose otherwise.


def preload(modules: list[str]) -> None:
    """It gets no answer. Whatever needs a module that fails here will say so."""
    for module in modules:
        with importing(), contextlib.suppress(Exception):
            importlib.import_module(module)


def _call(reference: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(f"psgd_bench.runners.{reference}")(*arguments)


make_plan: Callable[[Suite, str, bool, dict[str, ScriptFacts]], Plan] = partial(_call, "planning.planner:make_plan")
try_step: Callable[[PlannedEntry, Path, list[str]], None] = partial(_call, "planning.preflight:try_step")
stack_budget: Callable[[PlannedProblem, Path], StackBudget] = partial(_call, "planning.preflight:stack_budget")
propose: Callable[[Question], list[list[float]]] = partial(_call, "planning.sampler:propose")
data_digest: Callable[[PlannedProblem, Path], tuple[str, bool]] = partial(_call, "planning.data:data_digest")
files_to_ship: Callable[[Suite, list[str]], list[Path]] = partial(_call, "planning.shipping:files_to_ship")
has_other_gpu_modes: Callable[[str], bool] = partial(_call, "provenance.gpu_modes:may_be_anothers")


def find_skips(entries: list[PlannedEntry], folder: Path, imports: list[str]) -> list[str | None]:
    return scrubbed(_call("planning.preflight:find_skips", entries, folder, imports))


def find_invalid(asked: list[tuple[PlannedEntry, Trial]], folder: Path, imports: list[str]) -> list[str | None]:
    return scrubbed(_call("planning.preflight:find_invalid", asked, folder, imports))


def probe(problem: PlannedProblem, folder: Path, imports: list[str], only_if_quick: bool) -> tuple[Probe, Inputs]:
    found, inputs = _call("planning.probe:probe", problem, folder, imports, only_if_quick)
    return Probe(**scrubbed(vars(found))), inputs


def changes(records: list[Inputs], folder: Path) -> list[dict[str, list[str]]]:
    return _call("provenance.stamps:changes", records, folder, folder)


def gpu_uuids() -> list[str]:
    import torch

    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]


def execute(job: Job) -> list[Result | None]:
    if job.script and job.script.check:
        return _call("scripts.examination:examine", job)
    return _call("scripts.execution:execute" if job.script else "training.execution:execute", job, emit)
