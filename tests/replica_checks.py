"""What each rank of a gloo job checks about replicas. A nudge stands for a GPU that rounds in its own way."""

import time
import warnings
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import psgd
from psgd._execution import replicas
from psgd._execution.dtensors import local


def held(optimizer):
    """The weights, and the state that is directly in each parameter's dict or in a list there."""
    values = [x for p, state in optimizer.state.items() for x in (p, *state.values())]
    found = [x for value in values for x in (value if isinstance(value, list) else [value])]
    return [local(x.detach()) for x in found if isinstance(x, torch.Tensor)]


def equal_to_rank(optimizer, rank=0):
    each = [None] * dist.get_world_size()
    dist.all_gather_object(each, [x.tolist() for x in held(optimizer)])
    return [own == each[rank] for own in each]


def nudge(optimizer):
    for x in held(optimizer):
        x.mul_(1 + 1e-6)


def train(model, optimizer, steps, nudged=False):
    for _ in range(steps):
        if nudged:
            nudge(optimizer)
        optimizer.zero_grad()
        model(torch.randn(4, 3)).square().mean().backward()
        optimizer.step()


def by_hand(steps, weight=1.0, lr=0.01, data=lambda step: 0):
    """The optimizer, and its warnings. Ranks with the same `data` have the same gradient."""
    p = torch.full((3, 2), weight, requires_grad=True)
    optimizer = psgd.Kron([p], lr=lr)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step in range(steps):
            p.grad = torch.randn(3, 2, generator=torch.Generator().manual_seed(100 * step + data(step)))
            optimizer.step()
    return optimizer, [str(each.message) for each in caught]


@mock.patch.object(replicas, "_STEPS_BETWEEN_MEETINGS", 5)
def on_two_ranks(rank):
    torch.manual_seed(rank)
    for cls, options in [
        (psgd.Kron, {"preconditioner_update_probability": 0.5}),
        (psgd.LRAWhiten, {}),
        (psgd.Apollo, {}),
    ]:
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)))
        optimizer = cls(model.parameters(), **options)
        train(model, optimizer, 4, nudged=rank == 1)
        assert equal_to_rank(optimizer) == [True, False]
        train(model, optimizer, 1, nudged=rank == 1)
        assert equal_to_rank(optimizer) == [True, True]
        train(model, optimizer, 3)  # Nothing stale is left to part them.
        assert equal_to_rank(optimizer) == [True, True]

    start = time.monotonic()
    for unlike in ({"weight": 2.0 + rank}, {"lr": 0.02 + rank}, {"data": lambda _: 1 + rank}):
        optimizer, said = by_hand(6, **unlike)
        assert equal_to_rank(optimizer) == [True, False] and not said
    for turn in (0, 1):  # One steps while the other waits.
        assert turn != rank or not by_hand(6, weight=4.0)[1]
        dist.barrier()
    assert time.monotonic() - start < replicas._PATIENCE.seconds / 2

    def in_step(step):
        """As DDP holds them together."""
        if step < 2:
            dist.barrier()
        return 0

    optimizer, (said,) = by_hand(11, data=lambda step: in_step(step) + rank * (step > 2))
    assert equal_to_rank(optimizer) == [True, False] and "their gradients or options now differ" in said
    with mock.patch.object(replicas, "_PATIENCE", timedelta(seconds=0.2)):
        said = by_hand(3 if rank else 11, data=in_step)[1]  # One runs out of data.
    assert rank or (len(said) == 1 and "not all of them have come" in said[0])


def on_three_ranks(rank):
    """Two are replicas, and the third has a model of its own."""
    torch.manual_seed(rank)
    pair, model = dist.new_group([1, 2]), nn.Linear(3, 4)
    model = nn.parallel.DistributedDataParallel(model, process_group=pair) if rank else model
    optimizer = psgd.Kron(model)
    train(model, optimizer, 2, nudged=rank == 2)
    assert equal_to_rank(optimizer, 1) == [False, True, True]


def under_hsdp(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = fully_shard(nn.Linear(3, 4), mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard")))
    optimizer = psgd.Kron(model)
    train(model, optimizer, 2, nudged=rank == 1)
    assert equal_to_rank(optimizer) == [True, True]
