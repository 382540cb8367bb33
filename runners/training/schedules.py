"""How the learning rate changes over a trial."""

import math
from collections.abc import Callable
from pathlib import Path

from psgd_bench.results.storage.records import Trial
from psgd_bench.suites import plugins

# From progress, between 0 and 1, to a factor on the learning rate.
Schedule = Callable[[float], float]
# Hägele et al. (arXiv:2405.18392) found that a longer decay gains little more.
_WSD_DECAY = 0.2
_BUILT_IN: dict[str, Schedule] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "wsd": lambda progress: min(1.0, (1 - progress) / _WSD_DECAY),
}


def is_users(name: str) -> bool:
    return name not in _BUILT_IN


def load_schedule(name: str, code: Path) -> Schedule:
    if not is_users(name):
        return _BUILT_IN[name]
    function = plugins.load(name, code)

    def checked(progress: float) -> float:
        factor = function(progress)
        if not hasattr(factor, "__float__") or not 0 <= float(factor) < math.inf:
            raise ValueError(f"{name} gives {factor!r} at {progress:g}, where a finite factor of 0 or more is needed")
        return float(factor)

    return checked


def lr_factor(trial: Trial, schedule: Schedule, step: int) -> float:
    """A linear warm-up, and then the schedule over the remaining steps."""
    if step < trial.warmup:
        return (step + 1) / trial.warmup
    return schedule((step - trial.warmup) / (trial.steps - trial.warmup))
