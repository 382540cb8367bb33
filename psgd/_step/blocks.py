"""Blocks: parameters that are gathered into one stacked tensor, and take their updates from one."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from psgd._linalg.numerics import Rate, at_least_single, cast, is_on, spread, state_dtype
from psgd._torch_private import add_each_, copy_each_

State = dict[str, Any]
Gradients = Sequence[Tensor | None]


class Block:
    """Parameters of one shape, as a stack (m·T, *shape) with the shape's unit axes dropped.

    `indices` are the parameters' positions in the optimizer. `lead` is (T,) if every parameter has a
    leading axis of trials, else (). `owners` are the states that hold a slice of the block's state.
    """

    def __init__(
        self, indices: list[int], params: list[Tensor], states: list[State], lead: tuple[int, ...], group: State
    ) -> None:
        self.indices, self.params, self.states, self.lead = indices, params, states, lead
        self.trials = math.prod(lead)
        self.device = params[0].device
        native = reduce(torch.promote_types, (p.dtype for p in params))
        self.keeps_master = group["master_weights"] and any(at_least_single(p.dtype) != p.dtype for p in params)
        self.dtype = at_least_single(native) if self.keeps_master else state_dtype(native)
        chosen = state_dtype(group["preconditioner_dtype"] or native)
        self.preconditioner_dtype = at_least_single(chosen).to_complex() if native.is_complex else chosen
        self.owners, self.shape = self._arrange()
        self.size = math.prod(self.shape)
        self._momentum: Tensor | None = None

    def _arrange(self) -> tuple[list[State], tuple[int, ...]]:
        return self.states, squeezed(self.params[0], self.lead)

    def gather(self, tensors: Gradients) -> Tensor:
        """The block's entries of `tensors`, stacked. It may be a view, so it must not be changed."""
        own: list[Any] = [tensors[i] for i in self.indices]
        return cast(own[0] if len(own) == 1 else torch.stack(own), self.dtype).reshape(-1, *self.shape)

    def split(self, stacked: Tensor) -> Sequence[Tensor]:
        """The inverse of `gather`."""
        if len(self.params) == 1:
            return (stacked.reshape(self.params[0].shape),)
        return stacked.reshape(len(self.params), *self.params[0].shape).unbind()

    def share(self, stacked: Tensor) -> Sequence[Tensor]:
        """Each owner's view of some stacked state."""
        return stacked.view(len(self.owners), *self.lead, *stacked.shape[1:]).unbind()

    def average(self, gradient: Tensor, beta: Rate) -> Tensor:
        """m ← m + max(1/k, 1 − β)·(g − m) on the k-th step, which needs no bias correction."""
        if not is_on(beta):
            self._momentum = None
            for state in self.owners:
                if state.pop("momentum", None) is not None:
                    del state["momentum_steps"]
            return gradient
        if self._momentum is None:
            with torch.inference_mode(False):  # State must be ordinary tensors.
                self._momentum = torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
                views = self.share(self._momentum)
            for state, view in zip(self.owners, views):
                state["momentum"] = view.copy_(state["momentum"]) if "momentum" in state else view
                state.setdefault("momentum_steps", 0)
        counts = []
        for state in self.owners:
            state["momentum_steps"] += 1
            counts.append(state["momentum_steps"])
        weight: Rate
        if isinstance(beta, Tensor) or min(counts) != max(counts):
            warm = torch.tensor([1 / k for k in counts], dtype=torch.float64).repeat_interleave(self.trials)
            warm = warm.to(self.device, at_least_single(self.dtype).to_real())
            weight = torch.as_tensor(spread(warm.clamp_min(spread(1 - beta, warm)), gradient), dtype=self.dtype)
        else:
            weight = max(1 / counts[0], 1 - beta)
        return self._momentum.lerp_(gradient, weight)

    def descend_(self, direction: Tensor, lr: Rate, weight_decay: Rate, gradients: Gradients) -> None:
        """p ← (1 − lr·weight_decay)·p − lr·direction, where p has a gradient. Changes `direction`."""
        if isinstance(lr, Tensor):
            pieces, alpha = self.split(direction.mul_(spread(lr, direction))), -1.0
        else:
            pieces, alpha = self.split(direction), -lr
        moving = [k for k, i in enumerate(self.indices) if gradients[i] is not None]
        targets = [self._master(k) if self.keeps_master else self.params[k] for k in moving]
        if is_on(weight_decay):
            for target in targets:
                target.mul_(spread(1 - lr * weight_decay, target))
        add_each_(targets, [pieces[k] for k in moving], alpha)
        if self.keeps_master:
            copy_each_([self.params[k] for k in moving], targets)

    def _master(self, k: int) -> Tensor:
        param, state = self.params[k], self.states[k]
        if "master" not in state:
            with torch.inference_mode(False):
                state["master"] = param.detach().to(self.dtype, copy=True)
        master = state["master"]
        # Where the parameter is not the rounded master, the user has changed it, and that change wins.
        return torch.where(master.to(param.dtype) == param, master, param.to(master.dtype), out=master)


class FlatBlock(Block):
    """Parameters of any shapes, end to end in one vector (T, n). The first holds the state of all."""

    def _arrange(self) -> tuple[list[State], tuple[int, ...]]:
        self._sizes = [p.numel() // self.trials for p in self.params]
        return self.states[:1], (sum(self._sizes),)

    def gather(self, tensors: Gradients) -> Tensor:
        own = (torch.zeros_like(p) if (x := tensors[i]) is None else x for i, p in zip(self.indices, self.params))
        rows = [x.reshape(self.trials, -1) for x in own]
        return cast(rows[0] if len(rows) == 1 else torch.cat(rows, 1), self.dtype)

    def split(self, stacked: Tensor) -> Sequence[Tensor]:
        parts = stacked.split_with_sizes(self._sizes, 1) if len(self._sizes) > 1 else (stacked,)
        return [part.view_as(p) for part, p in zip(parts, self.params)]


def squeezed(param: Tensor, lead: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in param.shape[len(lead) :] if size != 1) or (1,)
