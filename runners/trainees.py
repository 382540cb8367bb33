"""A model and its optimizer under training: one trial alone, or a stack of trials as one program."""

import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from psgd._criteria import Whitening
from psgd._derivatives import plain_attention
from psgd._numerics import all_finite
from psgd._psgd import PSGD
from psgd_bench.results.records import Trial
from psgd_bench.runners.building import make_model, make_optimizer, optimizer_arguments, stream_seed, tensor_bytes
from psgd_bench.suites.problem import Batch, Problem


class Trainee:
    """What the training loop drives. Lists have an entry for each trial."""

    params: list[Tensor]
    _buffers: list[Tensor]
    optimizer: Any
    timed = False

    def __init__(self, problem: Problem, trials: Sequence[Trial]) -> None:
        self.problem, self.trials = problem, trials
        seeds = dict.fromkeys(trial.seed for trial in trials)
        self.generators = [torch.Generator().manual_seed(stream_seed(seed, 1)) for seed in seeds]
        self.gradients = 0
        self.seconds = 0.0

    def _adopt(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        is_torch = isinstance(optimizer, torch.optim.Optimizer)
        # PSGD differentiates the closure's loss itself, and so does any class written like the original psgd.py.
        self._differentiates = isinstance(optimizer, PSGD) or (not is_torch and hasattr(optimizer, "lr_params"))
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._needs_closure = self._differentiates or (closure is not None and closure.default is closure.empty)
        # Where a schedule writes: each holder, its key, and the unscheduled value.
        holders = [(group, "lr") for group in getattr(optimizer, "param_groups", [])]
        holders = holders or [(vars(optimizer), "lr_params"), (vars(optimizer), "lr")]
        self._rates = [(holder, key, holder[key]) for holder, key in holders if holder.get(key) is not None]

    def scale_lr(self, factor: float) -> None:
        for holder, key, rate in self._rates:
            holder[key] = rate * factor

    def _optimize(self, losses: Callable[[], Tensor]) -> Tensor:
        """Step on the sum of the losses, and return their first evaluation."""
        seen: list[Tensor] = []
        buffers: list[Tensor] = []

        def closure() -> Tensor:
            if len(seen) == 1:  # BatchNorm must count a batch once, however often it is evaluated.
                buffers.extend(buffer.clone() for buffer in self._buffers)
            self.gradients += 1
            seen.append(losses())
            total = seen[-1].sum() if seen[-1].ndim else seen[-1]
            if not self._differentiates:
                for p in self.params:
                    p.grad = None
                total.backward()
            return total

        if self._needs_closure:
            self.optimizer.step(closure if isinstance(self.optimizer, PSGD) else torch.enable_grad()(closure))
        else:
            closure()
            self.optimizer.step()
        for buffer, kept in zip(self._buffers, buffers):
            buffer.copy_(kept)
        if not seen:
            raise RuntimeError("the optimizer's step() never called its closure")
        return seen[0]

    def step(self, index: int) -> list[float]:
        """Take a step, and return the losses before it."""
        raise NotImplementedError

    def _measure(self, method: Callable[[nn.Module], dict[str, Any]]) -> dict[str, list[float]]:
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
        if isinstance(self.optimizer, PSGD) and hasattr(self.problem, "preconditioner_error"):
            metrics["precond_error"] = self._preconditioner_error(self.problem.preconditioner_error, step)
        return metrics | self._measure(self.problem.test) if test else metrics

    def _preconditioner_error(self, error: Callable[..., Tensor], step: int) -> list[float]:
        (x,) = self.params
        rows = x.reshape(len(self.trials), -1).double()
        eye = torch.eye(rows.shape[1], dtype=x.dtype, device=x.device)
        if step == 0 and self.optimizer.defaults["preconditioner_init_scale"] is None:
            p = eye.expand(len(rows), -1, -1)  # There is no preconditioner yet.
        else:
            columns = [self.optimizer.precondition(e.repeat(len(rows)).view_as(x))[0].reshape(rows.shape) for e in eye]
            p = torch.stack(columns, 2)
        return error(p.double(), rows, max(step - 1, 0), isinstance(self.optimizer, Whitening)).tolist()

    def hvps(self) -> int:
        return self.optimizer._progress["hvps"] if isinstance(self.optimizer, PSGD) else 0

    def state_bytes(self) -> int:
        holders = getattr(self.optimizer, "parts", [self.optimizer])
        states = [holder.state if isinstance(holder, torch.optim.Optimizer) else holder for holder in holders]
        return tensor_bytes(states, set(map(id, self.params))) // len(self.trials)

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": {name: x.detach() for name, x in self._model_state().items()},
            "optimizer": self.optimizer.state_dict(),
            "batches": [generator.get_state() for generator in self.generators],
            "counts": (self.gradients, self.seconds),
        }

    @torch.no_grad()
    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, x in self._model_state().items():
            x.copy_(saved["model"][name])
        self.optimizer.load_state_dict(saved["optimizer"])
        if hasattr(self.optimizer, "param_groups"):  # Loading has replaced the groups.
            self._rates = [
                (group, key, rate) for group, (_, key, rate) in zip(self.optimizer.param_groups, self._rates)
            ]
        for generator, state in zip(self.generators, saved["batches"]):
            generator.set_state(state)
        self.gradients, self.seconds = saved["counts"]


