"""A step that a CUDA graph can replay. A replay runs no Python, so all counting and deciding happens on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from psgd._execution.blocks import Block
from psgd._execution.saving import State
from psgd._execution.units import Inputs, Unit, Updates
from psgd._linalg.numerics import finite_flag
from psgd._preconditioners.kron import Kronecker
from psgd._preconditioners.moves import Fit

_COUNTS = ("steps", "skipped_steps", "fits")


class Counters:
    """From its making on, `progress` and the blocks' states are up to date only after `write_back`."""

    def __init__(self, progress: State, blocks: list[Block]) -> None:
        self._progress, device = progress, blocks[0].device
        self._counts = torch.tensor([progress[name] for name in _COUNTS], device=device)
        self._clipped = torch.tensor(float(progress["clipped"]), dtype=torch.float64, device=device)
        self.steps = self._counts[0]
        # For each state, the step at which its count would have been 0.
        self._origins = [
            (block, [progress["steps"] - state["momentum_steps"] for state in block.owners])
            for block in blocks
            if block.state
        ]
        origins = [origin for _, each in self._origins for origin in each]
        self._before_first = torch.tensor(origins, dtype=torch.float64, device=device) - 1

    def begin(self, gradients: list[Tensor], fits: dict[int, Tensor | bool]) -> None:
        """`fits` says, by the id of each group, whether it is due for a fit."""
        self.is_admitted = finite_flag(gradients)
        self.fits = {group: self.is_admitted & is_due for group, is_due in fits.items()}
        warm = (self.steps - self._before_first).reciprocal_().split([len(each) for _, each in self._origins] or 1)
        self._warm = {id(block): part for (block, _), part in zip(self._origins, warm)}

    def first_weight(self, block: Block) -> Tensor:
        return self._warm[id(block)]

    def end(self, gains: list[Tensor]) -> None:
        has_fitted = torch.stack(list(self.fits.values())).any()
        self._counts += torch.stack([self.is_admitted, ~self.is_admitted, has_fitted])
        if gains:
            self._clipped += self.is_admitted * (torch.cat(gains) < 1).double().mean()

    def write_back(self) -> None:
        self._progress.update(zip(_COUNTS, self._counts.tolist()), clipped=self._clipped.item())
        for block, origins in self._origins:
            for state, origin in zip(block.owners, origins):
                if "momentum_steps" in state:
                    state["momentum_steps"] = self._progress["steps"] - origin


def _undo_unless_(gate: Tensor, tensors: Sequence[Tensor], before: Sequence[Tensor]) -> None:
    for x, old in zip(tensors, before):
        torch.where(gate, x, old, out=x)


@dataclass
class _GatedFits:
    kron: Kronecker
    gate: Tensor

    def apply(self, xs: Sequence[Tensor]) -> list[Tensor]:
        return self.kron.apply(xs)

    def fit(self, vs: Sequence[Tensor] | None, hs: Sequence[Tensor], fit: Fit) -> None:
        state = [x for bank in self.kron.banks for x in (bank.q, bank.lipschitz)]
        before = [x.clone() for x in state]
        self.kron.fit(vs, hs, fit)
        _undo_unless_(self.gate, state, before)


@dataclass
class GatedUnit(Unit):
    """It always does the work of a step and a fit, and keeps the results only where the gates are open."""

    preconditioner: Kronecker

    def updates(self, inputs: Inputs) -> Updates:
        is_taken, fits = inputs.gates
        state = [x for stack in inputs.stacks for x in stack.state.values()]
        before = [x.clone() for x in state]
        finite = [replace(stack, gradient=stack.gradient.nan_to_num(0, 0, 0)) for stack in inputs.stacks]
        plain = Unit(self.group, self.blocks, _GatedFits(self.preconditioner, fits))
        directions, gains = plain.updates(replace(inputs, stacks=finite))
        _undo_unless_(is_taken, state, before)
        is_skipped = ~is_taken
        return [x.masked_fill_(is_skipped, 0) for x in directions], gains
