"""The step of every PSGD class. A variant of it is an edit to this file alone: docs/psgd.md has an example.

    momentum       m ← βm + (1 − β)g,  and u = m, or with Nesterov u = βm + (1 − β)g
    fit            move Q so that P = QᴴQ whitens u or g, or for Newton inverts the Hessian
    precondition   d = Pu
    clip           scale d to a limit on its RMS, then clamp each entry
    coast          fade the slices of d whose gradient has stopped
    descend        p ← (1 − lr·weight_decay)·p − lr·d

`psgd/_execution` batches, compiles, captures and shards these functions as they stand. That asks three things of them:

- Every tensor is a stack (B, ...) of parameters of one shape, and perhaps of several trials. Never reduce over axis 0.
- An option in `RATES` may be a number or a tensor. `spread(rate, x)` makes either broadcast over the stack x.
- All that lasts from one step to the next is declared in `STATE`, and no Python branch depends on a tensor's values.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from psgd._linalg.numerics import (
    Rate,
    as_tensor,
    at_least,
    at_most,
    cast,
    clamp_,
    clipping_gain,
    is_on,
    lerp,
    norm_,
    p_norm,
    spread,
    tiny,
)
from psgd._preconditioners.kron import dense_modes
from psgd._preconditioners.moves import Fit
from psgd._preconditioners.noise import Noise

# A parameter group's options. A group may hold any key, so a variant's own option is `options.get(name, default)`.
Options = Mapping[str, Any]
Shape = tuple[int, ...]

# The whitening classes' default limits on the RMS and on each entry, which are those of Li's psgd.py of 2026.
DEFAULT_CLIPPING = (2.0, 10.0)
# Normalising lengthens an update by this factor at most, so that `damping` still ends the steps on vanishing gradients.
MOST_LENGTHENING = 10.0
# A slice is at full speed while its gradient is this share of its momentum. Steady training has about 1 or more.
LIVE_SHARE = 0.5
# Then speed ← 0.8·speed − 0.001, which reaches zero in 24 steps.
COASTING, FRICTION = 0.8, 0.001


@dataclass(frozen=True)
class Entry:
    """A tensor in each parameter's state, besides Q. It starts as zeros, and has the parameter's shape by default.

    So if a variant's entry is switched on in mid-run, an average in it is too small at first.
    """

    is_kept: Callable[[Options], bool] = lambda options: True
    shape: Callable[[Shape], Shape] = lambda shape: shape


STATE = {
    "momentum": Entry(is_kept=lambda options: is_on(options["momentum"])),
    "speed": Entry(is_kept=lambda options: options["coast"], shape=lambda shape: (sum(shape),)),
}
# Options that shape the state or the batches, which are laid out anew when one changes.
STRUCTURE = (
    "dQ",
    "preconditioner_max_size",
    "preconditioner_max_skew",
    "rank_of_approximation",
    "merge_dims",
    "block_size",
    "is_embedding",
    "preconditioner_dtype",
    "master_weights",
    "exact_hessian_vector_product",
)
# Numbers that a compiled kernel takes as inputs. Any other option that it reads is compiled in, anew for each value.
RATES = ("lr", "weight_decay", "momentum", "lr_preconditioner", "betaL", "damping", "max_rms", "max_element")
# What holds for the classes that lack these options.
_ABSENT = {"normalize": False, "coast": False, "grad_clip_max_amp": math.inf, "grad_clip_max_element": math.inf}


@dataclass
class Stack:
    """One step's view of B parameters of one shape, without their axes of size 1.

    Attributes:
        gradient: (B, *shape). It must not be changed.
        state: the entries of `STATE`, each (B, ...). Change them in place, or assign to them.
        first_weight: 1/k on the state's k-th step. Of entries that are switched on later, only the momentum restarts k.
        preconditioner_dtype: that of Q.
        probes: for Newton, on a step that fits Q: a random v, and the Hessian times v.
    """

    gradient: Tensor
    state: dict[str, Tensor]
    first_weight: Rate
    preconditioner_dtype: torch.dtype
    probes: tuple[Tensor, Tensor] | None = None


class Preconditioner(Protocol):
    """P for several stacks, so that factors of one size are fitted together."""

    def apply(self, xs: Sequence[Tensor]) -> list[Tensor]: ...

    def fit(self, vs: Sequence[Tensor] | None, hs: Sequence[Tensor], fit: Fit) -> None: ...


class Weights(Protocol):
    """The parameters of one stack, or their float32 copies."""

    is_embedding: bool

    def stacked(self) -> Tensor:
        """Their values, (B, *shape), which must not be changed."""

    def scale_(self, factor: Rate) -> None: ...

    def add_(self, update: Tensor, rate: Rate) -> None:
        """p ← p + rate·update. It may change `update`."""


def updates(
    stacks: list[Stack], preconditioner: Preconditioner, noise: Noise | None, options: Options
) -> tuple[list[Tensor], list[Tensor]]:
    """The update d of each stack, and the gains of clipping, which are counted. Q is fitted if there is `noise`."""
    momenta = [cast(momentum(stack, options), stack.preconditioner_dtype) for stack in stacks]
    if noise and options["update_preconditioner_first"]:
        fit(stacks, momenta, preconditioner, noise, options)
    directions = precondition(stacks, momenta, preconditioner)
    if noise and not options["update_preconditioner_first"]:
        fit(stacks, momenta, preconditioner, noise, options)
    gains = []
    for stack, direction in zip(stacks, directions):
        gains += clip_(direction, options)
        if options["coast"]:
            coast_(direction, stack)
    return directions, gains


def average_(mean: Tensor, x: Tensor, beta: Rate, stack: Stack) -> Tensor:
    """mean ← mean + max(1/k, 1 − β)·(x − mean) on step k. With these weights it needs no correction of its bias."""
    return lerp(mean, x, at_least(stack.first_weight, 1 - beta), out=mean)


def momentum(stack: Stack, options: Options) -> Tensor:
    """u, (B, *shape). It may be the state or the gradient itself."""
    if "momentum" not in stack.state:
        return stack.gradient
    m = average_(stack.state["momentum"], stack.gradient, options["momentum"], stack)
    return lerp(m, stack.gradient, 1 - options["momentum"]) if options["nesterov"] else m


def fit(
    stacks: list[Stack], momenta: list[Tensor], preconditioner: Preconditioner, noise: Noise, options: Options
) -> None:
    """One move of Q towards P = E[xxᴴ]^(−½), with x the gradient or the momentum, or for Newton towards |H|⁻¹."""
    settings = Fit(options["lr_preconditioner"], options["betaL"], options["damping"], noise)
    if stacks[0].probes:
        vs, hs = zip(*([cast(x, s.preconditioner_dtype) for x in s.probes or ()] for s in stacks))
        preconditioner.fit(vs, hs, settings)
    else:
        preconditioner.fit(None, [_to_whiten(s, u, options["whiten_grad"]) for s, u in zip(stacks, momenta)], settings)


def _to_whiten(stack: Stack, u: Tensor, whiten_grad: bool | Tensor) -> Tensor:
    if isinstance(whiten_grad, Tensor):  # Each trial has its own choice.
        return torch.where(as_tensor(whiten_grad, u) > 0, cast(stack.gradient, u.dtype), u)
    return cast(stack.gradient, u.dtype) if whiten_grad else u


def precondition(stacks: list[Stack], momenta: list[Tensor], preconditioner: Preconditioner) -> list[Tensor]:
    """d = Pu, as new tensors."""
    return [cast(d, stack.gradient.dtype) for stack, d in zip(stacks, preconditioner.apply(momenta))]


def clip_(direction: Tensor, options: Options) -> list[Tensor]:
    """d ← d·min(1, max_rms/RMS(d)), or with `normalize` d·min(10, max_rms/RMS(d)). Then |dᵢ| ≤ max_element.

    Returns that gain, (B,), if the RMS has a limit.
    """
    gains = []
    if is_on(options["max_rms"], off=math.inf):
        longest = options["max_rms"] * math.sqrt(direction.numel() // len(direction))
        gains.append(clipping_gain(norm_(direction), longest, MOST_LENGTHENING if options["normalize"] else 1.0))
        direction.mul_(spread(gains[0], direction))
    if is_on(options["max_element"], off=math.inf):
        if direction.is_complex():
            direction.mul_(clipping_gain(direction.abs(), options["max_element"]))
        else:
            clamp_(direction, spread(options["max_element"], direction))
    return gains


def coast_(direction: Tensor, stack: Stack) -> None:
    """Scale each slice of d along each axis, such as a row, a column or an expert, by its own speed.

    speed ← max(0.8·speed − 0.001, min(1, 2‖g‖₁/‖m‖₁)), with the norms over that slice. Whitening would restore a
    fading momentum to full size for as long as any of it is left. This ratio doesn't depend on the gradients' scale.
    So a spike stops a slice only until it has left the momentum: at β = 0.85, 14 steps for each factor of ten.
    """
    g, m = stack.gradient, stack.state.get("momentum", stack.gradient)
    share = _slice_norms(g).div_(_slice_norms(m).mul_(LIVE_SHARE).add_(tiny(m.dtype)))
    clamp_(share, 1.0)
    speed = stack.state["speed"].real
    speed.copy_(torch.maximum(speed * COASTING - FRICTION, share))
    for axis, along in enumerate(speed.split_with_sizes(g.shape[1:], 1), 1):
        direction.mul_(along.view([n if i in (0, axis) else 1 for i, n in enumerate(g.shape)]))


def _slice_norms(x: Tensor) -> Tensor:
    """(B, n₁, …, n_k) → (B, n₁ + … + n_k). Unlike squares, absolute values neither overflow nor vanish."""
    size, axes = x.abs(), range(1, x.ndim)
    return size if x.ndim == 2 else torch.cat([size.sum([i for i in axes if i != axis]) for axis in axes], 1)


def total_norm(directions: Sequence[Tensor], trials: int) -> Tensor:
    """The norm of all the stacks together, (T,). Newton's classes clip that, in place of each tensor's RMS."""
    norms = [norm_(direction).to(directions[0].device).view(-1, trials) for direction in directions]
    return norms[0][0] if len(norms) == len(norms[0]) == 1 else p_norm(torch.cat(norms).T, 2)


def descend_(weights: Weights, update: Tensor, lr: Rate, options: Options) -> None:
    """p ← (1 − lr·weight_decay)·p − lr·d. This stage is never compiled."""
    if weights.is_embedding:
        lr = lr * options["embedding_lr_scale"]
    if is_on(options["weight_decay"]):
        weights.scale_(1 - lr * options["weight_decay"])
    weights.add_(update, -lr)


def dense_axes(shape: Sequence[int], options: Options, is_embedding: bool) -> list[bool]:
    """Which axes get a dense factor of Q. The others get a diagonal one, as do both of an embedding's."""
    largest = 0 if is_embedding else options["preconditioner_max_size"]
    return dense_modes(shape, largest, options["preconditioner_max_skew"])


def options_of(group: Options) -> Options:
    """A group's options as the stages read them, with the several ways to ask for clipping as two limits."""
    options = {**_ABSENT, **group}
    limit, pair = options["grad_clip_max_amp"], options.get("grad_clip_max_amps")
    max_rms, max_element = limit if isinstance(limit, tuple | list) else (limit, math.inf)
    if pair and isinstance(limit, tuple | list) and tuple(limit) == DEFAULT_CLIPPING:
        max_rms, max_element = pair
    elif pair:
        max_rms, max_element = at_most(max_rms, pair[0]), at_most(max_element, pair[1])
    options["max_rms"] = at_most(max_rms, 1.0) if options["normalize"] else max_rms
    options["max_element"] = at_most(max_element, options["grad_clip_max_element"])
    return options
