from functools import lru_cache
from typing import Annotated

import torch
from annotated_types import Ge, Le
from torch import Tensor, nn

from psgd_bench.suites.problem import Batch, Problem
from psgd_bench.suites.problems.common import Amount

# A growing H is kept at every this many steps, and made up from there.
_STRETCH = 256


@lru_cache(maxsize=4)
def _directions(size: int, stretch: int) -> Tensor:
    """A row u for each step of that stretch, the same for every seed."""
    return torch.rand(_STRETCH, size, dtype=torch.float64, generator=torch.Generator().manual_seed(2**31 + stretch))


class KnownHessian(Problem):
    """½xᵀHx at its minimum, where only a preconditioner has anything to learn. Give optimizers an lr of 0.

    H has 1 on its diagonal and ½ beside it. If `growing`, it starts at ¼ everywhere instead, and gains uuᵀ at each
    step, for u uniform in [0, 1]ⁿ. Each step's H has symmetric Gaussian noise, which adds about `noise` to each entry
    of Hv for a standard Gaussian v.
    """

    stackable = True
    evaluations = 50
    score = "precond_error"

    def __init__(self, size: Annotated[int, Ge(2), Le(64)] = 50, noise: Amount = 0.0, growing: bool = False) -> None:
        self.size, self.noise, self.growing = size, noise, growing
        beside = torch.full((size - 1,), 0.5, dtype=torch.float64)
        tridiagonal = torch.eye(size, dtype=torch.float64) + beside.diag(1) + beside.diag(-1)
        self._kept = [torch.full_like(tridiagonal, 0.25) if growing else tridiagonal]

    def _hessian(self, step: int) -> Tensor:
        if not self.growing:
            return self._kept[0]
        stretch, last = divmod(step, _STRETCH)
        while len(self._kept) <= stretch:
            rows = _directions(self.size, len(self._kept) - 1)
            self._kept.append(self._kept[-1].addmm(rows.T, rows))
        rows = _directions(self.size, stretch)[: last + 1]
        return self._kept[stretch].addmm(rows.T, rows)

    def model(self) -> nn.Module:
        return nn.ParameterList([torch.zeros(self.size)])

    def batch(self, step: int, generator: torch.Generator) -> Batch:
        hessian = self._hessian(step)
        if self.noise:  # The loss sees its symmetric part N, with E[N²] = noise²·I.
            deviation = self.noise * (2 / (self.size + 1)) ** 0.5
            hessian = hessian.add(torch.randn(self.size, self.size, generator=generator), alpha=deviation)
        return (hessian,)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        (x,) = model.parameters()
        return ((batch[0] * x).sum(1) * x).sum() / 2

    def evaluate(self, model: nn.Module) -> dict[str, Tensor]:
        return {"objective": self.loss(model, (self.place(self._hessian(0)),))}

    def preconditioner_error(self, p: Tensor, x: Tensor, step: int, whitening: bool) -> Tensor:
        """‖P(H² + noise²·I)^½ − I‖_F/√n: (T, n, n) → (T,)."""
        if whitening:
            raise ValueError(
                "every gradient of known_hessian is 0, so whitening has nothing to fit: use a Newton class"
            )
        values, vectors = torch.linalg.eigh(self._hessian(step))
        target = (vectors * (values.square() + self.noise**2).sqrt()) @ vectors.T
        residual = p @ target.to(p.device) - torch.eye(self.size, dtype=p.dtype, device=p.device)
        return torch.linalg.matrix_norm(residual) / self.size**0.5
