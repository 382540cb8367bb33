"""The saved form of a parameter's state: tensors and numbers in dicts, which is all that checkpoint tools can flatten.

ZeRO puts that form straight into `optimizer.state`, so it is also read from there.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

State = dict[str, Any]
STATE_VERSION = 2
# The key of the optimizer's counters and seeds, in each parameter's state and in the first saved group.
PROGRESS = "psgd"
_LISTS = ("Q", "L", "blocks", "seeds")


def mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [mapped(function, item) for item in value]
    return function(value) if isinstance(value, Tensor) else value


def copied(value: Any, device: torch.device | None = None) -> Any:
    return mapped(lambda x: x.detach().to(device, copy=True), value)


def packed(value: Any) -> Any:
    """Lists become dicts. A distributed checkpoint loads tensors in place, but puts numbers back under text keys."""
    if isinstance(value, list):
        return {index if isinstance(x, Tensor) else str(index): packed(x) for index, x in enumerate(value)}
    return {key: packed(item) for key, item in value.items()} if isinstance(value, dict) else value


def unpack_(state: State) -> State:
    """The inverse of `packed`, in place. State that isn't packed stays as it is."""
    for key, value in list(state.items()):
        if isinstance(value, dict) and not value:  # Unflattening makes these for keys that weren't saved.
            del state[key]
        elif isinstance(value, dict) and key in _LISTS:
            state[key] = [value[index] for index in sorted(value, key=int)]
    for block in state.get("blocks") or ():
        unpack_(block)
    return state


def check_version(version: int) -> None:
    if version > STATE_VERSION:
        raise ValueError(f"this state has format {version}, and this psgd reads up to {STATE_VERSION}: upgrade")
