"""Dividing a model's parameters among groups, and building the optimizer for them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from psgd_bench.common.names import unknown
from psgd_bench.runners.optimizers.combined import Combined
from psgd_bench.runners.optimizers.conventions import (
    construct,
    default_lr,
    rate_name,
    reads_from_groups,
    takes_model,
    takes_roles,
)
from psgd_bench.runners.optimizers.factors import keep_factors
from psgd_bench.runners.optimizers.routing import needs_use_muon, rates_beside_muon
from psgd_bench.suites.roles import ROLES, Usage, default_roles, is_projection

# Two kinds of hidden parameter that Muon must tell from the rest: the first convolution, and any other.
STEM, KERNEL = "stem", "kernel"
Options = Mapping[str, Any]
# From a class, its parameters or groups of them, and its options, to an optimizer.
Construct = Callable[[Any, list[Any], dict[str, Any]], Any]


def _plain(kind: str) -> str:
    return "hidden" if kind in (STEM, KERNEL) else kind


def with_kernels(roles: Mapping[str, str], usage: Usage) -> dict[str, str]:
    """The roles, with the hidden convolutions told apart."""
    kinds = dict.fromkeys(usage.kernels, KERNEL) | dict.fromkeys(usage.stem, STEM)
    return {name: kinds.get(name, role) if role == "hidden" else role for name, role in roles.items()}


class Parameters:
    """A model's parameters, by name and role. A tied one is known by its first name, and answers to all."""

    def __init__(self, model: nn.Module, roles: Mapping[str, str] | None = None) -> None:
        """`roles` corrects the default ones, which go by the model's declaration."""
        declared, roles = with_kernels(default_roles(model), Usage.declared(model)), roles or {}
        for name, role in roles.items():
            if name not in declared:
                raise ValueError(f"roles(): {unknown('parameter', name, declared)}")
            if role not in (*ROLES, STEM, KERNEL):
                raise ValueError(f"roles(): {unknown('role', str(role), ROLES)}")
        self.corrections = {
            name: role for name, role in roles.items() if declared[name] != role and _plain(declared[name]) != role
        }
        self._kinds = declared | self.corrections
        self.roles = {name: _plain(kind) for name, kind in self._kinds.items()}
        self.trainable: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        first_names = {id(p): name for name, p in model.named_parameters()}
        self._first_name = {name: first_names[id(p)] for name, p in model.named_parameters(remove_duplicate=False)}
        self._embeddings = self.named_by("embedding")
        # Layers that embed by a product, as of patches, unless the problem has named them as embeddings.
        tables = {self._first_name[name] for name in self.roles if not is_projection(model, name)}
        self._projections = self._embeddings - tables - self.corrections.keys()

    def named_by(self, pattern: str) -> set[str]:
        """A pattern is a role, a glob, or the name of a parameter."""
        if pattern in ROLES:
            return {self._first_name[name] for name, role in self.roles.items() if role == pattern}
        return {first for name, first in self._first_name.items() if fnmatchcase(name, pattern)}

    def scaled_role(self, name: str) -> str:
        """The role whose factor on the learning rate it gets. A head that is tied to the embedding gets that one's."""
        return "embedding" if name in self._embeddings else self.roles[name]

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
        tells_kernels = getattr(cls, "_tells_kernels", False) or needs_use_muon(cls)
        found: dict[str, list[Tensor]] = {role: [] for role in ((*ROLES, STEM, KERNEL) if tells_kernels else ROLES)}
        roles = self._kinds if tells_kernels else self.roles
        if getattr(cls, "_embeds_by_lookup", False):
            roles = roles | dict.fromkeys(self._embeddings, "embedding") | dict.fromkeys(self._projections, "hidden")
        for name in names:
            found[roles[name]].append(self.trainable[name])
        return found


@dataclass
class _Share:
    """The parameters of one optimizer: for each of its groups, their names and the group's own options."""

    cls: Any
    options: dict[str, Any]
    groups: list[tuple[list[str], dict[str, Any]]]


