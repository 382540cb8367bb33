"""A model and its optimizer under training. `Solo` and `Stack` are its two forms."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from psgd._harness import all_finite
from psgd_bench.results.storage.records import Trial
from psgd_bench.runners.optimizers.fitters import Fitter
from psgd_bench.runners.optimizers.grouping import Parameters
from psgd_bench.runners.training import snapshots
from psgd_bench.runners.training.adapter import Adapter, Witness
from psgd_bench.runners.training.average import Average, averaged_names
from psgd_bench.runners.training.building import (
    Stream,
    for_trial,
    is_built_in,
    make_model,
    roles_of,
    seed_batch,
    seed_everything,
    stream_seed,
)
from psgd_bench.runners.training.clipping import Clipper
from psgd_bench.runners.training.layers import Layers
from psgd_bench.runners.training.metrics import RESERVED, recorded_names, score_name
from psgd_bench.runners.training.recorder import Recorder
from psgd_bench.suites.problem import Batch, Problem
from psgd_bench.suites.streams import Cursor

# A problem's `evaluate` or `test`.
Metrics = Callable[[nn.Module], dict[str, Any]]
# By metric, its value for each trial.
Values = dict[str, list[float]]


class Trainee:
    """What the training loop drives. Lists have an item for each trial."""

    model: nn.Module
    params: list[Tensor]
    adapter: Adapter
    timed = False

    def __init__(self, problem: Problem, trials: Sequence[Trial]) -> None:
        self.problem, self.trials = for_trial(problem, trials[0]), trials
        self.seeds = list(dict.fromkeys(trial.seed for trial in trials))
        self.generators = [Cursor().manual_seed(stream_seed(seed, Stream.BATCHES)) for seed in self.seeds]
        self.seconds = 0.0
        self._recipe = trials[0].recipe
        self._accumulate: int = self._recipe.get("accumulate", 1)
        self._is_users = not is_built_in(problem)
        self._evaluates_with_graph = False
        self._in_eval_mode: list[nn.Module] = []
        self._average: Average | None = None
        self._recorder: Recorder | None = None
        self._witness: Witness | None = None

    def _adopt(self, model: nn.Module, optimizer: Any, buffers: Callable[[], dict[str, Tensor]], stacked: bool) -> None:
        self.model = model
        self._in_eval_mode = [module for module in model.modules() if not module.training]
        clipper = Clipper(self._recipe["clip"], stacked) if "clip" in self._recipe else None
        self.adapter = Adapter(optimizer, self.params, buffers, clipper)
        if self._recipe.get("average"):
            self._average = Average(self._recipe["average"], averaged_names(model))
        if (trial := self.trials[0]).diagnostics:
            parameters = self._parameters_by_role()
            self._layers, params = Layers(parameters), dict(zip(parameters.trainable, self.params, strict=True))
            self._recorder = Recorder(params, self.adapter.parts, len(self.trials), trial.steps, trial.eval_every)
        self._set_training_mode()
        self.adapter.set_training(True)

    def _parameters_by_role(self) -> Parameters:
        """Finding the head runs another model, which must neither move a generator nor fail the trial."""
        generators = snapshots.global_generators(self.problem.device)
        try:
            roles = roles_of(self.problem, self.model)
        except Exception:
            roles = roles_of(self.problem, self.model, may_run=False)
        snapshots.restore_global_generators(generators)
        return Parameters(self.model, roles)

    def _set_training_mode(self) -> None:
        """What `model()` left in eval mode stays there."""
        self.model.train()
        for module in self._in_eval_mode:
            module.training = False

    def _batch_indices(self, step: int) -> range:
        return range(step * self._accumulate, (step + 1) * self._accumulate)

    def _draw(self, index: int, seed: int, generator: torch.Generator) -> Batch:
        if self._is_users:
            seed_batch(seed, index)
        return self.problem.batch(index, generator)

    def _refuse_faulty_batches(self, step: int, batches: Sequence[Batch]) -> None:
        """After a loss that isn't finite. If an untrained model has that too, the optimizer hasn't diverged."""
        if self._is_users:
            model = make_model(self.problem, self.seeds[0])
            if not all(self._without_graph(partial(self.problem.loss, model, x)).isfinite().all() for x in batches):
                raise ValueError(
                    f"the loss on the batch of step {step} is not finite, even for an untrained model. Mend the data "
                    "or the loss. For a batch without labels, a DatasetProblem's weight(batch) should return 0"
                )

    def _without_graph(self, function: Callable[[], Any]) -> Any:
        """Unless it turns out to differentiate the model, as the loss of a physics-informed network does."""
        if not self._evaluates_with_graph:
            try:
                with torch.no_grad():
                    return function()
            except RuntimeError as error:
                if "require grad" not in str(error):
                    raise
                self._evaluates_with_graph = True
        with torch.enable_grad():
            return function()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within this, the model is the one to judge or to keep."""
        with self._average.in_force(self._model_state()) if self._average else nullcontext():
            self.model.eval()
            yield
            self._set_training_mode()
        self.adapter.set_training(True)

    def _measure(self, method: Metrics) -> dict[str, list[float]]:
        def seeded() -> dict[str, list[float]]:
            (seed_everything if self._is_users else torch.default_generator.manual_seed)(0)
            return self._values(method)

        return self._without_graph(seeded)

    def step(self, index: int) -> list[float]:
        """Take a step, and return the losses before it."""
        raise NotImplementedError

    def _show(self, gradients: list[tuple[Tensor, Tensor]]) -> None:
        assert self._recorder
        self._recorder.see(gradients)

    def _recorded_step(self, recorder: Recorder, index: int) -> list[float]:
        self._witness = self._show if recorder.looks_at(index + 1) else None
        recorder.begin(index + 1)
        with recorder.counting():
            losses = self.step(index)
        self._witness = None
        recorder.end()
        return losses

    def advance(self, index: int) -> list[float]:
        """`step`, with the diagnostics and the average. Neither is timed."""
        losses = self._recorded_step(self._recorder, index) if self._recorder else self.step(index)
        if self._average:
            self._average.update(self._model_state())
        return losses

    def diagnostics(self) -> list[dict[str, float]]:
        """Of the last step, if that was measured."""
        readings = self._recorder.take() if self._recorder else {}
        return [self._layers.diagnostics([readings], trial) if readings else {} for trial in range(len(self.trials))]

    def _values(self, method: Metrics) -> dict[str, list[float]]:
        raise NotImplementedError

    def _model_state(self) -> dict[str, Tensor]:
        """The live parameters and buffers."""
        raise NotImplementedError

    def unsound(self) -> list[bool] | None:
        """Which trials have stopped following their solo run, if any have."""
        return None

    def state_bytes(self) -> list[int]:
        return [self.adapter.state_bytes()]

    def finite(self) -> list[bool]:
        if all_finite([p.detach() for p in self.params]):
            return [True] * len(self.trials)
        rows = [p.detach().reshape(len(self.trials), -1).isfinite().all(1) for p in self.params]
        return torch.stack(rows).all(0).tolist()

    def evaluate(self, step: int, test: bool) -> tuple[str, dict[str, list[float]]]:
        """The name of the score, and all metrics."""
        score, metrics, tested = self.judge(step, lambda _: test)
        return score, metrics | tested

    def judge(self, step: int, wants_test: Callable[[list[float]], bool]) -> tuple[str, Values, Values]:
        """The name of the score, the metrics, and the test metrics, which never take the name of another.

        `wants_test` is given the scores, while the model is still the one that has them.
        """
        problem, own = self.problem, {}
        has_preconditioner = self.adapter.criterion or isinstance(self.adapter.optimizer, Fitter)
        if has_preconditioner and hasattr(problem, "preconditioner_error"):
            own["precond_error"] = self._preconditioner_error(problem.preconditioner_error, step)
        with self.evaluating():
            metrics = self._measure(problem.evaluate) | own
            score = score_name(self.trials[0].score or problem.score, metrics)
            tested = self._measure(problem.test) if wants_test(metrics[score]) else {}
        names = recorded_names(metrics, RESERVED, "eval_")
        test_names = recorded_names(tested, [*RESERVED, *names.values()], "test_")
        recorded = {names[name]: values for name, values in metrics.items()}
        return names[score], recorded, {test_names[name]: values for name, values in tested.items()}

    @torch.no_grad()
    def _preconditioner_error(self, error: Callable[..., Tensor], step: int) -> list[float]:
        (x,), optimizer = self.params, self.adapter.optimizer
        rows = x.reshape(len(self.trials), -1).double()
        eye = torch.eye(rows.shape[1], dtype=x.dtype, device=x.device)
        if isinstance(optimizer, Fitter):
            p = optimizer.preconditioner()[None]
        elif step == 0 and optimizer.defaults["preconditioner_init_scale"] is None:
            p = eye.expand(len(rows), -1, -1)  # There is no preconditioner yet.
        else:
            columns = [optimizer.precondition(e.repeat(len(rows)).view_as(x))[0].reshape(rows.shape) for e in eye]
            p = torch.stack(columns, 2)
        return error(p.double(), rows, max(step - 1, 0), self.adapter.criterion == "whitening").tolist()

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": {name: x.detach() for name, x in self._model_state().items()},
            "optimizer": self.adapter.optimizer.state_dict(),
            "options on the device": self.adapter.options_on_device(),
            "batches": [generator.get_state() for generator in self.generators],
            "counts": (self.adapter.gradients, self.seconds),
            "hvps": self.adapter.hvps,
            "global generators": snapshots.global_generators(self.problem.device),
            "average": self._average and self._average.state_dict(),
            "diagnostics": self._recorder and self._recorder.state_dict(),
        }

    @torch.no_grad()
    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, x in self._model_state().items():
            x.copy_(saved["model"][name])
        self.adapter.load_state_dict(saved["optimizer"], saved.get("options on the device", []))
        for generator, state in zip(self.generators, saved["batches"]):
            generator.set_state(state)
        self.adapter.gradients, self.seconds = saved["counts"]
        self.adapter.hvps = saved["hvps"]
        if self._average:
            self._average.load_state_dict(saved["average"], self._model_state())
        if self._recorder:
            self._recorder.load_state_dict(saved["diagnostics"])
        snapshots.restore_global_generators(saved["global generators"])
