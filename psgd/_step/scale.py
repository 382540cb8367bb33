"""The initial scale of Q, from the first derivatives."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from psgd._linalg.numerics import p_norm
from psgd._step.blocks import Block, State
from psgd._step.derivatives import Derivatives


def automatic_scale(blocks: list[tuple[State, Block]], derivatives: Derivatives) -> Tensor:
    """mean(|v|²)^¼ · (max over tensors of mean(|h|⁴) + damping⁴)^(−⅛) for each trial, or 1 if h is zero.

    For whitening, h is the gradient and the first term is 1. The fourth powers are never formed.
    """

    def norms(tensors: Sequence[Tensor | None], block: Block, order: int) -> Tensor:
        return p_norm(block.gather(tensors), order).view(-1, block.trials).cpu().double()

    amplitude = reduce(
        torch.maximum, (norms(derivatives.h or derivatives.g, b, 4).amax(0) / b.size**0.25 for _, b in blocks)
    )
    damping = torch.as_tensor(blocks[0][0]["damping"], dtype=torch.float64).cpu().expand_as(amplitude)
    scale = p_norm(torch.stack([amplitude, damping], 1), 4).clamp_min(1e-30) ** -0.5
    if derivatives.v is not None:
        energy = sum(norms(derivatives.v, block, 2).square().sum(0) for _, block in blocks)
        scale *= (energy / sum(len(block.owners) * block.size for _, block in blocks)) ** 0.25
    return torch.where(amplitude > 0, scale, 1.0)
