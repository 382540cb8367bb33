"""Dividing a model's parameters among groups, and building the optimizer for them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from psgd_bench.common.names import unknown
from psgd_bench.runners.optimizers.combined import Combined
from psgd_bench.runners.optimizers.conventions import reads_from_groups, takes_roles
from psgd_bench.suites.roles import ROLES, default_roles

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
Options = Mapping[str, Any]
# From a class, its parameters or groups of them, and its options, to an optimizer.
Construct = Callable[[Any, list[Any], dict[str, Any]], Any]


class Parameters:
    """A model's parameters, by name and role. A tied one is known by its first name, and answers to all."""

    def __init__(self, model: nn.Module, roles: Mapping[str, str] | None = None) -> None:
        """`roles` corrects the default ones."""
        self.roles = default_roles(model)
        for name, role in (roles or {}).items():
            if name not in self.roles:
                raise ValueError(f"roles(): {unknown('parameter', name, self.roles)}")
            if role not in ROLES:
                raise ValueError(f"roles(): {unknown('role', str(role), ROLES)}")
        self.corrections = {name: role for name, role in (roles or {}).items() if role != self.roles[name]}
        self.roles |= self.corrections
        self.trainable: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        first_names = {id(p): name for name, p in model.named_parameters()}
        self._first_name = {name: first_names[id(p)] for name, p in model.named_parameters(remove_duplicate=False)}
        convolutions = (name for name, module in model.named_modules() if isinstance(module, _CONVOLUTIONS))
        self._first_convolution = next(convolutions, None)

    def named_by(self, pattern: str) -> set[str]:
        """A pattern is a role, a glob, or the name of a parameter."""
        if pattern in ROLES:
            return {self._first_name[name] for name, role in self.roles.items() if role == pattern}
        return {first for name, first in self._first_name.items() if fnmatchcase(name, pattern)}

    def divided(self, groups: Sequence[Sequence[str]]) -> list[list[str]]:
        """The trainable names for each list of patterns, and then the rest. The first to name a parameter has it."""
        left, found = list(self.trainable), []
        for patterns in groups:
            named = {name for pattern in patterns for name in self.named_by(pattern)}
            found.append([name for name in left if name in named])
            left = [name for name in left if name not in named]
        return [*found, left]

    def by_role(self, cls: Any, names: Sequence[str]) -> dict[str, list[Tensor]]:
        """The `parameter_roles` of an optimizer that has these parameters."""
        stem = self._first_convolution if getattr(cls, "_embeds_first_convolution", False) else None
        found: dict[str, list[Tensor]] = {role: [] for role in ROLES}
        for name in names:
            is_stem = stem is not None and name.startswith(f"{stem}.".lstrip(".")) and self.roles[name] == "hidden"
            found["embedding" if is_stem else self.roles[name]].append(self.trainable[name])
        return found


@dataclass
class _Share:
    """The parameters of one optimizer: for each of its groups, their names and the group's own options."""

    cls: Any
    options: dict[str, Any]
    groups: list[tuple[list[str], dict[str, Any]]]


def _shares(parameters: Parameters, cls: Any, options: Options, groups: Sequence[Options]) -> list[_Share]:
    *members, rest = parameters.divided([group["params"] for group in groups])
    main, others, plain = _Share(cls, dict(options), []), [], set(rest)
    for group, names in zip(groups, members):
        own = {name: value for name, value in group.items() if name not in ("params", "optimizer")}
        if not names or not (own or "optimizer" in group):
            plain.update(names)
        elif "optimizer" in group:
            others.append(_Share(group["optimizer"], own, [(names, {})]))
        elif reads_from_groups(cls, options, own):
            main.groups.append((names, own))
        else:
            others.append(_Share(cls, main.options | own, [(names, {})]))
    if plain:
        main.groups.insert(0, ([name for name in parameters.trainable if name in plain], {}))
    return [main, *others] if main.groups else others


def _construct(cls: Any, params: list[Any], options: dict[str, Any]) -> Any:
    return cls(params, **options)


def assemble(
    parameters: Parameters, cls: Any, options: Options, groups: Sequence[Options], construct: Construct = _construct
) -> Any:
    parts = []
    for share in _shares(parameters, cls, options, groups):
        names = [name for members, _ in share.groups for name in members]
        tensors = [parameters.trainable[name] for name in names]
        given = [{"params": [parameters.trainable[name] for name in members], **own} for members, own in share.groups]
        roles = {"parameter_roles": parameters.by_role(share.cls, names)} if takes_roles(share.cls) else {}
        is_grouped = any(own for _, own in share.groups)
        parts.append((construct(share.cls, given if is_grouped else tensors, roles | share.options), tensors))
    return parts[0][0] if len(parts) == 1 else Combined(parts)


def build_optimizer(
    model: nn.Module, cls: Any, options: Options, groups: Sequence[Options] = (), roles: Mapping[str, str] | None = None
) -> Any:
    """`cls(parameters, **options)` for a model, with parameter groups as in a recipe. Trials are built this way.

    A group is a dict: `params` lists roles or globs, and the rest are its own options. With `optimizer`, a class,
    it has an optimizer of its own, and all are returned as one. `roles` corrects default roles, by name.
    """
    return assemble(Parameters(model, roles), cls, options, groups)
