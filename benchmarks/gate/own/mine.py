"""A user's two problems and optimizer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from psgd_bench.suites import Problem


class _Plane(Problem):
    stackable = True

    def __init__(self) -> None:
        self.held_out = torch.randn(256, 2, generator=torch.Generator().manual_seed(1))

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 1))

    def batch(self, step: int, generator: torch.Generator) -> tuple[Tensor]:
        return (torch.randn(32, 2, generator=generator),)


class Waves(_Plane):
    def loss(self, model: nn.Module, batch: tuple[Tensor]) -> Tensor:
        (x,) = batch
        return functional.mse_loss(model(x)[:, 0], torch.sin(2 * x[:, 0]) + x[:, 1] / 2)

    def evaluate(self, model: nn.Module) -> dict[str, Tensor]:
        return {"val_loss": self.loss(model, (self.place(self.held_out),))}


class Rings(_Plane):
    """Its score is maximised, and moves in jumps."""

    def _margins(self, model: nn.Module, x: Tensor) -> Tensor:
        return model(x)[:, 0] * torch.sign(x.norm(dim=1) - 1.2)

    def loss(self, model: nn.Module, batch: tuple[Tensor]) -> Tensor:
        return functional.softplus(-self._margins(model, batch[0])).mean()

    def evaluate(self, model: nn.Module) -> dict[str, Tensor]:
        return {"val_acc": (self._margins(model, self.place(self.held_out)) > 0).float().mean()}


class NoisySign(torch.optim.Optimizer):
    """Sign descent with dither from the global generator. `burnt` draws give it another noise stream."""

    def __init__(self, params: Iterable[Tensor], lr: float = 0.01, burnt: int = 0) -> None:
        super().__init__(params, {"lr": lr, "burnt": burnt})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            torch.rand(group["burnt"])
            for p in group["params"]:
                average = self.state[p].setdefault("average", torch.zeros_like(p)).lerp_(p.grad, 0.2)
                p.sub_((average * (1 + torch.randn_like(p) / 2)).sign(), alpha=group["lr"])
