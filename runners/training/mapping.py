"""Mapping a model over the trials of a stack, with rules of our own where `vmap`'s are slow or mislead.

`vmap` splits a fused operation into its parts, and each part is a pass over memory. A rule here merges the axis of T
trials into the batch instead. It returns None for a call that it doesn't cover, which then goes to `vmap`.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from psgd._harness import as_mapped, plain_attention, with_mapped_axis
from psgd_bench.suites.problems.common import in_stack

Rule = Callable[..., Any]


def _by_trial(*tensors: Any) -> list[Tensor] | None:
    """Each with its leading axis of trials, if all have one. Half precision must round as torch's own kernels do."""
    found = [with_mapped_axis(x) if type(x) is Tensor else None for x in tensors]
    usable = [x for x in found if x is not None and x.numel() and not (x.is_floating_point() and x.itemsize < 4)]
    return usable if len(usable) == len(tensors) else None


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    """xWᵀ + b: (T, ..., n), (T, m, n), (T, m) → (T, ..., m)."""
    if not (found := _by_trial(input, weight, bias)):
        return None
    x, w, b = found
    if x.ndim < 2 or w.ndim != 3 or b.ndim != 2:
        return None
    rows = torch.bmm(x.reshape(len(x), -1, x.shape[-1]), w.mT).add_(b.unsqueeze(1))
    return as_mapped(rows.view(*x.shape[:-1], -1))


def _cross_entropy(
    input: Any, target: Any, *, ignore_index: int, reduction: str, label_smoothing: float, **rest: Any
) -> Tensor | None:
    """Each trial's mean over the labels that count: (T, N, K), (T, N) → (T,)."""
    if reduction != "mean" or any(x is not None for x in rest.values()) or not (found := _by_trial(input, target)):
        return None
    logits, labels = found
    if logits.ndim != 3 or labels.shape != logits.shape[:2]:
        return None
    options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing, "reduction": "none"}
    losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)
    return as_mapped(losses.view_as(labels).sum(1) / (labels != ignore_index).sum(1))


def _unfused_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None) -> Tensor:
    """softmax(scale·QKᵀ)·V, transposed, as a softmax down columns is faster. torch's own unfused form is slower."""
    scores = key @ (query * (query.shape[-1] ** -0.5 if scale is None else scale)).mT
    if is_causal:
        scores.add_(torch.full(scores.shape[-2:], -torch.inf, dtype=key.dtype, device=key.device).tril(-1))
    return (value.mT @ scores.softmax(-2)).mT


def _attention(
    may_fuse: bool,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **rest: Any,
) -> Tensor | None:
    """(T, N, heads, length, d) each → the same."""
    if attn_mask is not None or dropout_p or any(rest.values()) or not (found := _by_trial(query, key, value)):
        return None
    if any(x.ndim != 5 or x.shape[:3] != found[0].shape[:3] for x in found):
        return None
    q, k, v = (x.flatten(0, 1) for x in found)
    if may_fuse and q.is_cpu:
        torch.backends.cuda.enable_flash_sdp(True)  # The switch holds for the CPU too.
        try:
            result = functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale)
        finally:
            torch.backends.cuda.enable_flash_sdp(False)
    else:
        result = _unfused_attention(q, k, v, is_causal, scale)
    return as_mapped(result.unflatten(0, found[0].shape[:2]))


def _requires_grad(x: Tensor) -> bool:
    """`vmap` says False of every tensor, which would empty a penalty on the trainable parameters."""
    return x.requires_grad or torch.func.debug_unwrap(x).requires_grad


def _refuse_reading(name: str, x: Tensor) -> None:
    if in_stack(x):
        raise ValueError(f"it reads a tensor's {name}, which a stack hides")


_AUTOGRAD_RULES: dict[Any, Rule] = {
    getattr(Tensor, name).__get__: _requires_grad if name == "requires_grad" else partial(_refuse_reading, name)
    for name in ("requires_grad", "grad", "grad_fn", "is_leaf")
}


class _Rules(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        may_fuse = torch.backends.cuda.flash_sdp_enabled()  # Not while a Hessian-vector product is taken.
        self._rules: dict[Any, Rule] = _AUTOGRAD_RULES | {
            functional.linear: _linear,
            functional.cross_entropy: _cross_entropy,
            functional.scaled_dot_product_attention: partial(_attention, may_fuse),
        }

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        rule, options = self._rules.get(function), kwargs or {}
        result = rule(*args, **options) if rule else None
        return function(*args, **options) if result is None else result


def gains_from_rules(model: nn.Module) -> bool:
    """They cost a little at every call of torch, which one linear layer doesn't repay."""
    return sum(isinstance(module, nn.Linear) for module in model.modules()) > 1


def mapped(function: Callable[..., Any], tensors: Sequence[Tensor], randomness: str, with_rules: bool) -> Any:
    """`function(*tensors)` for each trial, where every tensor has a leading axis of trials."""
    rules = _Rules() if with_rules else nullcontext()

    def one(*own: Tensor) -> Any:
        with rules:
            return function(*own)

    with plain_attention():
        return torch.func.vmap(one, randomness=randomness)(*tensors)
