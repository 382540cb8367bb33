"""The optimizers that suites name: where each lives, its preset, and all else that the harness knows of it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from psgd_bench.common.names import OWN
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


def _over_the_run(steps: int, warmup: int) -> dict[str, Any]:
    """AdEMAMix's authors warm its slow average up over all the steps."""
    return {"t_alpha_beta3": float(steps)}


def _prodigys_safeguard(steps: int, warmup: int) -> dict[str, Any]:
    """Its authors advise it with a warm-up, which would otherwise inflate the estimate of the rate."""
    return {"safeguard_warmup": True} if warmup else {}


@dataclass(frozen=True)
class OptimizerRecord:
    """Classes are named as in a suite, by `module:Name`, so that reading the registry imports no torch."""

    reference: str
    # Where its learning rate is sought. The default is for users' own optimizers.
    lr_range: tuple[float, float] = (1e-3, 1e-1)
    preset: dict[str, Any] = field(default_factory=dict)
    # What a budgeted search tunes besides the learning rate.
    space: spaces.Space = field(default_factory=dict)
    # Whose list in starts.json its search begins with.
    kind: str = "adamw"
    # Whether it treats all its parameters as one vector, so that groups would make it another optimizer.
    has_one_rate: bool = False
    # The library's class, where `reference` is a subclass of ours.
    base: str | None = None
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
        """That of a budgeted search. It is wider than a grid, which has more trials to extend itself with."""
        return Axis.spanning(self.lr_range[0] * 0.3, self.lr_range[1] * 3, 2, "log")

    @property
    def stacks_round_alike(self) -> bool:
        """A stacked copy rounds differently from its original, and in half precision rounding decides the result."""
        return self.stacked == self.reference


def _ours(name: str, lr_range: tuple[float, float], space: spaces.Space, kind: str, **preset: Any) -> OptimizerRecord:
    return OptimizerRecord(f"psgd:{name}", lr_range, preset, space, kind, stacked=f"psgd:{name}")


def _torch(
    name: str, lr_range: tuple[float, float], space: spaces.Space, kind: str, stacks: bool = False, **preset: Any
) -> OptimizerRecord:
    stacked = f"{__package__}.stacked:{name}" if stacks else None
    return OptimizerRecord(f"torch.optim:{name}", lr_range, preset, space, kind, stacked=stacked)


def _extra(name: str, lr_range: tuple[float, float], space: spaces.Space, kind: str, **preset: Any) -> OptimizerRecord:
    preset = {"weight_decay": 0.0, **preset}
    return OptimizerRecord(f"pytorch_optimizer:{name}", lr_range, preset, space, kind, extra="baselines")


_WHITEN = {"momentum": 0.9, "grad_clip_max_amp": 1.0, "lr_preconditioner": 0.3, "preconditioner_init_scale": 1.0}
_NEWTON = {"momentum": 0.5, "grad_clip_max_norm": 1.0, "lr_preconditioner": 0.3}

