"""Rotations that keep a stack of factors close to positive definite, leaving QᴴQ as it is.

Each is a step towards the unitary U that maximises Re tr(UQ), along U = exp(tR) with R = (Qᴴ − Q)/s and
s = max|Qᴴ − Q|. As R is skew-Hermitian, Re tr(RQ) = −s·tr(R²)/2 and Re tr(R³Q) = −s·‖R²‖²_F/2.
"""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from psgd._linalg.norms import unit_norm_bound
from psgd._linalg.numerics import (
    cast,
    constant,
    lifted,
    may_read,
    opaque,
    peak,
    shaped_like_first,
    stored,
    surely_below,
    tiny,
)
from psgd._linalg.products import add_product, product

_MATRIX = (1, 2)  # the axes of each member
_HERMITIAN_TO = 1e-3  # max|Qᴴ − Q| over max|Q|, below which more rotations are not worth their cost


def _asymmetry(q: Tensor) -> tuple[Tensor, Tensor]:
    """R (B, n, n) and s (B, 1, 1)."""
    r = stored(q - q.mH)  # In this order it is laid out as q is.
    size = (r.abs() if r.is_complex() else r).amax(_MATRIX, keepdim=True).clamp_min_(tiny(q.dtype))
    return (r.div_(-size) if may_read() else r / -size), size  # In a kernel, writing to `stored` would copy it.


def _slope_and_curvature(q: Tensor, rr: Tensor) -> tuple[Tensor, Tensor]:
    """−tr(R²) = 2·Re tr(RQ)/s and Re tr(R²Q), each (B, 1, 1)."""
    slope = rr.diagonal(dim1=1, dim2=2).real.sum(1).neg_().view(-1, 1, 1)
    return slope, (rr.conj() * q).real.sum(_MATRIX, keepdim=True)


@opaque(shaped_like_first)
def _capped(t: Tensor, r: Tensor, angle_bound: Tensor, max_angle: float) -> Tensor:
    """min(t, max_angle/‖R‖₂). Given the bound t·‖R²‖_F^½ on t‖R‖₂, the norm often needs no estimate."""
    if surely_below(angle_bound, max_angle):
        return t
    return torch.minimum(t, max_angle / unit_norm_bound(r).clamp_min_(1).view(-1, 1, 1))


def second_order(q: Tensor, max_angle: float = 1 / 8) -> Tensor:
    """(I + tR + t²R²/2)·Q, with t from a line search: (B, n, n) → (B, n, n)."""
    r, size = _asymmetry(q)
    rr = product(r, r)
    slope, curvature = _slope_and_curvature(q, rr)
    # Without negative curvature there is no maximum ahead: t is then huge, and the cap decides.
    t = slope.mul_(size).div_(curvature.mul_(constant(-2.0, size.dtype)).clamp_min_(tiny(q.dtype)))
    t = _capped(t, r, vector_norm(rr, dim=_MATRIX, keepdim=True).sqrt_().mul_(t), max_angle)
    return add_product(q, r.addcmul_(rr, t, value=0.5).mul_(t), q, 1.0)


def _third_order(q: Tensor, r: Tensor, size: Tensor, max_angle: float) -> Tensor:
    rr = product(r, r)
    slope, curvature = _slope_and_curvature(q, rr)
    rr_norm = vector_norm(rr, dim=_MATRIX, keepdim=True)
    # t is the positive root of slope/2 + ct − 3‖R²‖²t²/16, in the form that doesn't cancel when c < 0.
    c = curvature.div_(size)
    root = torch.hypot(c, rr_norm * slope.mul(constant(0.375, slope.dtype)).sqrt_())
    t = slope / root.sub_(c).clamp_min_(tiny(q.dtype))
    t = _capped(t, r, rr_norm.sqrt_().mul_(t), max_angle)
    rotation = r.addcmul(rr.addcmul(product(r, rr), t, value=0.25), t, value=0.5).mul_(t)
    return add_product(q, rotation, q, 1.0)


@opaque(shaped_like_first)
def third_order(q: Tensor, max_angle: float, max_steps: int) -> Tensor:
    """Steps of (I + tR + t²R²/2 + t³R³/8)·Q, for each member until it is Hermitian to 0.1%.

    Runs in at least float32: in bfloat16 the line search makes the symmetry worse.
    """
    wide = lifted(q)
    wide = _third_order(wide, *_asymmetry(wide), max_angle)
    for _ in range(max_steps - 1):
        r, size = _asymmetry(wide)
        is_unfinished = size.view(-1) >= peak(wide) * constant(_HERMITIAN_TO, size.dtype)
        if not may_read():
            wide = torch.where(is_unfinished.view(-1, 1, 1), _third_order(wide, r, size, max_angle), wide)
            continue
        flags = is_unfinished.tolist()
        if not any(flags):
            break
        if all(flags):
            wide = _third_order(wide, r, size, max_angle)
        else:
            unfinished = is_unfinished.nonzero().view(-1)
            wide[unfinished] = _third_order(wide[unfinished], r[unfinished], size[unfinished], max_angle)
    return cast(wide, q.dtype)
