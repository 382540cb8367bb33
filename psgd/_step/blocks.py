"""Blocks: parameters that are gathered into one stacked tensor, and take their updates from one."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from psgd._linalg.numerics import Rate, as_tensor, at_least_single, cast, is_on, spread, state_dtype
from psgd._step.saving import State
from psgd._torch_private import add_each_, copy_each_, scale_each_

Gradients = Sequence[Tensor | None]


def momentum_weight(warm: Rate, beta: Rate) -> Rate:
    """max(1/k, 1 − β) on the k-th step, given 1/k. An average with these weights needs no bias correction."""
    if isinstance(warm, Tensor):
        return warm.clamp_min(spread(1 - beta, warm))
    return (1 - beta).clamp_min(warm) if isinstance(beta, Tensor) else max(warm, 1 - beta)


class Block:
    """Parameters of one shape, as a stack (m·T, *shape) with the shape's unit axes dropped.

    It keeps no parameter: each step hands it lists, in which `indices` are its positions. `lead` is (T,) if
    every parameter has a leading axis of trials, else ().
    `owners` are the states that hold a slice of the block's state.
    """

    # Whether it may hold parameters that have no gradient.
    _may_have_gaps = False

    def __init__(
        self, indices: list[int], params: list[Tensor], states: list[State], lead: tuple[int, ...], group: State
    ) -> None:
        self.indices, self.states, self.lead = indices, states, lead
        self.shapes = [p.shape for p in params]
        self.trials = math.prod(lead)
        self.device = params[0].device
        native = reduce(torch.promote_types, (p.dtype for p in params))
        self.keeps_master = group["master_weights"] and any(at_least_single(p.dtype) != p.dtype for p in params)
        self.dtype = at_least_single(native) if self.keeps_master else state_dtype(native)
        chosen = state_dtype(group["preconditioner_dtype"] or native)
        self.preconditioner_dtype = at_least_single(chosen).to_complex() if native.is_complex else chosen
        self.owners, self.shape = self._arrange()
        self.size = math.prod(self.shape)
        # Whether the stack is just the parameters, one after another.
        self._is_plain = not lead and self.shapes[0] == self.shape
        self.momentum: Tensor | None = None

    def _arrange(self) -> tuple[list[State], tuple[int, ...]]:
        return self.states, squeezed(self.shapes[0], self.lead)

    def gather(self, tensors: Gradients) -> Tensor:
        """The block's entries of `tensors`, stacked. It may be a view, so it must not be changed."""
        own: list[Any] = [tensors[i] for i in self.indices]
        stacked = cast(own[0].unsqueeze(0) if len(own) == 1 else torch.stack(own), self.dtype)
        return stacked if self._is_plain else stacked.reshape(-1, *self.shape)

    def split(self, stacked: Tensor) -> Sequence[Tensor]:
        """The inverse of `gather`."""
        return (stacked if self._is_plain else stacked.reshape(len(self.shapes), *self.shapes[0])).unbind()

    def share(self, stacked: Tensor) -> Sequence[Tensor]:
        """Each owner's view of some stacked state."""
        return stacked.view(len(self.owners), *self.lead, *stacked.shape[1:]).unbind()

    def stack_momentum(self, beta: Rate) -> None:
        """Move the owners' momenta into one tensor, and leave views of that in their states."""
        if not is_on(beta):
            for state in self.owners:
                state.pop("momentum", None)
                state.pop("momentum_steps", None)
            return
        self.momentum = torch.zeros(len(self.owners) * self.trials, *self.shape, dtype=self.dtype, device=self.device)
        for state, view in zip(self.owners, self.share(self.momentum)):
            if "momentum" not in state:
                state["momentum_steps"] = 0
            state["momentum"] = view.copy_(state["momentum"]) if "momentum" in state else view

    def count_step(self, beta: Rate) -> Rate:
        """Add a step to the momenta's counts, and return its `momentum_weight`."""
        counts = []
        for state in self.owners:
            state["momentum_steps"] += 1
            counts.append(state["momentum_steps"])
        if min(counts) == max(counts):
            return momentum_weight(1 / counts[0], beta)
        warm = torch.tensor([1 / k for k in counts], dtype=torch.float64).repeat_interleave(self.trials)
        return momentum_weight(warm.to(self.device), beta)

    def average(self, gradient: Tensor, weight: Rate) -> Tensor:
        """m ← m + weight·(g − m). Without momentum, it returns g."""
        if self.momentum is None:
            return gradient
        return self.momentum.lerp_(
            gradient, cast(as_tensor(weight, gradient), self.dtype) if isinstance(weight, Tensor) else weight
        )

    def descend_(self, params: Gradients, direction: Tensor, lr: Rate, weight_decay: Rate) -> None:
        """p ← (1 − lr·weight_decay)·p − lr·direction, for each p that is not None. Changes `direction`."""
        if isinstance(lr, Tensor):
            pieces, alpha = self.split(direction.mul_(spread(lr, direction))), -1.0
        else:
            pieces, alpha = self.split(direction), -lr
        moving: list[Any] = [params[i] for i in self.indices]
        states = self.states
        if self._may_have_gaps:
            kept = [k for k, p in enumerate(moving) if p is not None]
            moving, pieces, states = [moving[k] for k in kept], [pieces[k] for k in kept], [states[k] for k in kept]
        targets = list(map(self._master, moving, states)) if self.keeps_master else moving
        if is_on(weight_decay):
            _shrink_(targets, 1 - lr * weight_decay)
        add_each_(targets, pieces, alpha)
        if self.keeps_master:
            copy_each_(moving, targets)

    def start_masters(self, params: Sequence[Tensor]) -> None:
        for index, state in zip(self.indices, self.states):
            if self.keeps_master:
                master = state.get("master", params[index]).detach()
                state["master"] = master.to(self.device, self.dtype, copy=True).view(params[index].shape)
            else:
                state.pop("master", None)

    def _master(self, param: Tensor, state: State) -> Tensor:
        master = state["master"]
        # Where the parameter is not the rounded master, the user has changed it, and that change wins.
        return torch.where(master.to(param.dtype) == param, master, param.to(master.dtype), out=master)


