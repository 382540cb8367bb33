"""HeavyBall's KL-SOAP, in its fastest usual form on the device."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import heavyball
import torch

from psgd._harness import uncompiled


class KLSOAP(heavyball.KLSOAP):
    """It is compiled only on a GPU. On a CPU, that takes a C++ compiler, and longer than most trials."""

    # A checkpoint needn't hold these.
    _psgd_bench_caches = frozenset({"mapping", "mapping_inverse", "_fns"})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if all(p.dtype is torch.float64 for p in param_group["params"]):  # It can't mix that with its float32 state.
            param_group["storage_dtype"] = "float64"

    @contextmanager
    def _scalars_as_vectors(self) -> Iterator[None]:
        """It fails on a tensor without dimensions."""
        scalars = [p for group in self.param_groups for p in group["params"] if not p.ndim]
        for p in scalars:
            gradient, p.grad, p.data = p.grad, None, p.data.view(1)
            p.grad = None if gradient is None else gradient.view(1)
        try:
            yield
        finally:
            for p in scalars:
                p.grad, p.data = None, p.data.view(())

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        returned = torch.enable_grad()(closure)() if closure else None
        is_on_gpu = any(p.is_cuda for p in self.param_groups[0]["params"])
        with nullcontext() if is_on_gpu else uncompiled(), self._scalars_as_vectors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Learning rate changed")  # It says so of any schedule.
            super().step()
        for group in self.param_groups:  # Every step sets these anew, and a state dict lacks them.
            for key in [key for key in group if key.startswith("_")]:
                del group[key]
        return returned
