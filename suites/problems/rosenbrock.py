from typing import Annotated

import torch
from annotated_types import Ge, Le
from torch import Tensor, nn

from psgd_bench.suites.problem import Batch, Problem


class Rosenbrock(Problem):
    """Rosenbrock's valley, Σ 100(xᵢ₊₁ − xᵢ²)² + (1 − xᵢ)², from (−1.2, 1, −1.2, …) plus noise of size 0.1."""

    stackable = True
    evaluations = 50

    def __init__(self, dim: Annotated[int, Ge(2), Le(10_000_000)] = 2) -> None:
        self.dim = dim

    def model(self) -> nn.Module:
        start = torch.where(torch.arange(self.dim) % 2 == 0, -1.2, 1.0)
        return nn.ParameterList([start + 0.1 * torch.randn(self.dim)])

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        (x,) = model.parameters()
        return (100 * (x[1:] - x[:-1].square()).square() + (1 - x[:-1]).square()).sum()
