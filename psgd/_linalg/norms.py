"""Cheap lower bounds on the spectral norm of stacked Hermitian or skew-Hermitian matrices."""

from functools import cache

import torch
from torch import Tensor
from torch.linalg import vector_norm

from psgd._linalg.numerics import tiny
from psgd._linalg.products import product

# Start vectors for the power steps: as many as Xi-Lin Li's psgd.py takes, so that the bounds are as tight.
SUBSPACE = 32


@cache  # A CUDA graph goes on reading them, so none may be freed.
def _directions(rows: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Gaussian start vectors. Any generic set will do, so one is drawn once instead of at every step."""
    generator = torch.Generator().manual_seed(size)
    with torch.inference_mode(False):  # It outlives the call.
        return torch.randn(size, rows, dtype=dtype, generator=generator, device="cpu").to(device).T


def _start_vectors(a: Tensor, count: int) -> Tensor:
    """Random rows that lean towards A's longest, which finds a low-rank A's range: (B, n, n) → (B, count, n)."""
    size = a.shape[-1]
    longest = vector_norm(a, dim=2, keepdim=True).argmax(1, keepdim=True)
    anchor = a.gather(1, longest.expand(-1, 1, size))
    directions = _directions(count, size, a.dtype, a.device)
    return torch.addcmul(anchor.mT, (anchor @ directions.mH).sgn_(), directions.T).mT


def unit_norm_bound(a: Tensor, rows: int = SUBSPACE, half_iters: int = 2) -> Tensor:
    """max ‖vAᵏ‖ / ‖vAᵏ⁻¹‖ over `rows` vectors v, with k = 2·half_iters: (B, n, n) → (B,).

    A's largest entry must have size 1.
    """
    v = _start_vectors(a, rows)
    if a.shape[-1] <= rows and half_iters == 2 and not a.is_complex():
        # For a small A, its cube is cheaper than three passes over v, and sums run faster down columns.
        before = torch.bmm(torch.bmm(torch.bmm(a, a), a), v.mT)
        after = torch.bmm(a, before)
        squared_before = before.mul_(before).sum(1).clamp_min_(tiny(a.dtype))
        return after.mul_(after).sum(1).div_(squared_before).amax(1).sqrt_()
    for _ in range(half_iters):
        v = product(v, a)
        v = product(v.div_(vector_norm(v, dim=2, keepdim=True).clamp_min_(tiny(a.dtype))), a)
    return vector_norm(v, dim=2).amax(1)


def norm_bound(a: Tensor, largest_entry: Tensor, rows: int = SUBSPACE, half_iters: int = 2) -> Tensor:
    """A lower bound on ‖A‖₂, given max|Aᵢⱼ|: (B, n, n), (B,) → (B,)."""
    scale = largest_entry.clamp_min(tiny(a.dtype))
    return unit_norm_bound(a / scale.view(-1, 1, 1), rows, half_iters).mul_(scale)


def psd_norm_bound(a: Tensor, rows: int = SUBSPACE, half_iters: int = 2) -> Tensor:
    """`norm_bound` for positive semi-definite A, whose largest entry is on its diagonal."""
    return norm_bound(a, a.diagonal(dim1=1, dim2=2).real.amax(1), rows, half_iters)
