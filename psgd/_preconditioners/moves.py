"""The normalised step μE of one fit, with E = aaᴴ − bbᴴ and μ = lr/L, in each of its representations."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from psgd._linalg.numerics import Rate, as_tensor, at_least, cast, spread, tiny
from psgd._linalg.products import (
    add_product,
    gram_matrix,
    has_bands,
    hermitian_part,
    hermitian_product,
    plus_adjoint,
    product,
)
from psgd._preconditioners.noise import Noise


@dataclass
class Fit:
    """The settings of one preconditioner update."""

    lr: Rate
    beta: Rate
    damping: Rate
    noise: Noise

    def step_size(self, lipschitz: Tensor, bound: Tensor, like: Tensor) -> Tensor:
        """Set L ← max(βL + (1 − β)ℓ, ℓ), both (B,), and return μ = lr/L shaped to scale `like`."""
        bound = cast(bound, lipschitz.dtype)
        torch.maximum(torch.lerp(bound, lipschitz, spread(self.beta, bound)), bound, out=lipschitz)
        floor = 1e4 * tiny(bound.dtype)  # Where L is 0, this keeps μ finite for any lr up to 10⁴.
        mu = torch.div(as_tensor(self.lr, bound), lipschitz.clamp_min(floor))
        mu = cast(mu, like.dtype.to_real())
        return mu.unsqueeze(1) if like.ndim == 2 else mu.view(-1, *(1,) * (like.ndim - 1))

    def damped(self, h: Tensor, noise: Tensor | None = None) -> Tensor:
        """h + (damping + ε|h|)·noise, which keeps P below 1/damping. ε is the dtype's resolution."""
        info = torch.finfo(h.dtype)
        # With no damping at all, zero gradients would let P grow until it overflows.
        floor = info.smallest_normal**0.5
        damping = at_least(self.damping, floor)
        width = h.abs()
        torch.add(as_tensor(damping, width), width, alpha=info.eps, out=width)
        return torch.addcmul(h, width, self.noise.dither(h) if noise is None else noise)


class Step(Protocol):
    """What a geometry may do with μE. q is a stack of factors, diagonal or dense, and is left unchanged."""

    def left(self, q: Tensor, scale: float = 1.0) -> Tensor:
        """Q − scale·μEQ."""

    def right(self, q: Tensor, scale: float = 1.0) -> Tensor:
        """Q − scale·μQE."""

    def upper(self, q: Tensor) -> Tensor:
        """Q − μ·triu(E)·Q."""

    def hermitian(self, q: Tensor) -> Tensor:
        """(Q + Qᴴ)/2."""

    def both_sides(self, q: Tensor, scale: float = 1.0) -> Tensor:
        """(I − scale·μE)Q(I − scale·μE), for a Hermitian Q. Rounding leaves it exactly Hermitian.

        On large Kron factors it is quicker than `left` and then `right`. With a scale of 0.5 it is QUAD.
        """
        return self.hermitian(self.right(self.left(q, scale), scale))


@dataclass
class DiagonalStep(Step):
    """μE and Q are (B, n), so everything commutes. Subtracting rounds better than scaling by a gain."""

    error: Tensor

    def left(self, q: Tensor, scale: float = 1.0) -> Tensor:
        return torch.addcmul(q, self.error, q, value=-scale)

    right = left

    def upper(self, q: Tensor) -> Tensor:
        return self.left(q)

    def hermitian(self, q: Tensor) -> Tensor:
        return q


class _SquareStep(Step):
    def hermitian(self, q: Tensor) -> Tensor:
        return hermitian_part(q)


@dataclass
class MatrixStep(_SquareStep):
    """μE and Q are (B, n, n)."""

    error: Tensor

    def left(self, q: Tensor, scale: float = 1.0) -> Tensor:
        return add_product(q, self.error, q, -scale)

    def right(self, q: Tensor, scale: float = 1.0) -> Tensor:
        return add_product(q, q, self.error, -scale)

    def upper(self, q: Tensor) -> Tensor:
        return add_product(q, self.error.triu(), q, -1.0)

    def both_sides(self, q: Tensor, scale: float = 1.0) -> Tensor:
        if not has_bands(q):  # Half precision has none, and there 1 − μE would round to 1.
            return super().both_sides(q, scale)
        side = self.error * -scale
        side.diagonal(dim1=1, dim2=2).add_(1)
        return hermitian_product(product(side, q), side.mH)


@dataclass
class ThinStep(_SquareStep):
    """μE = AAᴴ − γI, for A (B, n, m) with m well below n, and γ (B, 1, 1). A move costs O(n²m), and not O(n³)."""

    a: Tensor
    gamma: Tensor

    def left(self, q: Tensor, scale: float = 1.0) -> Tensor:
        return add_product(q * (scale * self.gamma), self.a, product(self.a.mH, q), -scale).add_(q)

    def right(self, q: Tensor, scale: float = 1.0) -> Tensor:
        return add_product(q * (scale * self.gamma), product(q, self.a), self.a.mH, -scale).add_(q)

    def upper(self, q: Tensor) -> Tensor:
        return add_product(q * self.gamma, gram_matrix(self.a).triu_(), q, -1.0).add_(q)

    def both_sides(self, q: Tensor, scale: float = 1.0) -> Tensor:
        """H + Hᴴ, where H = c²Q/2 − sAWᴴ and W = cQA − sA(AᴴQA)/2, with s the scale and c = 1 + sγ."""
        a, growth = self.a, scale * self.gamma
        qa = product(q, a)
        w = add_product(qa.addcmul(qa, growth), a, hermitian_product(a.mH, qa), -scale / 2)
        change = product(a, w.mul_(-scale).mH).addcmul_(q, growth.addcmul(growth, growth, value=0.5))
        return plus_adjoint(change.add_(q, alpha=0.5))


@dataclass
class RankTwoStep(_SquareStep):
    """μE = SᵀW for real W = [a; b] and S = μ[a; −b], both (B, 2, n). Every move costs O(n²)."""

    signed: Tensor
    probes: Tensor
    # For a move that never looks at its input again, this saves two passes over Q.
    overwrites: bool = False

    def _minus(self, q: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
        return q.baddbmm_(a, b, alpha=-scale) if self.overwrites else torch.baddbmm(q, a, b, alpha=-scale)

    def left(self, q: Tensor, scale: float = 1.0) -> Tensor:
        return self._minus(q, self.signed.mT, torch.bmm(self.probes, q), scale)

    def right(self, q: Tensor, scale: float = 1.0) -> Tensor:
        return self._minus(q, torch.bmm(self.signed, q.mT).mT, self.probes, scale)

    def upper(self, q: Tensor) -> Tensor:
        """By bands of rows from the bottom up, carrying the running sum WQ of the rows below."""
        band = 64  # The work within a band grows with its height, and the number of calls falls with it.
        moved = []
        below = None
        for start in reversed(range(0, q.shape[1], band)):
            rows = q[:, start : start + band]
            signed, probes = self.signed[..., start : start + band].mT, self.probes[..., start : start + band]
            new = torch.baddbmm(rows, torch.bmm(signed, probes).triu_(), rows, alpha=-1)
            moved.append(new if below is None else new.baddbmm_(signed, below, alpha=-1))
            if start:
                below = torch.bmm(probes, rows) if below is None else below.baddbmm_(probes, rows)
        return moved[0] if len(moved) == 1 else torch.cat(moved[::-1], 1)
