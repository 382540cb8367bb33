"""What all the optimizers here share: checked groups, skipped steps, trials and versioned state."""

import copy
import warnings
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from psgd._linalg.numerics import all_finite
from psgd._step.options import Rule, check_options
from psgd._torch_private import without_compiler_import

Criterion = Literal["whitening", "newton"]
Params = Tensor | Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
STATE_VERSION = 1


def copied(value: Any, device: torch.device | None = None) -> Any:
    if isinstance(value, dict):
        return {key: copied(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [copied(item, device) for item in value]
    return value.detach().to(device, copy=True) if isinstance(value, Tensor) else value


class BaseOptimizer(Optimizer):
    _rules: ClassVar[dict[str, Rule]]
    _criterion: ClassVar[Criterion | None] = None
    # Options that may differ between the trials of a stack.
    _per_trial: ClassVar[frozenset[str]]
    # (T,) if every parameter has a leading axis of trials.
    _lead: tuple[int, ...] = ()
    # The trials of a stack that met a non-finite gradient, on which a solo run skips its step.
    _unsound: Tensor | None = None

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        check_options(defaults, self._rules)
        self._progress: dict[str, Any] = {"steps": 0, "skipped_steps": 0}
        super().__init__([params] if isinstance(params, Tensor) else params, defaults)

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for a gradient that was not finite."""
        return self._progress["skipped_steps"]

    def _check_group(self, group: dict[str, Any]) -> None:
        check_options(group, self._rules)

    def _invalidate(self) -> None:
        """Forget whatever was derived from the groups and the state."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        without_compiler_import(Optimizer.add_param_group)(self, param_group)
        try:
            self._check_group(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise
        self._invalidate()

    def zero_grad(self, set_to_none: bool = True) -> None:
        without_compiler_import(Optimizer.zero_grad)(self, set_to_none)

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def _admits(self, tensors: list[Tensor]) -> bool:
        """Whether a step may use these gradients. A stack always goes on, for its other trials' sake."""
        if all_finite(tensors):
            return True
        if self._lead:
            broken = torch.stack([~x.isfinite().reshape(len(x), -1).all(1) for x in tensors]).any(0)
            self._unsound = broken if self._unsound is None else self._unsound | broken
            return True
        self._progress["skipped_steps"] += 1
        message = f"{type(self).__name__} skipped a step: a gradient or Hessian-vector product is not finite"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False

    def _kind(self) -> str:
        """The built-in class's name, so that state moves between it and users' subclasses."""
        return next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("psgd._"))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, parameter by parameter, that loads with `weights_only=True`."""
        saved = without_compiler_import(Optimizer.state_dict)(self)
        saved["state"] = {index: copied(state) for index, state in saved["state"].items() if state}
        for group in saved["param_groups"]:
            group.update({key: value(self._progress["steps"]) for key, value in group.items() if callable(value)})
        # Checkpoint tools keep only "state" and "param_groups", so the header travels in a group.
        header = {"version": STATE_VERSION, "optimizer": self._kind(), **copied(self._progress)}
        saved["param_groups"][0]["psgd"] = header
        return saved

    def _check_state(self, states: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
        """Raise ValueError unless the saved states, one for each parameter, fit the parameters."""
        for index, (param, state) in enumerate(zip(self._parameters(), states)):
            if any(isinstance(x, Tensor) and x.shape != param.shape for x in state.values()):
                raise ValueError(f"the saved state of parameter {index} was made for another shape")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = [dict(group) for group in state_dict["param_groups"]]
        header = dict(groups[0].pop("psgd", {}))
        version, kind = header.pop("version", 0), header.pop("optimizer", "another library's optimizer")
        if version > STATE_VERSION:
            raise ValueError(f"this state has format {version}, and this psgd reads up to {STATE_VERSION}: upgrade")
        if kind != self._kind():
            raise ValueError(f"this state is from {kind}, not {self._kind()}")
        if [len(group["params"]) for group in groups] != [len(group["params"]) for group in self.param_groups]:
            raise ValueError("this state has other parameter groups than the optimizer")
        states = [state_dict["state"].get(index, {}) for group in groups for index in group["params"]]
        self._check_state(states, groups)
        for saved, own in zip(groups, self.param_groups):
            saved.update({key: value for key, value in own.items() if callable(value)})  # Schedules are code.
        without_compiler_import(Optimizer.load_state_dict)(self, {"state": state_dict["state"], "param_groups": groups})
        # torch has cast all state to the parameters' dtypes, which would round float32 state.
        for param, state in zip(self._parameters(), states):
            if state:
                self.state[param] = copied(state, param.device)
        self._progress = copied(header)
        self._invalidate()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_progress": copy.copy(self._progress), "_lead": self._lead}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._invalidate()
