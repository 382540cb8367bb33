"""What an optimizer's class expects of its caller."""

import inspect
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch

from psgd._harness import criterion


@lru_cache(maxsize=256)
def constructor_parameters(cls: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(cls).parameters


def lr_name(cls: Any) -> str | None:
    """What the constructor calls its learning rate, or None if it has none."""
    parameters = constructor_parameters(cls)
    if "lr" not in parameters and "lr_params" in parameters:
        return "lr_params"
    return "lr" if "lr" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else None


def takes_roles(cls: Any) -> bool:
    """Whether it has the argument `parameter_roles`, or passes `**kwargs` on to a base class that has."""
    for each in cls.__mro__ if inspect.isclass(cls) else [cls]:
        parameters = constructor_parameters(each) if each is not object else {}
        if "parameter_roles" in parameters or not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return "parameter_roles" in parameters
    return False


def is_like_original(optimizer: Any) -> bool:
    """The classes of the original psgd.py are not torch's, and differentiate their closure's loss themselves."""
    return not isinstance(optimizer, torch.optim.Optimizer) and hasattr(optimizer, "lr_params")


def needs_closure(optimizer: Any) -> bool:
    """Whether the gradients in `p.grad` are not enough for its step."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    is_required = closure is not None and closure.default is closure.empty
    return is_required or is_like_original(optimizer) or criterion(type(optimizer)) == "newton"
