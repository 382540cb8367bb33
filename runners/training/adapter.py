"""One way to drive any optimizer: ours, torch's, or a class written like the original psgd.py."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from psgd import _harness
from psgd_bench.runners.training import snapshots


def _tensor_bytes(value: Any, seen: set[int]) -> int:
    """The size of the tensors that can be reached from `value`, leaving out the objects in `seen`."""
    if id(value) in seen or inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, dict):
        children = [item for key, item in value.items() if key != "step"]  # torch keeps counters as tensors.
    else:
        children = list(value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values())
    return sum(_tensor_bytes(child, seen) for child in children)


class Adapter:
    """`gradients` counts the evaluations of the loss."""

    def __init__(self, optimizer: Any, params: list[Tensor], buffers: list[Tensor]) -> None:
        self.optimizer, self._params, self._buffers = optimizer, params, buffers
        self.criterion = _harness.criterion(type(optimizer))
        self.gradients = 0
        is_like_original = not isinstance(optimizer, torch.optim.Optimizer) and hasattr(optimizer, "lr_params")
        # These differentiate the closure's loss themselves.
        self._differentiates = self.criterion is not None or is_like_original
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._needs_closure = self._differentiates or (closure is not None and closure.default is closure.empty)
        self._places = self._rate_places()
        self._unscheduled = [holder[key] for holder, key in self._places]

    def _rate_places(self) -> list[tuple[dict[str, Any], str]]:
        """Where a schedule writes."""
        places = [(group, "lr") for group in getattr(self.optimizer, "param_groups", [])]
        places = places or [(vars(self.optimizer), "lr_params"), (vars(self.optimizer), "lr")]
        return [(holder, key) for holder, key in places if holder.get(key) is not None]

    def scale_lr(self, factor: float) -> None:
        for (holder, key), rate in zip(self._places, self._unscheduled):
            holder[key] = rate * factor

    def set_training(self, training: bool) -> None:
        """Schedule-free optimizers hold other weights for evaluation."""
        if switch := getattr(self.optimizer, "train" if training else "eval", None):
            switch()

    def step(self, losses: Callable[[], Tensor]) -> Tensor:
        """Step on the sum of the losses, and return their first evaluation."""
        seen: list[Tensor] = []
        buffers: list[Tensor] = []

        def closure() -> Tensor:
            if len(seen) == 1:  # BatchNorm must count a batch once, however often it is evaluated.
                buffers.extend(buffer.clone() for buffer in self._buffers)
            self.gradients += 1
            seen.append(losses())
            total = seen[-1].sum() if seen[-1].ndim else seen[-1]
            if not self._differentiates:
                for p in self._params:
                    p.grad = None
                total.backward()
            return total

        if self._needs_closure:
            self.optimizer.step(closure if self.criterion else torch.enable_grad()(closure))
        else:
            closure()
            self.optimizer.step()
        for buffer, kept in zip(self._buffers, buffers):
            buffer.copy_(kept)
        if not seen:
            raise RuntimeError("the optimizer's step() never called its closure")
        return seen[0]

    def state_bytes(self) -> int:
        holders = getattr(self.optimizer, "parts", [self.optimizer])
        states = [holder.state if isinstance(holder, torch.optim.Optimizer) else holder for holder in holders]
        return _tensor_bytes(states, set(map(id, self._params)))

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        with snapshots.exact_optimizer_loading():
            self.optimizer.load_state_dict(saved)
        self._places = self._rate_places()  # Loading has replaced the groups.
