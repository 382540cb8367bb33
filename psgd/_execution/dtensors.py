"""Tensors that are spread over ranks, as FSDP2 makes them."""

import sys
from typing import Any

from torch import Tensor


def is_dtensor(x: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import, and there are none without it.
    return module is not None and isinstance(x, module.DTensor)


def local(x: Any) -> Tensor:
    return x.to_local() if is_dtensor(x) else x


def split_axes(param: Any) -> tuple[int, int] | None:
    """The axis of the mesh over which it is sharded, and its own axis that is cut. None if it is whole."""
    if not is_dtensor(param):
        return None
    from torch.distributed.tensor import Shard

    split = [(axis, place) for axis, place in enumerate(param.placements) if not place.is_replicate()]
    if len(split) > 1 or any(type(place) is not Shard for _, place in split):
        raise ValueError(
            f"psgd can't handle a parameter with the placements {param.placements}: "
            "it must be sharded over one axis of its mesh at most, as under FSDP2 or HSDP"
        )
    return (split[0][0], split[0][1].dim % param.ndim) if split else None


def whole_tensor(x: Any) -> Tensor:
    return x.to(x.device_mesh.device_type).full_tensor() if is_dtensor(x) else x
