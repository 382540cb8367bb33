"""How to run it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from psgd_bench.runners.session import run_suite

__all__ = ["run_suite"]


def __getattr__(name: str) -> Any:
    if name == "run_suite":  # Late, so that a worker doesn't import all that the main process needs.
        from psgd_bench.runners.session import run_suite

        return run_suite
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
