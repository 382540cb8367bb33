"""All that psgd-bench's runners may use of this package besides its public names. It is not for other programs.

A stack is one optimizer for T trials. Its parameters are (T, ...), and a per-trial option is a number or (T,).
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from torch import Tensor

from psgd._derivatives import Closure, Derivatives, plain_attention
from psgd._execution.compiled import check_compiler, kernels_built
from psgd._execution.dtensors import is_dtensor, local, whole_tensor
from psgd._linalg.numerics import all_finite, is_on, spread
from psgd._preconditioners.geometry import find_geometry, is_built_in_geometry
from psgd._step.base import BaseOptimizer, Criterion
from psgd._step.driver import PSGD
from psgd._step.first_order import FirstOrder
from psgd._torch_private import (
    add_member,
    as_mapped,
    before_compiling,
    compiled_graphs,
    has_gradient_hooks,
    has_step_hooks,
    replace_step,
    tensor_binder,
    uncompiled,
    with_mapped_axis,
)

__all__ = [
    "DERIVED_ATTRIBUTES",
    "BaseOptimizer",
    "Closure",
    "Derivatives",
    "StackedBaseline",
    "Take",
    "add_member",
    "all_finite",
    "as_mapped",
    "before_compiling",
    "check_compiler",
    "collecting_gains",
    "compilations",
    "criterion",
    "find_geometry",
    "for_trials",
    "has_gradient_hooks",
    "has_own_step",
    "has_step_hooks",
    "hvps",
    "intercepted",
    "is_built_in_geometry",
    "is_dtensor",
    "is_on",
    "is_psgd",
    "local",
    "per_trial_options",
    "plain_attention",
    "replace_step",
    "spare_bytes",
    "spread",
    "tensor_binder",
    "twin",
    "uncompiled",
    "unsound_trials",
    "whole_state",
    "whole_tensor",
    "with_mapped_axis",
]

Take = Callable[[Closure | None], Derivatives]

# What our optimizers keep besides `state` and `param_groups`. It is in their `state_dict`, or is rebuilt from that.
DERIVED_ATTRIBUTES = frozenset(
    {"_progress", "_arrangement", "_sharding", "_noise", "_checked", "_counters", "_replicas"}
)


def criterion(cls: Any) -> Criterion | None:
    """What a PSGD class fits its preconditioner to. None for any other optimizer."""
    return cls._criterion if isinstance(cls, type) and issubclass(cls, BaseOptimizer) else None


def compilations() -> int:
    """How often this process has compiled: by torch.compile, or for `compile=True`, which goes around that."""
    return compiled_graphs() + kernels_built()


def hvps(optimizer: Any) -> int:
    """The exact Hessian-vector products that any optimizer has taken."""
    return optimizer._progress.get("hvps", 0) if isinstance(optimizer, BaseOptimizer) else 0


def per_trial_options(cls: type[BaseOptimizer]) -> frozenset[str]:
    return cls._per_trial


def for_trials(trials: int, cls: type[BaseOptimizer], params: Sequence[Any], options: dict[str, Any]) -> BaseOptimizer:
    """The optimizer of a stack."""
    optimizer: Any = cls.__new__(cls)
    optimizer._lead = (trials,)
    optimizer.__init__(params, **options)
    return optimizer


def has_own_step(optimizer: Any) -> bool:
    """Whether it is a subclass of a PSGD class that overrides `step`."""
    return isinstance(optimizer, PSGD) and inspect.unwrap(type(optimizer).step) is not inspect.unwrap(PSGD.step)


@contextmanager
def intercepted(optimizer: Any, around: Callable[[Closure | None, Take], Derivatives]) -> Iterator[None]:
    """Within this, a PSGD step gets its derivatives from `around(closure, take)`, where `take` is its own way.

    Their gradients `g` may be replaced there, which leaves the Hessian-vector products as they are.
    """
    own = optimizer._derivatives
    optimizer._derivatives = lambda closure, *rest: around(closure, lambda chosen: own(chosen, *rest))
    try:
        yield
    finally:
        del optimizer._derivatives


def is_psgd(optimizer: Any) -> bool:
    return isinstance(optimizer, PSGD)


@contextmanager
def collecting_gains(optimizer: Any, gains: list[Tensor]) -> Iterator[None]:
    """Within this, a PSGD step adds its gains of clipping to the list, each (m·T,). A sharded one has only a part."""
    own = optimizer._count

    def count(found: list[Tensor], has_fitted: bool) -> None:
        gains.extend(() if optimizer._sharding else found)
        own(found, has_fitted)

    optimizer._count = count
    try:
        yield
    finally:
        del optimizer._count


def _built_in_class(optimizer: PSGD) -> Any:
    return next(cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("psgd._"))


def whole_state(optimizer: PSGD) -> dict[str, Any] | None:
    """A copy, unless it has no preconditioner yet, or is sharded."""
    is_whole = optimizer._arrangement and not (optimizer._sharding or optimizer._progress["is_blank"])
    return _built_in_class(optimizer).state_dict(optimizer) if is_whole else None


def twin(optimizer: PSGD, saved: dict[str, Any]) -> PSGD:
    """An uncompiled optimizer of the same parameters with that state. It shares nothing else with this one."""
    cls = _built_in_class(optimizer)
    other: PSGD = cls.__new__(cls)
    own = {"state": defaultdict(dict), "param_groups": [dict(group) for group in optimizer.param_groups]}
    vars(other).update(defaults=dict(optimizer.defaults), _progress=dict(optimizer._progress), _lead=optimizer._lead)
    other.__setstate__(own)
    other.load_state_dict(saved)
    return other


def unsound_trials(optimizer: BaseOptimizer) -> list[bool] | None:
    """Which trials of a stack took a step that they would have skipped alone, if any did."""
    return None if optimizer._unsound is None else optimizer._unsound.tolist()


def spare_bytes(optimizer: Any, trial: int) -> int:
    """The state that a stack keeps for this trial, and its solo run wouldn't: a momentum whose β is 0."""
    units = optimizer._arrangement.units if isinstance(optimizer, PSGD) and optimizer._arrangement else []
    spare = [unit for unit in units if isinstance(beta := unit.group["momentum"], Tensor) and beta[trial] == 0]
    return sum(b.state["momentum"].nbytes // b.trials for unit in spare for b in unit.blocks)


class StackedBaseline(FirstOrder):
    """The base for a stacked copy of one of torch's optimizers, whose own constructor has checked the options."""

    _rules: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, per_trial: Sequence[str]) -> None:
        cls._per_trial = frozenset(per_trial)

    def initial_state(self, param: Tensor) -> dict[str, Any]:
        raise NotImplementedError

    def moved(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        """The new value of p. Both p and g are (T, n), and stay unchanged; g includes the L2 penalty."""
        raise NotImplementedError

    def _initial_state(self, param: Tensor) -> dict[str, Any]:
        return self.initial_state(param)

    def _moved(self, p: Tensor, g: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        return self.moved(p, g, state, group)

    def _admits(self, tensors: list[Tensor]) -> bool:
        return True  # torch's never skip a step.

    def _may_be_blank(self) -> bool:
        return False
