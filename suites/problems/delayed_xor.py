from typing import Annotated

import torch
from annotated_types import Ge, Le
from torch import Tensor, nn
from torch.nn import functional

from psgd_bench.suites.problem import Batch, Problem
from psgd_bench.suites.problems.common import Size, widened


class _Recurrent(nn.Module):
    """h ← tanh(W·[x, h, 1]), with one matrix, so that a Kron factor sees all its inputs together."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        recurrent = nn.init.orthogonal_(torch.empty(hidden, hidden))
        self.weight = nn.Parameter(torch.cat([0.3 * torch.randn(2, hidden), recurrent, torch.zeros(1, hidden)]))
        self.head = nn.Linear(hidden, 1)

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = (x @ self.weight[:2] + self.weight[-1]).unbind(1)
        state, recurrent = first.tanh(), self.weight[2:-1]
        for drive in rest:
            state = (drive + state @ recurrent).tanh()
        return self.head(state)[:, 0]


class DelayedXor(Problem):
    """A plain RNN reads random bits, and gives the XOR of two marked ones in the first half. Guessing scores ln 2."""

    stackable = True

    def __init__(
        self, length: Annotated[int, Ge(4), Le(100_000)] = 16, hidden: Size = 16, batch_size: Size = 64
    ) -> None:
        self.length, self.hidden, self.batch_size = length, hidden, batch_size
        generator = torch.Generator().manual_seed(2**31)
        self._validation, self._test = self._sequences(512, generator), self._sequences(512, generator)

    def _sequences(self, count: int, generator: torch.Generator) -> Batch:
        """Inputs (count, length, 2), of ±1 bits and marks, and labels (count,)."""
        bits = torch.randint(2, (count, self.length), generator=generator) * 2.0 - 1
        quarter = self.length // 4
        marked = torch.randint(quarter, (count, 2), generator=generator) + torch.tensor([0, quarter])
        marks = torch.zeros_like(bits).scatter_(1, marked, 1.0)
        return torch.stack([bits, marks], 2), -bits.gather(1, marked).prod(1)

    def model(self) -> nn.Module:
        return _Recurrent(self.hidden)

    def batch(self, step: int, generator: torch.Generator) -> Batch:
        return self._sequences(self.batch_size, generator)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return functional.softplus(widened(-batch[1] * model(batch[0]))).mean()

    def evaluate(self, model: nn.Module) -> dict[str, Tensor]:
        return {"val_loss": self.loss(model, tuple(map(self.place, self._validation)))}

    def test(self, model: nn.Module) -> dict[str, Tensor]:
        return {"test_loss": self.loss(model, tuple(map(self.place, self._test)))}
