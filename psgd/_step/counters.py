"""What a step counts and decides, kept on the device. A replayed CUDA graph runs no Python that could do either."""

import torch
from torch import Tensor

from psgd._linalg.numerics import Rate, finite_flag
from psgd._step.blocks import Block, momentum_weight
from psgd._step.saving import State

_COUNTS = ("steps", "skipped_steps", "fits")


class Counters:
    """From its making on, `progress` and the blocks' states are up to date only after `write_back`."""

    def __init__(self, progress: State, blocks: list[Block]) -> None:
        self._progress, device = progress, blocks[0].device
        self._counts = torch.tensor([progress[name] for name in _COUNTS], device=device)
        self._clipped = torch.tensor(float(progress["clipped"]), dtype=torch.float64, device=device)
        self.steps = self._counts[0]
        # For each momentum, the step at which its count would have been 0.
        self._origins = [
            (block, [progress["steps"] - state["momentum_steps"] for state in block.owners])
            for block in blocks
            if block.momentum is not None
        ]
        origins = [origin for _, each in self._origins for origin in each]
        self._before_first = torch.tensor(origins, dtype=torch.float64, device=device) - 1

    def begin(self, gradients: list[Tensor], fits: dict[int, Tensor | bool]) -> None:
        """`fits` says, by the id of each group, whether it is due for a fit."""
        self.is_admitted = finite_flag(gradients)
        self.fits = {group: self.is_admitted & is_due for group, is_due in fits.items()}
        warm = (self.steps - self._before_first).reciprocal_().split([len(each) for _, each in self._origins] or 1)
        self._warm = {id(block): part for (block, _), part in zip(self._origins, warm)}

    def momentum_weight(self, block: Block, beta: Rate) -> Tensor:
        return self.is_admitted * momentum_weight(self._warm[id(block)], beta)

    def end(self, gains: list[Tensor]) -> None:
        has_fitted = torch.stack(list(self.fits.values())).any()
        self._counts += torch.stack([self.is_admitted, ~self.is_admitted, has_fitted])
        if gains:
            self._clipped += (torch.cat(gains) < 1).double().mean()

    def write_back(self) -> None:
        self._progress.update(zip(_COUNTS, self._counts.tolist()), clipped=self._clipped.item())
        for block, origins in self._origins:
            for state, origin in zip(block.owners, origins):
                if "momentum" in state:
                    state["momentum_steps"] = self._progress["steps"] - origin
