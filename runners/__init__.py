"""How to run it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from psgd_bench.runners.optimizers.grouping import build_optimizer
    from psgd_bench.runners.optimizers.muon import Muon
    from psgd_bench.runners.session import run_suite

__all__ = ["Muon", "build_optimizer", "run_suite"]


def __getattr__(name: str) -> Any:
    """Late, so that the main process doesn't import torch, nor a worker all that the main process needs."""
    if name == "build_optimizer":
        from psgd_bench.runners.optimizers.grouping import build_optimizer

        return build_optimizer
    if name == "Muon":
        from psgd_bench.runners.optimizers.muon import Muon

        return Muon
    if name == "run_suite":
        from psgd_bench.runners.session import run_suite

        return run_suite
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
