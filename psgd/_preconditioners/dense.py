"""The dense preconditioner: one real matrix for a whole vector of parameters."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from psgd._linalg.modes import solve_adjoint
from psgd._linalg.numerics import lifted, tame_
from psgd._preconditioners.geometry import Geometry
from psgd._preconditioners.moves import Fit, RankTwoStep


@dataclass
class Dense:
    """q is (B, n, n) and `lipschitz` (B,). Vectors are (B, n)."""

    geometry: Geometry
    q: Tensor
    lipschitz: Tensor

    def _times_p(self, rows: Tensor) -> Tensor:
        rows = torch.bmm(rows, self.q.mT)
        return rows if self.geometry.fits_p else torch.bmm(rows, self.q)

    def apply(self, xs: Sequence[Tensor]) -> list[Tensor]:
        return [self._times_p(xs[0].unsqueeze(1)).squeeze(1)]

    def fit(self, vs: Sequence[Tensor] | None, hs: Sequence[Tensor], fit: Fit) -> None:
        """One update. E = aaᵀ − bbᵀ stays in rank-two form, and ℓ is exactly ‖a‖² + ‖b‖²."""
        assert vs is not None
        v, h = vs[0], fit.damped(hs[0]).unsqueeze(1)
        if self.geometry.probes == "triangular":
            a, b = torch.bmm(h, self.q.mT), solve_adjoint([self.q], v)
        else:
            a, b = self._times_p(h), v
        probes = torch.cat([a, b.unsqueeze(1)], 1)
        if self.geometry.probes == "scaled":
            probes = torch.bmm(probes, self.q.mT)
        wide = lifted(tame_(probes))
        bound = (wide * wide).sum((1, 2))
        signed = probes * fit.step_size(self.lipschitz, bound, probes)
        signed.select(1, 1).neg_()
        self.geometry._update(self.q, RankTwoStep(signed, probes, overwrites=self.geometry._is_built_in))
