"""The two criteria: what P is fitted to, and how the step is clipped."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from psgd._linalg.numerics import Rate, clipping_gain, is_on, norm_, p_norm, spread
from psgd._step.blocks import Block
from psgd._step.derivatives import Closure, Derivatives, difference_products, exact_products, gradients
from psgd._step.driver import PSGD, Feeder
from psgd._step.options import GroupOption
from psgd._step.saving import State
from psgd._step.tiles import Tiling
from psgd._step.units import Unit


class Whitening(PSGD):
    """Fits P = E[ggᴴ]^(−½), and clips the RMS of each tensor's update."""

    _criterion = "whitening"
    _scheduled = (*PSGD._scheduled, "grad_clip_max_amp", "grad_clip_max_amps")
    grad_clip_max_amp = GroupOption("grad_clip_max_amp")
    grad_clip_max_amps = GroupOption("grad_clip_max_amps")

    def _check_group(self, group: State) -> None:
        super()._check_group(group)
        choice, beta = group["whiten_grad"], group["momentum"]
        if not torch.as_tensor((choice != 0) | (beta != 0)).all():
            raise ValueError("whiten_grad=False whitens the momentum, so momentum must be above 0")

    def _derivatives(self, closure: Closure | None, params: list[Tensor], fitting: bool) -> Derivatives:
        return gradients(closure, params)

    def _lr(self, group: State) -> Rate:
        return group["lr"]

    def _descend(self, units: list[Unit], feed: Feeder, params: list[Tensor | None]) -> list[Tensor]:
        return [gain for unit in units for gain in self._descend_unit(unit, feed, params)]

    def _descend_unit(self, unit: Unit, feed: Feeder, params: list[Tensor | None]) -> list[Tensor]:
        group = unit.group
        max_rms, max_element = group["grad_clip_max_amps"] or (math.inf, math.inf)
        limit = group["grad_clip_max_amp"]
        if isinstance(limit, tuple | list):  # As in Xi-Lin Li's later scripts.
            limit, max_element = limit[0], min(limit[1], max_element)
        limit = limit.clamp_max(max_rms) if isinstance(limit, Tensor) else min(limit, max_rms)
        directions, gains = unit.clipped_directions(feed(unit), limit, max_element)
        lr = self._lr(group)
        for block, direction in zip(unit.blocks, directions):
            block.descend_(params, direction, lr, group["weight_decay"])
        return gains


class Newton(PSGD):
    """Fits P = |H|⁻¹ to Hessian-vector products, and clips the norm of the whole update."""

    _criterion = "newton"
    _scheduled = (*PSGD._scheduled, "grad_clip_max_norm")
    grad_clip_max_norm = GroupOption("grad_clip_max_norm")

    def _check_structure(self, group: State) -> None:
        super()._check_structure(group)
        if group["exact_hessian_vector_product"] != self.param_groups[0]["exact_hessian_vector_product"]:
            raise ValueError("exact_hessian_vector_product must be the same in all parameter groups")

    def _awaits_scale(self) -> bool:
        return any(
            group["preconditioner_init_scale"] is None and not any(map(self.state.get, group["params"]))
            for group in self.param_groups
            if any(p.requires_grad for p in group["params"])
        )

    def _draw(self, likes: list[Tensor | None]) -> list[Tensor | None]:
        """Tile by tile, as if each were a parameter."""
        noise, arrangement = self._stream(), self._arrangement
        tiling = arrangement.tiling if arrangement else Tiling(self.param_groups, self._parameters(), self._lead)
        if not tiling.cuts:
            return [None if x is None else noise.normal(x) for x in likes]
        drawn = [None if x is None else x.new_empty(x.shape) for x in likes]
        for tile in tiling.cut(drawn):
            if tile is not None:
                tile.copy_(noise.normal(tile))
        return drawn

    def _derivatives(self, closure: Closure | None, params: list[Tensor], fitting: bool) -> Derivatives:
        if not fitting and not self._awaits_scale():
            return gradients(closure, params)
        if not self.param_groups[0]["exact_hessian_vector_product"]:
            return difference_products(closure, params, self._draw, math.prod(self._lead))
        result = exact_products(closure, params, self._draw)
        self._progress["hvps"] += 1
        return result

    def _descend(self, units: list[Unit], feed: Feeder, params: list[Tensor | None]) -> list[Tensor]:
        gains = {}
        directions: Iterable[tuple[Block, State, Tensor]] = (
            (block, unit.group, x) for unit in units for block, x in zip(unit.blocks, unit.directions(feed(unit)))
        )
        limits = {id(group): group["grad_clip_max_norm"] for group in self.param_groups}
        if any(is_on(limit, off=math.inf) for limit in limits.values()):
            directions = list(directions)
            device = directions[0][0].device
            norms = [norm_(direction).to(device).view(-1, block.trials) for block, _, direction in directions]
            is_one_tensor = len(norms) == len(norms[0]) == 1
            total = norms[0][0] if is_one_tensor else p_norm(torch.cat(norms).T, 2)
            gains = {key: clipping_gain(total.clone(), limit) for key, limit in limits.items()}
        for block, group, direction in directions:
            if gains:
                direction.mul_(spread(gains[id(group)], direction))
            block.descend_(params, direction, group["lr"], group["weight_decay"])
        return list(gains.values())
