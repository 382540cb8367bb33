"""AccSGD, by Kidambi, Netrapalli, Jain and Kakade (arXiv:1803.05591)."""

from typing import Any, ClassVar

from torch import Tensor

from psgd._linalg.numerics import spread
from psgd._step.base import Params
from psgd._step.first_order import FirstOrder
from psgd._step.options import NON_NEGATIVE, POSITIVE, Rule


class AccSGD(FirstOrder):
    """Accelerated SGD: a short step, mixed with a running average w of long steps.

    With c = `small_const` and β = c²·xi/kappa:

        w ← w + β·(p − (lr·kappa/c)·g − w)
        p ← s + β/(c + β)·(w − s),  where s = p − lr·g

    `weight_decay` is an L2 penalty.
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "lr": NON_NEGATIVE,
        "kappa": POSITIVE,
        "xi": POSITIVE,
        "small_const": POSITIVE,
        "weight_decay": NON_NEGATIVE,
    }
    _per_trial = frozenset(_rules)

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        kappa: float = 1000.0,
        xi: float = 10.0,
        small_const: float = 0.7,
        weight_decay: float = 0.0,
    ) -> None:
        options = {"lr": lr, "kappa": kappa, "xi": xi, "small_const": small_const, "weight_decay": weight_decay}
        super().__init__(params, options)

    def _initial_state(self, param: Tensor) -> dict[str, Any]:
        return {"average": param.detach().clone()}

    def _moved(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        lr, kappa, c = group["lr"], group["kappa"], group["small_const"]
        beta = c * c * group["xi"] / kappa
        average = state["average"].view_as(p)
        average.add_((p - average).mul_(spread(beta, p)).sub_(g * spread(beta * lr * kappa / c, p)))
        short = p - g * spread(lr, p)
        return short.add_((average - short).mul_(spread(beta / (c + beta), p)))
