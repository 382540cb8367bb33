"""The one PSGD step: take derivatives, fit P to them, and descend along P times the momentum."""

import math
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from psgd._linalg.numerics import cast, keep_heap_warm
from psgd._preconditioners.geometry import find_geometry
from psgd._preconditioners.moves import Fit
from psgd._preconditioners.noise import PrivateNoise, default_seed, toss
from psgd._step.base import BaseOptimizer, Params, copied
from psgd._step.blocks import Block, State
from psgd._step.derivatives import Closure, Derivatives
from psgd._step.layout import Layout, Members, Unit, initialise
from psgd._step.options import PSGD_RULES, GroupOption, check_options
from psgd._step.scale import automatic_scale
from psgd._torch_private import may_autocast

# A block, its group, and P times its momentum.
Direction = tuple[Block, State, Tensor]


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
    """

    steps: int
    skipped_steps: int
    fits: int
    hvps: int
    clipping_rate: float
    L: list[list[float]]


class PSGD(BaseOptimizer):
    """The base of the five PSGD classes. They supply a criterion, by subclassing, and a `_layout`."""

    _layout: ClassVar[Layout]
    _rules = PSGD_RULES
    _per_trial = frozenset(
        {"lr", "lr_preconditioner", "betaL", "damping", "momentum", "weight_decay", "preconditioner_init_scale"}
        | {"grad_clip_max_amp", "grad_clip_max_norm", "seed"}
    )

    lr_params = GroupOption("lr", in_proportion=True)
    lr_preconditioner = GroupOption("lr_preconditioner")
    betaL = GroupOption("betaL")
    damping = GroupOption("damping")
    momentum = GroupOption("momentum")
    preconditioner_update_probability = GroupOption("preconditioner_update_probability")

    def __init__(self, arguments: dict[str, Any], default_lr: float) -> None:
        """`arguments` is the `locals()` of a subclass's constructor."""
        options = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
        params: Params = options.pop("params_with_grad")
        seed, lr_params = options.pop("seed"), options.pop("lr_params")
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

    def _descend(self, directions: Iterable[Direction], derivatives: Derivatives) -> list[Tensor]:
        """Clip and take the step. Returns the gains of clipping, which are 1 where it did nothing."""
        raise NotImplementedError

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and "lr_params" in param_group:
            param_group["lr"] = param_group.pop("lr_params")
        super().add_param_group(param_group)

    def _check_group(self, group: State) -> None:
        super()._check_group(group)
        self._layout.check(group, self._lead)
        dtypes = {group["preconditioner_dtype"] or p.dtype for p in group["params"]}
        if "dQ" in group and find_geometry(group["dQ"]).fits_p and torch.bfloat16 in dtypes:
            message = f"{group['dQ']} fits P directly, which is risky in bfloat16; consider preconditioner_dtype"
            warnings.warn(message, stacklevel=2)

    def _invalidate(self) -> None:
        self._active: tuple[bool, ...] | None = None
        self._units: list[Unit] = []
        self._noise: PrivateNoise | None = None

    def _stream(self) -> PrivateNoise:
        if self._noise is None:
            self._noise = PrivateNoise(self._progress["seeds"])
        return self._noise

    def _fits_now(self, group: State) -> bool:
        probability, step = group["preconditioner_update_probability"], self._progress["steps"]
        if callable(probability):
            probability = probability(step)
            check_options({"preconditioner_update_probability": probability}, PSGD_RULES)
        return probability >= 1 or toss(step, 0) < probability

    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return what the closure returned.

        The closure returns the loss, or a tuple that starts with it, and may call `backward()` itself.
        Without a closure, the gradients are read from the parameters.
        """
        with torch.no_grad():
            self._stream().restart(self._progress["steps"])
            params = self._parameters()
            fitting = {id(group) for group in self.param_groups if self._fits_now(group)}
            derivatives = self._derivatives(closure, params, bool(fitting))
            present = [x for x in derivatives.g + (derivatives.h or []) if x is not None]
            if present and self._admits(present):
                with _without_autocast(params):
                    self._update(params, derivatives, fitting)
        return derivatives.returned

    def _update(self, params: list[Tensor], derivatives: Derivatives, fitting: set[int]) -> None:
        active = tuple(g is not None for g in derivatives.g)
        if active != self._active or not self.state:
            self._arrange(params, active, derivatives)
        if derivatives.h is not None and not fitting:
            fitting = {id(group) for group in self.param_groups}  # The first product also sets the scale.
        directions = (
            direction
            for unit in self._units
            for direction in self._directions(unit, derivatives, id(unit.group) in fitting)
        )
        with torch.inference_mode():  # It spares every small operation some bookkeeping.
            gains = self._descend(directions, derivatives)
        progress = self._progress
        if gains:
            every = gains[0] if len(gains) == 1 else torch.cat([gain.to(gains[0].device) for gain in gains])
            clipped = sum(gain < 1 for gain in every.tolist()) if every.is_cpu else (every < 1).sum()
            progress["clipped"] = progress["clipped"] + clipped / every.shape[0]
        progress["steps"] += 1
        progress["fits"] += bool(fitting)

    def _directions(self, unit: Unit, derivatives: Derivatives, fitting: bool) -> list[Direction]:
        group, blocks = unit.group, unit.blocks

        def for_fit(stacks: Iterable[Tensor]) -> list[Tensor]:
            return [cast(x, block.preconditioner_dtype) for block, x in zip(blocks, stacks)]

        gradients = [block.gather(derivatives.g) for block in blocks]
        momenta = for_fit(block.average(g, group["momentum"]) for block, g in zip(blocks, gradients))
        fits_first = group["update_preconditioner_first"]
        result = [] if fits_first else unit.preconditioner.apply(momenta)
        if fitting:
            fit = Fit(group["lr_preconditioner"], group["betaL"], group["damping"], self._stream())
            if derivatives.v is None or derivatives.h is None:
                unit.preconditioner.fit(None, for_fit(gradients) if group["whiten_grad"] else momenta, fit)
            else:
                vs, hs = (for_fit(block.gather(x) for block in blocks) for x in (derivatives.v, derivatives.h))
                unit.preconditioner.fit(vs, hs, fit)
        if fits_first:
            result = unit.preconditioner.apply(momenta)
        return [(block, group, cast(x, block.dtype)) for block, x in zip(blocks, result)]

    def _blocks(self, groups: list[State], states: list[State], active: Sequence[bool]) -> list[list[Block]]:
        params, start, blocks = self._parameters(), 0, []
        for group in groups:
            indices = range(start, start + len(group["params"]))
            blocks.append(self._layout.blocks(Members(group, indices, params, states, active, self._lead)))
            start = indices.stop
        return blocks

    def _arrange(self, params: list[Tensor], active: tuple[bool, ...], derivatives: Derivatives | None) -> None:
        """Lay out the active parameters, and start the state of those that have none."""
        for p, was_active, is_active in zip(params, self._active or (), active):
            if was_active and not is_active:  # Its views would keep a whole stack alive.
                self.state[p] = copied(self.state[p])
        # The old layout goes first, which frees its memory, and leaves no half-made one if an error follows.
        self._active = None
        self._units = []
        states = [self.state[p] for p in params]
        grouped = list(zip(self.param_groups, self._blocks(self.param_groups, states, active)))
        new = [(g, block) for g, blocks in grouped for block in blocks if any("Q" not in s for s in block.owners)]
        automatic = [(group, block) for group, block in new if group["preconditioner_init_scale"] is None]
        if automatic and derivatives is None:
            raise RuntimeError("the preconditioner gets its scale at the first step; or set preconditioner_init_scale")
        scale = automatic_scale(automatic, derivatives) if automatic and derivatives else None
        noise = PrivateNoise(self._progress["seeds"])
        noise.restart(-1 - self._progress["steps"])  # Negative, so that it is no step's own stream.
        for group, block in new:
            chosen = scale if group["preconditioner_init_scale"] is None else group["preconditioner_init_scale"]
            scale_by_trial = torch.as_tensor(chosen, dtype=torch.float64).expand(block.trials)
            initialise(self._layout, block, group, scale_by_trial, noise)
        self._units = [unit for group, blocks in grouped for unit in self._layout.units(blocks, group)]
        self._active = active

    def _check_state(self, states: list[State], groups: list[State]) -> None:
        states = [dict(state) for state in states]
        for group, blocks in zip(groups, self._blocks(groups, states, [bool(state) for state in states])):
            for block in blocks:
                wanted = [(*self._lead, *shape) for shape in self._layout.factor_shapes(block.shape, group)]
                if any([q.shape for q in state["Q"]] != wanted for state in block.owners if "Q" in state):
                    raise ValueError(f"the saved state of parameter {block.indices[0]} was made for another shape")

    @torch.no_grad()
    def precondition(self, tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
        """P·x, for x given as one tensor for each parameter, in the order of the parameter groups.

        A parameter that has had no gradient has no P, and its tensor comes back unchanged.
        """
        params = self._parameters()
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if [x.shape for x in tensors] != [p.shape for p in params]:
            raise ValueError("precondition() takes one tensor for each parameter, of that parameter's shape")
        known = tuple(bool(self.state.get(p)) for p in params)
        if not any(known):
            known = tuple(p.requires_grad and p.numel() > 0 for p in params)
        if known != self._active:
            self._arrange(params, known, None)
        result = [x.clone() for x in tensors]
        with _without_autocast(params):
            for unit in self._units:
                stacks = [cast(block.gather(tensors), block.preconditioner_dtype) for block in unit.blocks]
                for block, x in zip(unit.blocks, unit.preconditioner.apply(stacks)):
                    for index, piece in zip(block.indices, block.split(x)):
                        result[index] = cast(piece, tensors[index].dtype)
        return result

    def diagnostics(self) -> Diagnostics:
        progress = self._progress
        lipschitz = [[x.tolist() for x in self.state.get(p, {}).get("L", [])] for p in self._parameters()]
        rate = float(progress["clipped"]) / max(progress["steps"], 1)
        return Diagnostics(progress["steps"], self.skipped_steps, progress["fits"], progress["hvps"], rate, lipschitz)


def _without_autocast(params: list[Tensor]) -> ExitStack:
    stack = ExitStack()
    if may_autocast():
        for device_type in {p.device.type for p in params}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
    return stack
