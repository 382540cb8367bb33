"""Kronecker whitening with `compile` and `capturable`. Both change how the one step is run, and none of its maths."""

from typing import Any

import torch
from torch import Tensor

from psgd._derivatives import Derivatives
from psgd._execution.arrangement import Activity, Arrangement
from psgd._execution.blocks import Block
from psgd._execution.capture import Counters, GatedUnit
from psgd._execution.compiled import CompiledUnit, check_compiler
from psgd._execution.layout import KronLayout
from psgd._execution.saving import State
from psgd._execution.units import Inputs, Unit
from psgd._linalg.numerics import Rate, without_reads
from psgd._preconditioners.kron import Kronecker
from psgd._preconditioners.noise import CounterNoise, ShapeNoise
from psgd._step.criteria import Whitening
from psgd._step.options import check_options


class KronWhitening(Whitening):
    """Both options belong to the optimizer and not to its groups, so no checkpoint carries them."""

    _layout = KronLayout()
    _noise_kind = ShapeNoise
    _can_shard = True
    _compile = _capturable = False
    _counters: Counters | None = None

    def __init__(self, arguments: dict[str, Any], default_lr: float) -> None:
        modes = {name: arguments[name] for name in ("compile", "capturable")}
        check_options(modes, self._rules)
        self._compile, self._capturable = modes.values()
        if self._capturable and self._lead:
            raise ValueError("a capturable optimizer takes one trial at a time")
        if self._capturable and arguments.get("shard"):
            raise ValueError("capturable=True can't be combined with shard=True")
        super().__init__({name: value for name, value in arguments.items() if name not in modes}, default_lr)

    def __getstate__(self) -> dict[str, Any]:
        self._write_back()
        return super().__getstate__() | {"_compile": self._compile, "_capturable": self._capturable}

    @property
    def compile(self) -> bool:
        """Whether the step runs as compiled kernels. It is fixed when the optimizer is made, and is not saved.

        It compiles on the first step, on the first without a fit, and for each new set of shapes that have gradients.
        A changed rate or limit compiles nothing, unless it turns a stage on or off. torch keeps the kernels on disk,
        in TORCHINDUCTOR_CACHE_DIR if that is set, but a later process still waits for the tracing. Complex parameters
        run uncompiled.

        Calling `step` within `torch.compile` makes it no quicker. It runs outside the graph, which `fullgraph=True`
        forbids.
        """
        return self._compile

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can capture the step. It is fixed when the optimizer is made, and is not saved.

        A graph keeps the numbers that options had at its capture. To schedule `lr`, make it a tensor on the parameters'
        device and write into that, as torch's schedulers do. Assigning `lr_params` would replace the tensor.

        A gradient that is not finite still skips the step, but after the first step only `skipped_steps` tells of it.
        The noise differs from a plain step's, so the two runs are not equal. It combines with `compile`.
        """
        return self._capturable

    def _arrange(
        self, params: list[Tensor], active: Activity, moving: Activity, derivatives: Derivatives | None
    ) -> Arrangement:
        self._drop_counters()
        if self._compile and not self._lead and any(p.is_cpu for p in params):
            check_compiler()  # Before the step has changed anything.
        arrangement = super()._arrange(params, active, moving, derivatives)
        if self._capturable:
            arrangement.is_one_small_unit = False  # Its shortcut reads.
            self._move_counters_to_device(arrangement)
        arrangement.units = list(map(self._accelerated, arrangement.units))
        return arrangement

    def _accelerated(self, unit: Unit) -> Unit:
        kron = unit.preconditioner
        assert isinstance(kron, Kronecker)
        if self._capturable:  # The host's note of whether a kept P is fresh would not follow a replay.
            kron.banks = [bank.with_factors(bank.q, bank.lipschitz, bank.samples) for bank in kron.banks]
        is_plain = len({b.q.device for b in kron.banks}) == 1 and not any(b.q.is_complex() for b in kron.banks)
        if self._compile and not self._lead and is_plain:
            return CompiledUnit(unit.group, unit.blocks, kron)
        return GatedUnit(unit.group, unit.blocks, kron) if self._capturable else unit

    # The rest is for `capturable`. Without `_counters`, each method leaves its work to the base class.

    def _check_capturable(self, blocks: list[Block]) -> None:
        devices = {block.device for block in blocks}
        options = [value for group in self.param_groups for value in group.values()]
        if self._sharding or len(devices) > 1:
            raise ValueError("capturable=True needs all parameters whole and on one device, without sharding")
        if any(isinstance(value, Tensor) and value.device not in devices for value in options):
            raise ValueError("with capturable=True, an option that is a tensor must be on the parameters' device")

    def _move_counters_to_device(self, arrangement: Arrangement) -> None:
        blocks = [block for unit in arrangement.units for block in unit.blocks]
        self._arrangement = None  # It must not serve if a check fails.
        self._check_capturable(blocks)
        self._arrangement, self._counters = arrangement, Counters(self._progress, blocks)
        entries = max(block.size * (1 + block.dtype.is_complex) for block in blocks)
        self._noise = CounterNoise(self._progress["seeds"][0], self._counters.steps, entries)

    def load_state_dict(self, state_dict: State) -> None:
        """A tensor `lr` stays the one that the caller holds, and takes the loaded value."""
        held = [group["lr"] for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, lr in zip(self.param_groups, held):
            if self._capturable and isinstance(lr, Tensor):
                group["lr"] = lr.copy_(group["lr"])

    def _write_back(self) -> None:
        if self._counters:
            self._counters.write_back()

    def _drop_counters(self) -> None:
        self._write_back()
        self._counters = None

    def _invalidate(self) -> None:
        self._drop_counters()
        super()._invalidate()

    def _follow_state(self) -> None:
        self._write_back()
        super()._follow_state()

    @property
    def skipped_steps(self) -> int:
        self._write_back()
        return super().skipped_steps

    def _fits_now(self, group: State) -> bool:
        if self._capturable and callable(group["preconditioner_update_probability"]):
            raise ValueError("capturable=True can't call a function for preconditioner_update_probability")
        return self._capturable or super()._fits_now(group)

    def _enrol(self, gradients: list[Tensor | None]) -> None:
        if not self._capturable:  # Replicas meet on the host.
            super()._enrol(gradients)

    def _admits(self, tensors: list[Tensor]) -> bool:
        return self._capturable or super()._admits(tensors)

    def _update(
        self, params: list[Tensor], derivatives: Derivatives, fitting: set[int], is_blank: bool, moving: Activity = ()
    ) -> None:
        if not self._capturable:
            return super()._update(params, derivatives, fitting, is_blank, moving)
        active, present = tuple(g is not None for g in derivatives.g), [g for g in derivatives.g if g is not None]
        if self._arrangement is None or self._arrangement.activity[0] != active:
            self._drop_counters()
            self._arrangement = None
            if not super()._admits(present):  # New state takes its scale from the gradients.
                return None
            self._arrange(params, active, active, derivatives)
        if not is_blank and self._counters:
            self._counters.begin(present, {id(g): self._fits_at(g, self._counters.steps) for g in self.param_groups})
        with without_reads():
            return super()._update(params, derivatives, fitting, is_blank)

    def _first_weight(self, block: Block) -> Rate:
        return self._counters.first_weight(block) if self._counters else block.count_step()

    def _inputs(self, unit: Unit, derivatives: Derivatives, fitting: bool) -> Inputs:
        inputs = super()._inputs(unit, derivatives, fitting)
        if self._counters:
            inputs.gates = self._counters.is_admitted, self._counters.fits[id(unit.group)]
        return inputs

    def _lr(self, group: State) -> Rate:
        return self._counters.is_admitted.to(torch.float64) * group["lr"] if self._counters else group["lr"]

    def _count(self, gains: list[Tensor], has_fitted: bool) -> None:
        if self._counters:
            self._counters.end(gains)
            self._stream().restart(0)  # It frees the noise.
        else:
            super()._count(gains, has_fitted)
