"""The convection and reaction problems of Rathore et al., "Challenges in Training PINNs" (arXiv:2402.01868)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Literal, cast

import torch
from annotated_types import Ge, Le
from torch import Tensor, nn
from torch.nn import functional

from psgd_bench.suites.problem import Batch, Problem, epoch_indices
from psgd_bench.suites.problems.common import Size, widened

# The grid's points along x ∈ [0, 2π] and t ∈ [0, 1]. The error is taken at every second x.
GRID_X, GRID_T = 257, 101
INNER_POINTS = (GRID_X - 2) * (GRID_T - 1)


@dataclass(frozen=True)
class Convection:
    """∂u/∂t + β ∂u/∂x = 0, from u(x, 0) = sin x."""

    beta: float = 40.0

    @property
    def speed(self) -> float:
        return self.beta

    def residual(self, u: Tensor, rate: Tensor) -> Tensor:
        return rate

    def solution(self, x: Tensor, t: Tensor) -> Tensor:
        return (x - self.beta * t).sin()


@dataclass(frozen=True)
class Reaction:
    """∂u/∂t = ρ u (1 − u), from a bell at x = π with a deviation of π/4."""

    rho: float = 5.0
    speed = 0.0

    def residual(self, u: Tensor, rate: Tensor) -> Tensor:
        return rate - self.rho * u * (1 - u)

    def solution(self, x: Tensor, t: Tensor) -> Tensor:
        bell = (-8 * (x / math.pi - 1).square()).exp()
        return bell / (bell + (1 - bell) * (-self.rho * t).exp())


class Network(nn.Module):
    """Points (x, t) to u and its rate ∂u/∂t + speed × ∂u/∂x: (N, 2) → (N,), (N,).

    The rate is carried forward beside the values, as ḣ = (1 − h²) ⊙ W ġ for h = tanh(W g + b). That is faster than
    autograd, and works under `no_grad` and `vmap`.
    """

    direction: Tensor

    def __init__(self, layers: int, width: int, speed: float) -> None:
        super().__init__()
        *hidden, head = linears = [nn.Linear(*sizes) for sizes in pairwise([2, *[width] * layers, 1])]
        for linear in linears:
            nn.init.xavier_normal_(linear.weight)
            nn.init.zeros_(linear.bias)
        self.layers, self.head = nn.ModuleList(hidden), head
        self.register_buffer("direction", torch.tensor([[speed, 1.0]], dtype=torch.float64), persistent=False)

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        h, rate = points, self.direction
        for layer in cast(Iterable[nn.Linear], self.layers):
            h = layer(h).tanh()
            rate = (1 - h * h) * functional.linear(rate, layer.weight)
        return self.head(h)[:, 0], functional.linear(rate, self.head.weight)[:, 0]


class PINN(Problem):
    """A physics-informed network for convection or reaction, scored by its relative L2 error from the exact solution.

    The equation holds for 0 ≤ x ≤ 2π and 0 ≤ t ≤ 1, and `coefficient` is its β or ρ:

        convection   ∂u/∂t + β ∂u/∂x = 0    u(x, 0) = sin x                β is 40 by default
        reaction     ∂u/∂t = ρ u (1 − u)    u(x, 0) = exp(−8 (x/π − 1)²)   ρ is 5 by default

    The network has `layers` tanh layers of `width` units. The loss is the sum of three mean squares: the residual, the
    error at t = 0, and the difference between x = 0 and x = 2π. The residual is taken at `points` of the 25,500 inner
    points of a 257 × 101 grid. Each seed draws them once, and every step uses them all.

    The score, `relative_l2_error`, is ‖u − u*‖ / ‖u*‖ on a 129 × 101 grid. Near 1, the network is no better than zero.
    Both equations have such a plateau, and a short run may never leave it. A β of 10 makes convection much easier.

    The set-up is that of github.com/pratikrathore8/opt_for_pinns, which trains widths from 50 to 400 for 41,000 steps.
    Its error counts two corners of the grid twice, and ours counts them once.
    """

    stackable = True

    def __init__(
        self,
        equation: Literal["convection", "reaction"] = "convection",
        coefficient: Annotated[float, Ge(0), Le(1000)] | None = None,
        width: Size = 50,
        layers: Size = 3,
        points: Annotated[int, Ge(1), Le(INNER_POINTS)] = 10_000,
    ) -> None:
        given = [] if coefficient is None else [coefficient]
        self.equation = Convection(*given) if equation == "convection" else Reaction(*given)
        self.width, self.layers, self.points = width, layers, points
        x = torch.linspace(0, 2 * math.pi, GRID_X, dtype=torch.float64)
        t = torch.linspace(0, 1, GRID_T, dtype=torch.float64)
        self._inner = torch.cartesian_prod(x[1:-1], t[1:])
        self._edges = torch.cat([torch.cartesian_prod(*edge) for edge in [(x, t[:1]), (x[:1], t), (x[-1:], t)]])
        self._grid = torch.cartesian_prod(x[::2], t)
        self._exact = self.equation.solution(*self._grid.T)

    def model(self) -> nn.Module:
        return Network(self.layers, self.width, self.equation.speed)

    def batch(self, step: int, generator: torch.Generator) -> Batch:
        """The points inside, at t = 0, at x = 0 and at x = 2π."""
        return (torch.cat([self._inner[epoch_indices(INNER_POINTS, self.points, 0, generator)], self._edges]),)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """The sum of the mean squares of the residual, of u(x, 0) − u₀(x) and of u(0, t) − u(2π, t)."""
        u, rate = map(widened, model(batch[0]))
        inside, start, left, right = u.split([self.points, GRID_X, GRID_T, GRID_T])
        wanted = self.equation.solution(*widened(batch[0][self.points : self.points + GRID_X]).T)
        residual = self.equation.residual(inside, rate[: self.points])
        return residual.square().mean() + (start - wanted).square().mean() + (left - right).square().mean()

    def evaluate(self, model: nn.Module) -> dict[str, Tensor]:
        """‖u − u*‖ / ‖u*‖ over the grid."""
        u = widened(model(self.place(self._grid))[0])
        exact = self._exact.to(u.device, u.dtype)
        return {"relative_l2_error": (u - exact).norm() / exact.norm()}
