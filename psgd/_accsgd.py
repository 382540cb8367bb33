"""AccSGD, by Kidambi, Netrapalli, Jain and Kakade (arXiv:1803.05591)."""

from typing import Any, ClassVar

from torch import Tensor

from psgd._linalg.numerics import spread
from psgd._step.base import Params
from psgd._step.first_order import FirstOrder
from psgd._step.options import FLAG, NON_NEGATIVE, POSITIVE, Rule


class AccSGD(FirstOrder):
    """Accelerated SGD: a short step, mixed with a running average w of long steps.

    With c = `small_const` and β = c²·xi/kappa:

        w ← w + β·(p − (lr·kappa/c)·g − w)
        p ← s + β/(c + β)·(w − s),  where s = p − lr·g

    Args:
        params: the parameters, or groups of them.
        lr: the learning rate of the short step.
        kappa: about the ratio of the long step to the short one.
        xi: the statistical advantage, at most √kappa. A larger one shortens the average's memory.
        small_const: c, which its authors set to 0.7.
        weight_decay: an L2 penalty, which is added to the gradient.
        master_weights: keep float32 copies of half-precision parameters, so that small steps add up.
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "lr": NON_NEGATIVE,
        "kappa": POSITIVE,
        "xi": POSITIVE,
        "small_const": POSITIVE,
        "weight_decay": NON_NEGATIVE,
        "master_weights": FLAG,
    }
    _per_trial = frozenset(_rules) - {"master_weights"}

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        kappa: float = 1000.0,
        xi: float = 10.0,
        small_const: float = 0.7,
        weight_decay: float = 0.0,
        *,
        master_weights: bool = True,
    ) -> None:
        options = {"lr": lr, "kappa": kappa, "xi": xi, "small_const": small_const, "weight_decay": weight_decay}
        super().__init__(params, options | {"master_weights": master_weights})

    def _initial_state(self, param: Tensor) -> dict[str, Any]:
        return {"average": param.detach().clone()}

    def _moved(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        lr, kappa, c = group["lr"], group["kappa"], group["small_const"]
        beta = c * c * group["xi"] / kappa
        average = state["average"].view_as(p)
        average.add_((p - average).mul_(spread(beta, p)).sub_(g * spread(beta * lr * kappa / c, p)))
        short = p - g * spread(lr, p)
        return short.add_((average - short).mul_(spread(beta / (c + beta), p)))