class Solo(Trainee):
    timed = True

    def __init__(self, problem: Problem, trial: Trial, cls: Any) -> None:
        super().__init__(problem, [trial])
        self.model = make_model(problem, trial.seed)
        self.params = [p for p in self.model.parameters() if p.requires_grad]
        self._buffers = list(self.model.buffers())
        self._adopt(make_optimizer(cls, self.params, trial.options, trial.seed))
        self._dropout_seed, self._noise_seed = stream_seed(trial.seed, 2), stream_seed(trial.seed, 3)
        self._streams = [torch.default_generator]
        if problem.device.type == "cuda":
            self._streams.append(torch.cuda.default_generators[torch.cuda.current_device()])
        # Our optimizers and torch's never draw from the global generators. Others get them between losses.
        self._shares_streams = not cls.__module__.startswith(("psgd.", "psgd_bench.", "torch."))
        self._draws = not problem.stackable
        self._set_training(True)

    def _set_training(self, training: bool) -> None:
        self.model.train(training)
        if switch := getattr(self.optimizer, "train" if training else "eval", None):  # Schedule-free optimizers.
            switch()

    def _reseed(self, seed: int) -> None:
        for stream in self._streams:
            stream.manual_seed(seed)

    def now(self) -> float:
        if len(self._streams) > 1:
            torch.cuda.synchronize()
        return time.perf_counter()

    def step(self, index: int) -> list[float]:
        problem = self.problem
        batch = self.batch = tuple(map(problem.place, problem.batch(index, self.generators[0])))

        def loss() -> Tensor:
            if self._draws:
                self._reseed(self._dropout_seed + index)
            value = problem.loss(self.model, batch)
            if self._shares_streams:
                self._reseed(self._noise_seed + 2 * self.gradients + 1)
            return value

        if self._shares_streams:
            self._reseed(self._noise_seed + 2 * self.gradients)
        start = self.now()
        first = self._optimize(loss)
        self.seconds += self.now() - start
        return [first.item()]

    def _measure(self, method: Callable[[nn.Module], dict[str, Any]]) -> dict[str, list[float]]:
        self._set_training(False)
        self._reseed(0)
        metrics = method(self.model)
        self._set_training(True)
        return {name: [float(value)] for name, value in metrics.items()}

    def _model_state(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters()) | dict(self.model.named_buffers())


def _slots(model: nn.Module, names: list[str]) -> list[tuple[dict[str, Any], str, int]]:
    """Where the model holds each named tensor, tied ones at every place.

    `functional_call` finds these anew on each call, which takes longer than a small model's forward pass.
    """
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    indices = {id(tensors[name]): index for index, name in enumerate(names)}
    holders: list[Any] = [holder for module in model.modules() for holder in (module._parameters, module._buffers)]
    return [(holder, name, indices[id(x)]) for holder in holders for name, x in holder.items() if x is not None]


def _merged(values: list[Any], device: torch.device) -> Any:
    """One option for all trials: the value that they share, or a tensor of their values."""
    if all(value == values[0] for value in values):
        return values[0]
    if isinstance(values[0], tuple | list):
        return tuple(_merged(list(part), device) for part in zip(*values))
    return torch.tensor(values, dtype=torch.float64, device=device)


class Stack(Trainee):
    """Every tensor has a leading axis of trials. As the trials don't interact, the gradient of the sum of
    their losses is the stack of their gradients, and likewise for Hessian-vector products."""

    def __init__(self, problem: Problem, trials: Sequence[Trial], solo_cls: Any, cls: Any) -> None:
        super().__init__(problem, trials)
        models = {seed: make_model(problem, seed) for seed in dict.fromkeys(trial.seed for trial in trials)}
        params, buffers = torch.func.stack_module_state([models[trial.seed] for trial in trials])
        self._model, self._tensors = models[trials[0].seed], params | buffers
        self._slots = _slots(self._model, list(self._tensors))
        self.params, self._buffers = [p for p in params.values() if p.requires_grad], list(buffers.values())
        self._seed_of_trial = torch.tensor([list(models).index(trial.seed) for trial in trials], device=problem.device)
        each = [optimizer_arguments(solo_cls, trial.options, trial.seed) for trial in trials]
        options = {name: [own[name] for own in each] for name in each[0]}
        merged = {
            name: values if name == "seed" else _merged(values, problem.device) for name, values in options.items()
        }
        self._adopt(cls._for_trials(self.params, **merged))

    def _mapped(self, function: Callable[[Batch], Any], batch: Batch = ()) -> Any:
        """`function` for every trial at once, with that trial's tensors in the model."""

        def one(*tensors: Tensor) -> Any:
            for holder, name, index in self._slots:
                holder[name] = tensors[index]
            return function(tensors[len(self._tensors) :])

        with plain_attention():
            return torch.func.vmap(one)(*self._tensors.values(), *batch)

    def step(self, index: int) -> list[float]:
        problem = self.problem
        by_seed = [problem.batch(index, generator) for generator in self.generators]
        batch = tuple(problem.place(torch.stack(x)).index_select(0, self._seed_of_trial) for x in zip(*by_seed))
        return self._optimize(lambda: self._mapped(lambda own: problem.loss(self._model, own), batch)).tolist()

    def unsound(self) -> list[bool] | None:
        flags = self.optimizer._unsound
        return None if flags is None else flags.tolist()

    def _measure(self, method: Callable[[nn.Module], dict[str, Any]]) -> dict[str, list[float]]:
        self._model.eval()
        metrics = self._mapped(lambda _: method(self._model))
        self._model.train()
        return {name: values.tolist() for name, values in metrics.items()}

    def _model_state(self) -> dict[str, Tensor]:
        return self._tensors
