"""The fast form of an optimizer's groups and state. Those stay the truth: this is dropped as soon as they change."""

import zlib
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from psgd._algorithm import STATE, STRUCTURE, options_of
from psgd._derivatives import Derivatives
from psgd._execution.blocks import Block
from psgd._execution.layout import Layout, Members, initialise
from psgd._execution.saving import PROGRESS, State
from psgd._execution.tiles import Tiling, misfit
from psgd._execution.units import Unit
from psgd._preconditioners.geometry import find_geometry
from psgd._preconditioners.noise import Noise

_KIND = attrgetter("shape", "dtype", "device")
# For each parameter, whether it is stepped.
Activity = tuple[bool, ...]


def _outline(groups: list[State], params: list[Tensor], states: dict[Tensor, State]) -> list[Any]:
    """All that an arrangement rests on. It keeps those dicts and tensors alive, so no other has their address.

    Every step makes one, so it is a flat list that is made in one pass.
    """
    outline: list[Any] = [*map(id, params), *map(_KIND, params), *map(id, states)]
    for group in groups:
        options = options_of(group)
        outline += (id(group), len(group["params"]), *map(group.get, STRUCTURE))
        outline += [entry.is_kept(options) for entry in STATE.values()]
    tensors: list[Tensor] = []
    for state in states.values():
        if not isinstance(state, dict):
            continue
        outline += (id(state), id(state.get(PROGRESS)), state.get("cohort"))
        for tile in state.get("blocks") or (state,):
            if tile.get("Q"):
                tensors += tile["Q"]
                tensors += tile["L"]
            for name in STATE:
                if (kept := tile.get(name)) is not None:
                    tensors.append(kept)
            if tile is not state or "master" in tile:
                outline += (id(tile), None if tile.get("master") is None else _KIND(tile["master"]))
    outline += map(Tensor.data_ptr, tensors)
    return outline


class Arrangement:
    """The active parameters' tiles in blocks, and once started, the blocks in units."""

    def __init__(
        self,
        layout: Layout,
        groups: list[State],
        params: list[Tensor],
        states: list[State],
        active: Activity,
        lead: tuple[int, ...],
        mends: bool = True,
    ) -> None:
        """Raises ValueError for state that doesn't fit."""
        self._layout, self._states, self._active = layout, states, active
        self.tiling = tiling = Tiling(groups, params, lead)
        tiles = tiling.cut([p if is_active or not tiling.cuts else None for p, is_active in zip(params, active)])
        self._tiles = tiles
        tile_states, is_active = tiling.states(states, active), [active[index] for index in tiling.sources]
        self._grouped: list[tuple[State, list[Block]]] = []
        for group, indices in zip(groups, tiling.ranges):
            members = Members(group, indices, tiles, tile_states, is_active, tiling.is_embedding, lead)
            if mends:
                layout.mend(members)
            self._grouped.append((group, layout.blocks(members)))
        for group, block in self._blocks():
            self._check(group, block)
        self.units: list[Unit] = []
        # Whether it is one unit of whole parameters, with several to a block.
        self.is_one_small_unit = False
        self._outline: list[Any] = []
        # Which parameters this rank steps, and which any rank does.
        self.activity: tuple[Activity, Activity] = (active, ())

    def _blocks(self) -> list[tuple[State, Block]]:
        return [(group, block) for group, blocks in self._grouped for block in blocks]

    def _check(self, group: State, block: Block) -> None:
        factors = [(*block.lead, *shape) for shape in self._layout.factor_shapes(block, group)]
        shapes = {name: (*block.lead, *entry.shape(block.shape)) for name, entry in STATE.items()}
        for index, state in zip(block.indices, block.owners):
            fits = all(state[name].shape == shape for name, shape in shapes.items() if name in state)
            if not fits or ("Q" in state and [q.shape for q in state["Q"]] != factors):
                raise misfit(self.tiling.sources[index])
            if "Q" in state and "geometry" in state and state["geometry"] != _geometry_number(group):
                raise ValueError(
                    f"the state of parameter {self.tiling.sources[index]} was fitted with another dQ than "
                    f"{group['dQ']}; undo the change, or start afresh with `optimizer.state.clear()`"
                )

    def in_tiles(self, derivatives: Derivatives) -> Derivatives:
        if not self.tiling.cuts:
            return derivatives
        cut, v, h = self.tiling.cut, derivatives.v, derivatives.h
        return replace(derivatives, g=cut(derivatives.g), v=v and cut(v), h=h and cut(h))

    def unscaled(self) -> list[tuple[State, Block]]:
        """The blocks with a new owner whose scale is to come from the derivatives."""
        return [
            (group, block)
            for group, block in self._blocks()
            if group["preconditioner_init_scale"] is None and any("Q" not in state for state in block.owners)
        ]

    def start(self, scale: Tensor | float, noise: Noise) -> None:
        """Give state to those that have none, and stack all of it. `scale` is for groups that set none."""
        for group, block in self._blocks():
            chosen = scale if group["preconditioner_init_scale"] is None else group["preconditioner_init_scale"]
            by_trial = torch.as_tensor(chosen, dtype=torch.float64).expand(block.trials)
            initialise(self._layout, block, group, by_trial, noise)
            block.stack_state(options_of(group))
            for state in block.owners if "dQ" in group else ():
                state["geometry"] = _geometry_number(group)
            block.start_masters(self._tiles)
        self._tiles = []  # Those of a sharded optimizer last for one step.
        self.units = [unit for group, blocks in self._grouped for unit in self._layout.units(blocks, group)]
        if len(self.units) == 1 and not self.tiling.cuts:
            self.is_one_small_unit = sum(self._active) > 2 * len(self.units[0].blocks)

    def settle(self, groups: list[State], params: list[Tensor], states: dict[Tensor, State], moving: Activity) -> None:
        self._outline, self.activity = _outline(groups, params, states), (self._active, moving)

    def holds_for(self, groups: list[State], params: list[Tensor], states: dict[Tensor, State]) -> bool:
        try:
            return _outline(groups, params, states) == self._outline
        except (AttributeError, KeyError, TypeError):  # Some state is in its saved form.
            return False


def _geometry_number(group: State) -> int:
    """Saved state can't hold text."""
    return zlib.crc32(find_geometry(group["dQ"]).name.lower().encode())