def _scaled(cls: Any, options: Options, own: dict[str, Any], scale: Any) -> dict[str, Any]:
    """A group's own options, with its learning rate times `scale`. Both may be tensors, with a value for each trial."""
    name = rate_name(cls) or "lr"
    rate = own.get(name, options.get(name, default_lr(cls)))
    if rate is None:
        raise ValueError(f"a factor on the learning rate needs an `lr` among the options of {cls.__name__}")
    return own | {name: rate * scale}


def _divided(
    parameters: Parameters, cls: Any, options: Options, groups: Sequence[Options], lr_scales: Options
) -> Iterator[tuple[list[str], Any, dict[str, Any]]]:
    """Names, their own optimizer or None, and their own options. The roles with a factor cut across the groups."""
    for group, names in zip([*groups, {}], parameters.divided([group["params"] for group in groups])):
        own = {name: value for name, value in group.items() if name not in ("params", "optimizer", "lr_scale")}
        other = group.get("optimizer")
        owner, inherited = (other, {}) if other else (cls, options)
        if "lr_scale" in group:
            own = _scaled(owner, inherited, own, group["lr_scale"])
        yield [name for name in names if parameters.scaled_role(name) not in lr_scales], other, own
        for role, scale in lr_scales.items():
            if members := [name for name in names if parameters.scaled_role(name) == role]:
                yield members, other, _scaled(owner, {**inherited, **rates_beside_muon(owner, inherited)}, own, scale)


def _shares(
    parameters: Parameters, cls: Any, options: Options, groups: Sequence[Options], lr_scales: Options
) -> list[_Share]:
    main, others, plain = _Share(cls, dict(options), []), [], set()
    for names, other, own in _divided(parameters, cls, options, groups, lr_scales):
        if not names or not (own or other):
            plain.update(names)
        elif other:
            others.append(_Share(other, own, [(names, {})]))
        elif reads_from_groups(cls, options, own):
            main.groups.append((names, own))
        else:
            others.append(_Share(cls, main.options | own, [(names, {})]))
    if plain:
        main.groups.insert(0, ([name for name in parameters.trainable if name in plain], {}))
    return [main, *others] if main.groups else others


def assemble(
    parameters: Parameters,
    cls: Any,
    options: Options,
    groups: Sequence[Options],
    lr_scales: Options,
    construct: Construct = construct,
) -> Any:
    """Each group's `lr` has its factors in it."""
    parts = []
    for share in _shares(parameters, cls, options, groups, lr_scales):
        if takes_model(share.cls):
            raise ValueError(f"{share.cls.__name__} takes the whole model, so it can't have a recipe's groups")
        names = [name for members, _ in share.groups for name in members]
        tensors = [parameters.trainable[name] for name in names]
        given = [{"params": [parameters.trainable[name] for name in members], **own} for members, own in share.groups]
        roles = {"parameter_roles": parameters.by_role(share.cls, names)} if takes_roles(share.cls) else {}
        is_grouped = any(own for _, own in share.groups)
        parts.append((construct(share.cls, given if is_grouped else tensors, roles | share.options), tensors))
    return parts[0][0] if len(parts) == 1 else Combined(parts)


def build_optimizer(
    model: nn.Module,
    cls: Any,
    options: Options,
    groups: Sequence[Options] = (),
    roles: Mapping[str, str] | None = None,
    lr_scales: Mapping[str, float] | None = None,
) -> Any:
    """`cls(parameters, **options)` for a model, with parameter groups as in a recipe. Trials are built this way.

    A group is a dict: `params` lists roles or globs, and the rest are its own options. With `optimizer`, a class,
    it has an optimizer of its own, and all are returned as one. `roles` corrects default roles, by name.

    A group's `lr_scale`, and `lr_scales` by role, are factors on the learning rate. With any, every group shows the
    rate of `options`, and its factor acts inside `step`. So a loop may assign one rate to all groups.
    """
    for role in (role for role in lr_scales or {} if role not in ROLES):
        raise ValueError(f"lr_scales: {unknown('role', str(role), ROLES)}")
    optimizer = assemble(Parameters(model, roles), cls, options, groups, lr_scales or {})
    if isinstance(optimizer, Combined):
        optimizer.give_every_part_a_group()
    if lr_scales or any("lr_scale" in group for group in groups) or needs_use_muon(cls):
        keep_factors(optimizer, options.get(rate_name(cls) or "lr", default_lr(cls)))
    return optimizer
