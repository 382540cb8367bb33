"""From the recipes of a suite, a problem and an optimizer to the one that a contestant trains with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from psgd_bench.common.names import match, unknown
from psgd_bench.results.formatting import listed
from psgd_bench.results.storage.records import OF_GROUP, group_setting
from psgd_bench.runners.optimizers.axes import Axis
from psgd_bench.runners.planning.options import Known, Nodes, default_options, element_options, read_axis, read_option
from psgd_bench.runners.planning.sources import LoadedOptimizer, Sources
from psgd_bench.suites.errors import Place
from psgd_bench.suites.format.document import Node
from psgd_bench.suites.format.options import Option, read_model
from psgd_bench.suites.format.schema import NonNegative, RecipeSettings
from psgd_bench.suites.roles import ROLES

# Most optimizers have these, so they are no slip of the pen even where none in the suite has.
_COMMON_OPTIONS = ("lr", "lr_scale", "weight_decay")


@dataclass
class Group:
    """A group as written, for whichever optimizer it turns out to be."""

    patterns: dict[str, Place]
    optimizer: LoadedOptimizer | None
    options: Nodes
    tune: Nodes
    place: Place


@dataclass
class Recipe:
    """`settings` has only what is written."""

    settings: dict[str, Any] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)

    def within(self, outer: "Recipe") -> "Recipe":
        """An inner null switches a key off. A parameter that an inner group takes gets no option of an outer one."""
        return Recipe(outer.settings | self.settings, self.groups + outer.groups)


def _group(node: Node, sources: Sources) -> Group:
    options = node.mapping()
    own = {name: options.pop(key) for key in list(options) if (name := match(key, ("params", "optimizer", "tune")))}
    if "params" not in own:
        raise node.error("a group needs `params`, as in {params: [norm, bias], weight_decay: 0}")
    patterns = {item.text(): item.place for item in own["params"].items()}
    patterns = {text.lower() if text.lower() in ROLES else text: place for text, place in patterns.items()}
    optimizer = sources.optimizer(own["optimizer"].text(), own["optimizer"].place) if "optimizer" in own else None
    tune = own["tune"].mapping() if "tune" in own else {}
    for key in (key for key in tune if match(key, options) or match(key.partition(".")[0], tune.keys() - {key})):
        raise tune[key].error("an option is fixed or tuned, but only one of those")
    return Group(patterns, optimizer, options, tune, node.place)


def read_recipe(node: Node | None, sources: Sources) -> Recipe:
    entries = node.mapping([*RecipeSettings.model_fields, "groups"]) if node else {}
    groups, places = entries.pop("groups", None), dict(entries)
    settings = read_model(RecipeSettings, entries)
    if settings.autocast == "float16":
        raise places["autocast"].error("float16 needs loss scaling, which a recipe doesn't do; use bfloat16")
    items = groups.items() if groups and groups.value else []
    return Recipe(settings.model_dump(exclude_unset=True), [_group(item, sources) for item in items])


@dataclass
class ResolvedGroup:
    """A group for one contestant. `lacking` are the options that its optimizer doesn't have."""

    source: Group
    optimizer: LoadedOptimizer
    written: dict[str, Any]
    in_trial: dict[str, Any]
    lacking: list[str]
    # Its tuned settings, by their names in the contestant's search.
    axes: dict[str, Axis]

    @property
    def has_rate(self) -> bool:
        """Whether the suite sets its learning rate, or a factor on it."""
        tuned = [name.partition(OF_GROUP)[0] for name in self.axes]
        return bool({"lr", "lr_scale"} & {*self.written, *self.written["options"], *tuned})

    def remark(self) -> str:
        return (
            f"the recipe's {listed(self.lacking)} for {listed(list(self.source.patterns))} is not applied, "
            f"as {self.optimizer.name.rpartition(':')[2]} has no such option"
        )


def _option_named(key: str, node: Node, known: Known, group: Group, sources: Sources) -> str | None:
    """None for an option that this optimizer lacks, but another may have."""
    if name := match("lr" if key == "lr_params" else key, known):
        return name
    # A group that names its optimizer is for that alone. Another is for all.
    others = [name for each in sources.optimizers.values() for name in each.known | element_options(each.known)]
    valid = list(known) if group.optimizer else [*known, *_COMMON_OPTIONS, *others]
    if group.optimizer or not match(key, valid):
        raise node.error(unknown("option", key, valid))
    return None


def resolve_group(group: Group, main: LoadedOptimizer, sources: Sources, tunes: bool) -> ResolvedGroup:
    """A group's own optimizer starts from its preset, and shares only the contestant's learning rate and schedule."""
    optimizer = group.optimizer or main
    options: dict[str, Any] = {}
    known, axes, lacking = optimizer.known, {}, []
    settable = known | ({"lr_scale": Option(NonNegative, ...)} if "lr" in known else {})
    fields: dict[str, Any] = {"params": list(group.patterns)} | (
        {"optimizer": optimizer.name} if group.optimizer else {}
    )
    for key, node in group.options.items():
        if not (name := _option_named(key, node, settable, group, sources)):
            lacking.append(key)
        elif "." in name:
            raise node.error(f"in a group, give all of {name.partition('.')[0]}, or put this under `tune`")
        else:
            (fields if name == "lr_scale" else options)[name] = read_option(name, node, settable)
    tunable = settable | element_options(known)
    for key, node in group.tune.items() if tunes else []:
        if name := _option_named(key, node, tunable, group, sources):
            axes[group_setting(name, group.patterns)] = read_axis(name, node, tunable)
        else:
            lacking.append(key)
    complete = options
    if group.optimizer:
        has_rate = "lr" in options or group_setting("lr", group.patterns) in axes
        if "lr" in known and not has_rate and "lr" not in main.known:
            raise group.place.error(f"this group needs an `lr`, as {main.name} has none to share")
        chosen = optimizer.record.preset | options
        complete = default_options(known, chosen, optimizer.name, group.place) | chosen
    return ResolvedGroup(group, optimizer, fields | {"options": options}, fields | {"options": complete}, lacking, axes)


def as_in_trial(settings: dict[str, Any], groups: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """What is switched off is left out, so that it has the key of a trial without it."""
    defaults = RecipeSettings().model_dump()
    switched_on = {name: value for name, value in settings.items() if value not in (defaults[name], 0, float("inf"))}
    return switched_on | ({"groups": list(groups)} if groups else {})
