import torch
from torch import Tensor, nn

from psgd_bench.suites.problem import Batch, Problem
from psgd_bench.suites.problems.common import Size, widened


def _composed(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Σᵣ aᵣ ⊗ bᵣ ⊗ cᵣ, unfolded: (R, I), (R, J), (R, K) → (I·J, K)."""
    return (a[:, :, None] * b[:, None, :]).flatten(1).T @ c


class TensorDecomposition(Problem):
    """The mean squared error of a rank-R fit to a fixed random three-way tensor of that rank. The minimum is 0."""

    stackable = True
    evaluations = 50

    def __init__(self, shape: tuple[Size, Size, Size] = (10, 20, 30), rank: Size = 5) -> None:
        self.shape, self.rank = shape, rank
        generator = torch.Generator().manual_seed(2**31)
        self._target = _composed(*(torch.randn(rank, n, dtype=torch.float64, generator=generator) for n in shape))

    def model(self) -> nn.Module:
        return nn.ParameterList([0.3 * torch.randn(self.rank, size) for size in self.shape])

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return widened(_composed(*model.parameters()) - self.place(self._target)).square().mean()
