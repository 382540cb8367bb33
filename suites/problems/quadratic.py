import math
from typing import Annotated, Literal

import torch
from annotated_types import Ge, Le
from torch import Tensor, nn

from psgd_bench.suites.problem import Batch, Problem
from psgd_bench.suites.problems.common import Amount, Size


class Quadratic(Problem):
    """A noisy quadratic in a size × size matrix x, whose exact preconditioner is known.

    The loss is ½ Σ wᵢ (A(x − noise·ξ))ᵢ², with H = AᵀA, Gaussian ξ and wᵢ ~ N(1, hessian_noise²). H is a
    Kronecker product, full, or the identity plus `rank` directions, and turns by `drift` radians a step.
    x starts at `start` times Gaussian noise. H stays in float64, so `dtype` rounds only the optimizer's side.

    Every PSGD trial records `precond_error`, which may be the `score`. It is ‖PH − I‖_F/√n for Newton, and
    ‖PCP − I‖_F/√n for whitening, where C = E[ggᵀ]. These are different measures, so verdicts stay within a criterion.
    """

    stackable = True
    evaluations = 30

    def __init__(
        self,
        structure: Literal["kronecker", "full", "low_rank"] = "kronecker",
        size: Annotated[int, Ge(2), Le(64)] = 6,
        condition: Annotated[float, Ge(1), Le(1e30)] = 100.0,
        rank: Size = 3,
        noise: Amount = 0.1,
        hessian_noise: Amount = 0.0,
        drift: Amount = 0.0,
        start: Amount = 1.0,
        score: Literal["objective", "precond_error"] = "objective",
    ) -> None:
        if structure == "low_rank" and rank >= size * size:
            raise ValueError(f"rank must be below the number of parameters, {size * size}")
        self.size, self.noise, self.hessian_noise = size, noise, hessian_noise
        self.drift, self.start, self.score = drift, start, score
        generator = torch.Generator().manual_seed(2**31)

        def gaussian(side: int) -> Tensor:
            return torch.randn(side, side, dtype=torch.float64, generator=generator)

        def root(exponents: Tensor) -> Tensor:
            basis = torch.linalg.qr(gaussian(len(exponents))).Q.contiguous()
            return condition ** (exponents.double()[:, None] / 2) * basis

        # Eigenvalues run from condition^−½ to condition^½.
        if structure == "kronecker":
            self._root = torch.kron(*(root(torch.linspace(-0.25, 0.25, size)) for _ in range(2)))
        elif structure == "full":
            self._root = root(torch.linspace(-0.5, 0.5, size * size))
        else:
            self._root = root(
                torch.cat([torch.linspace(0.5, -0.5, rank + 1), torch.full((size * size - rank - 1,), -0.5)])
            )
        skews = [(x := gaussian(size)) - x.T for _ in range(2)]
        self._spins = torch.stack([skew / torch.linalg.matrix_norm(skew, 2) / 2 for skew in skews])

    def _root_at(self, step: int) -> Tensor:
        """A, (n, n). It turns by a Kronecker product of rotations, so H keeps its structure and spectrum."""
        if not self.drift:
            return self._root
        return self._root @ torch.kron(*torch.linalg.matrix_exp(self._spins * (self.drift * step)).contiguous())

    def place(self, x: Tensor) -> Tensor:
        return x.to(self.device)

    def model(self) -> nn.Module:
        return nn.ParameterList([self.start * torch.randn(self.size, self.size)])

    def batch(self, step: int, generator: torch.Generator) -> Batch:
        shift, weights = torch.randn(2, self.size**2, dtype=torch.float64, generator=generator)
        return self._root_at(step), self.noise * shift, 1 + self.hessian_noise * weights

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        root, shift, weights = batch
        (x,) = model.parameters()
        return ((root * (x.double().flatten() - shift)).sum(1).square() * weights).sum() / 2

    def evaluate(self, model: nn.Module) -> dict[str, Tensor]:
        """xᵀHx/2, without noise and with the first H."""
        (x,) = model.parameters()
        return {"objective": (self.place(self._root) @ x.double().flatten()).square().sum() / 2}

    def preconditioner_error(self, p: Tensor, x: Tensor, step: int, whitening: bool) -> Tensor:
        """‖PH − I‖_F/√n, or for whitening ‖PCP − I‖_F/√n with C = E[ggᵀ] at x: (T, n, n), (T, n) → (T,)."""
        root, eye = self.place(self._root_at(step)), torch.eye(self.size**2, dtype=p.dtype, device=p.device)
        if whitening:
            inner = root @ (x[:, :, None] * x[:, None, :] + self.noise**2 * eye) @ root.T
            residual = p @ root.T @ (inner * (1 + self.hessian_noise**2 * eye)) @ root @ p.mT
        else:
            residual = p @ root.T @ root
        return torch.linalg.matrix_norm(residual - eye) / math.sqrt(len(eye))
