"""pytorch_optimizer's NorMuon, in its fastest usual form on the device."""

from collections.abc import Callable
from typing import Any

import pytorch_optimizer
import torch

from psgd_bench.runners.optimizers.precision import in_fastest_precision


class NorMuon(pytorch_optimizer.NorMuon):
    """It orthogonalises in float32 on a CPU that only emulates bfloat16."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        returned = torch.enable_grad()(closure)() if closure else None
        with in_fastest_precision(self):
            super().step()
        return returned
