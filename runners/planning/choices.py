"""Dividing a contestant's settings into the fixed and the tuned."""

from dataclasses import dataclass, replace
from typing import Any

from psgd_bench.runners.optimizers.axes import Axis, Setting
from psgd_bench.runners.optimizers.conventions import constructor_parameters, default_lr, lr_name
from psgd_bench.runners.optimizers.starts import starts_of
from psgd_bench.runners.planning.options import DEFAULT_POINTS, Known, Nodes, default_options, read_axis, read_option
from psgd_bench.runners.planning.plan import with_elements, with_setting
from psgd_bench.runners.planning.profiles import Profile, rate_range
from psgd_bench.runners.planning.sources import LoadedOptimizer, Sources
from psgd_bench.suites.format.schema import Item


@dataclass
class Choices:
    """The fields of a `PlannedEntry` that have these names."""

    options: dict[str, Any]
    written: dict[str, Any]
    defaulted: list[str]
    defaults: dict[str, Any]
    axes: dict[str, Axis]
    start: Setting
    starts: list[Setting]
    written_tuned: list[str]
    has_budget: bool
    untuned: list[str]
    multiplies_in_bfloat16: bool


def _option_of(name: str) -> str:
    return name.partition(".")[0]


def _refuse_overlaps(fixed: Nodes, tune: Nodes) -> None:
    for name, node in (fixed | tune).items():
        if "." in name and _option_of(name) in tune:
            raise node.error(f"all of {_option_of(name)} is tuned already")


def _grid_of_rates(optimizer: LoadedOptimizer) -> dict[str, Axis]:
    ends = rate_range(optimizer.name, optimizer.cls)
    return {"lr": Axis.spanning(*ends, DEFAULT_POINTS, "log")} if "lr" in optimizer.known else {}


def _untuned_rate(item: Item, optimizer: LoadedOptimizer) -> dict[str, float]:
    if "lr" in optimizer.known and (rate := default_lr(optimizer.cls)) is not None:
        return {"lr": rate}
    parameter = constructor_parameters(optimizer.cls).get(lr_name(optimizer.cls) or "")
    if parameter and parameter.default is parameter.empty:
        raise item.place.error(f"{item.name} has no default learning rate, so `tune: false` needs an `lr`")
    return {}


def choose(
    item: Item,
    optimizer: LoadedOptimizer,
    known: Known,
    fixed: Nodes,
    tune: Nodes | None,
    has_budget: bool,
    sources: Sources,
) -> Choices:
    """Without `tune`, nothing is tuned. A budget gets the rates of all roles here, as the model isn't known yet."""
    _refuse_overlaps(fixed, tune or {})
    if "warmup" in fixed and str(fixed["warmup"].value).endswith("%") and optimizer.known["warmup"].kind is int:
        raise fixed["warmup"].error(f"this is {item.name}'s own option, in steps; give a share on the problem or suite")
    given = {name: read_option(name, node, known) for name, node in fixed.items()}
    axes = {name: read_axis(name, node, known) for name, node in (tune or {}).items()}
    written_tuned, preset, has_budget = list(axes), optimizer.record.preset, has_budget and tune is not None
    if tune is None and "lr" not in given:
        preset = _untuned_rate(item, optimizer) | preset
    defaults = default_options(optimizer.known, {*preset, *map(_option_of, given | axes)}, item.name, item.place)
    whole = defaults | preset | {name: value for name, value in given.items() if "." not in name}
    elements, profile = [name for name in given | axes if "." in name], Profile()
    if has_budget or any(_option_of(name) not in whole for name in elements):
        example = {name: axis.values[0] for name, axis in axes.items() if name != "lr"} | whole
        profile = sources.profile(optimizer, {name: example[name] for name in optimizer.known if name in example}, item)
    for name, axis in (profile.space if has_budget else {} if tune is None else _grid_of_rates(optimizer)).items():
        if not {name, _option_of(name)} & (given | axes).keys():
            axes[name] = replace(axis, may_widen=has_budget)
    needed = set(map(_option_of, given | axes))
    whole = {name: value for name, value in profile.defaults.items() if name in needed} | whole
    for name in (name for name in elements if name not in with_elements(whole)):
        raise (fixed | (tune or {}))[name].error(f"{_option_of(name)} has no such element")
    start = {name: value for name, value in with_elements(whole).items() if name in axes}
    starts = starts_of(profile.kind, axes) if has_budget else []
    guessed = start.keys() - {*written_tuned, *profile.declared}
    axes = {name: axis.including(start[name]) if name in guessed else axis for name, axis in axes.items()}
    options = {name: value for name, value in with_setting(whole, given).items() if name not in axes}
    untuned = [name for name in profile.numbers if not {name, _option_of(name)} & (given | axes).keys()]
    defaulted = [name for name in options if name in defaults and name not in {*preset, *needed}]
    searched = axes, start, starts, written_tuned, has_budget, untuned
    return Choices(options, given, defaulted, defaults, *searched, profile.multiplies_in_bfloat16)
