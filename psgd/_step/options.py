"""Checks on the optimizers' options, and the attributes through which scripts change them."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from psgd._preconditioners.geometry import find_geometry

# A number, or a schedule: a function of the number of steps taken.
Probability = float | Callable[[int], float]
Rule = tuple[Callable[[Any], bool], str]


def _each(value: Any) -> list[Any]:
    """A tensor has a value for each trial of a stack."""
    return value.reshape(-1).tolist() if isinstance(value, Tensor) else [value]


def _number(test: Callable[[float], bool], wording: str) -> Rule:
    def holds(value: Any) -> bool:
        return all(isinstance(x, Real) and not isinstance(x, bool) and test(float(x)) for x in _each(value))

    return holds, wording


NON_NEGATIVE = _number(lambda x: 0 <= x < math.inf, "a finite number ≥ 0")
POSITIVE = _number(lambda x: 0 < x < math.inf, "a finite number > 0")
BELOW_ONE = _number(lambda x: 0 <= x < 1, "in [0, 1)")
FRACTION = _number(lambda x: 0 <= x <= 1, "in [0, 1]")
_LIMIT = _number(lambda x: x > 0, "a number > 0, or inf for no limit")
_SIZE = _number(lambda x: x >= 0, "a number ≥ 0")
FLAG: Rule = (lambda x: x in (True, False), "True or False")


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(map(_LIMIT[0], value))


def _is_size(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 2


PSGD_RULES: dict[str, Rule] = {
    "lr": NON_NEGATIVE,
    "lr_preconditioner": NON_NEGATIVE,
    "betaL": FRACTION,
    "damping": NON_NEGATIVE,
    "momentum": BELOW_ONE,
    "weight_decay": NON_NEGATIVE,
    "grad_clip_max_amp": (lambda x: _LIMIT[0](x) or _is_pair(x), f"{_LIMIT[1]}, or a pair (rms, element) of such"),
    "grad_clip_max_element": _LIMIT,
    "grad_clip_max_norm": (lambda x: x is None or _LIMIT[0](x), f"None or {_LIMIT[1]}"),
    "grad_clip_max_amps": (lambda x: x is None or _is_pair(x), "None or a pair (rms, element) of numbers > 0"),
    "preconditioner_update_probability": (lambda x: callable(x) or FRACTION[0](x), "in [0, 1], or a function"),
    "preconditioner_init_scale": (lambda x: x is None or POSITIVE[0](x), "None or a finite number > 0"),
    "preconditioner_max_size": _SIZE,
    "preconditioner_max_skew": _SIZE,
    "preconditioner_dtype": (
        lambda x: x in (None, torch.bfloat16, torch.float32, torch.float64),
        "None, torch.bfloat16, torch.float32 or torch.float64",
    ),
    "rank_of_approximation": (lambda x: isinstance(x, Integral) and int(x) >= 0, "a whole number ≥ 0"),
    "max_parameters": _LIMIT,
    "dQ": (lambda x: bool(find_geometry(x)), "a geometry"),
    "whiten_grad": (lambda x: all(map(FLAG[0], _each(x))), FLAG[1]),
    "exact_hessian_vector_product": FLAG,
    "update_preconditioner_first": FLAG,
    "master_weights": FLAG,
    "nesterov": FLAG,
    "normalize": FLAG,
    "coast": FLAG,
    "embedding_lr_scale": NON_NEGATIVE,
    "is_embedding": (lambda x: isinstance(x, tuple | list) and all(map(FLAG[0], x)), "a flag for each parameter"),
    "merge_dims": (lambda x: x in (True, False, "auto"), 'True, False or "auto"'),
    "block_size": (lambda x: x in (None, "auto") or _is_size(x), 'None, "auto" or a whole number ≥ 2'),
    "shard": FLAG,
    "compile": FLAG,
    "capturable": FLAG,
}


def check_options(options: dict[str, Any], rules: dict[str, Rule]) -> None:
    for name, (holds, wording) in rules.items():
        if name in options and not holds(options[name]):
            raise ValueError(f"{name} must be {wording}, got {options[name]!r}")


class GroupOption:
    """An attribute that reads an option of the first parameter group, and writes it in all groups.

    With `in_proportion`, groups keep their ratios, so `opt.lr_params *= 0.9` scales every learning rate.
    """

    def __init__(self, key: str, in_proportion: bool = False) -> None:
        self._key, self._in_proportion = key, in_proportion

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        return self if optimizer is None else optimizer.param_groups[0][self._key]

    def __set__(self, optimizer: Any, value: Any) -> None:
        check_options({self._key: value}, optimizer._rules)
        first, waiting = optimizer.param_groups[0][self._key], f"{self._key}_ratio"
        for group in optimizer.param_groups:
            ratio = group.pop(waiting, 1)
            if self._in_proportion and first:
                ratio = group[self._key] / first
            group[self._key] = value if ratio == 1 else value * ratio
            if ratio != 1 and not value:  # Zeros have no ratios.
                group[waiting] = ratio
