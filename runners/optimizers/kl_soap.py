"""HeavyBall's KL-SOAP, in its fastest usual form on the device."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import heavyball
import torch

from psgd._harness import uncompiled


class KLSOAP(heavyball.KLSOAP):
    """It is compiled only on a GPU. On a CPU, that takes a C++ compiler, and longer than most trials."""

    # A checkpoint needn't hold these.
    _psgd_bench_caches = frozenset({"mapping", "mapping_inverse", "_fns"})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        returned = torch.enable_grad()(closure)() if closure else None
        is_on_gpu = any(p.is_cuda for p in self.param_groups[0]["params"])
        with nullcontext() if is_on_gpu else uncompiled(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Learning rate changed")  # It says so of any schedule.
            super().step()
        for group in self.param_groups:  # Every step sets these anew, and a state dict lacks them.
            for key in [key for key in group if key.startswith("_")]:
                del group[key]
        return returned
