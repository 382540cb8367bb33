"""What to run: suite files, and the contract for problems."""

from typing import TYPE_CHECKING, Any

from psgd_bench.suites.errors import SuiteError
from psgd_bench.suites.format.schema import Suite, load_suite

if TYPE_CHECKING:
    from psgd_bench.suites.problem import Problem

__all__ = ["Problem", "Suite", "SuiteError", "load_suite"]


def __getattr__(name: str) -> Any:
    if name == "Problem":  # Late, because it imports torch.
        from psgd_bench.suites.problem import Problem

        return Problem
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
