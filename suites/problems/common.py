"""Option types and numerical helpers that the problems share."""

from typing import Annotated

import torch
from annotated_types import Ge, Le, Lt
from torch import Tensor
from torch.nn import functional

Size = Annotated[int, Ge(1), Le(1_000_000)]
Amount = Annotated[float, Ge(0), Le(1e30)]
Dropout = Annotated[float, Ge(0), Lt(1)]


def widened(x: Tensor) -> Tensor:
    """Losses are summed in at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean of −log softmax(logits)[label]: (..., K), (...) → ()."""
    return functional.cross_entropy(widened(logits).flatten(0, -2), labels.flatten())
