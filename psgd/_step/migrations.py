"""Bringing the parameter groups of earlier releases up to date, so that they train on as they did."""

import math
from typing import Any

from psgd._execution.saving import State

_PSGD = {"nesterov": False}
# By class, the options that format 3 added, with the values that earlier releases went by.
_NEW_IN_FORMAT_3: dict[str, dict[str, Any]] = {
    "Kron": _PSGD
    | {"normalize": False, "coast": False, "grad_clip_max_element": math.inf}
    | {"embedding_lr_scale": 1.0, "is_embedding": ()},
    **dict.fromkeys(("KronWhiten", "LRAWhiten"), _PSGD | {"coast": False}),
    **dict.fromkeys(("KronNewton", "LRANewton", "DenseNewton"), _PSGD),
    **{name: {"master_weights": False} for name in ("Apollo", "AccSGD")},
}


def upgrade_(group: State, version: int, kind: str) -> None:
    """Checkpoint tools fill what they don't find with the loading optimizer's options, so those are overwritten."""
    if version < 3:
        if kind in ("KronWhiten", "KronNewton"):  # Format 1 lacks these.
            group.setdefault("merge_dims", False)
            group.setdefault("block_size", None)
        group.update(_NEW_IN_FORMAT_3.get(kind, {}))


def without_repeats_(group: State) -> State:
    """A parameter that is listed twice, as a tied weight easily is, takes one step. The group may be a saved one."""
    first: dict[Any, int] = {}
    for place, param in enumerate(group["params"]):
        first.setdefault(param, place)
    if len(first) < (count := len(group["params"])):
        for key in ("params", "param_names", "is_embedding"):
            if len(group.get(key, ())) == count:
                group[key] = [group[key][place] for place in first.values()]
    return group
