"""Planning an optimizer's `ablate`: one more contestant for each change, tuned as the full optimizer is."""

from dataclasses import dataclass

from psgd_bench.common.names import match, unknown
from psgd_bench.results.storage.records import FIRST_TUNING_SEED, Ablation
from psgd_bench.runners.optimizers.axes import grid
from psgd_bench.runners.planning.options import Known, read_option, shown
from psgd_bench.runners.planning.plan import PlannedEntry
from psgd_bench.suites.format.document import Node
from psgd_bench.suites.format.schema import Item

# An ablation's rate gets a search of its own, which alone may gain more than a component is worth. So the standard is
# the full optimizer after the same search. The one that meets the reference is still the full optimizer, whose budget
# is equal to its rivals'.
_CONTROL = "retuned"


@dataclass
class Ablated:
    """The labels are its own, the full optimizer's and its standard's. `change` is an override, with its name."""

    label: str
    full: str
    standard: str
    change: Item


def read_ablations(node: Node, known: Known) -> list[Item]:
    """Each is named by its option and value, or by the suite, where it changes several options together."""
    if not isinstance(node.value, dict) or not node.value:
        raise node.error("give each option the value that takes its component away, as in {momentum: 0}")
    found, known = [], {key: option for key, option in known.items() if key != "label"}
    for key, value in node.mapping().items():
        if option := match(key, known):
            found.append(Item(f"{option}={shown(read_option(option, value, known))}", value.place, {option: value}))
        elif isinstance(value.value, dict) and value.value:
            found.append(Item(key, value.place, value.mapping()))
        else:
            raise value.error(unknown("option", key, known))
    return found


def ablations_of(full: str, changes: list[Item], tunes_rate: bool) -> list[Ablated]:
    def label(name: str) -> str:
        return f"{full[:-1]}, {name}]" if full.endswith("]") else f"{full}[{name}]"

    control = [Item(_CONTROL, changes[0].place)] if changes and tunes_rate else []
    standard = label(_CONTROL) if control else full
    return [Ablated(label(change.name), full, standard, change) for change in control + changes]


def as_ablation(entry: PlannedEntry, full: PlannedEntry, ablated: Ablated) -> PlannedEntry:
    """It gets the full optimizer's tuned settings, but for those that the change has fixed."""
    fixed = entry.written.keys() - full.written.keys()
    entry.axes = {name: axis for name, axis in full.axes.items() if not {name, name.partition(".")[0]} & fixed}
    if "warmup" in entry.axes and any(match(key, ["warmup"]) for key in ablated.change.options):
        del entry.axes["warmup"]
    elements = {name.partition(".")[0] for name in entry.axes if "." in name}
    lists = {name: full.options[name] for name in elements & full.options.keys()}
    entry.options = {name: value for name, value in (lists | entry.options).items() if name not in entry.axes}
    entry.defaulted = [name for name in entry.defaulted if name in entry.options and name not in elements]
    entry.start = {name: value for name, value in full.start.items() if name in entry.axes}
    entry.written_tuned = [name for name in full.written_tuned if name in entry.axes]
    entry.has_budget = full.has_budget
    entry.source = (entry.problem.label, full.label) if entry.axes else None
    entry.problem.design.ablations[entry.label] = Ablation(full.label, ablated.standard, ablated.change.name)
    if entry.label == ablated.standard:
        return entry
    setting = next(grid(full.axes))
    if (
        entry.axes == full.axes
        and len({each.trial(setting, FIRST_TUNING_SEED, "tune").key for each in (entry, full)}) < 2
    ):
        raise ablated.change.place.error(
            f"{full.label} has {ablated.change.name} already, so this would take nothing away"
        )
    if "lr" in full.options:
        entry.remarks.append("its learning rate is fixed, so it isn't tuned again, which may overstate the loss")
    return entry
