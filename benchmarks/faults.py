"""Faults for the gate to catch. Importing this plants the one that PLANTED_FAULT names."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch

import psgd
from psgd._linalg import modes
from psgd._preconditioners.dense import Dense
from psgd._preconditioners.kron import Bank, Kronecker
from psgd._preconditioners.lra import LowRank
from psgd._preconditioners.moves import Fit

Plant = Callable[[], None]


def _replace(owner: Any, name: str, function: Callable[..., Any]) -> Plant:
    return lambda: setattr(owner, name, function)


def _around_step(cls: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Plant:
    """Step with other settings than the group has."""

    def plant() -> None:
        original = cls.step

        def step(self: Any, closure: Any = None) -> Any:
            group = self.param_groups[0]
            kept = dict(group)
            group.update(change(group))
            returned = original(self, closure)
            group.update(kept)
            return returned

        cls.step = step

    return plant


def _twice_as_slow(cls: Any) -> Plant:
    def plant() -> None:
        original = cls.step

        def step(self: Any, closure: Any = None) -> Any:
            start = time.perf_counter()
            returned = original(self, closure)
            until = 2 * time.perf_counter() - start
            while time.perf_counter() < until:
                pass
            return returned

        cls.step = step

    return plant


def _flipped_fit() -> None:
    original = Fit.step_size
    Fit.step_size = lambda *arguments: -original(*arguments)


def _quarter(group: dict[str, Any]) -> dict[str, Any]:
    return {"lr": group["lr"] / 4}


def _flipped(group: dict[str, Any]) -> dict[str, Any]:
    return {"lr": -group["lr"]}


FAULTS: dict[str, Plant] = {
    "Kron preconditioner frozen": _replace(Bank, "fit_", lambda *_: None),
    "dense preconditioner frozen": _replace(Dense, "fit", lambda *_: None),
    "LRA preconditioner frozen": _replace(LowRank, "fit", lambda *_: None),
    "Kron applies Q for P": _replace(Kronecker, "apply", lambda self, xs: list(map(modes.multiply, self.factors, xs))),
    "dense applies Q for P": _replace(Dense, "apply", lambda self, xs: [torch.bmm(self.q, xs[0][..., None])[..., 0]]),
    "LRA applies only d": _replace(LowRank, "apply", lambda self, xs: [self.d[:, 0] * xs[0]]),
    "KronWhiten drops momentum": _around_step(psgd.KronWhiten, lambda _: {"momentum": 0.0}),
    "LRAWhiten drops momentum": _around_step(psgd.LRAWhiten, lambda _: {"momentum": 0.0}),
    "Apollo drops momentum": _around_step(psgd.Apollo, lambda _: {"beta": 0.0}),
    "sign of the fit flipped": _flipped_fit,
    "KronNewton's sign flipped": _around_step(psgd.KronNewton, _flipped),
    "AccSGD's sign flipped": _around_step(psgd.AccSGD, _flipped),
    "KronWhiten at a quarter of lr": _around_step(psgd.KronWhiten, _quarter),
    "KronNewton at a quarter of lr": _around_step(psgd.KronNewton, _quarter),
    "DenseNewton at a quarter of lr": _around_step(psgd.DenseNewton, _quarter),
    "LRANewton at a quarter of lr": _around_step(psgd.LRANewton, _quarter),
    "AccSGD at a quarter of lr": _around_step(psgd.AccSGD, _quarter),
    "KronWhiten twice as slow": _twice_as_slow(psgd.KronWhiten),
    "DenseNewton twice as slow": _twice_as_slow(psgd.DenseNewton),
    "LRAWhiten twice as slow": _twice_as_slow(psgd.LRAWhiten),
}
if name := os.environ.get("PLANTED_FAULT"):
    FAULTS[name]()
