"""The low-rank preconditioner, Q = (I + UVᵀ)·diag(d), for a whole vector of real parameters."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, baddbmm, bmm
from torch.linalg import vector_norm

from psgd._linalg.numerics import SAFE_TO_SUM, cast, constant, lifted, peak, tame_, tiny
from psgd._preconditioners.moves import Fit

# Small, because exp(±E) is expanded to second order only.
_BALANCE_RATE = 0.05


def low_rank_product(ut: Tensor, vt: Tensor, rows: Tensor) -> Tensor:
    """(I + UVᵀ)·x for each row x: Uᵀ and Vᵀ (B, r, n), rows (B, k, n)."""
    return baddbmm(rows, bmm(rows, vt.mT), ut)


@dataclass
class LowRank:
    """Uᵀ and Vᵀ are (B, r, n), which keeps the long axis contiguous; d is (B, 1, n), and each L (B,)."""

    ut: Tensor
    vt: Tensor
    d: Tensor
    lipschitz: Sequence[Tensor]  # of U, V and d

    def times_p(self, rows: Tensor) -> Tensor:
        """QᵀQ·x for each row x of (B, k, n)."""
        return low_rank_product(self.vt, self.ut, low_rank_product(self.ut, self.vt, self.d * rows)) * self.d

    def apply(self, xs: Sequence[Tensor]) -> list[Tensor]:
        return [self.times_p(xs[0].unsqueeze(1)).squeeze(1)]

    def _balance(self) -> None:
        """Bring UᵀU and VᵀV together by U ← U·exp(−E)/ρ and V ← ρV·exp(E), which keeps UVᵀ."""
        grams = torch.stack([bmm(self.ut, self.ut.mT), bmm(self.vt, self.vt.mT)])
        traces = grams.diagonal(dim1=2, dim2=3).sum(2).clamp_min_(tiny(grams.dtype)).view(2, -1, 1, 1)
        shape_u, shape_v = grams.div_(traces).unbind()
        rho = torch.div(*traces.unbind()).pow_(0.25)
        e = shape_u.sub_(shape_v).mul_(constant(_BALANCE_RATE, rho.dtype))
        for factor, generator, gain in ((self.ut, -e, rho.reciprocal()), (self.vt, e, rho)):
            torch.mul(baddbmm(factor, baddbmm(generator, e, e, alpha=0.5), factor), gain, out=factor)

    def fit(self, vs: Sequence[Tensor] | None, hs: Sequence[Tensor], fit: Fit, damp: bool = True) -> None:
        """One update of d, and of U or V on a coin flip, from the probes a = Qh and b = Q⁻ᵀv."""
        v = fit.noise.normal(hs[0]) if vs is None else vs[0]
        h = fit.damped(hs[0], v if vs is None else None) if damp else hs[0]
        v, h = v.unsqueeze(1), h.unsqueeze(1)
        ut, vt, d = self.ut, self.vt, self.d
        a, b = tame_(d * h), v / d
        if ut.shape[1] == 0:
            self._fit_diagonal(a * a, tame_(b) * b, fit)
            return
        self._balance()
        core = bmm(vt, ut.mT)  # I + VᵀU, the matrix that Woodbury's identity inverts
        core.diagonal(dim1=1, dim2=2).add_(constant(1.0, core.dtype))
        inverse = cast(torch.linalg.inv_ex(lifted(core)).inverse, core.dtype)
        scaled_h, scaled_v = a, b
        a = low_rank_product(ut, vt, a)
        b = tame_(baddbmm(b, bmm(bmm(b, ut.mT), inverse), vt, alpha=-1))
        h_p_h = low_rank_product(vt, ut, a).mul_(scaled_h)
        v_inverse_p_v = baddbmm(b, bmm(bmm(b, vt.mT), inverse.mT), ut, alpha=-1).mul_(scaled_v)
        self._fit_diagonal(h_p_h, tame_(v_inverse_p_v, SAFE_TO_SUM), fit)

        probes = torch.cat([a, b], 1)
        moves_u = fit.noise.coin(0.5)
        other = vt if moves_u else ut
        weights = bmm(probes, other.mT)  # (B, 2, r)
        bound = (vector_norm(probes, dim=2) * vector_norm(bmm(weights, other), dim=2)).sum(1)
        signed = weights * fit.step_size(self.lipschitz[0 if moves_u else 1], bound, weights)
        signed.select(1, 1).neg_()
        if moves_u:  # U ← U − μ(aaᵀ − bbᵀ)V(I + VᵀU)
            ut.baddbmm_(bmm(signed, core).mT, probes, alpha=-1)
        else:  # V ← V − μ(I + VUᵀ)(aaᵀ − bbᵀ)U
            vt.baddbmm_(signed.mT, baddbmm(probes, weights, vt), alpha=-1)

    def _fit_diagonal(self, h_p_h: Tensor, v_inverse_p_v: Tensor, fit: Fit) -> None:
        """d ← d − μ(h∘Ph − v∘P⁻¹v)∘d."""
        mu = fit.step_size(self.lipschitz[2], peak(h_p_h) + peak(v_inverse_p_v), self.d)
        self.d.addcmul_(h_p_h.sub_(v_inverse_p_v).mul_(mu), self.d, value=-1)
