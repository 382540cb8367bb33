"""From the recipes of a suite, a problem and an optimizer to the one that a contestant trains with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from psgd_bench.common.names import match, unknown
from psgd_bench.results.formatting import listed
from psgd_bench.runners.planning.options import Nodes, default_options, read_option
from psgd_bench.runners.planning.sources import LoadedOptimizer, Sources
from psgd_bench.suites.errors import Place
from psgd_bench.suites.format.document import Node
from psgd_bench.suites.format.options import read, read_model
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
    place: Place


@dataclass
class Recipe:
    """`settings` has only what is written."""

    settings: dict[str, Any] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)

    def within(self, outer: "Recipe") -> "Recipe":
        return Recipe(outer.settings | self.settings, self.groups + outer.groups)


def _group(node: Node, sources: Sources) -> Group:
    options = node.mapping()
    own = {name: options.pop(key) for key in list(options) if (name := match(key, ("params", "optimizer")))}
    if "params" not in own:
        raise node.error("a group needs `params`, as in {params: [norm, bias], weight_decay: 0}")
    patterns = {item.text(): item.place for item in own["params"].items()}
    patterns = {text.lower() if text.lower() in ROLES else text: place for text, place in patterns.items()}
    optimizer = sources.optimizer(own["optimizer"].text(), own["optimizer"].place) if "optimizer" in own else None
    return Group(patterns, optimizer, options, node.place)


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

    def remark(self) -> str:
        return (
            f"the recipe's {listed(self.lacking)} for {listed(list(self.source.patterns))} is not applied, "
            f"as {self.optimizer.name.rpartition(':')[2]} has no such option"
        )


def resolve_group(group: Group, main: LoadedOptimizer, sources: Sources) -> ResolvedGroup:
    optimizer = group.optimizer or main
    known, options, lacking = optimizer.known, {}, []
    fields: dict[str, Any] = {"params": list(group.patterns)} | (
        {"optimizer": optimizer.name} if group.optimizer else {}
    )
    for key, node in group.options.items():
        if name := match("lr" if key == "lr_params" else key, known):
            options[name] = read_option(name, node, known)
        elif match(key, ["lr_scale"]) and "lr" in known:
            fields["lr_scale"] = read(node, NonNegative)
        else:
            # One that names its optimizer is for that alone. Another is for all, and some may have the option.
            others = [name for each in sources.optimizers.values() for name in each.known]
            valid = [*known, "lr_scale"] if group.optimizer else [*known, *_COMMON_OPTIONS, *others]
            if group.optimizer or not match(key, valid):
                raise node.error(unknown("option", key, valid))
            lacking.append(key)
    complete = options
    if group.optimizer:
        if "lr" in known and "lr" not in options and "lr" not in main.known:
            raise group.place.error(f"this group needs an `lr`, as {main.name} has none to share")
        chosen = optimizer.record.preset | options
        complete = default_options(known, chosen, optimizer.name, group.place) | chosen
    return ResolvedGroup(group, optimizer, fields | {"options": options}, fields | {"options": complete}, lacking)


def as_in_trial(settings: dict[str, Any], groups: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """What is switched off is left out, so that it has the key of a trial without it."""
    defaults = RecipeSettings().model_dump()
    switched_on = {name: value for name, value in settings.items() if value not in (defaults[name], float("inf"))}
    return switched_on | ({"groups": list(groups)} if groups else {})
