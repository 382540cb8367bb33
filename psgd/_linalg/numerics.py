"""Small tools for stacked tensors.

The first axis of every tensor in the core is the stack. It holds m parameters of T trials, as member
k·T + t. A `Rate` is one number for all members, or a (T,) tensor with one for each trial.
"""

import cmath
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, wraps
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from psgd._torch_private import as_operator

Rate = float | Tensor
# Powers of a dtype's largest number, for `tame_`. In float32 they are about 10¹⁵ and 10³³.
SAFE_TO_SQUARE = 0.39  # leaves room to add 10⁸ squares
SAFE_TO_SUM = 0.85  # leaves room to add 10⁵ values
# glibc stops adapting its thresholds at blocks of 32 MiB.
_LARGEST_HEAP_BLOCK = 31 << 20
_IS_CPU = attrgetter("is_cpu")
_reads_allowed = ContextVar("reads_allowed", default=True)
may_read = _reads_allowed.get


@contextmanager
def without_reads() -> Iterator[None]:
    """Within this, no branch depends on a tensor's values, so the operations can be compiled or captured."""
    token = _reads_allowed.set(False)
    try:
        yield
    finally:
        _reads_allowed.reset(token)


def opaque(shaped_like: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """A compiled kernel on the CPU calls the decorated function as it is, so that may still read and branch."""

    def decorate(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        operator = cache(lambda: as_operator(function, shaped_like))

        @wraps(function)
        def call(*arguments: Any) -> Tensor:
            return (function if may_read() or not arguments[0].is_cpu else operator())(*arguments)

        return call

    return decorate


def shaped_like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def stored(x: Tensor) -> Tensor:
    """x, which a compiled kernel then keeps in memory, where it would compute it anew for each use."""
    return x if may_read() else x.as_strided(x.shape, x.stride())


@cache
def at_least_single(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@cache
def tiny(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).smallest_normal


@lru_cache(maxsize=256)
def constant(value: float, dtype: torch.dtype) -> Tensor:
    """A number as a tensor, which is kept: converting it costs more than most small operations do."""
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=dtype, device="cpu")


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


def lifted(x: Tensor) -> Tensor:
    return cast(x, at_least_single(x.dtype))


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """float16 has too little range for squared gradients; other dtypes keep their own."""
    return torch.float32 if dtype is torch.float16 else dtype


def needs_master(group: Mapping[str, Any], param: Tensor) -> bool:
    """Whether a parameter of that group gets a float32 copy."""
    return bool(group.get("master_weights")) and at_least_single(param.dtype) != param.dtype


def current_master(param: Tensor, master: Tensor) -> Tensor:
    """A parameter's float32 copy. Where that doesn't round to the parameter, the user has changed it, and that wins."""
    return torch.where(master.to(param.dtype) == param, master, param.to(master.dtype), out=master)


def spread(rate: Rate, like: Tensor) -> Rate:
    """A rate that broadcasts over the stack `like` without promoting its dtype."""
    if not isinstance(rate, Tensor):
        return rate
    if rate.numel() not in (1, like.shape[0]):
        rate = rate.expand(like.shape[0] // rate.numel(), -1).flatten()  # `repeat` takes twice as long.
    return rate.to(like.device, like.dtype.to_real()).view(-1, *(1,) * (like.ndim - 1))


def as_tensor(rate: Rate, like: Tensor) -> Tensor:
    """`spread`, for the operations that need a tensor."""
    spread_out = spread(rate, like)
    return spread_out if isinstance(spread_out, Tensor) else number_beside(spread_out, like, like.dtype.to_real())


def at_least(rate: Rate, floor: Rate) -> Rate:
    """The larger of two rates. If both are tensors, the first may have a value for each member."""
    if isinstance(rate, Tensor):
        return rate.clamp_min(spread(floor, rate) if rate.ndim else floor)
    return floor.clamp_min(rate) if isinstance(floor, Tensor) else max(rate, floor)


def at_most(rate: Rate, limit: Rate) -> Rate:
    return -at_least(-rate, -limit)


def lerp(start: Tensor, end: Tensor, weight: Rate, out: Tensor | None = None) -> Tensor:
    """start + weight·(end − start), for stacks."""
    spread_out = cast(as_tensor(weight, start), start.dtype) if isinstance(weight, Tensor) else weight
    return torch.lerp(start, end, spread_out, out=out)


def number_beside(value: float, other: Tensor, dtype: torch.dtype) -> Tensor:
    """On the other's device, without an upload."""
    return constant(value, dtype) if other.is_cpu else other.new_full((), value, dtype=dtype)


def is_on(rate: Rate, off: float = 0.0) -> bool:
    """Whether a setting has any effect. Tensors count as on, to spare a device sync."""
    return isinstance(rate, Tensor) or rate != off


def surely_below(x: Tensor, limit: float) -> bool:
    """Allow a shortcut on the CPU. Elsewhere, reading x would cost more than the shortcut saves."""
    return x.is_cpu and may_read() and x.max().item() <= limit


def real_view(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


@cache
def _largest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max


def clamp_(x: Tensor, limit: Rate) -> None:
    """Clamp a real x to ±limit, with zero for NaN."""
    if may_read() or not x.is_cpu:
        x.nan_to_num_()
    else:  # The compiler's `isnan` takes one entry at a time on the CPU.
        x.masked_fill_(x.ne(x), 0)
    x.clamp_(-limit, limit)  # type: ignore[arg-type]


def tame_(x: Tensor, power: float = SAFE_TO_SQUARE) -> Tensor:
    """Clamp to ±(largest float)^power, with zero for NaN, so that what is computed from x stays finite."""
    clamp_(real_view(x), _largest(x.dtype) ** power)
    return x


@cache
def largest_tame_square(dtype: torch.dtype) -> float:
    """A sum of squares below this has no entry that `tame_` would change."""
    return _largest(dtype) ** (2 * SAFE_TO_SQUARE) / 2


def peak(x: Tensor) -> Tensor:
    """max|x| of each member: (B, ...) → (B,)."""
    return x.abs().amax(tuple(range(1, x.ndim))) if x.ndim > 1 else x.abs()


def p_norm(x: Tensor, order: int) -> Tensor:
    """Each member's p-norm in at least float32, free of overflow and underflow: (B, ...) → (B,)."""
    rows = lifted(x).reshape(x.shape[0], -1)
    largest = peak(rows).clamp_min(tiny(rows.dtype))
    return largest * torch.linalg.vector_norm(rows / largest[:, None], order, dim=1)


def norm_(x: Tensor) -> Tensor:
    """Each member's 2-norm, (B, ...) → (B,). If it would overflow, x is first clamped in place."""
    if not (x.is_cpu and may_read()):
        return p_norm(tame_(x, SAFE_TO_SUM), 2)
    norm = torch.linalg.vector_norm(x.reshape(x.shape[0], -1), dim=1, dtype=at_least_single(x.dtype))
    if math.isfinite(norm.sum()):
        return norm
    # The two round differently, and a member's norm must not depend on its neighbours.
    return norm.where(norm.isfinite(), p_norm(tame_(x, SAFE_TO_SUM), 2))


def clipping_gain(size: Tensor, limit: Rate, largest: float = 1.0) -> Tensor:
    """min(largest, limit/size), written over `size`."""
    return torch.div(as_tensor(limit, size), size, out=size).clamp_max_(largest)


def finite_flag(tensors: list[Tensor]) -> Tensor:
    """Whether all entries are finite, as a () tensor on the first one's device."""
    return torch.nn.utils.get_total_norm([real_view(x) for x in tensors], math.inf).isfinite()


def all_finite(tensors: list[Tensor]) -> bool:
    """On the CPU it looks at the entries only if a sum is not finite. Elsewhere it waits for the device once."""
    if not all(map(_IS_CPU, tensors)):
        return bool(finite_flag([x for x in tensors if x.numel()] or [torch.zeros(1)]))
    return cmath.isfinite(sum(map(Tensor.item, map(torch.sum, tensors)))) or all(x.isfinite().all() for x in tensors)


def all_zero(values: Iterable[Rate | None]) -> bool:
    return not any(x.any() if isinstance(x, Tensor) else x for x in values)


@cache
def keep_heap_warm() -> None:
    """Allocate and free one large block, once, without touching it.

    glibc returns freed memory to the system beyond twice the largest block it has seen freed. A step's
    temporaries would then be faulted in afresh every time, which can cost more than the arithmetic.
    """
    torch.empty(_LARGEST_HEAP_BLOCK, dtype=torch.uint8, device="cpu")
