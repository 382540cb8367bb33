"""Gradients and Hessian-vector products from closures of either convention."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from psgd._linalg.numerics import lifted, peak, spread
from psgd._torch_private import copy_each_, uncompiled, write_count

Closure = Callable[[], Any]
# Gaussian noise like each tensor of a list over the parameters, and None for None.
Draw = Callable[[list[Tensor | None]], list[Any]]
_NO_SECOND_DERIVATIVE = (
    "the model has an operation that can't be differentiated twice: set exact_hessian_vector_product=False. "
    "For an RNN on a GPU, running it under torch.backends.cudnn.flags(enabled=False) also works."
)


@dataclass
class Derivatives:
    """Lists over the parameters, with None for those that have no gradient. h is the Hessian times v."""

    returned: Any
    g: list[Tensor | None]
    v: list[Tensor | None] | None = None
    h: list[Tensor | None] | None = None
    # g in the stacks of the only unit, if it has been gathered already.
    stacks: list[Tensor] | None = None


@contextmanager
def plain_attention() -> Iterator[None]:
    """Only the math backend of attention can be differentiated twice, or mapped over trials.

    This is `sdpa_kernel(MATH)` without its set-up cost. The switches under `cuda` hold for the CPU too.
    """
    cuda = torch.backends.cuda
    switches = (cuda.enable_flash_sdp, cuda.enable_mem_efficient_sdp, cuda.enable_cudnn_sdp, cuda.enable_math_sdp)
    before = (
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
    )
    try:
        for switch, state in zip(switches, (False, False, False, True)):
            switch(state)
        yield
    finally:
        for switch, state in zip(switches, before):
            switch(state)


def _usable(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or not gradient.numel():
        return None
    if gradient.layout is not torch.strided:
        return gradient.to_dense()
    return gradient.resolve_conj() if gradient.is_conj() else gradient


def stored_gradients(params: Sequence[Tensor]) -> list[Tensor | None]:
    return [_usable(p.grad) for p in params]


def _differentiate(loss: Tensor, params: Sequence[Tensor], create_graph: bool) -> list[Tensor | None]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        warnings.warn(
            "this closure doesn't call backward(), so DistributedDataParallel won't average its gradients",
            stacklevel=2,
        )
    trainable = [p for p in params if p.requires_grad]
    found = iter(torch.autograd.grad(loss, trainable, create_graph=create_graph, allow_unused=True))
    return [_usable(next(found)) if p.requires_grad else None for p in params]


def _evaluate(closure: Closure | None, params: Sequence[Tensor], create_graph: bool) -> tuple[Derivatives, bool]:
    """Run the closure, and say whether the gradients are from the caller's own backward()."""
    if closure is None:
        return Derivatives(None, stored_gradients(params)), True
    before = [(g, write_count(g)) if (g := p.grad) is not None else (None, 0) for p in params]
    with torch.enable_grad():
        returned = closure()
        loss = returned[0] if isinstance(returned, tuple | list) else returned
        written = [
            g for p, (old, earlier) in zip(params, before)
            if (g := p.grad) is not None and (g is not old or write_count(g) != earlier)
        ]  # fmt: skip
        differentiable = isinstance(loss, Tensor) and loss.requires_grad
        if not written and isinstance(loss, Tensor) and not differentiable and all(p.grad is None for p in params):
            raise RuntimeError("the closure's loss has no graph, and the closure didn't call backward()")
        # Zeros may come from backward(), or from a zero_grad(set_to_none=False) with no backward().
        if differentiable and not any(bool(g.to_dense().any()) for g in written):
            try:
                return Derivatives(returned, _differentiate(loss, params, create_graph)), False
            except RuntimeError:
                if not written:
                    raise
    return Derivatives(returned, stored_gradients(params)), True


def gradients(closure: Closure | None, params: Sequence[Tensor]) -> Derivatives:
    return _evaluate(closure, params, create_graph=False)[0]


