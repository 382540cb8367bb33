"""Option types and numerical helpers that the problems share."""

from typing import Annotated

import torch
from annotated_types import Ge, Le, Lt
from torch import Tensor
from torch.nn import functional

Size = Annotated[int, Ge(1), Le(1_000_000)]
Amount = Annotated[float, Ge(0), Le(1e30)]
Dropout = Annotated[float, Ge(0), Lt(1)]


def in_stack(x: Tensor) -> bool:
    """Whether x is mapped over trials, where the arithmetic counts for more than the number of calls."""
    return torch.func.debug_unwrap(x, recurse=False) is not x


def uploaded(x: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the device's earlier work. x must not be changed afterwards."""
    return x if x.device == device else x.to(device, non_blocking=True)


def widened(x: Tensor) -> Tensor:
    """Losses are summed in at least float32."""
    return x.float() if x.dtype.itemsize < 4 else x


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean of −log softmax(logits)[label]: (..., K), (...) → ()."""
    logits = widened(logits)
    if logits.ndim > 2:
        logits, labels = logits.flatten(0, -2), labels.flatten()
    if in_stack(logits) and logits.stride(0) == 1:  # The softmax is faster in this layout, so it is kept.
        return -logits.T.log_softmax(0).gather(0, labels.unsqueeze(0)).mean()
    return functional.cross_entropy(logits, labels)
