"""One way to drive any optimizer: ours, torch's, or a class written like the original psgd.py."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from psgd import _harness
from psgd._harness import Closure, Derivatives, Take
from psgd_bench.runners.optimizers.combined import Combined, parts_of
from psgd_bench.runners.optimizers.conventions import is_like_original, needs_closure
from psgd_bench.runners.training import snapshots
from psgd_bench.runners.training.clipping import Clipper

# The loss on one batch: a scalar, or one for each trial of a stack.
Loss = Callable[[], Tensor]


def _tensor_bytes(value: Any, seen: set[int]) -> int:
    """The size of the tensors that can be reached from `value`, leaving out the objects in `seen`."""
    if id(value) in seen or inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, dict):
        children = [item for key, item in value.items() if key != "step"]  # torch keeps counters as tensors.
    else:
        children = list(value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values())
    return sum(_tensor_bytes(child, seen) for child in children)


def _states(optimizer: Any) -> list[Any]:
    if not isinstance(optimizer, torch.optim.Optimizer):
        return [optimizer]
    return [optimizer.state, *(state for part in getattr(optimizer, "parts", []) for state in _states(part))]


class _Objective:
    """The mean loss over one step's batches, for as often as the optimizer asks."""

    def __init__(self, adapter: "Adapter", losses: Sequence[Loss]) -> None:
        self._adapter, self._losses = adapter, losses
        self.first: Tensor | None = None
        self._buffers: list[Tensor] = []

    def _evaluate(self, backward: bool) -> Tensor:
        adapter, count = self._adapter, len(self._losses)
        if self.first is not None and not self._buffers:  # BatchNorm must count a batch once, however often it is seen.
            self._buffers = [buffer.clone() for buffer in adapter.buffers]
        mean: Any = None
        for loss in self._losses:
            adapter.gradients += 1
            share = loss() if count == 1 else loss() / count
            if backward:  # Batch by batch, so that only one graph is held.
                (share.sum() if share.ndim else share).backward()
            mean = share if mean is None else mean + share
        self.first = mean if self.first is None else self.first
        return mean.sum() if mean.ndim else mean

    def loss(self) -> Tensor:
        return self._evaluate(backward=False)

    def backward(self) -> Tensor:
        """Leaves the gradients in the parameters, clipped."""
        adapter = self._adapter
        for p in adapter.params:
            p.grad = None
        with torch.enable_grad():
            total = self._evaluate(backward=True)
        if adapter.clipper:
            adapter.clipper.clip(adapter.params)
        return total

    def restore_buffers(self) -> None:
        for buffer, kept in zip(self._adapter.buffers, self._buffers):
            buffer.copy_(kept)


