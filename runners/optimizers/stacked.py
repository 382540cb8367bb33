"""torch's SGD, Adam and AdamW for a stack of trials. torch's own take one value of each setting."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from psgd._harness import StackedBaseline, is_on, spread


def _refuse_variants(options: dict[str, Any]) -> None:
    if options.get("maximize") or options.get("amsgrad"):
        raise NotImplementedError("maximize and amsgrad are not stacked")


class SGD(StackedBaseline, per_trial=("lr", "momentum", "dampening", "weight_decay")):
    """m ← βm + (1 − dampening)·g, with m = g at first; p ← p − lr·m, or with Nesterov p − lr·(g + βm)."""

    def __init__(self, params: list[Tensor], **options: Any) -> None:
        super().__init__(params, options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        _refuse_variants(param_group)

    def initial_state(self, param: Tensor) -> dict[str, Any]:
        return {"step": 0, "shape": list(param.shape)}

    def moved(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        if is_on(group["momentum"]):
            if "momentum" not in state:
                state["momentum"] = p.new_zeros(state["shape"])
            beta = spread(group["momentum"], p)
            added = g * spread(1 - group["dampening"], p) if state["step"] else g
            m = state["momentum"].view_as(p).mul_(beta).add_(added)
            g = g + m * beta if group["nesterov"] else m
        state["step"] += 1
        return p - g * spread(group["lr"], p)


class Adam(StackedBaseline, per_trial=("lr", "betas", "eps", "weight_decay")):
    """p ← p − lr·m̂/(√v̂ + eps), for bias-corrected averages m̂ of g and v̂ of g²."""

    def __init__(self, params: list[Tensor], **options: Any) -> None:
        super().__init__(params, options)
        self._known: dict[tuple[int, int, torch.dtype], list[Any]] = {}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        _refuse_variants(param_group)
        param_group["shrink"] = None
        if param_group.get("decoupled_weight_decay", True):  # The base class would add the decay to the gradient.
            param_group.update(shrink=param_group["weight_decay"], weight_decay=0.0)

    def initial_state(self, param: Tensor) -> dict[str, Any]:
        return {"step": 0, "mean": torch.zeros_like(param), "square": torch.zeros_like(param)}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._known.clear()
        return super().step(closure)

    def _coefficients(self, p: Tensor, group: dict[str, Any], step: int) -> list[Any]:
        """Parameters share them, as working them out costs more than a small one's update."""
        if (key := (id(group), step, p.dtype)) not in self._known:
            lr, (first, second), shrink = group["lr"], group["betas"], group["shrink"]
            kept = 1 - lr * shrink if shrink is not None and is_on(shrink) else None
            rates = [1 - first, 1 - second, (1 - second**step) ** 0.5, group["eps"], lr / (1 - first**step)]
            self._known[key] = [None if rate is None else spread(rate, p) for rate in (*rates, kept)]
        return self._known[key]

    def moved(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        state["step"] += 1
        into_mean, into_square, correction, eps, rate, kept = self._coefficients(p, group, state["step"])
        mean = state["mean"].view_as(p).lerp_(g, into_mean)
        square = state["square"].view_as(p).lerp_(g * g, into_square)
        scale = square.sqrt().div_(correction).add_(eps)
        return (p if kept is None else p * kept) - (mean / scale).mul_(rate)


AdamW = Adam  # Its options have no decoupled_weight_decay, which then counts as true.
