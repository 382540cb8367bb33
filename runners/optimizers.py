"""The built-in optimizers: where each lives, the preset it starts from, and where its learning rate is sought."""

from dataclasses import dataclass, field
from typing import Any

_RUNNERS = "psgd_bench.runners"


@dataclass(frozen=True)
class Recipe:
    reference: str
    lr_range: tuple[float, float]
    preset: dict[str, Any] = field(default_factory=dict)
    # The class that runs a stack of its trials.
    stacked: str | None = None
    # Overrides the suite's schedule.
    schedule: str | None = None
    extra: str | None = None


def _ours(name: str, lr_range: tuple[float, float], **preset: Any) -> Recipe:
    return Recipe(f"psgd:{name}", lr_range, preset, stacked=f"psgd:{name}")


def _torch(name: str, lr_range: tuple[float, float], stacked: str | None = None, **preset: Any) -> Recipe:
    return Recipe(f"torch.optim:{name}", lr_range, preset, stacked and f"{_RUNNERS}.stacked_baselines:{stacked}")


def _extra(name: str, lr_range: tuple[float, float], schedule: str | None = None, **preset: Any) -> Recipe:
    return Recipe(f"pytorch_optimizer:{name}", lr_range, {"weight_decay": 0.0, **preset}, None, schedule, "baselines")


_WHITEN = {"momentum": 0.9, "grad_clip_max_amp": 1.0, "lr_preconditioner": 0.3, "preconditioner_init_scale": 1.0}
_NEWTON = {"momentum": 0.5, "grad_clip_max_norm": 1.0, "lr_preconditioner": 0.3}

# No preset decays weights, so that comparisons are of the optimizers alone.
OPTIMIZERS = {
    "kron_whiten": _ours("KronWhiten", (1e-3, 1e-1), **_WHITEN),
    "kron_newton": _ours("KronNewton", (0.1, 10.0), **_NEWTON),
    "dense_newton": _ours("DenseNewton", (0.1, 10.0), **_NEWTON),
    "lra_whiten": _ours("LRAWhiten", (1e-2, 1.0), **_WHITEN),
    "lra_newton": _ours("LRANewton", (0.1, 10.0), **_NEWTON),
    "apollo": _ours("Apollo", (0.1, 10.0)),
    "accsgd": _ours("AccSGD", (1e-2, 1.0)),
    "sgd": _torch("SGD", (1e-2, 1.0), "SGD", momentum=0.9, weight_decay=0.0),
    "adam": _torch("Adam", (1e-3, 1e-1), "Adam", weight_decay=0.0),
    "adamw": _torch("AdamW", (1e-3, 1e-1), "AdamW", weight_decay=0.0),
    "rmsprop": _torch("RMSprop", (3e-4, 3e-2), weight_decay=0.0),
    "lbfgs": _torch(
        "LBFGS",
        (1e-2, 1.0),
        max_iter=4,
        max_eval=10,
        history_size=20,
        line_search_fn="strong_wolfe",
        tolerance_grad=1e-20,
        tolerance_change=1e-20,
    ),
    "muon": Recipe(f"{_RUNNERS}.muon:Muon", (1e-3, 1e-1)),
    "soap": _extra("SOAP", (1e-3, 1e-1)),
    "shampoo": _extra(
        "ScalableShampoo",
        (1e-3, 1e-1),
        start_preconditioning_step=10,
        preconditioning_compute_steps=10,
        graft_type=3,  # RMSprop
        betas=[0.9, 0.95],
        moving_average_for_momentum=True,
    ),
    "schedule_free_adamw": _extra("ScheduleFreeAdamW", (3e-3, 0.3), schedule="constant"),
}
# For users' own optimizers.
DEFAULT_LR_RANGE = (1e-3, 1e-1)
