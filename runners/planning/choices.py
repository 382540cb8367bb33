"""Dividing a contestant's settings into the fixed and the tuned."""

from dataclasses import dataclass
from typing import Any

from psgd_bench.runners.optimizers.axes import Axis, Setting
from psgd_bench.runners.optimizers.conventions import constructor_parameters, default_lr, lr_name
from psgd_bench.runners.planning.options import DEFAULT_POINTS, Known, Nodes, default_options, read_axis, read_option
from psgd_bench.runners.planning.plan import with_setting
from psgd_bench.runners.planning.sources import LoadedOptimizer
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


def _option_of(name: str) -> str:
    return name.partition(".")[0]


def _refuse_overlaps(fixed: Nodes, tune: Nodes) -> None:
    for name, node in (fixed | tune).items():
        if "." in name and _option_of(name) in tune:
            raise node.error(f"all of {_option_of(name)} is tuned already")


def _default_axes(optimizer: LoadedOptimizer, has_budget: bool) -> dict[str, Axis]:
    record = optimizer.record
    rate = record.lr_axis if has_budget else Axis.spanning(*record.lr_range, DEFAULT_POINTS, "log")
    return ({"lr": rate} if "lr" in optimizer.known else {}) | (record.space if has_budget else {})


def _untuned_rate(item: Item, optimizer: LoadedOptimizer) -> dict[str, float]:
    if (rate := default_lr(optimizer.cls)) is not None:
        return {"lr": rate}
    parameter = constructor_parameters(optimizer.cls).get(lr_name(optimizer.cls) or "")
    if parameter and parameter.default is parameter.empty:
        raise item.place.error(f"{item.name} has no default learning rate, so `tune: false` needs an `lr`")
    return {}


def choose(
    item: Item, optimizer: LoadedOptimizer, known: Known, fixed: Nodes, tune: Nodes | None, has_budget: bool
) -> Choices:
    """Without `tune`, nothing is tuned."""
    _refuse_overlaps(fixed, tune or {})
    if "warmup" in fixed and str(fixed["warmup"].value).endswith("%") and optimizer.known["warmup"].kind is int:
        raise fixed["warmup"].error(f"this is {item.name}'s own option, in steps; give a share on the problem or suite")
    given = {name: read_option(name, node, known) for name, node in fixed.items()}
    axes = {name: read_axis(name, node, known) for name, node in (tune or {}).items()}
    preset = optimizer.record.preset
    if tune is not None:
        spoken_for = given | axes
        for name, axis in _default_axes(optimizer, has_budget).items():
            if name not in spoken_for and _option_of(name) not in spoken_for:
                axes[name] = axis
    elif "lr" not in given:
        preset = _untuned_rate(item, optimizer) | preset
    named = {*preset, *map(_option_of, given | axes)}
    defaults = default_options(optimizer.known, named, item.name, item.place)
    whole = defaults | preset | {name: value for name, value in given.items() if "." not in name}
    start = {name: whole[name] for name in axes if name in whole}
    for name in (name for name in given | axes if "." in name):
        option, _, index = name.rpartition(".")
        if not isinstance(whole[option], list) or int(index) >= len(whole[option]):
            raise (fixed | (tune or {}))[name].error(f"{option} has no such element")
        start |= {name: whole[option][int(index)]} if name in axes else {}
    options = {name: value for name, value in with_setting(whole, given).items() if name not in axes}
    return Choices(options, given, [name for name in options if name not in named], defaults, axes, start)