class FlatBlock(Block):
    """Parameters of any shapes, end to end in one vector (T, n). The first holds the state of all."""

    _may_have_gaps = True

    def _arrange(self) -> tuple[list[State], tuple[int, ...]]:
        self._sizes = [shape.numel() // self.trials for shape in self.shapes]
        return self.states[:1], (sum(self._sizes),)

    def gather(self, tensors: Gradients) -> Tensor:
        rows = [
            torch.zeros(self.trials, size, dtype=self.dtype, device=self.device)
            if (x := tensors[i]) is None
            else x.reshape(self.trials, size)
            for i, size in zip(self.indices, self._sizes)
        ]
        return cast(rows[0] if len(rows) == 1 else torch.cat(rows, 1), self.dtype)

    def split(self, stacked: Tensor) -> Sequence[Tensor]:
        parts = stacked.split_with_sizes(self._sizes, 1) if len(self._sizes) > 1 else (stacked,)
        return [part.view(shape) for part, shape in zip(parts, self.shapes)]


def _shrink_(targets: list[Tensor], factor: Rate) -> None:
    is_by_trial = isinstance(factor, Tensor) and factor.numel() > 1
    if isinstance(factor, Tensor) and not is_by_trial:
        factor = factor.to(targets[0].device).reshape(())
    if is_by_trial or targets[0].is_cpu:  # There, one call for all saves nothing.
        for target in targets:
            target.mul_(spread(factor, target) if is_by_trial else factor)
    else:
        scale_each_(targets, factor)


def squeezed(shape: Sequence[int], lead: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape[len(lead) :] if size != 1) or (1,)
