"""Layouts: how each structure divides a parameter group into units, and keeps their state.

State belongs to parameters, as lists "Q" and "L" in `optimizer.state`. Units only hold it in a form that
is fast to work on, and are rebuilt from it whenever it, or the set of parameters with gradients, changes.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from psgd._algorithm import STATE, dense_axes
from psgd._execution.blocks import Block, FlatBlock
from psgd._execution.saving import State
from psgd._execution.units import Unit
from psgd._linalg.numerics import at_least_single, cast, is_on, p_norm, spread
from psgd._preconditioners.dense import Dense
from psgd._preconditioners.geometry import find_geometry
from psgd._preconditioners.kron import Bank, Kronecker, initial_factors, long_mode
from psgd._preconditioners.lra import LowRank
from psgd._preconditioners.noise import Noise

# Entries of one trial in a block or a bank. On the CPU that is about what the cache holds. The limit
# ignores the number of trials, so a stacked trial has the layout, and draws the noise, of its solo run.
_CPU_ENTRIES = 2**18
_ACCELERATOR_ENTRIES = 2**24
# A unit's tensors may add up to this many full blocks. More would share more banks, but need larger temporaries.
_BLOCKS_IN_UNIT = 4
# P = QᴴQ is kept between fits if it has at most this many entries, or no more than the momentum. It is as large as Q,
# but is not in the state, so it is neither saved nor counted in a trial's `state_bytes`.
_FREELY_KEPT_ENTRIES = 2**26


@dataclass
class Members:
    """A parameter group as a layout sees it. Lists run over all the optimizer's parameters."""

    group: State
    indices: Sequence[int]
    params: list[Tensor]
    states: list[State]
    active: Sequence[bool]
    is_embedding: Sequence[bool]
    lead: tuple[int, ...]

    def block(self, kind: type[Block], indices: list[int]) -> Block:
        params, states = [self.params[i] for i in indices], [self.states[i] for i in indices]
        return kind(indices, params, states, self.lead, self.group, self.is_embedding[indices[0]])


class Layout(Protocol):
    def check(self, group: State, lead: tuple[int, ...]) -> None:
        """Raise ValueError for parameters that this structure can't take."""

    def mend(self, members: Members) -> None:
        """Drop the state that a change to other parameters has made useless."""

    def blocks(self, members: Members) -> list[Block]: ...

    def initial(self, block: Block, group: State, scale: Tensor, noise: Noise) -> list[Tensor]:
        """The factors, each (T, ...), of one owner's Q = scale·I."""

    def factor_shapes(self, block: Block, group: State) -> list[tuple[int, ...]]: ...

    def units(self, blocks: list[Block], group: State) -> list[Unit]: ...


def initialise(layout: Layout, block: Block, group: State, scale: Tensor, noise: Noise) -> None:
    """Give Q and L to the block's owners that have none."""
    if "dQ" in group and find_geometry(group["dQ"]).fits_p:
        scale = scale * scale
    wide = at_least_single(block.preconditioner_dtype).to_real()
    for state in block.owners:
        if "Q" not in state:
            factors = layout.initial(block, group, scale.to(block.device, wide), noise)
            state["Q"] = [q.view(*block.lead, *q.shape[1:]) for q in factors]
            state["L"] = [torch.zeros(block.lead, dtype=wide, device=block.device) for _ in factors]


def _stacked(block: Block, x: Tensor) -> Tensor:
    return (x if block.lead else x[None]).to(block.device)


def _entry_limit(device: torch.device) -> int:
    return _CPU_ENTRIES if device.type == "cpu" else _ACCELERATOR_ENTRIES


