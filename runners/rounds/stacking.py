"""Which trials run together.

A stack rounds differently from a trial that runs alone. Training can amplify that until their scores differ visibly,
most of all at high learning rates.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from psgd_bench.results.storage.records import Trial
from psgd_bench.runners.optimizers.registry import record_of
from psgd_bench.runners.planning.plan import PlannedEntry, StackBudget

# A larger stack saves little more, and leaves other workers idle.
MAX_MEMBERS = 128
# For fewer trials than this, vmap costs more than it saves.
MIN_MEMBERS = 3
# At 0, these go through the same arithmetic as at any other value. Searches often try that.
_PLAIN_AT_ZERO = ("weight_decay", "betas")
_PLAIN_AT_ZERO_IN_PSGD = (*_PLAIN_AT_ZERO, "momentum", "whiten_grad", "betaL")
# Both are generous, for second derivatives, evaluation and the optimizers' temporaries.
_ACTIVATION_COPIES = 4
_STATE_BYTES = 16  # for each number of state


def _role(value: Any, is_plain_at_zero: bool) -> Any:
    """Numbers may differ within a stack, unless they switch a feature off."""
    if isinstance(value, list):
        return [_role(item, is_plain_at_zero) for item in value]
    is_number = isinstance(value, int | float) and (value > 0 or is_plain_at_zero) and value < math.inf
    return "number" if is_number else value


def _kinship(entry: PlannedEntry, trial: Trial) -> str:
    free, plain = entry.per_trial or frozenset(), _PLAIN_AT_ZERO_IN_PSGD if entry.criterion else _PLAIN_AT_ZERO

    def shape(options: dict[str, Any]) -> dict[str, Any]:
        return {name: _role(x, name in plain) if name in free else x for name, x in sorted(options.items())}

    groups = [group if "optimizer" in group else group | {"options": shape(group["options"])} for group in trial.groups]
    groups = [group | {"lr_scale": "lr_scale" in group} for group in groups]
    recipe = trial.recipe | {"groups": groups, "lr_scales": list(trial.lr_scales)}
    course = [trial.phase, trial.steps, trial.schedule, trial.warmup, recipe]
    course += [trial.eval_every, trial.select, trial.diagnostics]
    return repr([entry.problem.label, trial.optimizer, shape(trial.options), *course, trial.context])


def _bytes(trial: Trial, budget: StackBudget) -> int:
    state = max(record_of(name).state_size(budget.parameters, trial.options) for name in trial.optimizers)
    return _ACTIVATION_COPIES * budget.activations * trial.recipe.get("accumulate", 1) + _STATE_BYTES * state


def _capacity(trial: Trial, budget: StackBudget) -> int:
    records = [record_of(name) for name in trial.optimizers]
    if not budget.limit or any(budget.parameters > record.max_stacked_parameters for record in records):
        return 1
    if trial.dtype in ("bfloat16", "float16") and not all(record.stacks_round_alike for record in records):
        return 1
    return max(1, min(MAX_MEMBERS, budget.limit // _bytes(trial, budget)))


def share_of(stack: list[Trial], budget: StackBudget) -> float:
    """How much of the budget it takes."""
    return len(stack) * _bytes(stack[0], budget) / budget.limit


def partition(
    trials: list[tuple[PlannedEntry, Trial]],
    is_needed: Callable[[Trial], bool],
    budget: Callable[[PlannedEntry], StackBudget],
) -> Iterator[tuple[PlannedEntry, list[Trial]]]:
    """The needed trials, as stacks and singles.

    Stacks are cut before stored trials are left out, so a resumed run forms the stacks of an unbroken one.
    """
    families: dict[str, tuple[PlannedEntry, dict[str, Trial]]] = {}
    for entry, trial in trials:
        kinship = trial.key if entry.per_trial is None else _kinship(entry, trial)
        families.setdefault(kinship, (entry, {}))[1][trial.key] = trial
    for entry, family in families.values():
        if not any(map(is_needed, family.values())):
            continue
        members = sorted(family.values(), key=lambda trial: trial.seed)  # Trials of one seed share their draws.
        capacity = _capacity(members[0], budget(entry)) if len(members) >= MIN_MEMBERS else 1
        stacks = math.ceil(len(members) / capacity)
        size = math.ceil(len(members) / stacks)  # All of about one size.
        for start in range(0, len(members), size):
            needed = list(filter(is_needed, members[start : start + size]))
            for stack in [needed] if len(needed) >= MIN_MEMBERS else [[trial] for trial in needed]:
                yield entry, stack
