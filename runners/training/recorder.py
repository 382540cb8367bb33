"""Measuring what an optimizer does to each parameter. It only reads, and its caller keeps it off the clock.

It measures the training weights, and never an average or a schedule-free optimizer's weights for evaluation. A measured
step needs memory for a copy of the weights. With PSGD, the steps before it also hold a copy of the optimizer's state,
and up to three of the gradients.

Whiteness is always of the preconditioned gradient. Kron whitens the momentum, and the Newton classes invert the
Hessian, so neither aims at exactly 1. It takes two steps' gradients, so with `eval_every: 1` some points may lack it.

The clipping rate counts the updates that PSGD scaled down since the previous point. It leaves out the limit on single
entries, and a recipe's `clip`. Kron scales every update to an RMS of 1, so a high rate is no sign of trouble there.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from psgd import _harness
from psgd_bench.results.analysis.diagnostics import CLIPPING_RATE
from psgd_bench.runners.training.whiteness import as_matrices, overlaps, whiteness

MOST_POINTS = 50
# The whiteness is of so many steps' gradients.
_WINDOW = 4
# By quantity and parameter, a sum and its count for each trial: (2, T). The clipping rate has the parameter "".
Readings = dict[str, dict[str, Tensor]]


class Recorder:
    """For `trials` trials, whose parameters have a leading axis if there are several.

    It measures the last of `steps`, and at most `MOST_POINTS` that are multiples of `every`.
    """

    def __init__(
        self, params: dict[str, Tensor], optimizers: Sequence[Any], trials: int, steps: int, every: int
    ) -> None:
        self._params, self._trials, self._steps = params, trials, steps
        self._stride = every * math.ceil(steps / (every * MOST_POINTS))
        self._names = {p: name for name, p in params.items()}
        self._psgd = [part for part in optimizers if _harness.is_psgd(part)]
        self._step, self._is_due = 0, False
        self._readings: Readings = {}
        # Of the step under way.
        self._before: dict[str, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}
        self._gains: list[Tensor] = []
        # P is held as it was before the window. One that has been fitted to a gradient would flatter it.
        self._frozen: dict[int, Any] = {}
        self._previous: dict[str, Tensor] = {}
        self._overlaps: dict[str, Tensor] = {}

    def _to_next_point(self, step: int) -> int:
        return min(-step % self._stride, self._steps - step) if step <= self._steps else -step % self._stride

    def looks_at(self, step: int) -> bool:
        """Whether it wants the gradients of that step. Steps count from 1."""
        return bool(self._frozen) or not self._to_next_point(step)

    def _squares(self, x: Tensor) -> Tensor:
        rows = _harness.whole_tensor(x).to_dense().reshape(self._trials, x.numel() // self._trials)
        rows = rows.cpu() if rows.is_mps else rows  # Apple's GPUs have no float64.
        norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.promote_types(x.dtype, torch.float64)).cpu()
        return torch.stack([norms.square(), torch.full_like(norms, rows.shape[1])])

    def begin(self, step: int) -> None:
        self._step, self._is_due = step, not self._to_next_point(step)
        if self._is_due:
            self._before = {name: p.detach().clone() for name, p in self._params.items()}
            sizes = {name: p.numel() // self._trials for name, p in self._params.items()}
            zeros = {name: torch.tensor([[0], [size]], dtype=torch.float64) for name, size in sizes.items()}
            self._readings["gradient_rms"] = {name: x.repeat(1, self._trials) for name, x in zeros.items()}

    @torch.no_grad()
    def see(self, gradients: list[tuple[Tensor, Tensor]]) -> None:
        """Parameters with their first gradients of the step. One that isn't shown has zeros."""
        for param, gradient in gradients:
            if self._is_due:
                self._readings["gradient_rms"][self._names[param]] = self._squares(gradient)
            if self._frozen:
                self._gradients[self._names[param]] = _harness.whole_tensor(gradient).to_dense().clone()

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Around the optimizer's step."""
        with ExitStack() as contexts:
            for part in self._psgd:
                contexts.enter_context(_harness.collecting_gains(part, self._gains))
            yield

    def _count_clipping(self) -> None:
        """The sum stays on the device, which needn't be waited for."""
        gains = torch.cat([gain.to(self._gains[0].device) for gain in self._gains]).view(-1, self._trials)
        counts = torch.stack([gains < 1, torch.ones_like(gains, dtype=torch.bool)]).sum(1)
        earlier = self._readings.get(CLIPPING_RATE, {}).get("")
        self._readings[CLIPPING_RATE] = {"": counts if earlier is None else counts + earlier.to(counts.device)}
        self._gains.clear()

    def _precondition(self, frozen: Any) -> None:
        params = [p for group in frozen.param_groups for p in group["params"]]
        given = [self._gradients.get(self._names.get(p, "")) for p in params]
        directions = frozen.precondition([torch.zeros_like(p) if g is None else g for p, g in zip(params, given)])
        for p, g, direction in zip(params, given, directions):
            has_preconditioner = g is not None and frozen.state.get(p)
            now = as_matrices(direction if self._trials > 1 else direction[None]) if has_preconditioner else None
            if now is None:
                continue
            if (name := self._names[p]) in self._previous:
                pair = overlaps(self._previous[name].to(now.device), now).cpu().double()
                self._overlaps[name] = self._overlaps.get(name, 0) + pair
            self._previous[name] = now

    def _close_window(self) -> None:
        found = self._readings["whiteness"] = {}
        for name, summed in self._overlaps.items():
            value = whiteness(summed)
            entries = value.isfinite() * (self._params[name].numel() // self._trials)
            found[name] = torch.stack([value.nan_to_num(0, 0) * entries, entries])
        self._frozen, self._previous, self._overlaps = {}, {}, {}

    @torch.no_grad()
    def end(self) -> None:
        if self._gains:
            self._count_clipping()
        for frozen in self._frozen.values():
            self._precondition(frozen)
        self._gradients = {}
        if self._is_due:
            self._readings["weight_rms"] = {name: self._squares(p) for name, p in self._params.items()}
            self._readings["update_rms"] = {n: self._squares(p - self._before.pop(n)) for n, p in self._params.items()}
            if self._overlaps:
                self._close_window()
        if not self._frozen and self._step != self._steps and self._to_next_point(self._step + 1) < _WINDOW:
            self._freeze()

    def _freeze(self) -> None:
        for index, part in enumerate(self._psgd):
            shapes = (p.shape[self._trials > 1 :] for group in part.param_groups for p in group["params"])
            if any(sum(size > 1 for size in shape) > 1 for shape in shapes) and (saved := _harness.whole_state(part)):
                self._frozen[index] = _harness.twin(part, saved)

    def take(self) -> Readings:
        """What has been measured since the last call. The clipping is counted on until there is something else."""
        if "update_rms" not in self._readings:
            return {}
        taken, self._readings = self._readings, {}
        return taken

    def state_dict(self) -> dict[str, Any]:
        frozen = {index: twin.state_dict() for index, twin in self._frozen.items()}
        return {"readings": self._readings, "frozen": frozen, "previous": self._previous, "overlaps": self._overlaps}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._readings, self._previous, self._overlaps = saved["readings"], saved["previous"], saved["overlaps"]
        self._frozen = {index: _harness.twin(self._psgd[index], state) for index, state in saved["frozen"].items()}
