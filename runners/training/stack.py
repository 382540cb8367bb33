"""Several trials as one program, with `vmap` over the model and a leading axis in the optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from psgd import _harness
from psgd_bench.results.storage.records import Trial
from psgd_bench.runners.training.adapter import Adapter
from psgd_bench.runners.training.building import make_model, optimizer_arguments
from psgd_bench.runners.training.trainee import Metrics, Trainee
from psgd_bench.suites.problem import Batch, Problem


def _merged(values: list[Any], device: torch.device) -> Any:
    """One option for all trials: the value that they share, or a tensor of their values."""
    if all(value == values[0] for value in values):
        return values[0]
    if isinstance(values[0], tuple | list):
        return tuple(_merged(list(part), device) for part in zip(*values))
    return torch.tensor(values, dtype=torch.float64, device=device)


def _stacked_options(solo_cls: Any, trials: Sequence[Trial], device: torch.device) -> dict[str, Any]:
    each = [optimizer_arguments(solo_cls, trial.options, trial.seed) for trial in trials]
    by_name = {name: [own[name] for own in each] for name in each[0]}
    return {name: values if name == "seed" else _merged(values, device) for name, values in by_name.items()}


class Stack(Trainee):
    """Every tensor has a leading axis of trials. As the trials don't interact, the gradient of the sum of
    their losses is the stack of their gradients, and likewise for Hessian-vector products."""

    def __init__(self, problem: Problem, trials: Sequence[Trial], solo_cls: Any, cls: Any) -> None:
        super().__init__(problem, trials)
        seeds = list(dict.fromkeys(trial.seed for trial in trials))
        models = {seed: make_model(problem, seed) for seed in seeds}
        params, buffers = torch.func.stack_module_state([models[trial.seed] for trial in trials])
        self._model, self._tensors = models[trials[0].seed], params | buffers
        self._bind = _harness.tensor_binder(self._model, list(self._tensors))
        self._seed_of_trial = torch.tensor([seeds.index(trial.seed) for trial in trials], device=problem.device)
        self.params = [p for p in params.values() if p.requires_grad]
        optimizer = _harness.for_trials(cls, self.params, _stacked_options(solo_cls, trials, problem.device))
        self.adapter = Adapter(optimizer, self.params, list(buffers.values()))

    def _mapped(self, function: Callable[[Batch], Any], batch: Batch = ()) -> Any:
        """`function` for every trial at once, with that trial's tensors in the model."""
        count = len(self._tensors)

        def one(*tensors: Tensor) -> Any:
            return self._bind(tensors[:count], lambda: function(tensors[count:]))

        with _harness.plain_attention():
            return torch.func.vmap(one)(*self._tensors.values(), *batch)

    def step(self, index: int) -> list[float]:
        problem = self.problem
        by_seed = [problem.batch(index, generator) for generator in self.generators]
        batch = tuple(problem.place(torch.stack(x)).index_select(0, self._seed_of_trial) for x in zip(*by_seed))
        return self.adapter.step(lambda: self._mapped(lambda own: problem.loss(self._model, own), batch)).tolist()

    def unsound(self) -> list[bool] | None:
        return _harness.unsound_trials(self.adapter.optimizer)

    def _measure(self, method: Metrics) -> dict[str, list[float]]:
        self._model.eval()
        metrics = self._mapped(lambda _: method(self._model))
        self._model.train()
        return {name: values.tolist() for name, values in metrics.items()}

    def _model_state(self) -> dict[str, Tensor]:
        return self._tensors
