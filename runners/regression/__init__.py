"""The regression gate's two commands."""

from psgd_bench.runners.regression.baselines import make_baseline
from psgd_bench.runners.regression.checks import check

__all__ = ["check", "make_baseline"]
