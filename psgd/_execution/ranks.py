"""Moving tensors between the ranks of a process group, a few large messages at a time."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# A tensor, and the rank that it goes to or comes from. Two ranks list what passes between them in the same order.
Parcel = tuple[int, Tensor]


def _by_key(parcels: Sequence[Parcel], keyed_by_rank: bool) -> dict[Hashable, list[Parcel]]:
    found: dict[Hashable, list[Parcel]] = defaultdict(list)
    for rank, x in sorted(parcels, key=lambda parcel: parcel[0]):
        found[(rank, x.dtype) if keyed_by_rank else x.dtype].append((rank, x))
    return found


@dataclass
class Ranks:
    """Every method is collective. `device` is where the group's backend wants its messages."""

    group: Any
    device: torch.device

    def __post_init__(self) -> None:
        self.own, self.count = dist.get_rank(self.group), dist.get_world_size(self.group)

    def _reduced(self, values: Sequence[float], operation: Any) -> list[float]:
        message = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(message, operation, self.group)
        return message.tolist()

    def largest(self, *values: float) -> list[float]:
        return self._reduced(values, dist.ReduceOp.MAX)

    def total(self, *values: float) -> list[float]:
        return self._reduced(values, dist.ReduceOp.SUM)

    def each(self, value: Any) -> list[Any]:
        found = [None] * self.count
        dist.all_gather_object(found, value, self.group)
        return found

    def _message(self, parcels: list[Parcel], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        """An empty message as bytes, which every backend takes, and a view of it in the shape of each parcel."""
        sizes = [x.numel() for _, x in parcels]
        message = torch.empty(sum(sizes), dtype=dtype, device=self.device)
        return message.view(torch.uint8), [part.view(x.shape) for part, (_, x) in zip(message.split(sizes), parcels)]

    def _bytes_by_rank(self, parcels: list[Parcel]) -> list[int]:
        sizes = [0] * self.count
        for rank, x in parcels:
            sizes[rank] += x.nbytes
        return sizes

    def exchange_(self, sent: Sequence[Parcel], received: Sequence[Parcel]) -> None:
        """Fill the tensors of `received`. All ranks must have the same dtypes in the two lists together."""
        going, coming = _by_key(sent, False), _by_key(received, False)
        for dtype in sorted({x.dtype for _, x in (*sent, *received)}, key=str):
            outgoing, slots = self._message(going[dtype], dtype)
            for slot, (_, x) in zip(slots, going[dtype]):
                slot.copy_(x)
            incoming, slots = self._message(coming[dtype], dtype)
            sizes = self._bytes_by_rank(coming[dtype]), self._bytes_by_rank(going[dtype])
            dist.all_to_all_single(incoming, outgoing, *sizes, group=self.group)
            for slot, (_, x) in zip(slots, coming[dtype]):
                x.copy_(slot)

    def broadcast_(self, parcels: Sequence[Parcel]) -> None:
        """Give each tensor the value that it has on its rank."""
        for alike in _by_key(parcels, True).values():
            source, first = alike[0]
            message, slots = self._message(alike, first.dtype)
            for slot, (_, x) in zip(slots, alike) if source == self.own else ():
                slot.copy_(x)
            dist.broadcast(message, group=self.group, group_src=source)
            for slot, (_, x) in zip(slots, alike) if source != self.own else ():
                x.copy_(slot)
