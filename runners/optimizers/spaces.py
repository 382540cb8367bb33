"""Where a budgeted search looks: each built-in optimizer's main settings, besides its learning rate.

All get their momentum, their memory of the curvature and their weight decay. What changes the cost of a step, such as
a rank or how often a preconditioner is fitted, is left out: a search would only ever ask for more of it.
"""

import re
from dataclasses import replace

from psgd_bench.results.storage.records import group_setting
from psgd_bench.runners.optimizers.axes import Axis, rounded

Space = dict[str, Axis]


def _averaging(low: float, high: float) -> Axis:
    """For the β of a running average. What counts is its memory of 1/(1 − β) steps, so that is on a log scale."""
    return Axis([low, high], "log", origin=1.0)


def _or_off(knee: float, high: float) -> Axis:
    """From 0, and on a log scale above the knee."""
    return Axis([0.0, high], "log", origin=-knee)


def beside_rates(decay: Axis, factor: float) -> Axis:
    """The range of a decoupled decay beside rates that are so many times as high, as each step takes lr·decay off."""
    values = [rounded(value / factor) for value in decay.values]
    return replace(decay, values=values, origin=rounded(decay.origin / factor))


# From none to a memory of 50 steps. Short trials and small batches often do best well below the usual 0.9.
MOMENTUM = _averaging(0.0, 0.98)
# For squared gradients: from 2 steps to the 1,000 of torch's Adam. Short trials often do best at 5 or so.
SECOND_MOMENT = _averaging(0.5, 0.999)
SLOW_AVERAGE = _averaging(0.9, 0.9999)
# Decoupled, it acts over 1/(lr·weight_decay) steps, so it takes a large one to matter in a short trial.
DECOUPLED_DECAY = _or_off(0.01, 1.0)
# An L2 penalty competes with the gradient. The usual ones are 1e-4 and 5e-4.
L2_PENALTY = _or_off(1e-5, 1e-2)
# Xi-Lin Li's scripts use 0.1 to 0.5. At 1, a fit is a full step.
_PRECONDITIONER_RATE = Axis([0.05, 1.0], "log", limits=(1.0,))

_PSGD: Space = {"momentum": MOMENTUM, "lr_preconditioner": _PRECONDITIONER_RATE, "weight_decay": DECOUPLED_DECAY}
# Most other implementations whiten the momentum, and which is better depends on the batch size.
WHITENING: Space = _PSGD | {"whiten_grad": Axis([True, False], needs="momentum")}
LRA_WHITENING: Space = WHITENING | {"weight_decay": beside_rates(DECOUPLED_DECAY, 10)}
# Long runs gain from fits that are scaled by more than their own sample.
KRON: Space = WHITENING | {"betaL": _averaging(0.0, 0.95)}
# Far from a minimum, the clipping sets the length of a Newton step.
NEWTON: Space = _PSGD | {
    "weight_decay": beside_rates(DECOUPLED_DECAY, 100),
    "grad_clip_max_norm": Axis([0.1, 100.0], "log"),
}

ADAMW: Space = {"betas.0": MOMENTUM, "betas.1": SECOND_MOMENT, "weight_decay": DECOUPLED_DECAY}
ADAM: Space = ADAMW | {"weight_decay": L2_PENALTY}
SGD: Space = {"momentum": _averaging(0.0, 0.99), "weight_decay": L2_PENALTY}
RMSPROP: Space = {"momentum": MOMENTUM, "alpha": SECOND_MOMENT, "weight_decay": L2_PENALTY}
# `betas` are those of the AdamW that has the embeddings and the head.
MUON: Space = {"momentum": MOMENTUM, **ADAMW}
# Its second β also averages the Kronecker factors.
SOAP: Space = ADAMW
KL_SOAP: Space = ADAMW | {"shampoo_beta": SECOND_MOMENT}
SHAMPOO: Space = ADAMW
NORMUON: Space = {
    "momentum": MOMENTUM,
    "beta2": SECOND_MOMENT,
    "adamw_betas.0": MOMENTUM,
    "adamw_betas.1": SECOND_MOMENT,
    "weight_decay": DECOUPLED_DECAY,
}
# `alpha` weighs the slow average. The warm-up of its β takes the logarithm of the first β, which so can't be 0.
ADEMAMIX: Space = ADAMW | {
    "betas.0": Axis([0.01, 0.98], "log", origin=1.0, limits=(0.01,)),
    "betas.2": SLOW_AVERAGE,
    "alpha": _or_off(1.0, 20.0),
}
# Both βs are of the gradient. Its authors advise 3 to 10 times AdamW's decay, as its rate is that much smaller.
LION: Space = {"betas.0": MOMENTUM, "betas.1": SECOND_MOMENT, "weight_decay": _or_off(0.03, 3.0)}
# Its first β interpolates between the iterate and the average. Its authors use 0.9, and 0.95 or 0.98 in long runs.
SCHEDULE_FREE: Space = ADAMW | {"betas.0": _averaging(0.5, 0.99)}
APOLLO: Space = {"beta": MOMENTUM, "weight_decay": L2_PENALTY}
# Its authors advise a kappa from 100 to 10,000, and a xi up to its root. Short trials need a smaller one.
ACCSGD: Space = {
    "kappa": Axis([10.0, 1e4], "log"),
    "xi": Axis([1.0, 10.0], "log", limits=(1.0,)),
    "weight_decay": L2_PENALTY,
}
# The line search leaves little else to tune.
LBFGS: Space = {"history_size": Axis([2, 100], "log", whole=True)}

# Factors on the learning rate. Each row of an embedding is seldom seen, and its entries are large.
# They act on top of a recipe's groups, and of Kron's own `embedding_lr_scale`.
ROLE_RATES: Space = {
    group_setting("lr_scale", ["embedding"]): Axis([0.1, 100.0], "log"),
    group_setting("lr_scale", ["head"]): Axis([0.1, 30.0], "log"),
}

_MEANINGS = {
    "lr": r"learning_rate|step_size|stepsize|eta",
    "momentum": r"momentum|betas\.0|beta|beta_?1|b1|mu",
    "second moment": r"betas\.1|beta_?2|b2|shampoo_beta|alpha|rho|gamma|decay_rate",
    "slow average": r"betas\.2|beta_?3|b3",
    "weight decay": r"weight_decay|wd|l2|l2_reg|l2_penalty",
}
# These are running averages only if they are near 1. Elsewhere they are a weight, or the radius of SAM.
AMBIGUOUS = ("alpha", "rho", "gamma", "mu", "decay_rate")


def _bare(name: str) -> str:
    """Muon and its kin put the name of their second optimizer before that one's options."""
    return re.sub(r"^(adamw?|aux)_(?=lr|beta)", "", name.lower())


def meaning(name: str) -> str:
    """What a setting usually stands for, so that a value can be carried to an optimizer with other names."""
    name = _bare(name)
    return next((meant for meant, names in _MEANINGS.items() if re.fullmatch(names, name)), name)


def counterpart(name: str, space: Space) -> str | None:
    """The setting of that space with this name, or else the first with its meaning."""
    alike = [other for other in space if _bare(other) == _bare(name)]
    return next(iter(alike + [other for other in space if meaning(other) == meaning(name)]), None)
