"""The step shared by optimizers that update each parameter from its own gradient alone."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from psgd._derivatives import stored_gradients
from psgd._execution.dtensors import is_dtensor, split_axes, whole_tensor
from psgd._execution.saving import PROGRESS
from psgd._linalg.numerics import (
    all_zero,
    at_least_single,
    cast,
    current_master,
    is_on,
    needs_master,
    spread,
    state_dtype,
)
from psgd._step.base import BaseOptimizer


class FirstOrder(BaseOptimizer):
    def _moved(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        """The new value of p. Both p and g are (T, n), and stay unchanged; g includes the L2 penalty."""
        raise NotImplementedError

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        for param in filter(is_dtensor, group["params"]):
            axes = split_axes(param)
            if axes and (axes[1] or param.shape[0] % param.device_mesh.size(axes[0])):
                raise ValueError(
                    f"{self._kind()} can't handle a parameter of shape {tuple(param.shape)}, as it is not sharded "
                    "evenly along its first axis: use DistributedDataParallel, or Kron"
                )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A closure, if given, calls `backward()`; its result is returned."""
        returned = None
        if closure is not None:
            with torch.enable_grad():
                returned = closure()
        with torch.no_grad():
            if any(state.get(PROGRESS) is not self._progress for state in self._states()):
                self._follow_state()
            self._drop_blank_state()
            found = [
                (group, param, gradient)
                for group in self.param_groups
                for param, gradient in zip(group["params"], stored_gradients(group["params"]))
                if gradient is not None
            ]
            # The sum of zeros is NaN on all ranks if an entry is not finite on any.
            if not self._admits([whole_tensor((g * 0).sum()) if is_dtensor(g) else g for _, _, g in found]):
                return returned
            if found and closure is None and self._may_be_blank() and all_zero(g for _, _, g in found):
                self._progress["is_blank"] = True
                for group, param, _ in found:
                    self._state_of(param, group)
                return returned
            trials, gradients = math.prod(self._lead), [gradient for _, _, gradient in found]
            self._replicas.enrol(self.param_groups, gradients)
            for group, param, gradient in found:
                state = self._state_of(param, group)
                weights = current_master(param, state["master"]) if "master" in state else param
                p, g = (cast(x, state_dtype(weights.dtype)).reshape(trials, -1) for x in (weights, gradient))
                if is_on(group["weight_decay"]):
                    g = g + p * spread(group["weight_decay"], p)
                weights.copy_(self._moved(p, g, state, group).view(param.shape))
                if weights is not param:
                    param.copy_(weights)
            self._progress["steps"] += 1
            self._replicas.after_step(self.param_groups, gradients, self.state)
        return returned

    def _state_of(self, param: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        state = self.state[param]
        keeps_master = needs_master(group, param)
        dtype = at_least_single(param.dtype) if keeps_master else state_dtype(param.dtype)
        if not state:
            state.update(self._initial_state(cast(param, dtype).contiguous()))
            state[PROGRESS] = self._progress
        if keeps_master != ("master" in state):
            state.update({name: cast(x, dtype) for name, x in state.items() if isinstance(x, Tensor)})
            if keeps_master:
                state["master"] = param.to(dtype)
            else:
                del state["master"]
        return state

    def _initial_state(self, param: Tensor) -> dict[str, Any]:
        raise NotImplementedError
