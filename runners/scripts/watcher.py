"""In a script's process, from its call of `trial.optimizer` to its end: counting and timing its steps."""

import atexit
import contextlib
import threading
import time
from copy import deepcopy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from psgd._harness import before_compiling, compilations, is_dtensor, local, uncompiled
from psgd_bench.common.files import replacing
from psgd_bench.runners.provenance import machine
from psgd_bench.runners.scripts import journal, looks
from psgd_bench.runners.scripts.clock import StepClock
from psgd_bench.runners.scripts.takeover import Takeover
from psgd_bench.runners.training import selection
from psgd_bench.runners.training.state_size import state_bytes
from psgd_bench.suites.roles import Usage

_LOOK_STEPS = 3
_PROGRESS_SECONDS = 0.5
_CALL = "trial.optimizer(model, optimizer)"
_ONE_MODEL = "Hand it one model that holds them all, such as nn.ModuleDict({'encoder': encoder, 'head': head})"


def _bare_model(model: Any) -> nn.Module:
    """Names are without the prefixes of torch.compile and DDP."""
    if not isinstance(model, nn.Module):
        journal.refuse(f"{_CALL} takes the model first, and was given a {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _bare_model(model.module)
    return model if (inner := before_compiling(model)) is None else _bare_model(inner)


def _bare_optimizer(optimizer: Any) -> Any:
    """These frameworks' wrappers decide when to step, so they stay around it."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        journal.refuse(f"{_CALL} takes one torch Optimizer, and was given a {type(optimizer).__name__}")
    is_wrapper = type(optimizer).__module__.startswith(("accelerate.", "lightning.", "pytorch_lightning."))
    inner = getattr(optimizer, "optimizer", None)
    return _bare_optimizer(inner) if is_wrapper and inner else optimizer


class Watcher:
    """With several optimizers, the steps are those of the first to take one."""

    def __init__(self, model: Any) -> None:
        self._model, self._orders = _bare_model(model), journal.orders()
        self.clock = StepClock(self._now, self._orders.is_gauged)
        self._takeovers: list[Takeover] = []
        self._leader: Takeover | None = None
        self._gradients, self._compilations, self._last_told = 0, 0, 0.0
        self._samples: list[Tensor] = []
        self._device = "cpu"
        self._load: tuple[float, float | None] = (0.0, None)
        self._first_pass: looks.FirstPass | None = None
        # For `--save`, by step: the scores and weights of the best earlier report, and of the latest if it is better.
        self._best: dict[int, tuple[float, dict[str, Any]]] = {}
        journal.tell("asked")
        atexit.register(self._on_exit)
        if self._orders.is_look:  # The process is ended within both.
            uncompiled().__enter__()
            self._first_pass = looks.FirstPass(self._model).__enter__()

    def _now(self) -> float:
        """Waiting for a GPU at each step would slow the script, so only the gate does."""
        if not self._orders.is_gauged:
            return time.perf_counter()
        if not torch.cuda.is_initialized():
            return machine.seconds_not_waiting()
        torch.cuda.synchronize()
        return time.perf_counter()

    def take_over(self, model: Any, optimizer: Any) -> None:
        own = _bare_optimizer(optimizer)
        if any(takeover.own is own for takeover in self._takeovers):
            return
        if self._leader:
            journal.refuse(f"it calls {_CALL} again after some steps, but a trial is one run of one model")
        if _bare_model(model) is not self._model:
            journal.refuse(f"it calls {_CALL} for two models. {_ONE_MODEL}")
        self._takeovers.append(Takeover(self._model, own, len(self._takeovers), self))

    @property
    def _params(self) -> list[Tensor]:
        return [p for takeover in self._takeovers for p in takeover.params]

    def _begin(self) -> None:
        params, known = self._params, set(self._model.parameters())
        for stray in (p for p in params if p not in known):
            journal.refuse(
                f"its optimizer has a parameter of shape {tuple(stray.shape)} that the model doesn't hold. {_ONE_MODEL}"
            )
        if all(p.grad is None for p in params):
            journal.refuse("it steps its optimizer without gradients. Call `loss.backward()` before `optimizer.step()`")
        self._device = "cuda" if any(p.is_cuda for p in params) else "cpu"
        self._samples = [looks.sample(params), looks.sample(p.grad for p in params)]
        self._load = time.perf_counter(), machine.seconds_waiting()
        trained = set(params)
        journal.tell(
            "began",
            time=time.time_ns(),
            ranks=dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1,
            weights=looks.stamp(self._samples[:1], self._device),
            stamp=looks.stamp(self._samples, self._device),
            machine=machine.describe_machine(self._device),
            has_shards=any(map(is_dtensor, params)),
            left_out=[name for name, p in self._model.named_parameters() if p.grad is not None and p not in trained],
        )

    def on_gradient(self) -> None:
        if not self._samples:
            self._begin()
        elif self._first_pass:
            self._samples.append(looks.sample(p.grad for p in self._params))
        self._gradients += 1

    def _tell_look(self) -> None:
        from psgd_bench.runners.scripts.outline import outline_of

        assert self._first_pass
        usage, trained = self._first_pass.found or Usage.declared(self._model), set(self._params)
        outline = outline_of(self._model, [name for name, p in self._model.named_parameters() if p in trained], usage)
        journal.tell("look", stamp=looks.stamp(self._samples, self._device), outline=outline)

    def on_step(self, takeover: Takeover) -> None:
        self._leader = self._leader or takeover
        if takeover is not self._leader:
            return
        before, self._compilations = self._compilations, compilations()
        self.clock.end_step(has_compiled=self._compilations != before)
        if self._first_pass and self.clock.steps == _LOOK_STEPS:
            self._tell_look()
            threading.Event().wait()  # The worker ends all the ranks, once each has come here.
        if (now := time.monotonic()) - self._last_told > _PROGRESS_SECONDS:
            self._last_told = now
            journal.tell("stepped", counts=self._counts())

    def _counts(self) -> dict[str, Any]:
        gradients = self._gradients // len(self._takeovers) if self._takeovers else 0
        return {"steps": self.clock.steps, "gradients": gradients, "seconds": self.clock.seconds()}

    def _keep_if_best(self, score: float) -> None:
        """A second report at one step replaces the first, as in the curve."""
        step = self.clock.steps
        self._best.pop(step, None)
        self._best = dict(list(self._best.items())[-1:])
        if selection.is_better(self._orders.trial.select, step, score, next((x for x, _ in self._best.values()), None)):
            self._best[step] = score, deepcopy(self._model.state_dict())

    def _diagnostics(self) -> dict[str, float]:
        every = [takeover.diagnosis for takeover in self._takeovers if takeover.diagnosis]
        readings = [found for each in every if (found := each.recorder.take())]
        return every[0].layers.diagnostics(readings) if readings else {}

    def on_report(self, metrics: dict[str, float]) -> dict[str, Any]:
        """What goes with it. The score follows an evaluation, unless it is the training loss."""
        orders, diagnostics = self._orders, {}
        if orders.score in metrics:
            with self.clock.paused():
                diagnostics = self._diagnostics()
                if orders.save and orders.trial.select != "last":
                    self._keep_if_best(metrics[orders.score])
            if orders.score != "train_loss":
                self.clock.end_evaluation()
        return {"counts": self._counts(), "diagnostics": diagnostics}

    def _seconds_waiting(self) -> float | None:
        (start, before), now = self._load, machine.seconds_waiting()
        if before is None or now is None:
            return None
        return min(1.0, (now - before) / (time.perf_counter() - start)) * self.clock.seconds()

    @torch.no_grad()
    def _tell_end(self) -> None:
        optimizers = [each for takeover in self._takeovers for each in takeover.optimizers]
        copies = [copy for takeover in self._takeovers for copy in takeover.copies]
        costs = self._counts() | self.clock.relative_times()
        costs |= {"seconds": self.clock.seconds(is_final=True), "seconds_waiting": self._seconds_waiting()}
        journal.tell(
            "end",
            counts=costs | {"skipped_steps": max(getattr(each, "skipped_steps", 0) for each in optimizers)},
            state_bytes=state_bytes([optimizers, copies], self._params),
            is_finite=all(bool(local(p).isfinite().all()) for p in self._params),
            rates=[takeover.history for takeover in self._takeovers],
        )

    def _on_exit(self) -> None:
        if not self._leader:
            return
        if self._first_pass:  # The script has fewer steps than a look.
            self._tell_look()
        with contextlib.suppress(RuntimeError):  # After a CUDA fault, no tensor can be read.
            self._tell_end()
        if self._orders.save and journal.rank() == 0:
            with replacing(self._orders.save) as file:
                torch.save(self._best[max(self._best)][1] if self._best else self._model.state_dict(), file)
