"""HeavyBall's KL-SOAP, in its fastest usual form on the device."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import heavyball
import torch

from psgd._harness import uncompiled
from psgd_bench.runners.optimizers.precision import is_on_cpu


class KLSOAP(heavyball.KLSOAP):
    """On a CPU it runs uncompiled, as compiling there takes a C++ compiler, and longer than most trials."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        returned = torch.enable_grad()(closure)() if closure else None
        with uncompiled() if is_on_cpu(self) else nullcontext(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Learning rate changed")  # It says so of any schedule.
            super().step()
        return returned
