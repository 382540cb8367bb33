"""The step of `Kron` beside other libraries' Kron: python -m benchmarks.peers

It times those that are installed and run: heavyball, kron_torch, timm and pytorch_optimizer. Each compiles itself if it
does so by default, which can take minutes. All are in float32, and both sides of a matrix have one dense factor.
Steps that fit and steps that don't are timed apart, and then mixed in the same shares for all.
"""

import argparse
import importlib.util
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import psgd
from benchmarks.common import hardware, interleaved, table
from benchmarks.step import Shapes, Stepper
from psgd_bench.suites.problems.gpt import gpt

OURS, LAYERS = ("plain", "compiled"), 2
# Of the steps, those that fit: at the start of a run, and late in a long one.
SHARES = (1.0, 0.1)
_NEVER = 1e-9  # Some peers divide by the share.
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


def _ours(probability: float, **options: Any) -> Callable[..., Any]:
    return partial(psgd.Kron, preconditioner_update_probability=probability, block_size=None, **options)


def _warmed(make: Callable[[float], Callable[..., Any]], shapes: Shapes, device: str) -> list[Stepper]:
    """One optimizer that fits on every step and one that never does, each past its compiling."""
    steppers = [Stepper(make(share), shapes, False, device) for share in (1.0, _NEVER)]
    for stepper in steppers * 2:
        stepper()
    return steppers


def _rows(shapes: Shapes, device: str, names: list[str], rounds: int) -> list[list[str]]:
    pairs = {name: _warmed(partial(_ours, compile=name == "compiled"), shapes, device) for name in OURS}
    for name in names:
        try:
            pairs[name] = _warmed(partial(peer, name), shapes, device)
        except Exception as error:
            print(f"{name} doesn't run here: {str(error).strip().splitlines()[0]}", flush=True)
    times = interleaved({f"{name} {i}": each for name, pair in pairs.items() for i, each in enumerate(pair)}, rounds)
    rows = []
    for share in SHARES:
        mean = {name: share * times[f"{name} 0"] + (1 - share) * times[f"{name} 1"] for name in pairs}
        fastest = min((mean[name] for name in names if name in mean), default=None)
        ratios = "; ".join(f"{fastest / mean[name]:.2f}×" for name in OURS) if fastest else "–"
        rows.append([f"{share:.0%}", *(f"{1000 * mean[n]:.0f}" if n in mean else "–" for n in (*OURS, *names)), ratios])
    return rows


def main(device: str, widths: list[int], peers: list[str], rounds: int) -> None:
    rows = []
    for width in widths:
        shapes = [tuple(p.shape) for p in gpt(65, 64, LAYERS, width).parameters()]
        rows += [[str(width), *row] for row in _rows(shapes, device, peers, rounds)]
    print("Milliseconds a step. The ratios are the fastest peer's time over ours, plain and compiled.")
    table(["Width", "Steps that fit", "`Kron`", "Compiled", *peers, "Ratios"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--widths", type=int, nargs="+", default=[256, 512])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=5, help="of timing")
    given = parser.parse_args()
    if min(*given.widths, given.rounds) < 1:
        parser.error("--widths and --rounds must be positive")
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if not any(importlib.util.find_spec(PEERS[name][0].partition(".")[0]) for name in given.peers):
        parser.error(f"none of these is installed: {', '.join(given.peers)}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(hardware(), end="\n\n")
    main(**vars(given))
