"""Each of two ranks' share of `Kron`'s preconditioners and of their work: python -m benchmarks.sharding"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode

import psgd
from benchmarks.common import hardware, table
from benchmarks.step import MODELS, Shapes
from benchmarks.tiles import factor_bytes

RANKS, ROUNDS = 2, 9
SHOWN = ["GPT, 4 layers, width 256", "GPT, 4 layers, width 64", "ResNet-20"]


def _optimizer(shapes: Shapes, place: Callable[[Tensor], Tensor], shard: bool = False) -> psgd.Kron:
    torch.manual_seed(0)
    params = [torch.nn.Parameter(place(torch.randn(shape))) for shape in shapes]
    for p, shape in zip(params, shapes):
        p.grad = place(torch.randn(shape))
    (optimizer := psgd.Kron(params, shard=shard)).step()
    return optimizer


def _multiplications(optimizer: psgd.Kron) -> int:
    """The counter doesn't know oneDNN's products."""
    with torch.backends.mkldnn.flags(enabled=False), FlopCounterMode(display=False) as counter:
        optimizer.step()
    return counter.get_total_flops()


def _seconds(optimizer: psgd.Kron) -> float:
    dist.barrier()
    start = time.perf_counter()
    optimizer.step()
    return time.perf_counter() - start


def _rank(rank: int, meeting: str, models: list[str]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting, world_size=RANKS, rank=rank)
    mesh, rows = init_device_mesh("cpu", (RANKS,)), []
    for name in models:
        alone = _optimizer(MODELS[name], lambda x: x)
        for kind, shared in {
            "`shard=True`": _optimizer(MODELS[name], lambda x: x, shard=True),
            "FSDP2": _optimizer(MODELS[name], lambda x: distribute_tensor(x, mesh, [Shard(0)])),
        }.items():
            shares: list[Any] = [None] * RANKS
            dist.all_gather_object(
                shares, [measure(shared) / measure(alone) for measure in (factor_bytes, _multiplications)]
            )
            ratio = sorted(_seconds(shared) / _seconds(alone) for _ in range(ROUNDS))[ROUNDS // 2]
            rows.append([name, kind, *(f"{max(each):.0%}" for each in zip(*shares)), f"{ratio:.2f}×"])
    if rank == 0:
        table(["Parameters of", "", "Largest share of factors", "Of multiplications", "Time of a step"], rows)
    dist.barrier()  # Else one of gloo's threads may still hold a tensor as Python exits, which aborts the process.
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=SHOWN, metavar="MODEL")
    models = parser.parse_args().models
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    print(hardware(), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (f"file://{folder}/meet", models), RANKS)