def exact_products(closure: Closure | None, params: Sequence[Tensor], draw: Draw) -> Derivatives:
    """Also h = ∇(gᵀv) for Gaussian v, by a second backward pass."""
    with plain_attention(), uncompiled():
        result, own_backward = _evaluate(closure, params, create_graph=True)
    result.v = draw(result.g)
    curved = [(g, v) for g, v in zip(result.g, result.v) if g is not None and v is not None and g.requires_grad]
    active = [p for p, g in zip(params, result.g) if g is not None]
    if own_backward and active and not curved:
        raise RuntimeError(
            "exact Hessian-vector products need the gradient's graph: pass step() a closure that returns the "
            "loss without calling backward(), or set exact_hessian_vector_product=False"
        )
    if curved:
        outputs, directions = zip(*curved)
        try:
            products = iter(torch.autograd.grad(outputs, active, directions, materialize_grads=True))
        except RuntimeError as error:
            if any(words in str(error).lower() for words in ("not implemented", "double backward", "twice")):
                raise RuntimeError(f"{_NO_SECOND_DERIVATIVE} torch said: {error}") from error
            raise
    else:
        products = map(torch.zeros_like, active)
    result.h = [None if g is None else _usable(next(products)) for g in result.g]
    return result


def _rng_rewinder(params: Sequence[Tensor]) -> Callable[[], None]:
    """A function that puts torch's global generators back to where they are now."""
    cpu = torch.get_rng_state()
    others = {p.device: torch.get_device_module(p.device) for p in params if not p.is_cpu}
    states = {device: module.get_rng_state(device) for device, module in others.items()}

    def rewind() -> None:
        torch.set_rng_state(cpu)
        for device, module in others.items():
            module.set_rng_state(states[device], device)

    return rewind


def difference_products(closure: Closure | None, params: Sequence[Tensor], draw: Draw, trials: int = 1) -> Derivatives:
    """Also h = (g(p + δv) − g(p))/δ, with v the perturbation that survived rounding.

    A tensor is perturbed by about max(ε^½, ε^¾·max|p|), so that large weights don't swallow it.
    """
    if closure is None:
        raise RuntimeError("finite-difference Hessian-vector products need a closure: call step(closure)")
    rewind = _rng_rewinder(params)
    # Earlier batches' gradients, which the closure may add to. They must be in both terms of the difference.
    accumulated = [None if p.grad is None else p.grad.clone() for p in params]
    result = gradients(closure, params)
    active = {i: params[i] for i, g in enumerate(result.g) if g is not None}
    if not active:
        return result
    saved = {i: p.clone() for i, p in active.items()}
    # DDP may write the second gradient to the memory of the first.
    result.g = [g.clone() if g is not None and g is p.grad else g for p, g in zip(params, result.g)]
    kept = [p.grad for p in params]
    widths = {}
    for i, p in active.items():
        eps = torch.finfo(p.dtype).eps
        widths[i] = lifted(peak(p.reshape(trials, -1))).mul_(eps**0.75).clamp_min_(eps**0.5)
    device = next(iter(widths.values())).device
    delta = torch.stack([width.to(device) for width in widths.values()]).amin(0)

    def per_trial(rate: Tensor, like: Tensor) -> Any:
        return spread(rate, like) if trials > 1 else rate.to(like.device).view(())

    result.v, result.h = [None] * len(params), [None] * len(params)
    noise = draw([active.get(i) for i in range(len(params))])
    try:
        for i, p in active.items():
            p.add_(noise[i].mul_(per_trial(widths[i], p)))
            result.v[i] = (moved := lifted(p - saved[i])).div_(per_trial(delta, moved))
        del noise
        for p, gradient in zip(params, accumulated):
            p.grad = gradient
        rewind()  # The same dropout masks, and the same batch if the closure draws one.
        torch.clear_autocast_cache()
        shifted = gradients(closure, params).g
    finally:
        copy_each_(list(active.values()), list(saved.values()))
        torch.clear_autocast_cache()
        for p, gradient in zip(params, kept):
            p.grad = gradient
    for i, (old, new) in enumerate(zip(result.g, shifted)):
        if old is not None:
            change = -lifted(old) if new is None else lifted(new) - old
            result.h[i] = change.div_(per_trial(delta, change))
    return result
