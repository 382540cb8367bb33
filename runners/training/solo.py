"""One trial alone, as a user's own loop would run it. Only these are timed."""

import math
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from psgd._harness import compilations
from psgd_bench.results.storage.records import Trial
from psgd_bench.runners.training import snapshots
from psgd_bench.runners.training.building import Classes, Stream, make_model, make_optimizer, may_draw, stream_seed
from psgd_bench.runners.training.trainee import Metrics, Trainee
from psgd_bench.suites.datasets import placed, weight_of
from psgd_bench.suites.problem import Batch, Problem
from psgd_bench.suites.streams import Cursor

# Attributes that a `state_dict` covers.
_OF_ANY_OPTIMIZER = frozenset({"state", "param_groups"})
# Their plain mean is as steady as BatchNorm's usual running one.
_STATISTICS_BATCHES = 20


class Solo(Trainee):
    timed = True

    def __init__(self, problem: Problem, trial: Trial, classes: Classes) -> None:
        super().__init__(problem, [trial])
        problem, self._last_loss = self.problem, 0.0
        model = make_model(problem, trial.seed)
        self.params = [p for p in model.parameters() if p.requires_grad]
        optimizer = make_optimizer(problem, model, trial, classes)
        self._adopt(model, optimizer, lambda: dict(model.named_buffers()), stacked=False)
        self._dropout_seed = stream_seed(trial.seed, Stream.DROPOUT)
        self._noise_seed = stream_seed(trial.optimizer_seed, Stream.NOISE)
        self.clock = time.perf_counter
        # The steps that have compiled nothing, their seconds, and the steps that wait for a first of those.
        self._plain_steps, self._plain_seconds, self._uncounted_steps = 0, 0.0, 0
        self._paused = 0.0
        self._on_gpu = problem.device.type == "cuda"
        self._streams = [torch.default_generator]
        if self._on_gpu:
            self._streams.append(torch.cuda.default_generators[torch.cuda.current_device()])
        self._shares_streams = may_draw(classes)  # Such an optimizer gets the global generators between losses.
        self._draws = self._is_users or not problem.stackable
        self._autocast = getattr(torch, self._recipe["autocast"]) if "autocast" in self._recipe else None

    def _reseed(self, seed: int) -> None:
        for stream in self._streams:
            stream.manual_seed(seed)

    def now(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return self.clock()

    def loss(self, problem: Problem, model: nn.Module, batch: Batch) -> Tensor:
        if self._autocast is None:
            return problem.loss(model, batch)
        with torch.autocast(problem.device.type, self._autocast):
            return problem.loss(model, batch)

    def _seeded_loss(self, index: int, batch: Batch, share: float) -> Tensor:
        if self._draws:
            self._reseed(self._dropout_seed + index)
        value = self.loss(self.problem, self.model, batch)
        if not isinstance(value, Tensor) or value.numel() != 1:
            given = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise ValueError(f"loss() must return a tensor with one number, such as a batch's mean, not {given}")
        if self._shares_streams:  # Odd seeds are for after a loss, and even ones for before a step.
            self._reseed(self._noise_seed + 2 * self.adapter.gradients + 1)
        return value if share == 1 else value * share

    def step(self, index: int) -> list[float]:
        drawn = {number: self._draw(number, self.seeds[0], self.generators[0]) for number in self._batch_indices(index)}
        weights = {number: weight_of(self.problem, batch) for number, batch in drawn.items()}
        batches = {number: placed(self.problem, batch) for number, batch in drawn.items() if weights[number]}
        if not batches:  # There are no labels to learn from.
            return [self._last_loss]
        total, self.batch = sum(weights.values()), next(iter(batches.values()))
        losses = [partial(self._seeded_loss, number, x, weights[number] / total) for number, x in batches.items()]
        if self._shares_streams:
            self._reseed(self._noise_seed + 2 * self.adapter.gradients)
        compiled, self._paused, start = compilations(), 0.0, self.now()
        first = self.adapter.step(losses, self._witness)
        self._count_seconds(self.now() - start - self._paused, has_compiled=compilations() != compiled)
        self._last_loss = first.item()
        if not math.isfinite(self._last_loss):
            self._refuse_faulty_batches(index, list(batches.values()))
        return [self._last_loss]

    def _count_seconds(self, taken: float, has_compiled: bool) -> None:
        """A step that compiles counts as a mean one. No warm-up could meet every kernel that a later step needs."""
        if has_compiled:
            self._uncounted_steps += 1
        else:
            self._plain_steps, self._plain_seconds = self._plain_steps + 1, self._plain_seconds + taken
            self.seconds += taken
        if self._uncounted_steps and self._plain_steps:
            self.seconds += self._uncounted_steps * self._plain_seconds / self._plain_steps
            self._uncounted_steps = 0

    def _show(self, gradients: list[tuple[Tensor, Tensor]]) -> None:
        """It is called within the timed step."""
        start = self.now()
        super()._show(gradients)
        self._paused += self.now() - start

    def _refuse_untrained_parameters(self) -> None:
        known = set(self.params)
        for name in (name for name, p in self.model.named_parameters() if p.requires_grad and p not in known):
            raise ValueError(
                f"{name} was made or unfrozen after model() returned, so no optimizer has it. Make it in model(), and "
                "call the model once there if it builds itself. One that is to thaw must start with requires_grad"
            )

    def _refresh_statistics(self, norms: list[Any]) -> None:
        """BatchNorm has gathered them at the training weights. The schedule-free authors require them anew."""
        seed, momenta = self.seeds[0], [norm.momentum for norm in norms]
        generator = Cursor().manual_seed(stream_seed(seed, Stream.BATCHES))
        for index in range(_STATISTICS_BATCHES):
            for norm in norms:
                norm.momentum = 1 / (index + 1)
            batch = placed(self.problem, self._draw(index, seed, generator))
            self._reseed(self._dropout_seed + index)
            self._without_graph(partial(self.loss, self.problem, self.model, batch))
        for norm, momentum in zip(norms, momenta):
            norm.momentum = momentum

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._refuse_untrained_parameters()
        self.adapter.set_training(False)
        # An average is of the training weights, and has their statistics.
        has_other_weights = self.adapter.switches_weights and self.adapter.gradients and not self._average
        modules = self.model.modules() if has_other_weights else []
        norms = [module for module in modules if module.training and getattr(module, "track_running_stats", False)]
        kept = [buffer.clone() for buffer in self.model.buffers()] if norms else []
        if norms:
            self._refresh_statistics(norms)
        with super().evaluating():
            yield
        for buffer, value in zip(self.model.buffers(), kept):
            buffer.copy_(value)

    def _values(self, method: Metrics) -> dict[str, list[float]]:
        self._reseed(0)
        metrics = method(self.model)
        if not isinstance(metrics, Mapping):
            kind = type(metrics).__name__
            raise TypeError(f"{method.__name__}() must return a dict, such as {{'val_loss': 0.3}}, not a {kind}")
        return {name: [float(x.detach() if isinstance(x, Tensor) else x)] for name, x in metrics.items()}

    def _model_state(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters()) | dict(self.model.named_buffers())

    def _owners(self) -> list[tuple[Any, Collection[str]]]:
        """The objects that may keep state in attributes of their own, and the attributes to leave alone."""
        modules = [(module, snapshots.OF_ANY_MODULE) for module in self.model.modules()]
        optimizers = [(part, _OF_ANY_OPTIMIZER | snapshots.derived_attributes(part)) for part in self.adapter.parts]
        return [*optimizers, *modules, *((p, ()) for p in self.params)]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"attributes": [snapshots.capture(*owner) for owner in self._owners()]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if made_later := saved["model"].keys() - self._model_state().keys():
            raise snapshots.NotResumable(f"the model makes {min(made_later)} as it runs")
        super().load_state_dict(saved)
        for owner, attributes in zip(self._owners(), saved["attributes"]):
            snapshots.restore(*owner, attributes, self.problem.device)
