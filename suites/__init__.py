"""What to run: suite files, and the contract for problems."""

from typing import TYPE_CHECKING, Any

from psgd_bench.suites.errors import SuiteError
from psgd_bench.suites.format.schema import Suite, load_suite

if TYPE_CHECKING:
    from psgd_bench.suites.datasets import DatasetProblem
    from psgd_bench.suites.problem import Problem

__all__ = ["DatasetProblem", "Problem", "Suite", "SuiteError", "load_suite"]


def __getattr__(name: str) -> Any:
    """Late, because these import torch."""
    if name == "DatasetProblem":
        from psgd_bench.suites.datasets import DatasetProblem

        return DatasetProblem
    if name == "Problem":
        from psgd_bench.suites.problem import Problem

        return Problem
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
