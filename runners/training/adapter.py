"""One way to drive any optimizer: ours, torch's, or a class written like the original psgd.py."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from psgd import _harness
from psgd._harness import Closure, Derivatives, Take
from psgd_bench.runners.optimizers.calling import Call, Convention, take_step
from psgd_bench.runners.optimizers.combined import Combined, parts_of, rate_places
from psgd_bench.runners.optimizers.conventions import convention
from psgd_bench.runners.optimizers.extremes import diverging_on_overflow, standing_still_at_zero
from psgd_bench.runners.training.clipping import Clipper
from psgd_bench.runners.training.state_size import state_bytes
from psgd_bench.suites.batches import map_tensors, tensors_of

# A batch's share of the step's loss: a scalar, or one for each trial of a stack.
Loss = Callable[[], Tensor]
# It is shown parameters with their first gradients of a step, before any clipping, and must change neither.
Witness = Callable[[list[tuple[Tensor, Tensor]]], None]


class _Objective:
    """The mean loss over one step's batches, for as often as the optimizer asks."""

    def __init__(self, adapter: "Adapter", losses: Sequence[Loss], witness: Witness | None) -> None:
        self._adapter, self._losses, self._witness = adapter, losses, witness
        self.hooks: list[RemovableHandle] = []
        self.batches = len(losses)
        self.first: Tensor | None = None
        self.is_evaluating = False
        self._buffers: dict[str, Tensor] = {}

    @torch.enable_grad()
    def _evaluate(self, backward: bool, with_graph: bool = False) -> Tensor:
        adapter = self._adapter
        if self.first is not None and not self._buffers:  # BatchNorm must count a batch once, however often it is seen.
            self._buffers = {name: buffer.clone() for name, buffer in adapter.buffers().items()}
        for p in adapter.params:
            p.grad = None
        mean: Any = None
        self.is_evaluating = True
        for loss in self._losses:
            adapter.gradients += 1
            share = loss()
            if backward:  # Batch by batch, so that only one graph is held.
                (share.sum() if share.ndim else share).backward(create_graph=with_graph)
            mean = share if mean is None else mean + share
        self.is_evaluating = False
        if self._witness and self.first is None:
            self._show_gradients(self._witness, are_stored=backward)
        self.first = mean.detach() if self.first is None else self.first
        return mean.sum() if mean.ndim else mean

    def _show_gradients(self, witness: Witness, are_stored: bool) -> None:
        """If they aren't stored, the optimizer takes them itself, and only a hook sees them."""
        params, unseen = self._adapter.params, set(self._adapter.params)

        def show_once(p: Tensor, gradient: Tensor | None) -> None:
            if p in unseen and gradient is not None:  # A Hessian-vector product may follow.
                unseen.remove(p)
                witness([(p, gradient)])

        if are_stored:
            witness([(p, p.grad) for p in params if p.grad is not None])
        else:
            self.hooks = [p.register_hook(partial(show_once, p)) for p in params if p.requires_grad]

    def loss(self) -> Tensor:
        return self._evaluate(backward=False)

    def unclipped(self, with_graph: bool = False) -> Tensor:
        """Leaves the gradients in the parameters."""
        with ExitStack() as modes:
            if with_graph:
                modes.enter_context(_harness.plain_attention())
                modes.enter_context(_harness.uncompiled())
                modes.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", ".*reference cycle")  # The next step's clearing breaks it.
            return self._evaluate(backward=True, with_graph=with_graph)

    def backward(self) -> Tensor:
        """Leaves the gradients in the parameters, clipped."""
        adapter = self._adapter
        total = self.unclipped(adapter.convention.needs_graph)
        if adapter.clipper:
            adapter.clipper.clip(adapter.params)
        if adapter.convention.needs_graph:
            curved = [p.grad for p in adapter.params if p.grad is not None and p.grad.requires_grad]
            torch.autograd.graph.register_multi_grad_hook(curved, self._count_product, mode="any")
        return total

    def _count_product(self, _: Any) -> None:
        self._adapter.hvps += self.batches

    @torch.no_grad()
    def restore_buffers(self) -> None:
        for name, buffer in self._adapter.buffers().items() if self._buffers else []:
            if name in self._buffers and self._buffers[name].shape == buffer.shape:
                buffer.copy_(self._buffers[name])


