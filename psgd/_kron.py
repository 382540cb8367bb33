"""`Kron`: Kronecker whitening with torch's argument names, and defaults for training. docs/kron.md has the reasons."""

import math
from typing import Any, ClassVar

import torch

from psgd._preconditioners.noise import toss
from psgd._step.accelerated import KronWhitening
from psgd._step.base import Params
from psgd._step.options import PSGD_RULES, Probability, Rule
from psgd._step.saving import State

# By default every step fits Q at first. Then the probability is this many steps over the age, down to a floor.
_ALWAYS_FITS, _LEAST_PROBABILITY = 500, 0.1
_IS_PROBABILITY, _PROBABILITY = PSGD_RULES["preconditioner_update_probability"]


class Kron(KronWhitening):
    """Whitens each tensor's momentum with Q = Q₁ ⊗ … ⊗ Q_k, a factor for each axis. Use it in place of AdamW.

    p ← (1 − lr·weight_decay)·p − lr·clip(QᴴQ·m). An update has an RMS of about lr, so `lr` is near AdamW's.
    """

    _rules: ClassVar[dict[str, Rule]] = PSGD_RULES | {
        "preconditioner_update_probability": (lambda x: x is None or _IS_PROBABILITY(x), f"None, {_PROBABILITY}")
    }

    def __init__(
        self,
        params: Params,
        lr: float = 0.001,
        *,
        momentum: float = 0.8,
        weight_decay: float = 0.0,
        lr_preconditioner: float = 0.5,
        preconditioner_update_probability: Probability | None = None,
        whiten_grad: bool = False,
        grad_clip_max_amp: float = 1.0,
        merge_dims: bool = False,
        block_size: int | None = None,
        preconditioner_max_size: float = math.inf,
        preconditioner_max_skew: float = 1.0,
        preconditioner_init_scale: float | None = None,
        preconditioner_dtype: torch.dtype | None = None,
        master_weights: bool = False,
        betaL: float = 0.9,
        damping: float = 1e-9,
        dQ: str = "Q0.5EQ1.5",
        update_preconditioner_first: bool = True,
        shard: bool = False,
        compile: bool = False,
        capturable: bool = False,
        seed: int | None = None,
    ) -> None:
        seed = 0 if seed is None else seed  # The same in one process as in many.
        super().__init__(locals() | {"grad_clip_max_amps": None}, default_lr=0.001)

    def _draws_by_shape(self) -> bool:
        return True

    def _fits_at(self, group: State, step: Any) -> Any:
        if group["preconditioner_update_probability"] is not None:
            return super()._fits_at(group, step)
        # The age is that of the newest preconditioner, so one that is added or reset later gets its early fits too.
        starts = [state["first_step"] for p in group["params"] if "first_step" in (state := self.state.get(p, {}))]
        age = step - max(starts) if starts else 0
        chance = toss(age, 0)
        return (chance * age < _ALWAYS_FITS) | (chance < _LEAST_PROBABILITY)
