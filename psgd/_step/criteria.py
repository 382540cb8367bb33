"""The two criteria: which derivatives P is fitted to, and whether the step is clipped by tensor or as a whole."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from psgd._algorithm import DEFAULT_CLIPPING, Options, descend_, total_norm
from psgd._derivatives import Closure, Derivatives, difference_products, exact_products, gradients
from psgd._execution.blocks import Block, BlockWeights
from psgd._execution.saving import State
from psgd._execution.tiles import Tiling
from psgd._execution.units import Inputs, Unit
from psgd._linalg.numerics import Rate, clipping_gain, is_on, spread
from psgd._step.driver import PSGD, InputsOf
from psgd._step.options import GroupOption


def _move(block: Block, params: list[Tensor | None], update: Tensor, lr: Rate, options: Options) -> None:
    weights = BlockWeights(block, params)
    descend_(weights, update, lr, options)
    weights.write_back()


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
            raise ValueError("whiten_grad=False whitens the momentum, so momentum must be above 0, or whiten_grad=True")

    def _derivatives(self, closure: Closure | None, params: list[Tensor], fitting: bool) -> Derivatives:
        return gradients(closure, params)

    def _lr(self, group: State) -> Rate:
        return group["lr"]

    def _descend(self, units: list[Unit], inputs_of: InputsOf, params: list[Tensor | None]) -> list[Tensor]:
        return [gain for unit in units for gain in self._descend_unit(unit, inputs_of(unit), params)]

    def _descend_unit(self, unit: Unit, inputs: Inputs, params: list[Tensor | None]) -> list[Tensor]:
        (updates, gains), lr = unit.updates(inputs), self._lr(unit.group)
        for block, update in zip(unit.blocks, updates):
            _move(block, params, update, lr, inputs.options)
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

    def _descend(self, units: list[Unit], inputs_of: InputsOf, params: list[Tensor | None]) -> list[Tensor]:
        def each_update() -> Iterator[tuple[Block, Unit, Options, Tensor]]:
            for unit in units:
                inputs = inputs_of(unit)
                yield from ((b, unit, inputs.options, x) for b, x in zip(unit.blocks, unit.updates(inputs)[0]))

        gains = {}
        found: Iterable[tuple[Block, Unit, Options, Tensor]] = each_update()
        limits = {id(group): group["grad_clip_max_norm"] for group in self.param_groups}
        if any(is_on(limit, off=math.inf) for limit in limits.values()):
            found = list(found)
            total = total_norm([update for *_, update in found], math.prod(self._lead))
            entries = sum(len(block.owners) * block.size for block, *_ in found)
            default = DEFAULT_CLIPPING[0] * math.sqrt(entries)
            gains = {key: clipping_gain(total.clone(), default if x is None else x) for key, x in limits.items()}
        for block, unit, options, update in found:
            if gains:
                update.mul_(spread(gains[id(unit.group)], update))
            _move(block, params, update, options["lr"], options)
        return list(gains.values())
