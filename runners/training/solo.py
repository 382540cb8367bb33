"""One trial alone, as a user's own loop would run it. Only these are timed."""

import time
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from psgd._harness import DERIVED_ATTRIBUTES, BaseOptimizer
from psgd_bench.results.storage.records import Trial
from psgd_bench.runners.training import snapshots
from psgd_bench.runners.training.adapter import Adapter
from psgd_bench.runners.training.building import Stream, make_model, make_optimizer, stream_seed
from psgd_bench.runners.training.trainee import Metrics, Trainee
from psgd_bench.suites.problem import Problem

# Attributes that a `state_dict` covers, or that are torch's own bookkeeping.
_OF_ANY_MODULE = frozenset(vars(nn.Module()))
_OF_ANY_OPTIMIZER = frozenset({"state", "param_groups"})


class Solo(Trainee):
    timed = True

    def __init__(self, problem: Problem, trial: Trial, cls: Any) -> None:
        super().__init__(problem, [trial])
        self.model = make_model(problem, trial.seed)
        self.params = [p for p in self.model.parameters() if p.requires_grad]
        optimizer = make_optimizer(cls, self.params, trial.options, trial.seed)
        self.adapter = Adapter(optimizer, self.params, list(self.model.buffers()))
        self._dropout_seed = stream_seed(trial.seed, Stream.DROPOUT)
        self._noise_seed = stream_seed(trial.seed, Stream.NOISE)
        self._on_gpu = problem.device.type == "cuda"
        self._streams = [torch.default_generator]
        if self._on_gpu:
            self._streams.append(torch.cuda.default_generators[torch.cuda.current_device()])
        # Our optimizers and torch's never draw from the global generators. Others get them between losses.
        self._shares_streams = not cls.__module__.startswith(("psgd.", "psgd_bench.", "torch."))
        self._draws = not problem.stackable
        self._set_training(True)

    def _set_training(self, training: bool) -> None:
        self.model.train(training)
        self.adapter.set_training(training)

    def _reseed(self, seed: int) -> None:
        for stream in self._streams:
            stream.manual_seed(seed)

    def now(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def step(self, index: int) -> list[float]:
        problem, adapter = self.problem, self.adapter
        batch = self.batch = tuple(map(problem.place, problem.batch(index, self.generators[0])))

        def loss() -> Tensor:
            if self._draws:
                self._reseed(self._dropout_seed + index)
            value = problem.loss(self.model, batch)
            if self._shares_streams:  # Odd seeds are for after a loss, and even ones for before a step.
                self._reseed(self._noise_seed + 2 * adapter.gradients + 1)
            return value

        if self._shares_streams:
            self._reseed(self._noise_seed + 2 * adapter.gradients)
        start = self.now()
        first = adapter.step(loss)
        self.seconds += self.now() - start
        return [first.item()]

    def _measure(self, method: Metrics) -> dict[str, list[float]]:
        self._set_training(False)
        self._reseed(0)
        metrics = method(self.model)
        self._set_training(True)
        return {name: [float(value)] for name, value in metrics.items()}

    def _model_state(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters()) | dict(self.model.named_buffers())

    def _owners(self) -> list[tuple[Any, Collection[str]]]:
        """The objects that may keep state in attributes of their own, and the attributes to leave alone."""
        modules = [(module, _OF_ANY_MODULE) for module in self.model.modules()]
        optimizer = self.adapter.optimizer
        derived = DERIVED_ATTRIBUTES if isinstance(optimizer, BaseOptimizer) else frozenset()
        return [(optimizer, _OF_ANY_OPTIMIZER | derived), *modules, *((p, ()) for p in self.params)]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"attributes": [snapshots.capture(*owner) for owner in self._owners()]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if made_later := saved["model"].keys() - self._model_state().keys():
            raise snapshots.NotResumable(f"the model makes {min(made_later)} as it runs")
        super().load_state_dict(saved)
        for owner, attributes in zip(self._owners(), saved.get("attributes", [])):
            snapshots.restore(*owner, attributes, self.problem.device)
