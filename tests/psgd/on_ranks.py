"""One rank of `test_sharding.py`: python on_ranks.py FOLDER RANK RANKS. Its results go to FOLDER/RANKS-RANK.pt."""

import sys
from datetime import timedelta
from pathlib import Path

import pytest
import replica_checks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sequences import LR, SHAPES, check_slices_stop_by_themselves, check_steps_are_bounded_and_come_to_rest
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Shard, distribute_tensor

import psgd
from psgd_bench.common.gloo import let_gloo_finish

# Noise decides the result under EQ, and with this much damping.
CASES = {
    "default": (psgd.Kron, {"weight_decay": 0.1}),
    "noisy": (psgd.Kron, {"dQ": "EQ", "damping": 0.01, "preconditioner_update_probability": 0.6}),
    "tiled": (psgd.Kron, {"merge_dims": True, "block_size": 6, "damping": 0.01}),
    "whiten": (psgd.KronWhiten, {"momentum": 0.5, "grad_clip_max_amp": 1.0, "dQ": "EQ", "seed": 0}),
}
SAVED_AT, STEPS = 4, 8
RESUMED_ON_THREE = ("default", "tiled")


class Net(nn.Module):
    """Its first axes are uneven on two ranks and on three, and some shards are empty."""

    def __init__(self):
        super().__init__()
        self.convolution, self.first, self.second = nn.Conv1d(2, 7, 3), nn.Linear(7, 7), nn.Linear(7, 7)
        self.late, self.head = nn.Linear(7, 7, bias=False), nn.Linear(7, 1)

    def forward(self, x, index):
        x = self.second(self.first(self.convolution(x).squeeze(2)).tanh()).tanh()
        return self.head(x + self.late(x) if index >= 2 else x)


def build(case, mode="alone", mesh=None):
    torch.manual_seed(0)
    model = Net().double()
    if mode == "fsdp":
        fully_shard(model.late, mesh=mesh), fully_shard(model, mesh=mesh)
    if mode == "ddp":
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    (cls, options), params = CASES[case], list(model.parameters())
    groups = [{"params": params[:3]}, {"params": params[3:], "lr": 0.02}]
    if case == "default":
        options = options | {"parameter_roles": {"embedding": [params[2], params[4]]}}
    return model, cls(groups, lr=0.01, **(options | ({"shard": True} if mode == "ddp" else {})))


def local(x):
    return x.to_local() if hasattr(x, "to_local") else x


def train(model, optimizer, steps, rank=0, ranks=1):
    for index in steps:
        x = torch.randn(12, 2, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(index)).chunk(ranks)[
            rank
        ]
        (model(x, index) - x.sum((1, 2))[:, None]).square().mean().backward()
        if index == 3 and rank == ranks - 1:
            local(next(model.parameters()).grad).view(-1)[0] = torch.nan
        if index >= 5:  # A gradient stops, so that the speeds matter.
            list(model.parameters())[4].grad.zero_()
        optimizer.step()
        optimizer.zero_grad()
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    report = optimizer.diagnostics()
    counts = [report.steps, report.skipped_steps, report.fits, report.clipping_rate]
    return torch.cat([*(p.detach().reshape(-1) for p in weights), torch.tensor(counts)])


def state_of(model, optimizer, **options):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=StateDictOptions(**options))))


def put_state(model, optimizer, state, **options):
    parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(model, optimizer, **parts, options=StateDictOptions(**options))


def resumed(model, optimizer, folder, flatten, *place):
    state = state_of(model, optimizer, flatten_optimizer_state_dict=flatten)
    dcp.load(state, checkpoint_id=folder)
    put_state(model, optimizer, state, flatten_optimizer_state_dict=flatten)
    return train(model, optimizer, range(SAVED_AT, STEPS), *place)


def check_refusals(mesh, rank):
    sharded = nn.Parameter(distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)]))
    for cls in (psgd.KronNewton, psgd.LRAWhiten):
        with pytest.raises(ValueError, match="use Kron or KronWhiten"):
            cls([sharded])
    with pytest.raises(ValueError, match="can't handle a parameter with the placements"):
        psgd.Kron([nn.Parameter(type(sharded).from_local(torch.ones(2, 2), mesh, [Partial()]))])
    with pytest.raises(RuntimeError, match="must call backward"):
        psgd.Kron([sharded]).step(lambda: sharded.sum())
    p = torch.ones(2 + rank, requires_grad=True)
    p.grad = torch.ones_like(p)
    with pytest.raises(RuntimeError, match="every rank needs the same parameters"):
        psgd.Kron([p], shard=True).step()
    for weight, gradient, cause in ((rank, 1, "parameters differ"), (1, rank, "gradients differ")):
        p = torch.full((3,), float(weight), requires_grad=True)
        p.grad = torch.full_like(p, gradient)
        with pytest.raises(RuntimeError, match=cause):
            psgd.Kron([p], shard=True).step()