# No preset decays weights, so that comparisons are of the optimizers alone.
# So `adamw` equals `adam` until a suite sets `weight_decay`, or a budget tunes it.
OPTIMIZERS = {
    "kron": _ours("Kron", (5e-4, 5e-2), spaces.KRON, "kron"),
    "kron_whiten": _ours("KronWhiten", (1e-3, 1e-1), spaces.WHITENING, "kron_whiten", **_WHITEN),
    "kron_newton": _ours("KronNewton", (0.1, 10.0), spaces.NEWTON, "kron_whiten", **_NEWTON),
    "dense_newton": replace(
        _ours("DenseNewton", (0.1, 10.0), spaces.NEWTON, "kron_whiten", **_NEWTON),
        has_one_rate=True,
        state_size=_square,
        max_stacked_parameters=256,
    ),
    "lra_whiten": replace(
        _ours("LRAWhiten", (1e-2, 1.0), spaces.LRA_WHITENING, "kron_whiten", **_WHITEN),
        has_one_rate=True,
        state_size=_low_rank,
    ),
    "lra_newton": replace(
        _ours("LRANewton", (0.1, 10.0), spaces.NEWTON, "kron_whiten", **_NEWTON),
        has_one_rate=True,
        state_size=_low_rank,
    ),
    "apollo": replace(_ours("Apollo", (0.1, 10.0), spaces.APOLLO, "sgd"), preset_for_length=_apollos_warmup),
    "accsgd": _ours("AccSGD", (1e-2, 1.0), spaces.ACCSGD, "sgd"),
    "sgd": _torch("SGD", (1e-2, 1.0), spaces.SGD, "sgd", stacks=True, momentum=0.9, weight_decay=0.0),
    "adam": _torch("Adam", (1e-3, 1e-1), spaces.ADAM, "adamw", stacks=True, weight_decay=0.0),
    "adamw": _torch("AdamW", (1e-3, 1e-1), spaces.ADAMW, "adamw", stacks=True, weight_decay=0.0),
    "rmsprop": _torch("RMSprop", (3e-4, 3e-2), spaces.RMSPROP, "adamw", weight_decay=0.0),
    "lbfgs": replace(
        _torch(
            "LBFGS",
            (1e-2, 1.0),
            spaces.LBFGS,
            "sgd",
            max_iter=4,  # A step is up to four line searches on one batch, so it trains poorly on small batches.
            max_eval=10,
            history_size=20,
            line_search_fn="strong_wolfe",
            tolerance_grad=1e-20,
            tolerance_change=1e-20,
        ),
        has_one_rate=True,
    ),
    # The betas are those that Muon's authors advise for the AdamW beside it.
    "muon": OptimizerRecord(f"{__package__}.muon:Muon", (1e-3, 1e-1), {"betas": [0.9, 0.95]}, spaces.MUON, "muon"),
    "normuon": OptimizerRecord(
        f"{__package__}.normuon:NorMuon",
        (1e-3, 1e-1),
        {"update_scale": "match_rms", "adamw_lr": None, "adamw_wd": None},  # One rate and one decay serve both parts.
        spaces.NORMUON,
        "muon",
        base="pytorch_optimizer:NorMuon",
        extra="baselines",
    ),
    # The library's defaults are its authors' betas, and their new basis every 10 steps. Its `merge_dims` fails in 4.1.
    "soap": _extra("SOAP", (1e-3, 1e-1), spaces.SOAP, "soap"),
    # The preset is its authors'. The class is HeavyBall's, as pytorch_optimizer's can fail in `eigh`.
    "kl_soap": OptimizerRecord(
        f"{__package__}.kl_soap:KLSOAP",
        (1e-3, 1e-1),
        {"weight_decay": 0.0, "betas": [0.9, 0.98], "shampoo_beta": 0.98, "precondition_frequency": 10},
        spaces.KL_SOAP,
        "soap",
        base="heavyball:KLSOAP",
        extra="baselines",
    ),
    "shampoo": _extra(
        "ScalableShampoo",
        (1e-3, 1e-1),
        spaces.SHAMPOO,
        "soap",
        start_preconditioning_step=10,
        preconditioning_compute_steps=10,  # The library's 1,000 would be longer than most trials.
        graft_type=3,  # RMSprop
        betas=[0.9, 0.95],
        moving_average_for_momentum=True,
        decoupled_weight_decay=True,
        shape_interpretation=False,  # It would flatten small matrices, and then pass them over.
    ),
    "ademamix": replace(
        _extra(
            "AdEMAMix",
            (1e-3, 1e-1),
            spaces.ADEMAMIX,
            "adamw",
            betas=[0.9, 0.999, 0.999],
            alpha=8.0,
            weight_decouple=True,
        ),
        preset_for_length=_over_the_run,
    ),
    "lion": _extra("Lion", (3e-4, 3e-2), spaces.LION, "lion"),
    # It estimates its step from its first group's rate, so a role with a factor gets a Prodigy of its own.
    "prodigy": replace(_extra("Prodigy", (0.1, 10.0), spaces.ADAMW, "adamw"), preset_for_length=_prodigys_safeguard),
    # Its averaging takes the place of a schedule. It keeps the suite's warm-up, which its authors advise.
    "schedule_free_adamw": replace(
        _extra("ScheduleFreeAdamW", (3e-3, 0.3), spaces.SCHEDULE_FREE, "adamw"), schedule="constant"
    ),
}


def record_of(name: str) -> OptimizerRecord:
    """Of a built-in optimizer, of a script's own, or of a user's `file.py:Name`."""
    return OPTIMIZERS.get(name) or OptimizerRecord(f"{__package__}.own:Own" if name == OWN else name)
