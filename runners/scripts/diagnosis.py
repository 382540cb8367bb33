"""Diagnostics in a script's process. Its evaluations can't be foreseen, so they are measured at regular steps.

The latest reading joins the next report of the score, and is then at most 2% of the run old. The gradient is the one
that the script hands to `step`, after its own clipping.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from psgd_bench.runners.optimizers.grouping import Parameters
from psgd_bench.runners.scripts import journal
from psgd_bench.runners.scripts.clock import StepClock
from psgd_bench.runners.scripts.outline import roles_in
from psgd_bench.runners.training.layers import Layers
from psgd_bench.runners.training.recorder import Recorder


class Diagnosis:
    """Of one of the script's optimizers, whose steps `optimizers` take."""

    def __init__(self, model: nn.Module, params: list[Tensor], optimizers: Sequence[Any], clock: StepClock) -> None:
        orders, wanted = journal.orders(), set(params)
        assert orders.facts
        roles = roles_in(model, orders.facts.outline, orders.trial.problem_options.get("roles", {}))
        named: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p in wanted}
        self.layers = Layers(Parameters(model, roles))
        self.recorder = Recorder(named, optimizers, trials=1, steps=orders.trial.steps, every=1)
        self._params, self._clock, self._steps = params, clock, 0
        self._is_looking = self._wants_gradients = False

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        """Measuring waits for a GPU. The work that is queued there is the script's, and must count."""
        if self._is_looking and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        with self._clock.paused():
            yield

    def on_gradient(self) -> None:
        if self._wants_gradients:
            self._wants_gradients = False
            with self._off_the_clock():
                self.recorder.see([(p, p.grad) for p in self._params if p.grad is not None])

    @contextmanager
    def step(self, has_gradient: bool) -> Iterator[None]:
        self._steps += 1
        self._is_looking = self._wants_gradients = self.recorder.looks_at(self._steps)
        with self._off_the_clock():
            self.recorder.begin(self._steps)
        if has_gradient:
            self.on_gradient()
        with self.recorder.counting():
            yield
        with self._off_the_clock():
            self.recorder.end()
