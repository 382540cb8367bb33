"""The normalised step μE of one fit, with E = aaᴴ − bbᴴ and μ = lr/L, in its three representations."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from psgd._linalg.numerics import Rate, as_tensor, at_least, cast, constant, spread, tiny
from psgd._linalg.products import add_product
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
    """What a geometry may do with μE. q is a stack of factors, and is left unchanged."""

    def left(self, q: Tensor, scale: float = 1.0) -> Tensor:
        """Q − scale·μEQ."""

    def right(self, q: Tensor, scale: float = 1.0) -> Tensor:
        """Q − scale·μQE."""

    def upper(self, q: Tensor) -> Tensor:
        """Q − μ·triu(E)·Q."""

    def hermitian(self, q: Tensor) -> Tensor:
        """(Q + Qᴴ)/2."""


@dataclass
class DiagonalStep:
    """μE and Q are (B, n), so everything commutes. Subtracting rounds better than scaling by a gain."""

    error: Tensor

    def left(self, q: Tensor, scale: float = 1.0) -> Tensor:
        return torch.addcmul(q, self.error, q, value=-scale)

    right = left

    def upper(self, q: Tensor) -> Tensor:
        return self.left(q)

    def hermitian(self, q: Tensor) -> Tensor:
        return q


class _SquareStep:
    def hermitian(self, q: Tensor) -> Tensor:
        return (q + q.mH).mul_(constant(0.5, q.dtype))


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