def check_first_order(mesh, rank):
    for cls in (psgd.Apollo, psgd.AccSGD):
        with pytest.raises(ValueError, match="not sharded evenly"):
            cls([nn.Parameter(distribute_tensor(torch.ones(3, 4), mesh, [Shard(0)]))])
        whole = nn.Parameter(torch.ones(4, 3))
        sharded = nn.Parameter(distribute_tensor(torch.ones(4, 3), mesh, [Shard(0)]))
        optimizers = cls([whole], lr=0.01), cls([sharded], lr=0.01)
        for index in range(4):
            whole.grad = torch.randn(4, 3, generator=torch.Generator().manual_seed(index))
            whole.grad[3, 0] = torch.inf if index == 2 else 1
            sharded.grad = distribute_tensor(whole.grad.clone(), mesh, [Shard(0)])
            for optimizer in optimizers:
                optimizer.step()
        torch.testing.assert_close(sharded.full_tensor(), whole)
        assert optimizers[1].skipped_steps == 1 and (whole != 1).all()


def sharded_moves(cls, mesh):
    """As `Run.moves` in test_safety.py. The parameters are split over the mesh, or without one shared out."""

    def placed(x):
        return distribute_tensor(x.contiguous(), mesh, [Shard(0)]) if mesh else x

    params = [nn.Parameter(placed(torch.zeros(shape))) for shape in SHAPES]
    optimizer = cls(params, lr=LR, shard=mesh is None)

    def moves(gradients):
        for p, gradient in zip(params, gradients):
            local(p.detach()).zero_()
            p.grad = placed(gradient)
        optimizer.step()
        return [(p.full_tensor() if mesh else p).detach().abs() / LR for p in params]

    return moves


def check_safety(mesh):
    torch.manual_seed(0)
    spells = [(12, 0, 1), (1, 1e20, 1), (12, 1e-20, 0.1), (3, 1e6, 0.1), (12, 1e-6, 1)]
    for over in (mesh, None):
        for cls in (psgd.Kron, psgd.KronWhiten):
            check_steps_are_bounded_and_come_to_rest(cls, sharded_moves(cls, over), spells)
        check_slices_stop_by_themselves(sharded_moves(psgd.Kron, over), 0)


def main(folder, rank, ranks):
    dist.init_process_group("gloo", f"file://{folder}/meet{ranks}", timedelta(seconds=200), ranks, rank)
    mesh, place, found = init_device_mesh("cpu", (ranks,)), (rank, ranks), {}
    for index, (case, mode) in enumerate((case, mode) for case in CASES for mode in ("fsdp", "ddp")):
        model, optimizer = build(case, mode, mesh)
        train(model, optimizer, range(SAVED_AT), *place)
        flatten, saved = index % 3 == 0, folder / f"{case}-{mode}"
        if ranks == 2:
            dcp.save(state_of(model, optimizer, flatten_optimizer_state_dict=flatten), checkpoint_id=saved)
        if ranks == 3 and case in RESUMED_ON_THREE:
            found[case, mode, "resumed"] = resumed(*build(case, mode, mesh), saved, flatten, *place)
        if ranks == 2 and case == "default":
            whole, twin = state_of(model, optimizer, full_state_dict=True), build(case, mode, mesh)
            put_state(*twin, whole, full_state_dict=True)
            found[case, mode, "gathered"] = train(*twin, range(SAVED_AT, STEPS), *place)
        found[case, mode, "unbroken"] = train(model, optimizer, range(SAVED_AT, STEPS), *place)
        owned = [bool(optimizer.state[p].get("Q") or optimizer.state[p].get("blocks")) for p in model.parameters()]
        found[case, mode, "owned"] = torch.tensor(owned)
    if ranks == 3:
        replica_checks.on_three_ranks(rank)
    if ranks == 2:
        replica_checks.under_hsdp(rank)
        for name, shape in (("replicas", (2, 1)), ("shards", (1, 2))):
            hybrid = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
            model, optimizer = build("noisy", "fsdp", hybrid)
            train(model, optimizer, range(3), *place)
            optimizer.load_state_dict(optimizer.state_dict())
            found["noisy", name, "unbroken"] = train(model, optimizer, range(3, STEPS), *place)
        check_refusals(mesh, rank)
        check_first_order(mesh, rank)
        check_safety(mesh)
        optimizer = build("default", "ddp")[1]
        if rank == 0:
            sys.modules["psgd._execution.sharding"]._PATIENCE = timedelta(seconds=0.2)
            with pytest.raises(RuntimeError, match="every rank must call state_dict"):
                optimizer.state_dict()
    torch.save(found, folder / f"{ranks}-{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
    let_gloo_finish()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
