"""A model and its optimizer under training. `Solo` and `Stack` are its two forms."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from psgd._harness import all_finite
from psgd_bench.results.storage.records import Trial
from psgd_bench.runners.training import snapshots
from psgd_bench.runners.training.adapter import Adapter
from psgd_bench.runners.training.building import Stream, stream_seed
from psgd_bench.suites.problem import Problem

# A problem's `evaluate` or `test`.
Metrics = Callable[[nn.Module], dict[str, Any]]


class Trainee:
    """What the training loop drives. Lists have an item for each trial."""

    params: list[Tensor]
    adapter: Adapter
    timed = False

    def __init__(self, problem: Problem, trials: Sequence[Trial]) -> None:
        self.problem, self.trials = problem, trials
        seeds = dict.fromkeys(trial.seed for trial in trials)
        self.generators = [torch.Generator().manual_seed(stream_seed(seed, Stream.BATCHES)) for seed in seeds]
        self.seconds = 0.0

    def step(self, index: int) -> list[float]:
        """Take a step, and return the losses before it."""
        raise NotImplementedError

    def _measure(self, method: Metrics) -> dict[str, list[float]]:
        raise NotImplementedError

    def _model_state(self) -> dict[str, Tensor]:
        """The live parameters and buffers."""
        raise NotImplementedError

    def unsound(self) -> list[bool] | None:
        """Which trials have stopped following their solo run, if any have."""
        return None

    def finite(self) -> list[bool]:
        if all_finite([p.detach() for p in self.params]):
            return [True] * len(self.trials)
        rows = [p.detach().reshape(len(self.trials), -1).isfinite().all(1) for p in self.params]
        return torch.stack(rows).all(0).tolist()

    @torch.no_grad()
    def evaluate(self, step: int, test: bool) -> dict[str, list[float]]:
        metrics = self._measure(self.problem.evaluate)
        if self.adapter.criterion and hasattr(self.problem, "preconditioner_error"):
            metrics["precond_error"] = self._preconditioner_error(self.problem.preconditioner_error, step)
        return metrics | self._measure(self.problem.test) if test else metrics

    def _preconditioner_error(self, error: Callable[..., Tensor], step: int) -> list[float]:
        (x,), optimizer = self.params, self.adapter.optimizer
        rows = x.reshape(len(self.trials), -1).double()
        eye = torch.eye(rows.shape[1], dtype=x.dtype, device=x.device)
        if step == 0 and optimizer.defaults["preconditioner_init_scale"] is None:
            p = eye.expand(len(rows), -1, -1)  # There is no preconditioner yet.
        else:
            columns = [optimizer.precondition(e.repeat(len(rows)).view_as(x))[0].reshape(rows.shape) for e in eye]
            p = torch.stack(columns, 2)
        return error(p.double(), rows, max(step - 1, 0), self.adapter.criterion == "whitening").tolist()

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": {name: x.detach() for name, x in self._model_state().items()},
            "optimizer": self.adapter.optimizer.state_dict(),
            "batches": [generator.get_state() for generator in self.generators],
            "counts": (self.adapter.gradients, self.seconds),
            "global generators": snapshots.global_generators(self.problem.device),
        }

    @torch.no_grad()
    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, x in self._model_state().items():
            x.copy_(saved["model"][name])
        self.adapter.load_state_dict(saved["optimizer"])
        for generator, state in zip(self.generators, saved["batches"]):
            generator.set_state(state)
        self.adapter.gradients, self.seconds = saved["counts"]
        if "global generators" in saved:  # Format 1 has none.
            snapshots.restore_global_generators(saved["global generators"])