def _factor_order(block: Block) -> tuple[bool, int]:
    """Vectors first, and then by a size that is likely to have a dense factor: for a matrix, its shorter side."""
    sizes = sorted(block.shape)
    return len(sizes) > 1, sizes[len(sizes) // 2 - 1]


class KronLayout:
    def check(self, group: State, lead: tuple[int, ...]) -> None:
        pass

    def mend(self, members: Members) -> None:
        pass

    def factor_shapes(self, block: Block, group: State) -> list[tuple[int, ...]]:
        dense = dense_axes(block.shape, group, block.is_embedding)
        return [(n, n) if is_dense else (n,) for n, is_dense in zip(block.shape, dense)]

    def _factor_entries(self, block: Block, group: State) -> int:
        return sum(map(math.prod, self.factor_shapes(block, group)))

    def blocks(self, members: Members) -> list[Block]:
        alike = defaultdict(list)
        for i in members.indices:
            if members.active[i]:
                p = members.params[i]
                alike[p.device, p.dtype, p.shape, members.is_embedding[i]].append(i)
        blocks = []
        for indices in alike.values():
            one = members.block(Block, indices[:1])
            count = max(1, _entry_limit(one.device) // max(one.size, self._factor_entries(one, members.group)))
            blocks += [members.block(Block, indices[k : k + count]) for k in range(0, len(indices), count)]
        return blocks

    def initial(self, block: Block, group: State, scale: Tensor, noise: Noise) -> list[Tensor]:
        dense = dense_axes(block.shape, group, block.is_embedding)
        return initial_factors(block.shape, dense, scale, block.preconditioner_dtype)

    def _bundles(self, blocks: list[Block], group: State) -> Iterator[list[Block]]:
        bundle: list[Block] = []
        entries = factor_entries = 0
        # Sorting brings equal factors together, so that they share a bank.
        for block in sorted(blocks, key=_factor_order):
            own = len(block.owners) * block.size
            own_factors = len(block.owners) * self._factor_entries(block, group)
            limit = _entry_limit(block.device)
            if bundle and (entries + own > _BLOCKS_IN_UNIT * limit or factor_entries + own_factors > limit):
                yield bundle
                bundle, entries, factor_entries = [], 0, 0
            bundle.append(block)
            entries, factor_entries = entries + own, factor_entries + own_factors
        if bundle:
            yield bundle

    def units(self, blocks: list[Block], group: State) -> list[Unit]:
        factors = sum(len(block.owners) * self._factor_entries(block, group) for block in blocks)
        momentum = sum(len(block.owners) * block.size for block in blocks) if is_on(group["momentum"]) else 0
        keeps_p = factors <= max(momentum, _FREELY_KEPT_ENTRIES)
        return [Unit(group, bundle, _bank(bundle, group, keeps_p)) for bundle in self._bundles(blocks, group)]


def _bank(blocks: list[Block], group: State, keeps_p: bool) -> Kronecker:
    """Move the blocks' factors into banks, and leave views of those in the parameters' states."""
    alike: dict[tuple[object, int], list[tuple[int, int]]] = defaultdict(list)
    for b, block in enumerate(blocks):
        long = long_mode(block.shape, dense_axes(block.shape, group, block.is_embedding))
        for mode, q in enumerate(block.owners[0]["Q"]):
            short_side = min(block.shape) if mode == long else 0
            alike[(block.device, block.preconditioner_dtype, q.shape), short_side].append((b, mode))
    banks, pieces = [], []
    places = [[(0, 0)] * len(block.shape) for block in blocks]
    for number, ((_, short_side), slots) in enumerate(alike.items()):
        owned = [(blocks[b], state, mode) for b, mode in slots for state in blocks[b].owners]
        dtype = owned[0][0].preconditioner_dtype
        q = cast(torch.cat([_stacked(block, state["Q"][mode]) for block, state, mode in owned]), dtype)
        lipschitz = torch.cat([_stacked(block, state["L"][mode]) for block, state, mode in owned])
        samples = [block.size / block.shape[mode] for block, _, mode in owned for _ in range(block.trials)]
        banks.append(Bank(q, cast(lipschitz, at_least_single(dtype).to_real()), samples, keeps_p, short_side > 0))
        pieces.append([len(blocks[b].owners) * blocks[b].trials for b, _ in slots])
        for piece, (b, mode) in enumerate(slots):
            places[b][mode] = (number, piece)
    kron = Kronecker(find_geometry(group["dQ"]), banks, pieces, places)
    for key, stacks in (("Q", kron.factors), ("L", kron.by_stack([bank.lipschitz for bank in banks]))):
        for block, modes in zip(blocks, stacks):
            for state, views in zip(block.owners, zip(*map(block.share, modes))):
                state[key] = list(views)
    return kron


class _FlatLayout:
    """One preconditioner for a group's trainable parameters on a device.

    They form a cohort, which keeps its size if some are frozen later. Parameters that become trainable
    later form a new one.
    """

    def check(self, group: State, lead: tuple[int, ...]) -> None:
        if any(p.is_complex() for p in group["params"]):
            raise ValueError("complex parameters need KronWhiten or KronNewton; LRA and dense PSGD are real")

    def mend(self, members: Members) -> None:
        """A cohort that has lost, gained or resized a parameter starts again."""
        cohorts = defaultdict(list)
        for i in members.indices:
            if "cohort" in members.states[i]:
                cohorts[members.states[i]["cohort"]].append(i)
        for cohort in cohorts.values():
            factors = members.states[cohort[0]].get("Q")
            size = sum(members.params[i].numel() for i in cohort) // math.prod(members.lead)
            if not factors or factors[-1].shape[-1] != size:
                for i, key in itertools.product(cohort, ("cohort", "Q", "L", *STATE, "geometry")):
                    members.states[i].pop(key, None)

    def blocks(self, members: Members) -> list[Block]:
        cohorts: dict[object, list[int]] = defaultdict(list)
        for i in members.indices:
            p, state = members.params[i], members.states[i]
            if "cohort" in state or members.active[i] or (p.requires_grad and p.numel()):
                cohorts[state.get("cohort", p.device)].append(i)
        blocks = [members.block(FlatBlock, c) for c in cohorts.values() if any(members.active[i] for i in c)]
        for block in blocks:
            for state in block.states:
                state["cohort"] = block.indices[0]
        return blocks

    def _state(self, block: Block) -> tuple[list[Tensor], list[Tensor]]:
        state, dtype = block.owners[0], block.preconditioner_dtype
        state["Q"] = [q.to(block.device, dtype, copy=True) for q in state["Q"]]
        state["L"] = [x.to(block.device, at_least_single(dtype), copy=True) for x in state["L"]]
        return [_stacked(block, q) for q in state["Q"]], [_stacked(block, x) for x in state["L"]]


class DenseLayout(_FlatLayout):
    def check(self, group: State, lead: tuple[int, ...]) -> None:
        super().check(group, lead)
        trainable = [p for p in group["params"] if p.requires_grad]
        self._check_size(sum(p.numel() for p in trainable) // math.prod(lead), group)

    def _check_size(self, size: int, group: State) -> None:
        if size > group["max_parameters"]:
            raise ValueError(
                f"a dense preconditioner for {size:,} parameters takes {size * size * 4 / 1e9:.2g} GB in float32, "
                f"and the limit is {group['max_parameters']:,.0f}; use a Kron or LRA one, or raise max_parameters"
            )

    def factor_shapes(self, block: Block, group: State) -> list[tuple[int, ...]]:
        return [block.shape * 2]

    def initial(self, block: Block, group: State, scale: Tensor, noise: Noise) -> list[Tensor]:
        self._check_size(block.size, group)
        return initial_factors(block.shape, [True], scale, block.preconditioner_dtype)

    def units(self, blocks: list[Block], group: State) -> list[Unit]:
        geometry = find_geometry(group["dQ"])
        states = map(self._state, blocks)
        return [Unit(group, [block], Dense(geometry, q[0], bounds[0])) for block, (q, bounds) in zip(blocks, states)]


class LowRankLayout(_FlatLayout):
    def factor_shapes(self, block: Block, group: State) -> list[tuple[int, ...]]:
        size = block.size
        rank = min(group["rank_of_approximation"], size - 1)
        return [(rank, size), (rank, size), (1, size)]

    def initial(self, block: Block, group: State, scale: Tensor, noise: Noise) -> list[Tensor]:
        """Uᵀ and Vᵀ, random with ‖·‖²_F = 0.1, and d."""
        like = scale.new_empty(block.trials, *self.factor_shapes(block, group)[0])
        factors = [noise.normal(like), noise.normal(like)]
        if like.numel():
            factors = [x * spread(math.sqrt(0.1) / p_norm(x, 2), x) for x in factors]
        factors.append(scale.view(-1, 1, 1).repeat(1, 1, block.size))
        return [cast(x, block.preconditioner_dtype) for x in factors]

    def units(self, blocks: list[Block], group: State) -> list[Unit]:
        states = map(self._state, blocks)
        return [Unit(group, [b], LowRank(q[0], q[1], q[2], bounds)) for b, (q, bounds) in zip(blocks, states)]