class Adapter:
    """`gradients` counts the evaluations of the loss on a batch."""

    def __init__(
        self, optimizer: Any, params: list[Tensor], buffers: list[Tensor], clipper: Clipper | None, batches: int
    ) -> None:
        self.optimizer, self.params, self.buffers, self.clipper = optimizer, params, buffers, clipper
        self.parts, self._batches = parts_of(optimizer), batches
        self.criterion = _harness.criterion(type(optimizer))
        self.gradients = 0
        # The part that may get a closure, and the parameters of the others.
        is_combined = isinstance(optimizer, Combined)
        self._leader = optimizer.leader if is_combined else optimizer
        self._followers_params = optimizer.followers_params if is_combined else []
        self._step = self._way_of_stepping()
        self._places = self._rate_places()
        self._unscheduled = [holder[key] for holder, key in self._places]

    def _way_of_stepping(self) -> Callable[["Adapter", _Objective], None]:
        """Unbound, as a cycle would keep a finished trial's state alive."""
        if self.criterion == "whitening" and _harness.has_own_step(self.optimizer):
            takes_closure = bool(inspect.signature(self.optimizer.step).parameters)
            return Adapter._step_subclass if takes_closure else Adapter._step_on_gradients
        if self.criterion == "whitening" and self._batches == 1:
            return Adapter._step_psgd  # It saves storing the gradients.
        if self._leader is None or not needs_closure(self._leader):
            return Adapter._step_on_gradients
        if is_like_original(self._leader):
            return Adapter._step_original
        return Adapter._step_psgd if _harness.criterion(type(self._leader)) else Adapter._step_with_backward

    def _step_on_gradients(self, objective: _Objective) -> None:
        objective.backward()
        self.optimizer.step()

    def _step_with_backward(self, objective: _Objective) -> None:
        self.optimizer.step(objective.backward)

    def _clipped(self, closure: Closure | None, take: Take) -> Derivatives:
        derivatives = take(closure)
        if self.clipper:
            derivatives.g = self.clipper.clip(self._followers_params, derivatives.g)
        return derivatives

    def _step_psgd(self, objective: _Objective) -> None:
        """Only the gradient is clipped. The curvature stays that of the loss, by finite differences too."""
        with _harness.intercepted(self._leader, self._clipped) if self.clipper else nullcontext():
            self.optimizer.step(objective.loss)

    def _step_subclass(self, objective: _Objective) -> None:
        """Its `step` may work on `p.grad`, or on the closure, or move the parameters first. So it gets both."""
        total, ours = objective.backward().detach(), objective.loss
        start = [p.detach().clone() for p in self.params]

        def around(closure: Closure | None, take: Take) -> Derivatives:
            if closure is None:
                return take(None)
            are_there = any(p.grad is not None for p in self.params)
            if closure is ours and are_there and all(map(torch.equal, self.params, start)):
                return take(lambda: total)  # A loss without a graph stands for the stored gradients.
            self.gradients -= self._batches  # Those went unused.
            if closure is not ours:
                self._step = Adapter._step_psgd
            return self._clipped(closure, take)

        with _harness.intercepted(self.optimizer, around):
            self.optimizer.step(ours)
        for p in self.params:
            p.grad = None

    def _step_original(self, objective: _Objective) -> None:
        """Its gradient is out of reach. Adding (c − 1)·gᵀp to the loss scales that by c, and leaves the Hessian."""
        corrections: list[Tensor] = []

        def clipped(clipper: Clipper) -> Tensor:
            loss = objective.loss()
            if not corrections:
                gradients = torch.autograd.grad(loss, self.params, retain_graph=True, materialize_grads=True)
                excess = clipper.gain(gradients) - 1
                corrections.extend(excess * g.conj() for g in gradients)
            return loss + sum((c * (p - p.detach())).sum().real for c, p in zip(corrections, self.params))

        self.optimizer.step(torch.enable_grad()(lambda: clipped(self.clipper) if self.clipper else objective.loss()))

    def step(self, losses: Sequence[Loss]) -> Tensor:
        """Step on the mean of the losses, summed over trials, and return its first evaluation for each trial."""
        objective = _Objective(self, losses)
        self._step(self, objective)
        objective.restore_buffers()
        if objective.first is None:
            raise RuntimeError("the optimizer's step() never called its closure")
        return objective.first

    def _rate_places(self) -> list[tuple[dict[str, Any], str]]:
        """Where a schedule writes."""
        places = []
        for part in self.parts:
            in_groups = [(group, "lr") for group in getattr(part, "param_groups", [])]
            places += in_groups or [(vars(part), "lr_params"), (vars(part), "lr")]
        return [(holder, key) for holder, key in places if holder.get(key) is not None]

    def scale_lr(self, factor: float) -> None:
        for (holder, key), rate in zip(self._places, self._unscheduled):
            holder[key] = rate * factor

    @property
    def switches_weights(self) -> bool:
        """Schedule-free optimizers hold other weights for evaluation."""
        return any(hasattr(part, "eval") for part in self.parts)

    def set_training(self, training: bool) -> None:
        if switch := getattr(self.optimizer, "train" if training else "eval", None):
            switch()

    def hvps(self) -> int:
        return self._batches * sum(map(_harness.hvps, self.parts))

    def skipped_steps(self) -> int:
        return max(getattr(part, "skipped_steps", 0) for part in self.parts)

    def state_bytes(self) -> int:
        return _tensor_bytes([_states(part) for part in self.parts], set(map(id, self.params)))

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        with snapshots.exact_optimizer_loading():
            self.optimizer.load_state_dict(saved)
        self._places = self._rate_places()  # Loading has replaced the groups.
