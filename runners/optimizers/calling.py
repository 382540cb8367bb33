"""How an optimizer's `step` must be called. A signature doesn't tell, so each way is tried on a small network.

An optimizer that trains without its closure gets one only if it uses that to look at another point and come back. To be
sure of a closure, it must require one.
"""

import inspect
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from psgd._harness import criterion, uncompiled

# Some optimizers estimate their curvature only on every tenth step.
_STEPS = 11
Build = Callable[[nn.Module], Any]


class Call(Enum):
    GRADIENT = "loss.backward(), then step()"
    CLOSURE = "step(closure), where the closure clears the gradients, calls backward() and returns the loss"
    GRADIENT_AND_CLOSURE = "loss.backward(), then step(closure), where the closure does that anew and returns the loss"
    GRADIENT_AND_LOSS = "loss.backward(), then step(loss=loss)"
    LOSS_CLOSURE = "step(closure), where the closure returns the loss and doesn't call backward()"


@dataclass(frozen=True)
class Convention:
    call: Call = Call.GRADIENT
    # Whether it differentiates the gradient, and so needs backward(create_graph=True).
    needs_graph: bool = False


def take_step(optimizer: Any, call: Call, backward: Callable[[], Tensor], loss: Callable[[], Tensor]) -> None:
    """`backward` replaces the gradients. Both it and `loss` return the loss."""
    if call in (Call.CLOSURE, Call.LOSS_CLOSURE):
        optimizer.step(backward if call is Call.CLOSURE else loss)
        return
    value = backward()
    if call is Call.GRADIENT:
        optimizer.step()
    elif call is Call.GRADIENT_AND_LOSS:
        optimizer.step(loss=value)
    else:
        optimizer.step(backward)


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """The same draws each time, and none taken from the trial."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([]), torch.enable_grad(), uncompiled(), warnings.catch_warnings(action="ignore"):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


@dataclass
class _Attempt:
    """Some steps, taken one way. With `is_blind`, the gradient is zero but at the starting point."""

    call: Call
    is_blind: bool = False
    has_failed: bool = False
    differentiates: set[str] = field(default_factory=set)
    # The weights at the start and after each step, and wherever the loss was taken.
    path: list[Tensor] = field(default_factory=list)
    visited: list[Tensor] = field(default_factory=list)

    def run(self, build: Build, with_graph: bool) -> None:
        model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 3, bias=False))
        x, params = torch.randn(8, 4), list(model.parameters())

        def weights() -> Tensor:
            return torch.cat([p.detach().flatten() for p in params])

        @torch.enable_grad()
        def loss() -> Tensor:
            model.zero_grad()
            self.visited.append(weights())
            value = (model(x) - x[:, :3]).square().mean()
            if self.call is Call.LOSS_CLOSURE:
                value.register_hook(lambda _: self.differentiates.add("loss"))
            return value * 0 if self.is_blind and not torch.equal(self.visited[-1], self.path[0]) else value

        def backward() -> Tensor:
            value = loss()
            value.backward(create_graph=with_graph)
            for gradient in (p.grad for p in params if with_graph and p.grad is not None):
                gradient.register_hook(lambda _: self.differentiates.add("gradient"))
            return value

        self.path.append(weights())
        optimizer = build(model)
        getattr(optimizer, "train", lambda: None)()
        for _ in range(1 if self.is_blind else _STEPS):
            model.zero_grad()
            take_step(optimizer, self.call, backward, loss)
            self.path.append(weights())

    @property
    def trains(self) -> bool:
        return not self.has_failed and not torch.equal(self.path[0], self.path[-1])

    @property
    def looks_ahead(self) -> bool:
        """Whether it goes to another point only for the gradient there, and comes back."""
        if self.has_failed or not self.visited:
            return False
        return bool(
            2 * torch.dist(self.path[-1], self.path[0]) < max(torch.dist(x, self.path[0]) for x in self.visited)
        )

    def agrees_with(self, other: "_Attempt") -> bool:
        return not other.has_failed and torch.allclose(self.path[-1], other.path[-1], equal_nan=True)

    @property
    def convention(self) -> Convention:
        return Convention(self.call, "gradient" in self.differentiates)


def _attempt(build: Build, call: Call, is_blind: bool = False) -> _Attempt:
    for with_graph in (True, False):
        attempt = _Attempt(call, is_blind)
        try:
            with leaving_no_trace():
                attempt.run(build, with_graph)
            # Without gradients, a step skips every parameter, and so any fault that the other ways have met.
            attempt.has_failed = not attempt.visited
            break
        except (Exception, SystemExit):
            attempt.has_failed = True
    return attempt


def _by_trying(build: Build, takes_loss: bool) -> Convention | None:
    plain = _attempt(build, Call.GRADIENT_AND_LOSS if takes_loss else Call.GRADIENT)
    if plain.trains:
        # Without a closure, a sharpness-aware optimizer may be its base optimizer, and say nothing.
        blind = (_attempt(build, call, is_blind=True) for call in (Call.CLOSURE, Call.GRADIENT_AND_CLOSURE))
        return next((attempt for attempt in blind if attempt.looks_ahead), plain).convention
    closure, both, lazy = (
        _attempt(build, call) for call in (Call.CLOSURE, Call.GRADIENT_AND_CLOSURE, Call.LOSS_CLOSURE)
    )
    if "loss" in lazy.differentiates or (lazy.trains and lazy.agrees_with(closure)):
        return lazy.convention
    if both.trains and not both.agrees_with(closure):
        return both.convention
    working = [attempt for attempt in (plain, closure, both) if not attempt.has_failed]
    return max(working, key=lambda attempt: attempt.trains).convention if working else None


def find_convention(optimizer: Any, build: Build) -> Convention:
    """`build` makes one like it for another model. Ours and torch's own are known to follow their signatures."""
    cls = type(optimizer)
    if criterion(cls):
        return Convention(Call.LOSS_CLOSURE if criterion(cls) == "newton" else Call.GRADIENT)
    arguments = inspect.signature(optimizer.step).parameters
    is_known = cls.__module__.startswith(("torch.", "psgd.", "psgd_bench."))
    if not is_known and (found := _by_trying(build, "loss" in arguments)):
        return found
    closure = arguments.get("closure")
    return Convention(Call.CLOSURE if closure and closure.default is closure.empty else Call.GRADIENT)
