"""The step of `Kron` beside other libraries' Kron: python -m benchmarks.peers

It times those that are installed and run: heavyball, kron_torch, timm and pytorch_optimizer. Each compiles itself if it
does so by default, which can take minutes. All fit on every step in float32, with a matrix's longer side diagonal.
"""

import argparse
import importlib
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import psgd
from benchmarks.common import hardware, table
from benchmarks.step import Stepper, timed
from psgd_bench.suites.problems.gpt import gpt

_SHARE = "preconditioner_update_probability"
# Each one's module and class, its name for the share of steps that fit, and what else it needs.
PEERS: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "timm": ("timm.optim.kron", "Kron", _SHARE, {}),
    "pytorch_optimizer": ("pytorch_optimizer", "Kron", "pre_conditioner_update_probability", {}),
    "kron_torch": ("kron_torch", "Kron", _SHARE, {}),
    "HeavyBall": ("heavyball", "PSGDKron", _SHARE, {"precond_init_scale": 1.0}),
}


def peer(name: str, probability: float) -> Callable[..., Any]:
    """What makes that library's Kron from parameters. Both sides of a matrix are dense, up to its own limit."""
    module, cls, share, options = PEERS[name]
    return partial(getattr(importlib.import_module(module), cls), **options, **{share: probability})


def main(device: str, widths: list[int], seconds: float) -> None:
    rows = []
    for width in widths:
        shapes = [tuple(p.shape) for p in gpt(65, 64, 4, width).parameters()]
        ours = partial(psgd.Kron, preconditioner_update_probability=1.0, preconditioner_max_skew=1.0, block_size=None)
        steppers = {"plain": Stepper(ours, shapes, False, device)}
        steppers["compiled"] = Stepper(partial(ours, compile=True), shapes, False, device)
        steppers["compiled"]()
        for name in PEERS:
            try:
                stepper = Stepper(peer(name, 1.0), shapes, False, device)
                for _ in range(3):
                    stepper()
                steppers[name] = stepper
            except Exception as error:
                print(f"{name} doesn't run here: {str(error).strip().splitlines()[0]}", flush=True)
        times = timed(steppers, seconds)
        others = [f"{times[name] / times['compiled']:.2f}×" if name in times else "–" for name in ("plain", *PEERS)]
        rows.append([str(width), f"{1000 * times['compiled']:.0f} ms", *others])
    table(["GPT of width", "`Kron`, compiled", "Not compiled", *PEERS], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--widths", type=int, nargs="+", default=[256, 512])
    parser.add_argument("--seconds", type=float, default=20.0, help="for each comparison")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(hardware(), end="\n\n")
    main(**vars(parser.parse_args()))
