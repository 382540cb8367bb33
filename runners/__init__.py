"""How to run it."""

from psgd_bench.runners.session import run_suite

__all__ = ["run_suite"]
