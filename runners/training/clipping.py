"""Clipping the gradient's global norm, for one trial or for each of a stack."""

from collections.abc import Sequence

import torch
from torch import Tensor

_EPSILON = 1e-6  # as in torch's clip_grad_norm_


class Clipper:
    """g ← g·min(1, limit/(‖g‖ + ε)), where the norm is over all tensors. With `stacked`, their first axis is trials."""

    def __init__(self, limit: float, stacked: bool) -> None:
        self._limit, self._stacked = limit, stacked

    @torch.no_grad()
    def gain(self, gradients: Sequence[Tensor | None]) -> Tensor:
        """() or (T,)"""
        present = [g.coalesce().values() if g.is_sparse else g for g in gradients if g is not None]
        if self._stacked:
            norms = [torch.linalg.vector_norm(g.reshape(len(g), -1), dim=1) for g in present]
            norm = torch.linalg.vector_norm(torch.stack(norms), dim=0)
        else:
            norm = torch.nn.utils.get_total_norm(present)
        return (self._limit / (norm + _EPSILON)).clamp_max(1.0)

    def _shaped(self, gain: Tensor, g: Tensor) -> Tensor:
        return gain.view(-1, *[1] * (g.ndim - 1)) if self._stacked else gain

    @torch.no_grad()
    def clip(self, params: Sequence[Tensor], others: Sequence[Tensor | None] = ()) -> list[Tensor | None]:
        """Clip the parameters' `grad` in place, together with other gradients, which are returned."""
        stored = [p.grad for p in params if p.grad is not None]
        gain = self.gain([*others, *stored])
        for g in stored:
            g.mul_(self._shaped(gain, g))
        return [None if g is None else g * self._shaped(gain, g) for g in others]
