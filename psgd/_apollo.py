"""Apollo, by Xuezhe Ma (arXiv:2009.13586)."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from psgd._linalg.numerics import cast, p_norm, spread, tiny
from psgd._step.base import Params
from psgd._step.first_order import FirstOrder
from psgd._step.options import BELOW_ONE, FLAG, FRACTION, NON_NEGATIVE, POSITIVE, Rule


class Apollo(FirstOrder):
    """A diagonal quasi-Newton method. For each tensor, on step t:

        Δ = (g − m)(1 − β)/(1 − βᵗ),  m ← m + Δ
        s = ‖d‖₄ + eps,  u = d/s
        B ← B − (uᵀΔ/s + uᵀBu)·u²
        d ← m / max(|B|, rebound),  p ← p − lr·d

    That fits the diagonal B to the weak secant condition along the last direction d.

    Args:
        params: the parameters, or groups of them.
        lr: the learning rate.
        beta: β, the momentum.
        eps: keeps s above zero.
        warmup: the steps over which the learning rate rises linearly from `init_lr` to the group's `lr`.
        init_lr: the learning rate of the first of those steps.
        weight_decay: an L2 penalty, which is added to the gradient.
        rebound: the floor on the curvature. With 0.01, as its author now uses, lr 0.01 is about lr 1 with 1.
        master_weights: keep float32 copies of half-precision parameters, so that small steps add up.
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "lr": NON_NEGATIVE,
        "beta": BELOW_ONE,
        "eps": NON_NEGATIVE,
        "warmup": NON_NEGATIVE,
        "init_lr": FRACTION,
        "weight_decay": NON_NEGATIVE,
        "rebound": POSITIVE,
        "master_weights": FLAG,
    }
    _per_trial = frozenset(_rules) - {"warmup", "master_weights"}

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        beta: float = 0.9,
        eps: float = 1e-4,
        warmup: int = 0,
        init_lr: float = 0.01,
        weight_decay: float = 0.0,
        *,
        rebound: float = 1.0,
        master_weights: bool = True,
    ) -> None:
        options = {"lr": lr, "beta": beta, "eps": eps, "warmup": warmup, "init_lr": init_lr}
        options |= {"weight_decay": weight_decay, "rebound": rebound, "master_weights": master_weights}
        super().__init__(params, options)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if any(p.is_complex() for p in group["params"]):
            raise ValueError("Apollo can't take complex parameters")

    def _initial_state(self, param: Tensor) -> dict[str, Any]:
        return {"step": 0} | {name: torch.zeros_like(param) for name in ("momentum", "curvature", "direction")}

    def _moved(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        lr, beta = group["lr"], group["beta"]
        if state["step"] < group["warmup"]:
            lr = group["init_lr"] + (lr - group["init_lr"]) * (state["step"] / group["warmup"])
        state["step"] += 1
        m, curvature, d = (state[name].view_as(p) for name in ("momentum", "curvature", "direction"))
        change = (g - m).mul_(spread((1 - beta) / (1 - beta ** state["step"]), p))
        m.add_(change)
        length = cast(p_norm(d, 4), p.dtype)[:, None].add_(spread(group["eps"], p)).clamp_min_(tiny(p.dtype))
        u = d / length
        squared = u * u
        misfit = change.mul_(u).sum(1, keepdim=True).div_(length).add_((curvature * squared).sum(1, keepdim=True))
        curvature.addcmul_(squared, misfit, value=-1)
        torch.div(m, curvature.abs().clamp_min_(spread(group["rebound"], p)), out=d)
        return p - d * spread(lr, p)
