"""PSGD's rivals at fitting P ≈ H⁻¹ to pairs (v, Hv). They fit, and never move the parameter."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


class Fitter(torch.optim.Optimizer):
    """For a quadratic in one tensor, where a difference of two gradients is Hv. It keeps an (n, n) matrix, from I."""

    def __init__(self, params: Iterable[Tensor], **defaults: Any) -> None:
        super().__init__(params, defaults)
        tensors = [p for group in self.param_groups for p in group["params"]]
        if len(tensors) != 1:
            raise ValueError(f"{type(self).__name__} takes a model of one tensor")
        matrix = torch.eye(tensors[0].numel(), dtype=tensors[0].dtype, device=tensors[0].device)
        self.state[tensors[0]].update(matrix=matrix, step=0, seed=int(torch.randint(2**31, ())))

    def _fit(self, state: dict[str, Any], v: Tensor, h: Tensor) -> None:
        raise NotImplementedError

    def _preconditioner(self, matrix: Tensor) -> Tensor:
        return matrix

    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        x: Any
        ((x, state),) = self.state.items()
        state["step"] += 1
        v = torch.randn(x.shape, generator=torch.Generator().manual_seed(state["seed"] + state["step"])).to(x)
        loss, gradient, start = closure(), x.grad, x.clone()
        x.add_(v)
        closure()
        x.copy_(start)
        self._fit(state, v.flatten(), (x.grad - gradient).flatten())
        return loss

    def preconditioner(self) -> Tensor:
        (state,) = self.state.values()
        return self._preconditioner(state["matrix"])


class BFGS(Fitter):
    """P ← (I − ρvhᵀ)·P·(I − ρhvᵀ) + ρvvᵀ, with ρ = 1/vᵀh. h changes sign where ρ would be negative."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        super().__init__(params)

    def _fit(self, state: dict[str, Any], v: Tensor, h: Tensor) -> None:
        p, curvature = state["matrix"], v @ h
        scaled = h / curvature
        p.addr_(p @ scaled, v, alpha=-1)
        p.addr_(v, v / curvature.abs() - scaled @ p)


class ClosedForm(Fitter):
    """P = C^(−½), where C is the mean of I and every hhᵀ. Past `window` pairs, the older ones fade."""

    def __init__(self, params: Iterable[Tensor], window: float = float("inf")) -> None:
        if not window >= 1:
            raise ValueError(f"window must be at least 1, got {window}")
        super().__init__(params, window=window)
        for state in self.state.values():  # In float32, rounding makes a long mean drift.
            state["matrix"] = state["matrix"].double()

    def _fit(self, state: dict[str, Any], v: Tensor, h: Tensor) -> None:
        weight = 1 / min(state["step"] + 1, self.param_groups[0]["window"])
        state["matrix"].addr_(h.double(), h.double(), beta=1 - weight, alpha=weight)

    def _preconditioner(self, matrix: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(matrix)
        return (vectors * values.rsqrt()) @ vectors.T
