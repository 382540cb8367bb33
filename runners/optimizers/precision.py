"""Muon's products in the precision that is fastest on the device.

A CPU that only emulates bfloat16 takes several times as long in it as in float32, which would make seconds unfair.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def has_bfloat16() -> bool:
    """Whether the CPU has instructions for products in it."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


class _Float32(TorchFunctionMode):
    """The libraries cast to bfloat16 with no option for it. A cast makes a copy, which they go on to overwrite."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function is Tensor.bfloat16 or (function is Tensor.to and options.get("dtype") is torch.bfloat16):
            return args[0].to(**options | {"dtype": torch.float32, "copy": True})
        return function(*args, **options)


def in_fastest_precision(optimizer: torch.optim.Optimizer) -> AbstractContextManager[Any]:
    """Within this, its step uses float32 in place of bfloat16, on a CPU that would only emulate that."""
    is_on_cpu = all(p.is_cpu for group in optimizer.param_groups for p in group["params"][:1])
    return _Float32() if is_on_cpu and not has_bfloat16() else nullcontext()