class Adapter:
    """`gradients` counts the evaluations of the loss on a batch, and `hvps` the Hessian-vector products."""

    def __init__(
        self, optimizer: Any, params: list[Tensor], buffers: Callable[[], dict[str, Tensor]], clipper: Clipper | None
    ) -> None:
        self.optimizer, self.params, self.buffers, self.clipper = optimizer, params, buffers, clipper
        self.parts = parts_of(optimizer)
        self.criterion = _harness.criterion(type(optimizer))
        self.gradients = self.hvps = 0
        self._is_training = False
        # The part that may get a closure, and the parameters of the others.
        is_combined = isinstance(optimizer, Combined)
        self._leader = optimizer.leader if is_combined else optimizer
        self._followers_params = optimizer.followers_params if is_combined else []
        call = Call.GRADIENT if self._leader is None else convention(self._leader).call
        self.convention = Convention(call, any(convention(part).needs_graph for part in self.parts))
        self._step = self._way_of_stepping()
        self._places = self._rate_places()
        self._unscheduled = [holder[key] for holder, key in self._places]

    def _way_of_stepping(self) -> Callable[["Adapter", _Objective], None]:
        """Unbound, as a cycle would keep a finished trial's state alive."""
        if self.criterion == "whitening" and _harness.has_own_step(self.optimizer):
            takes_closure = bool(inspect.signature(self.optimizer.step).parameters)
            return Adapter._step_subclass if takes_closure else Adapter._step_plainly
        if self.convention.call is not Call.LOSS_CLOSURE:
            return Adapter._step_plainly
        if not _harness.criterion(type(self._leader)):
            return Adapter._step_original
        is_exact = self._leader.param_groups[0]["exact_hessian_vector_product"]
        is_hooked = any(map(_harness.has_gradient_hooks, self.params))
        return Adapter._step_psgd if is_exact and not is_hooked else Adapter._step_newton_by_backward

    def _step_plainly(self, objective: _Objective) -> None:
        take_step(self.optimizer, self.convention.call, objective.backward, objective.loss)

    def _clipped(self, closure: Closure | None, take: Take) -> Derivatives:
        derivatives = take(closure)
        if self.clipper:
            derivatives.g = self.clipper.clip(self._followers_params, derivatives.g)
        return derivatives

    def _step_psgd(self, objective: _Objective, closure: Closure | None = None) -> None:
        """Only the gradient is clipped. The curvature stays that of the loss, by finite differences too.

        Under `accumulate`, an exact product holds the graphs of all the step's batches at once.
        """
        before = _harness.hvps(self._leader)
        with _harness.intercepted(self._leader, self._clipped) if self.clipper else nullcontext():
            self.optimizer.step(closure or objective.loss)
        self.hvps += objective.batches * (_harness.hvps(self._leader) - before)

    def _step_newton_by_backward(self, objective: _Objective) -> None:
        """Only `backward` calls the hooks after accumulation, and goes through a reentrant checkpoint."""
        is_exact = self._leader.param_groups[0]["exact_hessian_vector_product"]
        self._step_psgd(objective, lambda: objective.unclipped(with_graph=is_exact).detach())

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
            self.gradients -= objective.batches  # Those went unused.
            if closure is not ours:
                self._step = Adapter._step_psgd
            return self._clipped(closure, take)

        with _harness.intercepted(self.optimizer, around):
            self.optimizer.step(ours)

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

    def step(self, losses: Sequence[Loss], witness: Witness | None = None) -> Tensor:
        """Step on the sum of the losses, summed over trials, and return its first evaluation for each trial."""
        objective = _Objective(self, losses, witness)
        with (
            diverging_on_overflow(self.optimizer, self.params, lambda: not objective.is_evaluating),
            standing_still_at_zero(self._leader),
        ):
            self._step(self, objective)
        for hook in objective.hooks:
            hook.remove()
        objective.restore_buffers()
        if objective.first is None:
            raise RuntimeError("the optimizer's step() never called its closure")
        return objective.first

    def _rate_places(self) -> list[tuple[dict[str, Any], str]]:
        return [place for part in self.parts for place in rate_places(part)]

    def scale_lr(self, factor: float) -> None:
        for (holder, key), rate in zip(self._places, self._unscheduled):
            holder[key] = rate * factor

    @property
    def switches_weights(self) -> bool:
        """Schedule-free optimizers hold other weights for evaluation."""
        return any(hasattr(part, "eval") for part in self.parts)

    def set_training(self, training: bool) -> None:
        """Before the first step there is one set of weights, and `eval` may fail."""
        if training != self._is_training and (training or self.gradients):
            getattr(self.optimizer, "train" if training else "eval", lambda: None)()
            self._is_training = training

    def skipped_steps(self) -> int:
        return max(getattr(part, "skipped_steps", 0) for part in self.parts)

    def state_bytes(self) -> int:
        return state_bytes(self.parts, self.params)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for part in self.parts for group in getattr(part, "param_groups", [])]

    def options_on_device(self) -> list[list[str]]:
        """For each group, its options with tensors that aren't on the CPU, where a checkpoint is loaded."""
        return [
            [key for key, value in group.items() if key != "params" and not all(x.is_cpu for x in tensors_of(value))]
            for group in self._groups()
        ]

    def load_state_dict(self, saved: dict[str, Any], options_on_device: Sequence[list[str]]) -> None:
        self.optimizer.load_state_dict(saved)  # It moves the state, but not the options.
        for group, keys in zip(self._groups(), options_on_device):
            group.update({key: map_tensors(lambda x: x.to(self.params[0].device), group[key]) for key in keys})
        self._places = self._rate_places()  # Loading has replaced the groups.
