"""The initial scale of Q, from the first derivatives."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from psgd._derivatives import Derivatives
from psgd._execution.blocks import Block
from psgd._linalg.numerics import Rate, p_norm


def _norms(tensors: Sequence[Tensor | None], block: Block, order: int) -> Tensor:
    return p_norm(block.gather(tensors), order).view(-1, block.trials).cpu().double()


def amplitude(blocks: list[Block], derivatives: Derivatives) -> Tensor:
    """The largest mean(|h|⁴)^¼ of any tensor that has no Q yet, for each trial. For whitening, h is the gradient."""

    def of(block: Block) -> Tensor:
        is_new = ["Q" not in state for state in block.owners]
        return _norms(derivatives.h or derivatives.g, block, 4)[is_new].amax(0) / block.size**0.25

    return reduce(torch.maximum, map(of, blocks), torch.zeros(1, dtype=torch.float64, device="cpu"))


def automatic_scale(largest: Tensor, damping: Rate, blocks: list[Block], derivatives: Derivatives) -> Tensor:
    """mean(|v|²)^¼ · (a⁴ + damping⁴)^(−⅛) for each trial's `amplitude` a, or 1 if that is zero.

    For whitening, the first term is 1. The fourth powers are never formed.
    """
    floor = torch.as_tensor(damping, dtype=torch.float64).cpu().expand_as(largest)
    scale = p_norm(torch.stack([largest, floor], 1), 4).clamp_min(1e-30) ** -0.5
    if derivatives.v is not None:
        energy = sum(_norms(derivatives.v, block, 2).square().sum(0) for block in blocks)
        scale *= (energy / sum(len(block.owners) * block.size for block in blocks)) ** 0.25
    return torch.where(largest > 0, scale, 1.0)
