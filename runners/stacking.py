"""Which trials run together."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from psgd_bench.results.records import Trial
from psgd_bench.runners.optimizers import OPTIMIZERS
from psgd_bench.runners.plan import Pair, Task

MAX_MEMBERS = 128
# For fewer trials than this, vmap costs more than it saves.
MIN_MEMBERS = 3
_DENSE_STACKING_LIMIT = 256  # parameters; past it, the n × n products outweigh the calls


def _role(value: Any) -> Any:
    """Numbers may differ within a stack, unless they switch a feature off."""
    if isinstance(value, list):
        return [_role(item) for item in value]
    return "number" if isinstance(value, int | float) and 0 < value < math.inf else value


def _kinship(pair: Pair, trial: Trial) -> str:
    free = pair.per_trial or frozenset()
    options = {name: _role(value) if name in free else value for name, value in sorted(trial.options.items())}
    return repr([pair.task.label, trial.optimizer, options, trial.phase, trial.schedule, trial.context])


def _capacity(pair: Pair, budget: int, activations: int, parameters: int) -> int:
    if not budget or (pair.name == "dense_newton" and parameters > _DENSE_STACKING_LIMIT):
        return 1
    # The stacked SGD and Adam round differently from torch's, and in half precision rounding decides the result.
    if pair.task.dtype in ("bfloat16", "float16") and not OPTIMIZERS[pair.name].reference.startswith("psgd:"):
        return 1
    # Generous multiples, for second derivatives, evaluation and the optimizers' temporaries.
    state = parameters * (
        parameters if pair.name == "dense_newton" else 4 + pair.options.get("rank_of_approximation", 0)
    )
    return max(1, min(MAX_MEMBERS, budget // (4 * activations + 16 * state)))


def partition(
    trials: list[tuple[Pair, Trial]], is_needed: Callable[[Trial], bool], budget: Callable[[Task], tuple[int, int, int]]
) -> Iterator[tuple[Pair, list[Trial]]]:
    """The needed trials, as stacks and singles.

    Stacks are cut before stored trials are left out, so a resumed run forms the stacks of an unbroken one.
    """
    families: dict[str, tuple[Pair, dict[str, Trial]]] = {}
    for pair, trial in trials:
        kinship = trial.key if pair.per_trial is None else _kinship(pair, trial)
        families.setdefault(kinship, (pair, {}))[1][trial.key] = trial
    for pair, family in families.values():
        if not any(map(is_needed, family.values())):
            continue
        members = sorted(family.values(), key=lambda trial: trial.seed)  # Trials of one seed share their draws.
        capacity = _capacity(pair, *budget(pair.task)) if len(members) >= MIN_MEMBERS else 1
        size = math.ceil(len(members) / math.ceil(len(members) / capacity))
        for start in range(0, len(members), size):
            needed = list(filter(is_needed, members[start : start + size]))
            for stack in [needed] if len(needed) >= MIN_MEMBERS else [[trial] for trial in needed]:
                yield pair, stack
