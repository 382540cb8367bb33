"""Which parameters Muon and its kin orthogonalise, and classes that must be told so by `use_muon` on their groups."""

import inspect
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from psgd_bench.runners.optimizers.calling import leaving_no_trace

Roles = Mapping[str, list[Tensor]]
# The names of a constructor's separate options for the parameters that go to AdamW.
_BESIDE_MUON = {
    "lr": re.compile(r"(adamw?|aux)_lr|lr_(adamw?|aux)"),
    "weight_decay": re.compile(r"(adamw?|aux)_(wd|weight_decay)"),
}


def as_matrices(x: Tensor, is_kernel: bool) -> Tensor:
    """(count, rows, columns). A kernel is one matrix. Any other tensor is a stack of them, as packed experts are."""
    return x.reshape(1, len(x), -1) if is_kernel else x.reshape(-1, *x.shape[-2:])


def orthogonalised(parameter_roles: Roles) -> dict[Tensor, bool]:
    """Those parameters, and whether each is a kernel. A gain of shape (C, 1, 1) is no matrix."""
    found = {p: p.ndim == 4 for p in parameter_roles["hidden"] if p.ndim >= 2}
    found |= dict.fromkeys(parameter_roles.get("kernel", []), True)
    return {p: is_kernel for p, is_kernel in found.items() if min(as_matrices(p, is_kernel).shape[1:]) > 1}


def _mentions_use_muon(cls: Any) -> bool:
    """In the constants of its methods, so that no other class needs to be tried."""
    methods = [x for base in cls.__mro__ for x in vars(base).values()] if inspect.isclass(cls) else []
    codes = [x.__code__ for x in map(inspect.unwrap, filter(inspect.isfunction, methods)) if inspect.isfunction(x)]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return any("use_muon" in code.co_consts for code in codes)


def _on_a_matrix(cls: Any, use_muon: bool) -> Any:
    with leaving_no_trace():
        return cls([{"params": [torch.ones(2, 2, requires_grad=True)], "use_muon": use_muon}])


@lru_cache(maxsize=256)
def needs_use_muon(cls: Any) -> bool:
    """Whether it takes groups that say `use_muon`, and keeps what they say. One that routes by itself doesn't."""
    if not _mentions_use_muon(cls) or "parameter_roles" in inspect.signature(cls).parameters:
        return False
    try:
        return all(_on_a_matrix(cls, flag).param_groups[0]["use_muon"] is flag for flag in (True, False))
    except Exception:
        return False


@lru_cache(maxsize=256)
def _defaults(cls: Any, use_muon: bool) -> dict[str, Any]:
    group = _on_a_matrix(cls, use_muon).param_groups[0]
    return {name: value for name, value in group.items() if name not in ("params", "use_muon")}


def options_of_groups(cls: Any) -> dict[str, Any]:
    """The options, with their defaults, of a class that takes nothing but groups, as Muon's authors' does."""
    if not needs_use_muon(cls) or len(inspect.signature(cls).parameters) > 1:
        return {}
    return _defaults(cls, False) | _defaults(cls, True)


def name_beside_muon(option: str, names: Any) -> str | None:
    """Of those names, the one that stands for `lr` or `weight_decay` of the parameters that go to AdamW."""
    return next(filter(_BESIDE_MUON[option].fullmatch, names), None)


def rates_beside_muon(cls: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The `lr` and `weight_decay` of those parameters: the class's options for them, or else the same as Muon's."""
    if not needs_use_muon(cls):
        return {}
    declared = inspect.signature(cls).parameters
    whole = {name: p.default for name, p in declared.items() if p.default is not p.empty} | dict(options)
    own = {option: whole.get(name_beside_muon(option, declared) or "") for option in _BESIDE_MUON}
    rates = {option: whole.get(option) if rate is None else rate for option, rate in own.items()}
    return {option: rate for option, rate in rates.items() if rate is not None}


def routed(cls: Any, params: list[Any], parameter_roles: Roles, **options: Any) -> Any:
    """The optimizer, with each group cut in two."""
    matrices, in_groups = orthogonalised(parameter_roles), options_of_groups(cls)
    groups = []
    for group in params if isinstance(params[0], dict) else [{"params": params}]:
        own = {name: value for name, value in group.items() if name != "params"}
        for use_muon in (True, False):
            inherited = ({} if use_muon else rates_beside_muon(cls, options)) | own
            if in_groups:  # Such a class may refuse a key that isn't for that kind of group.
                inherited = {name: x for name, x in (options | inherited).items() if name in _defaults(cls, use_muon)}
            if members := [p for p in group["params"] if (p in matrices) == use_muon]:
                groups.append({"params": members, "use_muon": use_muon, **inherited})
    return cls(groups) if in_groups else cls(groups, **options)
