"""Blocks: parameters that are gathered into one stacked tensor, and take their updates from one."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from psgd._algorithm import STATE, Options
from psgd._execution.saving import State
from psgd._linalg.numerics import Rate, at_least_single, cast, current_master, needs_master, spread, state_dtype
from psgd._torch_private import add_each_, copy_each_, scale_each_

Gradients = Sequence[Tensor | None]


class StackedState(dict[str, Tensor]):
    """It has only the declared entries. The parameters' states hold views of them."""

    def __setitem__(self, name: str, value: Tensor) -> None:
        if name not in self:
            self.__missing__(name)
        super().__setitem__(name, value)

    def __missing__(self, name: str) -> Tensor:
        raise KeyError(f"the state has no {name!r}: declare it in STATE, in psgd/_algorithm.py")


class Block:
    """Parameters of one shape, as a stack (m·T, *shape) with the shape's unit axes dropped.

    It keeps no parameter: each step hands it lists, in which `indices` are its positions. `lead` is (T,) if
    every parameter has a leading axis of trials, else ().
    `owners` are the states that hold a slice of the block's state.
    """

    # Whether it may hold parameters that have no gradient.
    may_have_gaps = False

    def __init__(
        self,
        indices: list[int],
        params: list[Tensor],
        states: list[State],
        lead: tuple[int, ...],
        group: State,
        is_embedding: bool,
    ) -> None:
        self.indices, self.states, self.lead, self.is_embedding = indices, states, lead, is_embedding
        self.shapes = [p.shape for p in params]
        self.trials = math.prod(lead)
        self.device = params[0].device
        native = reduce(torch.promote_types, (p.dtype for p in params))
        self.keeps_master = any(needs_master(group, p) for p in params)
        self.dtype = at_least_single(native) if self.keeps_master else state_dtype(native)
        chosen = state_dtype(group["preconditioner_dtype"] or native)
        self.preconditioner_dtype = at_least_single(chosen).to_complex() if native.is_complex else chosen
        self.owners, self.shape = self._arrange()
        self.size = math.prod(self.shape)
        # Whether the stack is just the parameters, one after another.
        self._is_plain = not lead and self.shapes[0] == self.shape
        self.state = StackedState()

    def _arrange(self) -> tuple[list[State], tuple[int, ...]]:
        return self.states, squeezed(self.shapes[0], self.lead)

    def gather(self, tensors: Gradients | dict[int, Any]) -> Tensor:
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

    def stack_state(self, options: Options) -> None:
        """Move each entry of the owners' states into one tensor, and leave views of that in them."""
        members = len(self.owners) * self.trials
        self.state = StackedState(
            (name, torch.zeros(members, *entry.shape(self.shape), dtype=self.dtype, device=self.device))
            for name, entry in STATE.items()
            if entry.is_kept(options)
        )
        for state in self.owners:
            for name in STATE.keys() - self.state.keys():
                state.pop(name, None)
            if not self.state:
                state.pop("momentum_steps", None)
            elif "momentum_steps" not in state or "momentum" in self.state.keys() - state.keys():
                state["momentum_steps"] = 0
        for name, stacked in self.state.items():
            for state, view in zip(self.owners, self.share(stacked)):
                state[name] = view.copy_(state[name]) if name in state else view

    def count_step(self) -> Rate:
        """Add a step to the states' counts k, and return 1/k."""
        counts = []
        for state in self.owners:
            state["momentum_steps"] += 1
            counts.append(state["momentum_steps"])
        if min(counts) == max(counts):
            return 1 / counts[0]
        weights = torch.tensor([1 / k for k in counts], dtype=at_least_single(self.dtype).to_real())
        return weights.repeat_interleave(self.trials).to(self.device)

    def start_masters(self, params: Sequence[Tensor]) -> None:
        for index, state in zip(self.indices, self.states):
            if self.keeps_master:
                master = state.get("master", params[index]).detach()
                state["master"] = master.to(self.device, self.dtype, copy=True).view(params[index].shape)
            else:
                state.pop("master", None)


class FlatBlock(Block):
    """Parameters of any shapes, end to end in one vector (T, n). The first holds the state of all."""

    may_have_gaps = True

    def _arrange(self) -> tuple[list[State], tuple[int, ...]]:
        self._sizes = [shape.numel() // self.trials for shape in self.shapes]
        return self.states[:1], (sum(self._sizes),)

    def gather(self, tensors: Gradients | dict[int, Any]) -> Tensor:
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


class BlockWeights:
    """The algorithm's `Weights` for one step: those of a block's parameters that are not None, or their masters."""

    def __init__(self, block: Block, params: Gradients) -> None:
        self._block, self.is_embedding = block, block.is_embedding
        self._params: list[Any] = [params[i] for i in block.indices]
        self._all = self._params
        if block.keeps_master:
            self._all = [p if p is None else current_master(p, s["master"]) for p, s in zip(self._params, block.states)]
        self._targets = self._present(self._all)

    def _present(self, tensors: Sequence[Any]) -> list[Tensor]:
        return [x for x, p in zip(tensors, self._params) if p is not None] if self._block.may_have_gaps else [*tensors]

    def stacked(self) -> Tensor:
        return self._block.gather(dict(zip(self._block.indices, self._all)))

    def scale_(self, factor: Rate) -> None:
        targets, is_by_trial = self._targets, isinstance(factor, Tensor) and factor.numel() > 1
        if isinstance(factor, Tensor) and not is_by_trial:
            factor = factor.to(targets[0].device).reshape(())
        if is_by_trial or targets[0].is_cpu:  # There, one call for all saves nothing.
            for target in targets:
                target.mul_(spread(factor, target) if is_by_trial else factor)
        else:
            scale_each_(targets, factor)

    def add_(self, update: Tensor, rate: Rate) -> None:
        if isinstance(rate, Tensor):
            update, rate = update.mul_(spread(rate, update)), 1.0
        add_each_(self._targets, self._present(self._block.split(update)), rate)

    def write_back(self) -> None:
        if self._block.keeps_master:
            copy_each_(self._present(self._params), self._targets)


def squeezed(shape: Sequence[int], lead: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape[len(lead) :] if size != 1) or (1,)
