"""The optimizers that suites name: where each lives, its preset, and all else that the harness knows of it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from psgd_bench.runners.optimizers import spaces
from psgd_bench.runners.optimizers.axes import Axis


def _few_vectors(parameters: int, options: dict[str, Any]) -> int:
    return 4 * parameters


def _low_rank(parameters: int, options: dict[str, Any]) -> int:
    return (4 + options.get("rank_of_approximation", 0)) * parameters


def _square(parameters: int, options: dict[str, Any]) -> int:
    return parameters * parameters


def _apollos_warmup(steps: int, warmup: int) -> dict[str, Any]:
    """Its author asks for at least 100 steps of it. That would be most of a short trial."""
    return {"warmup": 100} if warmup < 100 and steps >= 200 else {}


@dataclass(frozen=True)
class OptimizerRecord:
    """Classes are named as in a suite, by `module:Name`, so that reading the registry imports no torch."""

    reference: str
    # Where its learning rate is sought. The default is for users' own optimizers.
    lr_range: tuple[float, float] = (1e-3, 1e-1)
    preset: dict[str, Any] = field(default_factory=dict)
    # What a budgeted search tunes besides the learning rate.
    space: spaces.Space = field(default_factory=dict)
    # More of the preset, from a trial's steps and the steps of the suite's warm-up.
    preset_for_length: Callable[[int, int], dict[str, Any]] = lambda steps, warmup: {}
    # Overrides the suite's schedule.
    schedule: str | None = None
    # The extra of this package that installs it.
    extra: str | None = None
    # The class that runs a stack of its trials.
    stacked: str | None = None
    # Roughly how many numbers it keeps for a model of that many parameters, by which stacks are sized.
    state_size: Callable[[int, dict[str, Any]], int] = _few_vectors
    # Past this many parameters, its products outweigh the calls that a stack saves.
    max_stacked_parameters: float = float("inf")

    @property
    def lr_axis(self) -> Axis:
        """That of a budgeted search. It is wider than a grid, as it can't extend itself."""
        return Axis.spanning(self.lr_range[0] * 0.3, self.lr_range[1] * 3, 2, "log")

    @property
    def stacks_round_alike(self) -> bool:
        """A stacked copy rounds differently from its original, and in half precision rounding decides the result."""
        return self.stacked == self.reference


def _ours(name: str, lr_range: tuple[float, float], space: spaces.Space, **preset: Any) -> OptimizerRecord:
    return OptimizerRecord(f"psgd:{name}", lr_range, preset, space, stacked=f"psgd:{name}")


def _torch(
    name: str, lr_range: tuple[float, float], space: spaces.Space, stacks: bool = False, **preset: Any
) -> OptimizerRecord:
    stacked = f"{__package__}.stacked:{name}" if stacks else None
    return OptimizerRecord(f"torch.optim:{name}", lr_range, preset, space, stacked=stacked)


def _extra(
    name: str, lr_range: tuple[float, float], space: spaces.Space, schedule: str | None = None, **preset: Any
) -> OptimizerRecord:
    preset = {"weight_decay": 0.0, **preset}
    return OptimizerRecord(f"pytorch_optimizer:{name}", lr_range, preset, space, schedule=schedule, extra="baselines")


_WHITEN = {"momentum": 0.9, "grad_clip_max_amp": 1.0, "lr_preconditioner": 0.3, "preconditioner_init_scale": 1.0}
_NEWTON = {"momentum": 0.5, "grad_clip_max_norm": 1.0, "lr_preconditioner": 0.3}

# No preset decays weights, so that comparisons are of the optimizers alone. docs/baselines.md has the other reasons.
OPTIMIZERS = {
    "kron": _ours("Kron", (5e-4, 5e-2), spaces.WHITENING),
    "kron_whiten": _ours("KronWhiten", (1e-3, 1e-1), spaces.WHITENING, **_WHITEN),
    "kron_newton": _ours("KronNewton", (0.1, 10.0), spaces.NEWTON, **_NEWTON),
    "dense_newton": replace(
        _ours("DenseNewton", (0.1, 10.0), spaces.NEWTON, **_NEWTON), state_size=_square, max_stacked_parameters=256
    ),
    "lra_whiten": replace(_ours("LRAWhiten", (1e-2, 1.0), spaces.WHITENING, **_WHITEN), state_size=_low_rank),
    "lra_newton": replace(_ours("LRANewton", (0.1, 10.0), spaces.NEWTON, **_NEWTON), state_size=_low_rank),
    "apollo": replace(_ours("Apollo", (0.1, 10.0), spaces.APOLLO), preset_for_length=_apollos_warmup),
    "accsgd": _ours("AccSGD", (1e-2, 1.0), spaces.ACCSGD),
    "sgd": _torch("SGD", (1e-2, 1.0), spaces.SGD, stacks=True, momentum=0.9, weight_decay=0.0),
    "adam": _torch("Adam", (1e-3, 1e-1), spaces.ADAM, stacks=True, weight_decay=0.0),
    "adamw": _torch("AdamW", (1e-3, 1e-1), spaces.ADAMW, stacks=True, weight_decay=0.0),
    "rmsprop": _torch("RMSprop", (3e-4, 3e-2), spaces.RMSPROP, weight_decay=0.0),
    "lbfgs": _torch(
        "LBFGS",
        (1e-2, 1.0),
        spaces.LBFGS,
        max_iter=4,
        max_eval=10,
        history_size=20,
        line_search_fn="strong_wolfe",
        tolerance_grad=1e-20,
        tolerance_change=1e-20,
    ),
    "muon": OptimizerRecord(f"{__package__}.muon:Muon", (1e-3, 1e-1), {"betas": [0.9, 0.95]}, spaces.MUON),
    "soap": _extra("SOAP", (1e-3, 1e-1), spaces.SOAP),
    "shampoo": _extra(
        "ScalableShampoo",
        (1e-3, 1e-1),
        spaces.SHAMPOO,
        start_preconditioning_step=10,
        preconditioning_compute_steps=10,
        graft_type=3,  # RMSprop
        betas=[0.9, 0.95],
        moving_average_for_momentum=True,
    ),
    "schedule_free_adamw": _extra("ScheduleFreeAdamW", (3e-3, 0.3), spaces.SCHEDULE_FREE, schedule="constant"),
}


def record_of(name: str) -> OptimizerRecord:
    """Of a built-in optimizer, or of a user's `file.py:Name`."""
    return OPTIMIZERS.get(name) or OptimizerRecord(name)
