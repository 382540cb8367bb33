"""Turning a suite into a plan. This imports torch and the user's code, so it runs in a worker."""

import math
import os
from collections.abc import Iterator

import torch

from psgd_bench.common.names import match, unknown
from psgd_bench.results.storage.records import Ladder, ScriptFacts
from psgd_bench.runners.optimizers.precision import has_bfloat16
from psgd_bench.runners.planning.contestants import OptimizerItem
from psgd_bench.runners.planning.designs import resolve_reference
from psgd_bench.runners.planning.devices import choose_device
from psgd_bench.runners.planning.ladders import Measured, Transfer
from psgd_bench.runners.planning.membership import Membership
from psgd_bench.runners.planning.plan import Plan, PlannedEntry, PlannedProblem
from psgd_bench.runners.planning.power_laws import read_power_law
from psgd_bench.runners.planning.problems import MAX_PROBLEMS
from psgd_bench.runners.planning.recipes import read_recipe
from psgd_bench.runners.planning.scripts import problem_item
from psgd_bench.runners.planning.sources import Sources
from psgd_bench.runners.provenance import machine
from psgd_bench.runners.training.schedules import load_schedule
from psgd_bench.suites.data.downloads import WouldDownload
from psgd_bench.suites.errors import Place
from psgd_bench.suites.format.schema import MAX_TRIALS, Suite, seed_range

_SLOW_PRODUCTS = "its seconds are unfair to it here: it multiplies in bfloat16, which this CPU only emulates"


def _check_unique(labelled: list[tuple[str, Place]]) -> None:
    seen: dict[str, Place] = {}
    for label, place in labelled:
        if label in seen:
            other = f", also on line {seen[label].line}" * (seen[label].line != place.line)
            raise place.error(f"duplicate label {label!r}{other}; remove one, or give it a `label`")
        seen[label] = place


def optimizer_items(suite: Suite, sources: Sources) -> list[OptimizerItem]:
    found: list[OptimizerItem] = []
    for item in suite.optimizers:
        found.append(OptimizerItem(item, sources))
        if sum(len(each.contestants) for each in found) * seed_range(suite.settings.seeds)[0] > MAX_TRIALS:
            raise item.place.error(f"the suite has more than the limit of {MAX_TRIALS:,} trials")
    _check_unique([(label, each.item.place) for each in found for label, _ in each.contestants])
    names = [name for each in found for label, _ in each.contestants for name in each.names(label)]
    for override in (override for item in suite.problems for override in item.overrides):
        if not match(override.name, names):
            raise override.place.error(unknown("optimizer of this suite", override.name, names))
    return found


def _trial_count(entry: PlannedEntry) -> int:
    tuning = entry.problem.tuning
    grid = tuning.trials or math.prod(len(axis.values) for axis in entry.axes.values())
    searched = tuning.budget * tuning.repeats if tuning.budget else grid * tuning.seeds
    lengths = len(entry.problem.design.speedup) if match(entry.problem.design.reference or "", [entry.label]) else 0
    return entry.problem.seeds * max(1, lengths) + (searched if entry.axes else 0)


def _downloads(suite: Suite, sources: Sources) -> Iterator[str]:
    for item in (problem_item(suite, item, sources) for item in suite.problems):
        for label, nodes in item.variations():
            try:
                item.arena(label, nodes, "cpu", math.inf)
            except WouldDownload as missing:
                yield from missing.args


def make_plan(suite: Suite, device: str, remote: bool, script_facts: dict[str, ScriptFacts] | None = None) -> Plan:
    """A suite with scripts is planned again once they have been checked."""
    os.chdir(suite.path.parent)
    sources = Sources(suite.path.parent, suite.imports)
    sources.script_facts = script_facts or {}
    try:
        return _plan(suite, sources, device, remote)
    except WouldDownload as first:  # A dry run names all that it would fetch.
        raise WouldDownload(*dict.fromkeys([*first.args, *_downloads(suite, sources)])) from None


def _plan(suite: Suite, sources: Sources, device: str, remote: bool) -> Plan:
    # Optimizers and the recipe come first: their mistakes then show before any data is loaded.
    contestants = [(item, *each) for item in optimizer_items(suite, sources) for each in item.contestants]
    read_recipe(suite.recipe, sources)
    device, memory = choose_device(device, remote, suite, sources)
    problems: list[PlannedProblem] = []
    ladders: list[Ladder] = []
    entries: list[PlannedEntry] = []
    times_emulated_bfloat16 = suite.settings.timed and device == "cpu" and not remote and not has_bfloat16()
    membership, trials = Membership(sources.folder), 0
    for each_item in (problem_item(suite, item, sources) for item in suite.problems):
        transfer = each_item.transfer and Transfer(each_item.transfer, each_item.item, each_item.keys)
        rungs: list[Measured] = []
        for arena in (each_item.arena(*each, device, memory) for each in each_item.variations()):
            problems.append(problem := arena.problem)
            for item, label, written in contestants:
                entry, groups = item.entry(arena, label, written)
                membership.assign(entry, item.optimizer, groups)
                entry.remarks += [_SLOW_PRODUCTS] * (entry.multiplies_in_bfloat16 and times_emulated_bfloat16)
                entry.rule = item.rule(entry) if transfer else None
                entries.append(entry)
                trials += _trial_count(entry)
                if trials > MAX_TRIALS or len(problems) > MAX_PROBLEMS:
                    raise entry.place.error(
                        f"the suite has more than the limit of {MAX_TRIALS:,} trials or {MAX_PROBLEMS:,} problems"
                    )
            resolve_reference(problem.design, entries[-len(contestants) :], arena.places)
            if transfer and (problem.facts or not problem.is_script):
                rungs.append(Measured.of(entries[-len(contestants) :], membership.parameters(problem)))
        ladders += transfer.ladders(rungs) if transfer and rungs else []
    _check_unique([(problem.label, problem.place) for problem in problems])
    if all(problem.facts for problem in problems if problem.is_script):
        membership.refuse_unmatched()
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    plan = Plan(
        sources.folder, sources.imports.sources, problems, entries, machine.versions(), machine.hardware(device), gpus
    )
    plan.ladders, plan.has_idle_gpu = ladders, device == "cpu" and torch.cuda.is_available()
    if suite.power_law:
        names = dict.fromkeys(entry.schedule for entry in entries if not entry.problem.is_script)
        schedules = {name: load_schedule(name, sources.folder) for name in names}
        plan.power_law = read_power_law(suite.power_law, problems, [label for _, label, _ in contestants], schedules)
    return plan
