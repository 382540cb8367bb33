"""What surrounds the algorithm in a PSGD step: taking derivatives, skipping, batching and counting."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from psgd._algorithm import Stack, options_of
from psgd._derivatives import Closure, Derivatives, stored_gradients
from psgd._execution.arrangement import Activity
from psgd._execution.blocks import Block
from psgd._execution.saving import State, tile_states
from psgd._execution.sharding import Sharding
from psgd._execution.units import Inputs, Unit
from psgd._linalg.numerics import Rate, all_finite, all_zero, cast, keep_heap_warm
from psgd._preconditioners.noise import PrivateNoise, default_seed, toss
from psgd._step.arranged import ArrangedOptimizer
from psgd._step.base import Params
from psgd._step.options import PSGD_RULES, GroupOption, check_options

InputsOf = Callable[[Unit], Inputs]


@dataclass(frozen=True)
class Diagnostics:
    """What a PSGD optimizer has done so far.

    Attributes:
        steps: steps taken.
        skipped_steps: steps skipped for a gradient that was not finite.
        fits: steps that updated the preconditioner.
        hvps: exact Hessian-vector products. A finite difference is a second gradient instead.
        clipping_rate: the share of updates that were scaled down: of tensors for whitening, of steps for Newton.
        L: for each parameter, the Lipschitz estimate of each factor. LRA and dense keep theirs at the first.
            In a sharded optimizer, it is empty for the parameters that other ranks step.
    """

    steps: int
    skipped_steps: int
    fits: int
    hvps: int
    clipping_rate: float
    L: list[list[float]]


class PSGD(ArrangedOptimizer):
    """The base of the PSGD classes. They supply a criterion, by subclassing, and a `_layout`."""

    _noise_kind: ClassVar[type[PrivateNoise]] = PrivateNoise
    _per_trial = frozenset(
        {"lr", "lr_preconditioner", "betaL", "damping", "momentum", "weight_decay", "preconditioner_init_scale"}
        | {"grad_clip_max_amp", "grad_clip_max_norm", "whiten_grad", "seed"}
        | {"grad_clip_max_element", "embedding_lr_scale"}
    )
    _scheduled: ClassVar[tuple[str, ...]] = (
        "momentum",
        "lr_preconditioner",
        "betaL",
        "damping",
        "preconditioner_update_probability",
    )

    lr_params = GroupOption("lr", in_proportion=True)
    lr_preconditioner = GroupOption("lr_preconditioner")
    betaL = GroupOption("betaL")
    damping = GroupOption("damping")
    momentum = GroupOption("momentum")
    preconditioner_update_probability = GroupOption("preconditioner_update_probability")

    def __init__(self, arguments: dict[str, Any], default_lr: float) -> None:
        """`arguments` is the `locals()` of a subclass's constructor, which may use the original's names."""
        options = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
        params: Params = options.pop("params" if "params" in options else "params_with_grad")
        seed, lr_params = options.pop("seed"), options.pop("lr_params", default_lr)
        if options["lr"] is None:
            options["lr"] = lr_params
        elif lr_params != default_lr and lr_params != options["lr"]:
            raise ValueError("lr and lr_params are the same setting; give one")
        super().__init__(params, options)
        keep_heap_warm()
        seeds = default_seed() if seed is None else seed
        seeds = [int(s) for s in seeds] if isinstance(seeds, list) else [int(seeds)] * math.prod(self._lead)
        self._progress.update(seeds=seeds, fits=0, hvps=0, clipped=0.0)

    def _derivatives(self, closure: Closure | None, params: list[Tensor], fitting: bool) -> Derivatives:
        raise NotImplementedError

    def _descend(self, units: list[Unit], inputs_of: InputsOf, params: list[Tensor | None]) -> list[Tensor]:
        """Move the parameters that are not None. Returns the gains of clipping: below 1 where it took effect."""
        raise NotImplementedError

    @property
    def _params_with_grad(self) -> list[Tensor]:
        """Xi-Lin Li's scripts read this. It is the only private attribute of his classes that ours offer."""
        return [p for p in self._parameters() if p.requires_grad]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. It may have its own value of any option but `seed`, `shard`, `compile`, `capturable`,
        `parameter_roles` and `exact_hessian_vector_product`.

        To change an option in a run, set it in `param_groups`. Assigning an attribute such as `momentum` changes every
        group, and `lr_params` keeps the ratios of their rates. Between steps you may also replace, move or cast
        parameters and their state. A parameter whose state is deleted starts afresh, and in LRA and dense so does the
        preconditioner that it shared.
        """
        if isinstance(param_group, dict) and "lr_params" in param_group:
            param_group["lr"] = param_group.pop("lr_params")
        super().add_param_group(param_group)

    def _invalidate(self) -> None:
        super()._invalidate()
        self._noise: PrivateNoise | None = None

    def _stream(self) -> PrivateNoise:
        if self._noise is None:
            self._noise = self._noise_kind(self._progress["seeds"])
        return self._noise

    def _fits_now(self, group: State) -> bool:
        return self._fits_at(group, self._progress["steps"])

    def _fits_at(self, group: State, step: Any) -> Any:
        """Whether the step with that number fits the group's preconditioners. For a tensor, it may be a tensor."""
        probability = group["preconditioner_update_probability"]
        if callable(probability):
            probability = probability(step)
            check_options({"preconditioner_update_probability": probability}, PSGD_RULES)
        return (not isinstance(probability, Tensor) and probability >= 1) or toss(step, 0) < probability

    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return what the closure returned.

        The closure returns the loss, or a tuple that starts with it, and may call `backward()` itself.
        Without a closure, the gradients are read from the parameters. Sparse ones are made dense.

        If the closure doesn't call `backward()`, the step takes the gradient of its loss and ignores `p.grad`. If it
        does, accumulated gradients count too, but a finite difference gives the Hessian of the closure's loss alone.

        In a distributed job the default seed is 0, so that replicas take the same steps. As GPUs may round apart,
        replicas also compare checksums after their second step and every hundredth, unless they are `capturable`. If
        those differ, all take the lowest rank's weights and optimizer state, without a message.
        """
        with torch.no_grad():
            params = self._parameters()
            self._check_changed_options()
            self._follow(params)
            self._stream().restart(self._progress["steps"])
            fitting = {id(group) for group in self.param_groups if self._fits_now(group)}
            may_be_blank = closure is None and self._may_be_blank()
            if self._sharding:
                return self._sharded_step(self._sharding, closure, fitting, may_be_blank)
            is_blank = may_be_blank and all_zero(stored_gradients(params))
            derivatives = (
                Derivatives(None, stored_gradients(params))
                if is_blank
                else self._derivatives(closure, params, bool(fitting))
            )
            present = [x for x in derivatives.g + (derivatives.h or []) if x is not None]
            if present and (self._admits_in_stacks(derivatives) or self._admits(present)):
                self._enrol(derivatives.g)
                self._update(params, derivatives, fitting, is_blank)
                self._replicas.after_step(self.param_groups, derivatives.g, self.state)
        return derivatives.returned

    def _enrol(self, gradients: list[Tensor | None]) -> None:
        self._replicas.enrol(self.param_groups, gradients, self._sharding.ranks.own if self._sharding else 0)

    def _admits_in_stacks(self, derivatives: Derivatives) -> bool:
        """A shortcut for a model that is one unit: gather its gradients now, and check the few stacks instead."""
        arrangement, g = self._arrangement, derivatives.g
        if not (arrangement and arrangement.is_one_small_unit) or derivatives.h is not None:
            return False
        if tuple([x is not None for x in g]) != arrangement.activity[0]:
            return False
        derivatives.stacks = [block.gather(g) for block in arrangement.units[0].blocks]
        return all_finite(derivatives.stacks)

    def _sharded_step(self, sharding: Sharding, closure: Closure | None, fitting: set[int], may_be_blank: bool) -> Any:
        with torch.enable_grad():
            returned = closure() if closure else None
        params = self._parameters()
        gradients = sharding.local_gradients(stored_gradients(params))
        moving = tuple(g is not None for g in gradients)
        if closure and not any(moving):
            raise RuntimeError("a sharded optimizer's closure must call backward()")
        is_finite, is_blank = sharding.agree(gradients, [self.state.get(p, {}) for p in params], may_be_blank)
        if not is_finite:
            self._skip()
        elif any(moving):
            if not is_blank:
                sharding.check_replicas(gradients)
            self._enrol(gradients)
            with sharding.owning(gradients, [self.state[p] for p in params]) as (own, own_gradients):
                self._update(own, Derivatives(None, own_gradients), fitting, is_blank, moving)
            self._replicas.after_step(self.param_groups, gradients, self.state)
        return returned

    def _update(
        self, params: list[Tensor], derivatives: Derivatives, fitting: set[int], is_blank: bool, moving: Activity = ()
    ) -> None:
        """It steps the parameters that have gradients. If it is sharded, `moving` has those that any rank steps."""
        active = tuple([g is not None for g in derivatives.g])
        arrangement, moving = self._arrangement, moving or active
        if arrangement is None or (active, moving) != arrangement.activity:
            arrangement = None  # Its memory is freed before the new one takes any.
            arrangement = self._arrange(params, active, moving, derivatives)
        if is_blank:
            self._progress["is_blank"] = True
            return
        if derivatives.h is not None and not fitting:
            fitting = {id(group) for group in self.param_groups}  # The first product also sets the scale.
        targets = params if all(active) else [p if is_active else None for p, is_active in zip(params, active)]
        with _without_autocast(targets), arrangement.tiling.writing(targets) as tiles:
            cut = arrangement.in_tiles(derivatives)
            with torch.inference_mode():  # It spares every small operation some bookkeeping.
                gains = self._descend(arrangement.units, lambda u: self._inputs(u, cut, id(u.group) in fitting), tiles)
        self._count(gains, bool(fitting))

    def _count(self, gains: list[Tensor], has_fitted: bool) -> None:
        clipped: Any = 0
        updates: float = 0
        if gains:
            every = gains[0] if len(gains) == 1 else torch.cat([gain.to(gains[0].device) for gain in gains])
            clipped = sum(gain < 1 for gain in every.tolist()) if every.is_cpu else (every < 1).sum()
            updates = every.shape[0]
        if self._sharding:
            clipped, updates = self._sharding.ranks.total(float(clipped), updates)
        progress = self._progress
        progress["clipped"] = progress["clipped"] + clipped / max(updates, 1)
        progress["steps"] += 1
        progress["fits"] += has_fitted

    def _first_weight(self, block: Block) -> Rate:
        return block.count_step()

    def _inputs(self, unit: Unit, derivatives: Derivatives, fitting: bool) -> Inputs:
        v, h, stacks = derivatives.v, derivatives.h, []
        for block, gradient in zip(unit.blocks, derivatives.stacks or [b.gather(derivatives.g) for b in unit.blocks]):
            probes = (block.gather(v), block.gather(h)) if fitting and v is not None and h is not None else None
            first_weight = self._first_weight(block) if block.state else 1.0
            stacks.append(Stack(gradient, block.state, first_weight, block.preconditioner_dtype, probes))
        return Inputs(stacks, options_of(unit.group), self._stream() if fitting else None)

    @torch.no_grad()
    def precondition(self, tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
        """P·x, for x given as one tensor for each parameter, in the order of the parameter groups.

        A parameter that has had no gradient has no P, and its tensor comes back unchanged.
        """
        params = self._parameters()
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if [x.shape for x in tensors] != [p.shape for p in params]:
            raise ValueError("precondition() takes one tensor for each parameter, of that parameter's shape")
        self._follow(params)
        if self._sharding:
            raise RuntimeError(
                "precondition() needs the whole preconditioner, which no rank of a sharded optimizer has"
            )
        known = tuple(bool(self.state.get(p)) for p in params)
        if not any(known):
            known = tuple(p.requires_grad and p.numel() > 0 for p in params)
        arrangement = self._arrangement
        if arrangement is None or known != arrangement.activity[0]:
            arrangement = self._arrange(params, known, known, None)
        result = [x.clone() for x in tensors]
        with _without_autocast(params), arrangement.tiling.writing(result) as tiles:
            for unit in arrangement.units:
                stacks = [cast(block.gather(tiles), block.preconditioner_dtype) for block in unit.blocks]
                for block, x in zip(unit.blocks, unit.preconditioner.apply(stacks)):
                    for index, piece in zip(block.indices, block.split(x)):
                        tiles[index].copy_(piece)
        return result

    def diagnostics(self) -> Diagnostics:
        self._follow_state()
        progress = self._progress
        tiles = [tile_states(self.state.get(p, {})) for p in self._parameters()]
        lipschitz = [[x.tolist() for tile in each for x in tile.get("L") or ()] for each in tiles]
        rate = float(progress["clipped"]) / max(progress["steps"], 1)
        return Diagnostics(progress["steps"], self.skipped_steps, progress["fits"], progress["hvps"], rate, lipschitz)


def _without_autocast(params: Sequence[Tensor | None]) -> ExitStack:
    stack = ExitStack()
    for device in {p.device for p in params if p is not None}:
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
    return stack
