"""An optimizer whose state is stacked, and perhaps shared out. Both follow the groups and the state as they change."""

import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor

from psgd._algorithm import STRUCTURE
from psgd._derivatives import Derivatives
from psgd._execution.arrangement import Activity, Arrangement
from psgd._execution.dtensors import is_dtensor, split_axes, whole_tensor
from psgd._execution.layout import Layout
from psgd._execution.saving import OWNER, PROGRESS, State, copied, mapped, sharing_tensors, tile_states
from psgd._execution.scale import amplitude, automatic_scale
from psgd._execution.sharding import Sharding
from psgd._linalg.numerics import needs_master
from psgd._preconditioners.geometry import find_geometry
from psgd._preconditioners.noise import PrivateNoise
from psgd._step.base import BaseOptimizer, Params
from psgd._step.options import PSGD_RULES, check_options
from psgd._torch_private import is_flattened


class ArrangedOptimizer(BaseOptimizer):
    _layout: ClassVar[Layout]
    _rules = PSGD_RULES
    # Whether it can be sharded, and whether it was asked to share out replicated parameters.
    _can_shard: ClassVar[bool] = False
    _shard = False

    def __init__(self, params: Params, options: dict[str, Any]) -> None:
        self._shard = options.pop("shard", False)
        check_options({"shard": self._shard}, self._rules)
        super().__init__(params, options)
        Sharding.of(self.param_groups, self._shard)  # It may make a process group, for which every rank must be here.

    def _check_group(self, group: State) -> None:
        super()._check_group(group)
        self._check_structure(group)
        self._layout.check(group, self._lead)
        dtypes = {group["preconditioner_dtype"] or p.dtype for p in group["params"]}
        if "dQ" in group and find_geometry(group["dQ"]).fits_p and torch.bfloat16 in dtypes:
            message = f"{group['dQ']} fits P directly, which is risky in bfloat16; consider preconditioner_dtype"
            warnings.warn(message, stacklevel=2)

    def _check_structure(self, group: State) -> None:
        """The checks that are made again after a change from outside."""
        check_options({key: group[key] for key in STRUCTURE if key in group}, self._rules)
        if len(group.get("is_embedding") or group["params"]) != len(group["params"]):
            raise ValueError("a group's is_embedding must be empty, or have one flag for each of its parameters")
        for name in ("shard", "compile", "capturable", "parameter_roles"):
            if group.get(name):  # Some frameworks write `capturable=False` into every group.
                raise ValueError(f"{name} is an argument of the optimizer, and can't be set in a group")
        if any(map(is_flattened, group["params"])):
            raise ValueError("psgd can't handle the flat parameters of FullyShardedDataParallel: use fully_shard")
        for param in filter(is_dtensor, group["params"]):
            if not self._can_shard:
                raise ValueError(f"{self._kind()} can't handle sharded parameters (DTensors): use Kron or KronWhiten")
            split_axes(param)

    def _invalidate(self) -> None:
        self._arrangement: Arrangement | None = None
        self._sharding: Sharding | None = None

    def _follow(self, params: list[Tensor]) -> None:
        """Drop what was derived from groups, parameters or state that have changed since."""
        arrangement = None if self._progress["is_blank"] else self._arrangement
        if arrangement and arrangement.holds_for(self.param_groups, params, self.state):
            return
        self._follow_state()
        self._drop_blank_state()
        self._invalidate()
        for group in self.param_groups:
            self._check_structure(group)
        self._sharding = Sharding.of(self.param_groups, self._shard)
        if not self._sharding and any(OWNER in state for state in self._states()):
            raise RuntimeError("this optimizer holds one rank's part of the state: move it by state_dict() instead")

    def _arrange(
        self, params: list[Tensor], active: Activity, moving: Activity, derivatives: Derivatives | None
    ) -> Arrangement:
        """Lay out the active parameters, and start the state of those that have none."""
        # The old one goes first, which frees its memory, and leaves no half-made one if an error follows.
        self._arrangement = None
        groups, keys = self.param_groups, self._parameters()
        states = [self.state[p] for p in keys]
        for state in (state for state, is_active in zip(states, active) if not is_active):
            state.update(mapped(_unstacked, {key: x for key, x in state.items() if key != PROGRESS}))
        params = [key if p is None else p for p, key in zip(params, keys)]
        arrangement = Arrangement(self._layout, groups, params, states, active, self._lead)
        newcomers = [state for state, moves in zip(states, moving) if moves and "first_step" not in state]
        noise = PrivateNoise(self._progress["seeds"])
        noise.restart(-1 - self._progress["steps"])  # Negative, so that it is no step's own stream.
        arrangement.start(self._scale(arrangement, derivatives, newcomers), noise)
        for state in newcomers:
            state["first_step"] = self._progress["steps"]
        for state in filter(None, states):
            state[PROGRESS] = self._progress
        arrangement.settle(groups, keys, self.state, moving)
        self._arrangement = arrangement
        return arrangement

    def _scale(self, arrangement: Arrangement, derivatives: Derivatives | None, newcomers: list[State]) -> Any:
        """The scale of Q for new parameters whose group sets none."""
        unscaled = arrangement.unscaled()
        blocks, groups = [block for _, block in unscaled], [group for group, _ in unscaled]
        if self._sharding and newcomers:  # Every rank comes here, whether or not it owns one of them.
            new = set(map(id, newcomers))
            groups = [group for group in self.param_groups if any(id(self.state[p]) in new for p in group["params"])]
        if not groups:
            return 1.0
        if derivatives is None:
            raise RuntimeError("the preconditioner gets its scale at the first step; or set preconditioner_init_scale")
        derivatives = arrangement.in_tiles(derivatives)
        largest = amplitude(blocks, derivatives)
        if self._sharding and newcomers:
            largest = largest.new_tensor(self._sharding.ranks.largest(float(largest)))
        return automatic_scale(largest, groups[0]["damping"], blocks, derivatives)

    def _whole_states(self, states: list[State]) -> list[State]:
        sharding = Sharding.of(self.param_groups, self._shard)
        return sharding.whole_states(states) if sharding else copied(states)

    def _own_states(self, states: list[State], groups: list[State]) -> list[State]:
        params = self._parameters()
        states = [{key: x for key, x in state.items() if key != OWNER} for state in states]
        outlines = [torch.empty(p.shape, dtype=p.dtype, device="meta") for p in params]
        has_state = tuple(map(bool, states))
        Arrangement(self._layout, groups, outlines, sharing_tensors(states), has_state, self._lead, mends=False)
        self._warn_of_lost_precision(states, groups)
        groups = [group | {"params": own["params"]} for group, own in zip(groups, self.param_groups)]
        if sharding := Sharding.of(groups, self._shard):
            return sharding.own_states(states)
        return [copied(mapped(whole_tensor, state), p.device) for p, state in zip(params, states)]

    def _warn_of_lost_precision(self, states: list[State], groups: list[State]) -> None:
        """A distributed checkpoint fills in the loading optimizer's state, and drops what that has no room for."""
        each = [(p, saved, own) for saved, own in zip(groups, self.param_groups) for p in own["params"]]
        lost = set()
        for (param, saved, own), state in zip(each, states):
            tile, dtype = tile_states(state)[0], saved["preconditioner_dtype"]
            if tile and needs_master(saved, param) and not own["master_weights"] and tile.get("master") is None:
                lost.add("master_weights=True")
            if (
                dtype
                and dtype != own["preconditioner_dtype"]
                and any(q.itemsize < dtype.itemsize for q in tile.get("Q") or ())
            ):
                lost.add(f"preconditioner_dtype={dtype}")
        if lost:
            message = f"the state was saved with {' and '.join(sorted(lost))}, but has lost that precision"
            warnings.warn(f"{message}. To resume exactly, make the optimizer with the same options", stacklevel=2)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_shard": self._shard}


def _unstacked(x: Tensor) -> Tensor:
    """A view would keep its whole stack alive."""
    return x if x.untyped_storage().nbytes() == x.nbytes else x.clone()
