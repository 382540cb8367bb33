"""Where a budgeted search looks: each built-in optimizer's main settings, besides its learning rate.

All get their momentum, their memory of the curvature and their weight decay. What changes the cost of a step, such as
a rank or how often a preconditioner is fitted, is left out: a search would only ever ask for more of it.
"""

from psgd_bench.runners.optimizers.axes import Axis

Space = dict[str, Axis]


def _averaging(low: float, high: float) -> Axis:
    """For the β of a running average. What counts is its memory of 1/(1 − β) steps, so that is on a log scale."""
    return Axis([low, high], "log", origin=1.0)


def _or_off(knee: float, high: float) -> Axis:
    """From 0, and on a log scale above the knee."""
    return Axis([0.0, high], "log", origin=-knee)


# From none to a memory of 50 steps. Short trials and small batches often do best well below the usual 0.9.
_MOMENTUM = _averaging(0.0, 0.98)
# For squared gradients: from 2 steps to the 1,000 of torch's Adam. Short trials often do best at 5 or so.
_SECOND_MOMENT = _averaging(0.5, 0.999)
# Decoupled, it acts over 1/(lr·weight_decay) steps, so it takes a large one to matter in a short trial.
_DECOUPLED_DECAY = _or_off(0.01, 1.0)
# An L2 penalty competes with the gradient. The usual ones are 1e-4 and 5e-4.
_L2_PENALTY = _or_off(1e-5, 1e-2)
# Xi-Lin Li's scripts use 0.1 to 0.5. At 1, a fit is a full step.
_PRECONDITIONER_RATE = Axis([0.05, 1.0], "log", limits=(1.0,))

_PSGD: Space = {"momentum": _MOMENTUM, "lr_preconditioner": _PRECONDITIONER_RATE, "weight_decay": _DECOUPLED_DECAY}
# Most other implementations whiten the momentum, and which is better depends on the batch size.
WHITENING: Space = _PSGD | {"whiten_grad": Axis([True, False], needs="momentum")}
# Far from a minimum, the clipping sets the length of a Newton step.
NEWTON: Space = _PSGD | {"grad_clip_max_norm": Axis([0.1, 100.0], "log")}

ADAMW: Space = {"betas.0": _MOMENTUM, "betas.1": _SECOND_MOMENT, "weight_decay": _DECOUPLED_DECAY}
ADAM: Space = ADAMW | {"weight_decay": _L2_PENALTY}
SGD: Space = {"momentum": _averaging(0.0, 0.99), "weight_decay": _L2_PENALTY}
RMSPROP: Space = {"momentum": _MOMENTUM, "alpha": _SECOND_MOMENT, "weight_decay": _L2_PENALTY}
# `betas` are those of the AdamW that has the embeddings and the head.
MUON: Space = {"momentum": _MOMENTUM, **ADAMW}
# Its second β also averages the Kronecker factors.
SOAP: Space = ADAMW
# In pytorch_optimizer, its decay is an L2 penalty unless a suite decouples it.
SHAMPOO: Space = ADAM
# Its first β interpolates between the iterate and the average. Its authors use 0.9, and 0.95 or 0.98 in long runs.
SCHEDULE_FREE: Space = ADAMW | {"betas.0": _averaging(0.5, 0.99)}
APOLLO: Space = {"beta": _MOMENTUM, "weight_decay": _L2_PENALTY}
# Its authors advise a kappa from 100 to 10,000, and a xi up to its root. Short trials need a smaller one.
ACCSGD: Space = {
    "kappa": Axis([10.0, 1e4], "log"),
    "xi": Axis([1.0, 10.0], "log", limits=(1.0,)),
    "weight_decay": _L2_PENALTY,
}
# The line search leaves little else to tune.
LBFGS: Space = {"history_size": Axis([2, 100], "log", whole=True)}
