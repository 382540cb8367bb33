"""Units: blocks that are preconditioned together. Their maths sees nothing of the optimizer but a `Feed`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from psgd._linalg.numerics import Rate, as_tensor, cast, clamp_, clipping_gain, is_on, norm_, spread
from psgd._preconditioners.kron import Kronecker
from psgd._preconditioners.moves import Fit
from psgd._step.blocks import Block
from psgd._step.saving import State


class Preconditioner(Protocol):
    def apply(self, xs: Sequence[Tensor]) -> list[Tensor]: ...

    def fit(self, vs: Sequence[Tensor] | None, hs: Sequence[Tensor], fit: Fit) -> None: ...


@dataclass
class Feed:
    """What one step gives a unit.

    Attributes:
        gradients: a stack for each block.
        weights: for each block, the gradient's weight in the momentum.
        fit: None if the preconditioner stays as it is.
        pairs: the stacks of v and of h, for Newton.
        gates: for a `GatedUnit`, whether the step is taken, and whether it fits.
    """

    gradients: list[Tensor]
    weights: list[Rate]
    fit: Fit | None
    pairs: tuple[list[Tensor], list[Tensor]] | None = None
    gates: Sequence[Tensor] = ()


@dataclass
class Unit:
    """Units run one after another, which bounds temporaries."""

    group: State
    blocks: list[Block]
    preconditioner: Preconditioner

    def _for_preconditioner(self, stacks: list[Tensor]) -> list[Tensor]:
        return [cast(x, block.preconditioner_dtype) for block, x in zip(self.blocks, stacks)]

    def _whitened(self, gradients: list[Tensor], momenta: list[Tensor]) -> list[Tensor]:
        choice = self.group["whiten_grad"]
        if not isinstance(choice, Tensor):
            return self._for_preconditioner(gradients) if choice else momenta
        pairs = zip(self._for_preconditioner(gradients), momenta)
        return [torch.where(as_tensor(choice, g) > 0, g, m) for g, m in pairs]  # Each trial of a stack has its own.

    def _fit(self, feed: Feed, fit: Fit, momenta: list[Tensor]) -> None:
        if feed.pairs:
            vs, hs = map(self._for_preconditioner, feed.pairs)
            self.preconditioner.fit(vs, hs, fit)
        else:
            self.preconditioner.fit(None, self._whitened(feed.gradients, momenta), fit)

    def directions(self, feed: Feed) -> list[Tensor]:
        """Update the momenta and P, and return P times each momentum."""
        momenta = [
            cast(block.average(gradient, weight), block.preconditioner_dtype)
            for block, gradient, weight in zip(self.blocks, feed.gradients, feed.weights)
        ]
        fits_first = self.group["update_preconditioner_first"]
        result = [] if fits_first else self.preconditioner.apply(momenta)
        if feed.fit:
            self._fit(feed, feed.fit, momenta)
        if fits_first:
            result = self.preconditioner.apply(momenta)
        return [cast(x, block.dtype) for block, x in zip(self.blocks, result)]

    def clipped_directions(self, feed: Feed, max_rms: Rate, max_element: Rate) -> tuple[list[Tensor], list[Tensor]]:
        """`directions`, with each tensor's RMS and then its entries clipped, and the gains of the former."""
        directions, gains = self.directions(feed), []
        for block, direction in zip(self.blocks, directions):
            if is_on(max_rms, off=math.inf):
                gains.append(clipping_gain(norm_(direction), max_rms * math.sqrt(block.size)))
                direction.mul_(spread(gains[-1], direction))
            if is_on(max_element, off=math.inf):
                _clip_entries_(direction, max_element)
        return directions, gains


class GatedUnit(Unit):
    """It always does the work of a step and a fit, and keeps the results only where the feed's gates are open."""

    def _fit(self, feed: Feed, fit: Fit, momenta: list[Tensor]) -> None:
        assert isinstance(self.preconditioner, Kronecker)
        state = [x for bank in self.preconditioner.banks for x in (bank.q, bank.lipschitz)]
        before = [x.clone() for x in state]
        super()._fit(feed, fit, momenta)
        for x, old in zip(state, before):
            torch.where(feed.gates[1], x, old, out=x)

    def directions(self, feed: Feed) -> list[Tensor]:
        feed.gradients = [gradient.nan_to_num(0, 0, 0) for gradient in feed.gradients]
        is_skipped = ~feed.gates[0]
        return [x.masked_fill_(is_skipped, 0) for x in super().directions(feed)]


def _clip_entries_(x: Tensor, limit: Rate) -> None:
    if x.is_complex():
        x.mul_(clipping_gain(x.abs(), limit))
    else:
        clamp_(x, spread(limit, x))
