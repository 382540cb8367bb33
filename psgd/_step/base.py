"""What all the optimizers here share: checked groups, skipped steps, trials and versioned state."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from operator import is_not
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from psgd._execution.replicas import Replicas
from psgd._execution.saving import (
    PROGRESS,
    STATE_VERSION,
    State,
    check_version,
    copied,
    packed,
    sharing_tensors,
    unpack_,
)
from psgd._linalg.numerics import all_finite, all_zero
from psgd._step.migrations import upgrade_, without_repeats_
from psgd._step.options import Rule, check_options
from psgd._torch_private import without_compiler_import

Criterion = Literal["whitening", "newton"]
Params = Tensor | Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]

# Options of torch's optimizers. A group may hold any key, so one that was copied from AdamW's would go unnoticed.
_FOREIGN_OPTIONS = ("betas", "eps", "maximize", "nesterov", "amsgrad")


class BaseOptimizer(Optimizer):
    _rules: ClassVar[dict[str, Rule]]
    _criterion: ClassVar[Criterion | None] = None
    # Options that may differ between the trials of a stack.
    _per_trial: ClassVar[frozenset[str]]
    # Options that are checked whenever they change. A schedule may round `lr` to just below zero, so that isn't.
    _scheduled: ClassVar[tuple[str, ...]] = ()
    _checked: Sequence[Any] = ()
    # (T,) if every parameter has a leading axis of trials.
    _lead: tuple[int, ...] = ()
    # The trials of a stack that met a non-finite gradient, on which a solo run skips its step.
    _unsound: Tensor | None = None

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        check_options(defaults, self._rules)
        # Every parameter's state holds this one dict, as some tools keep nothing else.
        self._progress: dict[str, Any] = {"steps": 0, "skipped_steps": 0, "is_blank": False}
        self._replicas = Replicas()
        super().__init__([params] if isinstance(params, Tensor) else params, defaults)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch wraps `step` in this, to call its hooks."""
        hooked = Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *arguments: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling():  # Traced as it is, a step would break into a hundred graphs.
                return torch.compiler.disable(hooked)(self, *arguments, **options)
            return hooked(self, *arguments, **options)

        return step

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for a gradient that was not finite."""
        return self._progress["skipped_steps"]

    def _check_group(self, group: dict[str, Any]) -> None:
        check_options(group, self._rules)
        for name in () if self._lead else self._per_trial & group.keys():
            if isinstance(value := group[name], Tensor) and value.numel() != 1:
                raise ValueError(f"{name} must be one number, got a tensor of {value.numel()}; use parameter groups")
        if ignored := [
            name for name in _FOREIGN_OPTIONS if name not in self.defaults and group.get(name, False) is not False
        ]:
            warnings.warn(
                f"{self._kind()} has no option {' or '.join(ignored)}, and ignores it in a group", stacklevel=2
            )

    def _check_changed_options(self) -> None:
        """Schedulers and scripts write to the groups between steps. Reading a tensor would wait for its device."""
        values = [group.get(name) for group in self.param_groups for name in self._scheduled]
        if len(values) != len(self._checked) or any(map(is_not, values, self._checked)):
            for group in self.param_groups:
                plain = {name: x for name in self._scheduled if not isinstance(x := group[name], Tensor)}
                check_options(plain, self._rules)
            self._checked = values

    def _invalidate(self) -> None:
        """Forget whatever was derived from the groups and the state."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        without_compiler_import(Optimizer.add_param_group)(self, param_group)
        without_repeats_(self.param_groups[-1])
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

    def _states(self) -> list[State]:
        """Those that aren't empty. A subclass may keep other things in `state`, under keys of its own."""
        return [state for key, state in self.state.items() if isinstance(key, Tensor) and state]

    def _admits(self, tensors: list[Tensor]) -> bool:
        """Whether a step may use these gradients. A stack always goes on, for its other trials' sake."""
        if all_finite(tensors):
            return True
        if self._lead:
            broken = torch.stack([~x.isfinite().reshape(len(x), -1).all(1) for x in tensors]).any(0)
            self._unsound = broken if self._unsound is None else self._unsound | broken
            return True
        self._skip()
        return False

    def _skip(self) -> None:
        self._progress["skipped_steps"] += 1
        message = f"{type(self).__name__} skipped a step: a gradient or Hessian-vector product is not finite"
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _may_be_blank(self) -> bool:
        """Whether this is a first step, and one that would move nothing if its gradients were zero.

        Checkpoint tools take such a step to see the state's layout. It makes blank state, which the next step drops.
        """
        for key, state in self.state.items():
            if isinstance(key, Tensor) and state:
                return False
        return all_zero(group["lr"] * group["weight_decay"] for group in self.param_groups)

    def _follow_state(self) -> None:
        """Take up state that has been put in from outside."""
        states = [unpack_(state) for state in self._states()]
        found = [state[PROGRESS] for state in states if PROGRESS in state]
        if found and not any(progress is self._progress for progress in found):
            self._resume_from(max(found, key=lambda progress: progress["steps"]))
        for state in states:
            state[PROGRESS] = self._progress

    def _drop_blank_state(self) -> None:
        if self._progress["is_blank"]:
            for param in self._parameters():
                self.state.pop(param, None)
            self._progress["is_blank"] = False
            self._invalidate()

    def _resume_from(self, progress: State) -> None:
        progress = unpack_(copied(progress))
        check_version(version := progress.pop("version", STATE_VERSION))
        for group in self.param_groups:
            upgrade_(group, version, self._kind())
        progress.pop("optimizer", None)
        self._progress = self._progress | {"is_blank": False} | progress
        self._invalidate()

    def _kind(self) -> str:
        """The built-in class's name, so that state moves between it and users' subclasses."""
        return next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("psgd._"))

    def _whole_states(self, states: list[State]) -> list[State]:
        """Copies to be saved, one for each parameter."""
        return copied(states)

    def _own_states(self, states: list[State], groups: list[State]) -> list[State]:
        """Copies of the saved states, one for each parameter. Raises ValueError unless they fit the parameters."""
        for index, (param, state) in enumerate(zip(self._parameters(), states)):
            if any(isinstance(x, Tensor) and x.shape != param.shape for x in state.values()):
                raise ValueError(f"the saved state of parameter {index} was made for another shape")
        return [copied(state, param.device) for param, state in zip(self._parameters(), states)]

    def _pack(self, saved: State) -> None:
        self._follow_state()
        progress = {"version": STATE_VERSION, **self._progress}
        progress = {key: float(x) if isinstance(x, Tensor) else copied(x) for key, x in progress.items()}
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        states = self._whole_states([saved["state"].get(index, {}) for index in indices])
        others = {key: copied(saved["state"][key]) for key in saved["state"].keys() - set(indices)}
        saved["state"] = others | {i: packed(s | {PROGRESS: progress}) for i, s in zip(indices, states) if s}
        for group in saved["param_groups"]:
            group.update({key: value(progress["steps"]) for key, value in group.items() if callable(value)})
        saved["param_groups"][0][PROGRESS] = progress | {"optimizer": self._kind()}

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, parameter by parameter, that loads with `weights_only=True`.

        An option that is a function is saved as its present value. It stays at that, unless the loading optimizer was
        given the function too.

        If the optimizer is sharded, every rank must call this. Under FSDP2 the result is sharded, and with `shard=True`
        it is whole on every rank. A distributed checkpoint loads only what the new optimizer has room for, so make that
        one with the same options.
        """
        with self.register_state_dict_post_hook(lambda _, saved: self._pack(saved), prepend=True):
            return without_compiler_import(Optimizer.state_dict)(self)

    def _unpack(self, saved: State) -> tuple[list[State], list[State], State]:
        """The groups, the parameters' states and the progress. Raises ValueError unless they fit."""
        groups = [without_repeats_(dict(group)) for group in saved["param_groups"]]
        # Checkpoint tools may have turned the indices into text.
        by_name: State = {str(index): {} if state is None else state for index, state in saved["state"].items()}
        states = [by_name.get(str(index), {}) for group in groups for index in group["params"]]
        # Flattening drops the group's copy, and format 1 has no other.
        progress: State = groups[0].pop(PROGRESS, None) or next((s[PROGRESS] for s in states if PROGRESS in s), {})
        check_version(progress.get("version", 0))
        for group in groups:
            upgrade_(group, progress.get("version", STATE_VERSION), self._kind())
        is_ours = progress or (not any(states) and self._rules.keys() & self.defaults.keys() <= groups[0].keys())
        kind = progress.get("optimizer", self._kind() if is_ours else "another library's optimizer")
        if kind != self._kind():
            raise ValueError(f"this state is from {kind}, not {self._kind()}")
        if [len(group["params"]) for group in groups] != [len(group["params"]) for group in self.param_groups]:
            raise ValueError("this state has other parameter groups than the optimizer")
        for group, own in zip(groups, self.param_groups):
            group.update({key: value for key, value in own.items() if callable(value)})  # Schedules are code.
        states = [unpack_(sharing_tensors(state)) for state in states]
        return groups, self._own_states(states, groups), progress

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        states: list[State] = []
        progress: State = {}

        def hold_back(_: Optimizer, saved: State) -> State:
            """torch would cast all state to the parameters' dtypes, which rounds float32 state."""
            groups, states[:], found = self._unpack(saved)
            progress.update(found)
            names = {str(index) for group in groups for index in group["params"]}
            others = {key: value for key, value in saved["state"].items() if str(key) not in names}
            return {"state": others, "param_groups": groups}

        def put_in(_: Optimizer) -> None:
            self._resume_from(progress)
            for param, state in zip(self._parameters(), states):
                if state:
                    self.state[param] = state | {PROGRESS: self._progress}

        # As hooks, these run after the user's pre-hooks and before the user's post-hooks.
        with (
            self.register_load_state_dict_pre_hook(hold_back),
            self.register_load_state_dict_post_hook(put_in, prepend=True),
        ):
            without_compiler_import(Optimizer.load_state_dict)(self, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_progress": self._progress, "_lead": self._lead, "_version": STATE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop("_version", 2)  # Earlier pickles don't say.
        super().__setstate__(state)
        self._progress.setdefault("is_blank", False)
        vars(self).setdefault("_replicas", Replicas())
        if "_progress" in state:  # `load_state_dict` comes here too, with groups that are up to date.
            for options in (self.defaults, *map(without_repeats_, self.param_groups)):
                upgrade_(options, version, self._kind())
        self._invalidate()
