from typing import Annotated

import torch
from annotated_types import Ge, Le
from torch import Tensor, nn

from psgd_bench.suites.problem import Batch, Problem


class StreamingRegression(Problem):
    """Noiseless linear regression in two dimensions, on one fresh sample a step.

    The loss is ½(aᵀx)² for a ~ N(0, diag(1, 1/condition)). x is the weights' error, so that rounding sets no
    floor, and starts as Gaussian noise. The score is the loss's expectation.
    """

    stackable = True

    def __init__(self, condition: Annotated[float, Ge(1), Le(1e30)] = 16.0) -> None:
        self._deviations = torch.tensor([1.0, condition**-0.5], dtype=torch.float64)

    def model(self) -> nn.Module:
        return nn.ParameterList([torch.randn(2)])

    def batch(self, step: int, generator: torch.Generator) -> Batch:
        return (self._deviations * torch.randn(2, dtype=torch.float64, generator=generator),)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        (x,) = model.parameters()
        return (batch[0] * x).sum().square() / 2

    def evaluate(self, model: nn.Module) -> dict[str, Tensor]:
        (x,) = model.parameters()
        return {"objective": (self.place(self._deviations) * x).square().sum() / 2}
