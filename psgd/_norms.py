"""Cheap lower bounds on the spectral norm of stacked Hermitian or skew-Hermitian matrices."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.linalg import vector_norm

from psgd._numerics import tiny
from psgd._products import product

SUBSPACE = 32


@lru_cache(maxsize=64)
def _directions(rows: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Gaussian start vectors. Any generic set will do, so one is drawn once instead of at every step."""
    generator = torch.Generator().manual_seed(size)
    return torch.randn(rows, size, dtype=dtype, generator=generator, device="cpu").to(device)


def _by_subspace(a: Tensor, rows: int, half_iters: int) -> Tensor:
    """max ‖vAᵏ‖ / ‖vAᵏ⁻¹‖, k = 2·half_iters, over random v that lean towards A's longest row."""
    size = a.shape[-1]
    longest = vector_norm(a, dim=2, keepdim=True).argmax(1, keepdim=True)
    anchor = a.gather(1, longest.expand(-1, 1, size))
    directions = _directions(rows, size, a.dtype, a.device)
    v = torch.addcmul(anchor, (anchor @ directions.mH).sgn().mT, directions)
    for _ in range(half_iters):
        v = product(v, a)
        v = product(v.div_(vector_norm(v, dim=2, keepdim=True).add_(tiny(a.dtype))), a)
    return vector_norm(v, dim=2).amax(1)


def _by_squaring(a: Tensor) -> Tensor:
    """max (‖vA⁵‖ / ‖vA³‖)^½ over random v. In few dimensions they need no anchor, and squaring is cheap."""
    square = torch.bmm(a, a)
    directions = _directions(SUBSPACE, a.shape[-1], a.dtype, a.device).expand(a.shape[0], -1, -1)
    v = torch.bmm(directions, torch.bmm(square, a))
    growth = vector_norm(torch.bmm(v, square), dim=2).div_(vector_norm(v, dim=2).add_(tiny(a.dtype)))
    return growth.amax(1).sqrt_()


def unit_norm_bound(a: Tensor, rows: int = SUBSPACE, half_iters: int = 2) -> Tensor:
    """A lower bound on ‖A‖₂ for A whose largest entry has size 1: (B, n, n) → (B,)."""
    if a.shape[-1] <= SUBSPACE and (rows, half_iters) == (SUBSPACE, 2):
        return _by_squaring(a)
    return _by_subspace(a, rows, half_iters)


def norm_bound(a: Tensor, largest_entry: Tensor, rows: int = SUBSPACE, half_iters: int = 2) -> Tensor:
    """A lower bound on ‖A‖₂, given max|Aᵢⱼ|: (B, n, n), (B,) → (B,)."""
    scale = largest_entry + tiny(a.dtype)
    return unit_norm_bound(a / scale.view(-1, 1, 1), rows, half_iters).mul_(scale)


def psd_norm_bound(a: Tensor, rows: int = SUBSPACE, half_iters: int = 2) -> Tensor:
    """`norm_bound` for positive semi-definite A, whose largest entry is on its diagonal."""
    return norm_bound(a, a.diagonal(dim1=1, dim2=2).real.amax(1), rows, half_iters)
