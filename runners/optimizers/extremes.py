"""Steps at a rate that is huge or zero, which end alike for every optimizer."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from psgd_bench.runners.optimizers.combined import parts_of

# An optimizer may multiply an option by this much, as in correcting a bias.
_AMPLIFICATION = 1000


def _is_huge(optimizer: Any, params: list[Tensor]) -> bool:
    holders = [group for part in parts_of(optimizer) for group in getattr(part, "param_groups", None) or [vars(part)]]
    options = [abs(x) for holder in holders for x in holder.values() if isinstance(x, float) and math.isfinite(x)]
    return max(options, default=0) * _AMPLIFICATION > min(torch.finfo(p.dtype).max for p in params)


@contextmanager
def diverging_on_overflow(
    optimizer: Any, params: list[Tensor], is_its_own: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """Around a step. Where a tensor would become infinite, a number raises; then the weights are made NaN.

    `is_its_own` tells an error of the optimizer's from one of the loss's. Without a huge option, it is a mistake.
    """
    try:
        yield
    except (RuntimeError, OverflowError) as error:
        is_overflow = isinstance(error, OverflowError) or "without overflow" in str(error)
        if not (is_overflow and is_its_own() and _is_huge(optimizer, params)):
            raise
        for p in params:
            p.detach().fill_(math.nan)


@contextmanager
def standing_still_at_zero(optimizer: Any) -> Iterator[None]:
    """Around a step. L-BFGS's line search divides by the rate, and without it the step is simply zero."""
    group = optimizer.param_groups[0] if isinstance(optimizer, torch.optim.LBFGS) else {}
    off = {"line_search_fn": None} if group.get("lr") == 0 else {}
    usual = {key: group[key] for key in off}
    group.update(off)
    yield
    group.update(usual)
