"""The saved form of a parameter's state: tensors and numbers in dicts, which is all that checkpoint tools can flatten.

ZeRO puts that form straight into `optimizer.state`, so it is also read from there.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from psgd._algorithm import STATE

State = dict[str, Any]
STATE_VERSION = 3
# The key of the optimizer's counters and seeds, in each parameter's state and in the first saved group.
PROGRESS = "psgd"
# In a sharded optimizer, the rank that keeps a parameter's state, and what only that rank has. The others keep None
# under these keys, as torch loads flattened state by the keys that it finds.
OWNER = "owner"
OWNED = ("Q", "L", *STATE, "momentum_steps", "master", "geometry", "blocks")
_LISTS = ("Q", "L", "blocks", "seeds")


def mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [mapped(function, item) for item in value]
    return function(value) if isinstance(value, Tensor) else value


def copied(value: Any, device: torch.device | None = None) -> Any:
    return mapped(lambda x: x.detach().to(device, copy=True), value)


def sharing_tensors(value: Any) -> Any:
    """A copy of the dicts and lists alone."""
    return mapped(lambda x: x, value)


def tile_states(state: State) -> list[State]:
    return state.get("blocks") or [state]


def packed(state: State) -> State:
    """With our lists as dicts. What a subclass has added stays as it is."""

    def as_dict(items: list[Any]) -> dict[Any, Any]:
        # A distributed checkpoint loads tensors in place, but puts numbers back under text keys.
        items = [packed(x) if isinstance(x, dict) else x for x in items]
        return {index if isinstance(x, Tensor) else str(index): x for index, x in enumerate(items)}

    lists = {key: as_dict(state[key]) for key in _LISTS if isinstance(state.get(key), list)}
    return state | lists | ({PROGRESS: packed(state[PROGRESS])} if PROGRESS in state else {})


def unpack_(state: State) -> State:
    """The inverse of `packed`, in place. State that isn't packed stays as it is."""
    for key in (*OWNED, OWNER, "seeds"):
        if not isinstance(value := state.get(key), dict):
            continue
        if not value:  # Unflattening makes these for keys that weren't saved.
            del state[key]
        elif key in _LISTS:
            state[key] = [value[index] for index in sorted(value, key=int)]
    for block in state.get("blocks") or ():
        unpack_(block)
    return state


def check_version(version: int) -> None:
    if version > STATE_VERSION:
        raise ValueError(f"this state has format {version}, and this psgd reads up to {STATE_VERSION}: upgrade")
