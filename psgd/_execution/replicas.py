"""Keeping replicas equal. DDP averages their gradients and never compares their weights, but GPUs may round apart.

Nothing says which ranks are replicas, or that they all step, so a collective might wait for ever. They find each other
through the job's store, by what they hold, and send tensors only once all of them are known to be there.
"""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from psgd._execution.dtensors import local
from psgd._execution.saving import PROGRESS, State
from psgd._linalg.numerics import all_zero

# Under DDP, no rank gets its second gradient before all have ended their first step.
_FIRST_MEETING, _STEPS_BETWEEN_MEETINGS = 2, 100
_PATIENCE = timedelta(seconds=30)
_PIECE = 2**22  # words


def _checksum(x: Tensor) -> Tensor:
    """Of its bits and their order. Sums of integers are the same on any device."""
    flat = x.resolve_conj().contiguous().as_strided((x.numel(),), (1,))  # A lone entry may have any stride.
    words = flat.view(torch.int16 if x.itemsize > 1 else torch.int8)
    return torch.stack([piece.cumsum(0).sum() for piece in words.split(_PIECE)]).sum()


def _digest(tensors: Sequence[Tensor], *facts: Any) -> str:
    sums = [_checksum(x) for x in tensors if x.numel()]
    numbers = torch.stack([x.to(sums[0].device) for x in sums]).tolist() if sums else []
    return hashlib.sha256(repr([numbers, *facts]).encode()).hexdigest()[:32]


def _tensors(value: Any) -> Iterator[Tensor]:
    """In an order that doesn't depend on how the state was made."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value.keys() - {PROGRESS}, key=str)]
    if isinstance(value, Tensor):
        yield local(value.detach())
    elif isinstance(value, list):
        for item in value:
            yield from _tensors(item)


def _message_device(x: Tensor) -> torch.device:
    """gloo sends only from the CPU, and NCCL only from a GPU."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    if backends.get(x.device.type, "gloo") != "gloo":
        return x.device
    return torch.device("cpu" if "cpu" in backends else next(iter(backends)))


def _copy_from_first_(tensors: Sequence[Tensor], ranks: list[int]) -> None:
    for x in (x for x in tensors if x.numel()):
        message = x.to(_message_device(x), copy=True, memory_format=torch.contiguous_format)
        as_bytes = message.view(-1).view(torch.uint8)
        if len(ranks) == dist.get_world_size():
            dist.broadcast(as_bytes, ranks[0])
        elif dist.get_rank() != ranks[0]:
            dist.recv(as_bytes, ranks[0])
        else:  # Making a group would need the ranks outside it too.
            for rank in ranks[1:]:
                dist.send(as_bytes, rank)
        x.copy_(message)  # On the first rank too, so that all drop what they have derived from it.


def _among_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class Replicas:
    """The ranks whose optimizers began with this one's weights, options and gradients, to the last bit.

    While their gradients stay the same, they meet now and then, and take the first one's weights and state.
    """

    def __init__(self) -> None:
        self._steps, self._has_parted = 0, False
        self._name, self._rank = "", -1
        self._ranks: list[int] = []

    def enrol(self, groups: list[State], gradients: Sequence[Tensor | None], shard: int = 0) -> None:
        """Before a step; only the first counts. `shard` is the part of a sharded model that this rank holds."""
        if self._name or not _among_ranks() or all_zero(_tensors([*gradients])):  # Zeros are alike on any ranks.
            return
        params = _tensors([group["params"] for group in groups])
        name = f"psgd/{_digest([*params], self._course(groups, gradients), shard)}"
        self._rank = dist.get_rank()
        with suppress(RuntimeError):  # The store ends with its host, which may have less to do than this rank.
            self._name = name
            self._name += f"/{self._store().add(f'{name}/runs of {self._rank}', 1)}"  # A program may run twice alike.
            self._store().append(f"{self._name}/enrolled", f"{self._rank} ")

    def after_step(self, groups: list[State], gradients: Sequence[Tensor | None], states: dict[Tensor, Any]) -> None:
        if not self._name or self._has_parted:
            return
        self._steps += 1
        if self._steps != _FIRST_MEETING and self._steps % _STEPS_BETWEEN_MEETINGS:
            return
        held = [*_tensors([[p, states.get(p)] for group in groups for p in group["params"]])]
        course = self._course(groups, gradients, [(x.shape, x.dtype) for x in held])
        notes = self._meet(f"{course},{_digest(held)}")
        if len(self._ranks) < 2:
            self._has_parted = True
        elif not notes:
            self._part("not all of them have come to this step")
        elif len({course for course, _ in notes}) > 1:
            self._part("their gradients or options now differ")
        elif len(notes) > 1:
            _copy_from_first_(held, self._ranks)

    @staticmethod
    def _store() -> Any:
        world: Any = dist.group.WORLD
        return world.get_group_store()

    @staticmethod
    def _course(groups: list[State], gradients: Sequence[Tensor | None], *facts: Any) -> str:
        """A digest of what moves the weights."""
        options = [{key: x for key, x in group.items() if key != "params"} for group in groups]
        numbers = [sorted((key, x) for key, x in own.items() if isinstance(x, int | float)) for own in options]
        outline = [None if g is None else (g.shape, g.dtype) for g in gradients]
        return _digest([*_tensors([*gradients, *options])], numbers, outline, *facts)

    def _meet(self, note: str) -> list[tuple[str, ...]]:
        """The ranks' distinct notes, each a course and a digest of what is held. Either all get these, or none does."""
        if not _among_ranks():  # The group has been destroyed.
            self._ranks = []
            return []
        store, place = self._store(), f"{self._name}/{self._steps}"
        with suppress(RuntimeError):
            if not self._ranks:  # The first to come here closes the list.
                store.append(f"{self._name}/enrolled", " ")  # Reading a key that is missing would wait.
                listed = store.compare_set(f"{self._name}/ranks", "", store.get(f"{self._name}/enrolled").decode())
                ranks = sorted(map(int, listed.split()))
                self._ranks = ranks if self._rank in ranks else []
            if len(self._ranks) < 2:
                return []
            store.append(f"{place}/notes", f"{note} ")
            if store.add(f"{place}/present", 1) == len(self._ranks):
                store.compare_set(f"{place}/outcome", "", " ".join(set(store.get(f"{place}/notes").decode().split())))
                store.delete_key(f"{place}/notes")
            with suppress(RuntimeError):
                store.wait([f"{place}/outcome"], _PATIENCE)
            outcome = store.compare_set(f"{place}/outcome", "", " ")  # Whoever gives up does so for all.
            return [tuple(each.split(",")) for each in outcome.decode().split()]
        return []

    def _part(self, cause: str) -> None:
        self._has_parted = True
        message = f"ranks {self._ranks} began as replicas, but {cause}, so psgd no longer keeps their weights equal"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
