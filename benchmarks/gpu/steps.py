"""The time of an optimizer's step on the parameters of a `llama`."""

import gc
import statistics
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import psgd
from benchmarks.gpu.graphs import captured
from benchmarks.gpu.records import emit
from benchmarks.gpu.sizes import SIZES
from benchmarks.gpu.training import llama, waited_for
from benchmarks.peers import peer
from benchmarks.step import Stepper

Make = Callable[[list[Tensor]], Any]
_WARM_UP = 3
# Peers divide by their probability.
_NEVER = 1e-9


class _Clocked:
    """Times only the step, and not the copy of the gradients by which `Stepper` starts it."""

    def __init__(self, make: Make, device: str, is_captured: bool, params: list[Tensor]) -> None:
        self.inner, self._params, self._device, self._is_captured = make(params), params, device, is_captured
        self._step: Callable[[], object] = self.inner.step
        self._graphs_gradients: list[Any] = []
        self.seconds: list[float] = []

    def step(self) -> None:
        if self._is_captured and not self._graphs_gradients:
            self._graphs_gradients, step = [p.grad for p in self._params], self._step
            self._step = captured(step, lambda: [step() for _ in range(_WARM_UP)], self._device)
        for p, gradient in zip(self._params, self._graphs_gradients):
            p.grad = gradient.copy_(p.grad)
        self.seconds.append(waited_for(self._step, self._device))


class _Muon:
    """As it is used: with AdamW for the embedding and the vectors."""

    def __init__(self, params: list[Tensor]) -> None:
        self._muon = torch.optim.Muon([p for p in params[1:] if p.ndim == 2])
        self._adamw = torch.optim.AdamW([params[0], *(p for p in params if p.ndim < 2)], fused=True)

    def step(self) -> None:
        self._muon.step()
        self._adamw.step()


def _kron(mode: str, precision: str, probability: float, params: list[Tensor]) -> psgd.Kron:
    return psgd.Kron(
        params,
        parameter_roles={"embedding": params[:1]},
        preconditioner_update_probability=probability,
        preconditioner_dtype=torch.bfloat16 if precision == "bfloat16" else None,
        compile="compiled" in mode,
        capturable="captured" in mode,
    )


def _round_products(precision: str) -> None:
    torch.backends.cuda.matmul.allow_tf32 = precision == "TF32"


def _seconds(make: Make, device: str, width: int, precision: str, is_captured: bool = False) -> float:
    """The median. It raises if the steps didn't do their work, as those would be quick."""
    gc.collect()
    shapes = [tuple(p.shape) for p in llama(device, width).parameters()]
    stepper = Stepper(partial(_Clocked, make, device, is_captured), shapes, False, device)
    _round_products(precision)  # A peer may have set it as it was made.
    for _ in range(_WARM_UP):
        stepper()
    before = [p.detach().clone() for p in stepper.params]
    for _ in range(SIZES[device].timed_steps):
        stepper()
    if not all(p.isfinite().all() and not p.equal(old) for p, old in zip(stepper.params, before)):
        raise ArithmeticError("a parameter didn't move, or is not finite")
    if getattr(stepper.optimizer.inner, "skipped_steps", 0):
        raise ArithmeticError("steps were skipped")
    return statistics.median(stepper.optimizer.seconds[_WARM_UP:])


def _mixed(seconds_at: Callable[[float], float], probability: float) -> dict[str, float]:
    """Each kind of step is timed alone, as the share of fits in a short run would be a matter of luck."""
    fitting, other = seconds_at(1.0), seconds_at(_NEVER)
    return {"fitting": fitting, "other": other, "seconds": probability * fitting + (1 - probability) * other}


def _emit_each(rows: dict[tuple[str, str, str], Callable[[], dict[str, float]]], width: int) -> None:
    """One row's failure doesn't stop the others."""
    failed = []
    for (name, mode, precision), measure in rows.items():
        try:
            emit("step", width=width, name=name, mode=mode, precision=precision, **measure())
        except Exception:
            traceback.print_exc()
            failed.append(f"{name} in {precision}")
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


def kron(device: str, width: int, mode: str, probability: float) -> None:
    def measure(precision: str) -> dict[str, float]:
        def seconds_at(share: float) -> float:
            return _seconds(partial(_kron, mode, precision, share), device, width, precision, "captured" in mode)

        # A graph does the same work on every step.
        return {"seconds": seconds_at(probability)} if "captured" in mode else _mixed(seconds_at, probability)

    _emit_each({("psgd.Kron", mode, each): partial(measure, each) for each in ("float32", "TF32", "bfloat16")}, width)


def build_kron(device: str, width: int, mode: str, precision: str) -> None:
    """Compiles the kernels that `kron` needs. It takes less memory than a `Stepper`, as several run at once."""
    params: list[Tensor] = list(llama(device, width).parameters())
    for p in params:
        p.grad = torch.randn_like(p)
    _round_products(precision)  # The key of torch's cache tells "off" from "not set".
    optimizer = _kron(mode, precision, 1.0, params)
    for probability in (1.0, _NEVER):
        optimizer.preconditioner_update_probability = probability
        for _ in range(2):
            optimizer.step()


def torchs(device: str, width: int) -> None:
    def measure(make: Make) -> dict[str, float]:
        return {"seconds": _seconds(make, device, width, "float32")}

    adamw = partial(measure, partial(torch.optim.AdamW, fused=True))
    _emit_each({("AdamW", "fused", "float32"): adamw, ("Muon", "plain", "bfloat16"): partial(measure, _Muon)}, width)


def peers(device: str, width: int, name: str, probability: float) -> None:
    def seconds_at(share: float) -> float:
        return _seconds(peer(name, share), device, width, "TF32")

    _emit_each({(name, "its default", "TF32"): partial(_mixed, seconds_at, probability)}, width)
