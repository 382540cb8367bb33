"""One trial of a suite in this process, as `psgd-bench trial` runs it. Nothing is stored.

Workers have PYTHONHASHSEED=0. Code that depends on the order of a set of strings needs that here too, to end the same.
"""

import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from psgd_bench.common.files import replacing
from psgd_bench.common.names import chosen_label, match, unknown
from psgd_bench.results.analysis.diagnostics import is_diagnostic
from psgd_bench.results.analysis.direction import by_name
from psgd_bench.results.analysis.study import Study, scored_index
from psgd_bench.results.formatting import number, size
from psgd_bench.results.storage import parsing
from psgd_bench.results.storage.errors import NoStore, StoreError, WriteError
from psgd_bench.results.storage.records import (
    AXES,
    OF_GROUP,
    Outcome,
    Point,
    Result,
    ScriptFacts,
    Trial,
    group_setting,
    searched_rate,
)
from psgd_bench.results.storage.store import Store
from psgd_bench.results.text.endings import cause_text
from psgd_bench.runners.optimizers.axes import Setting
from psgd_bench.runners.optimizers.spaces import ROLE_RATES
from psgd_bench.runners.planning.devices import choose_device
from psgd_bench.runners.planning.membership import Membership
from psgd_bench.runners.planning.options import Known, Nodes
from psgd_bench.runners.planning.plan import PlannedEntry, PlannedProblem, with_elements
from psgd_bench.runners.planning.planner import optimizer_items
from psgd_bench.runners.planning.preflight import find_skips
from psgd_bench.runners.planning.problems import Arena
from psgd_bench.runners.planning.scripts import problem_item
from psgd_bench.runners.planning.sources import Sources
from psgd_bench.runners.progress import say
from psgd_bench.runners.provenance.gpu_modes import make_gpu_exact
from psgd_bench.runners.provenance.machine import describe_machine
from psgd_bench.runners.scripts.examination import examine
from psgd_bench.runners.scripts.execution import ScriptExecution, orders_for
from psgd_bench.runners.training.building import make_problem, new_instance
from psgd_bench.runners.training.jobs import Examined, Job, ScriptJob
from psgd_bench.runners.training.loop import Training
from psgd_bench.runners.training.parts import load_classes, problem_reference
from psgd_bench.runners.training.schedules import load_schedule
from psgd_bench.runners.training.solo import Solo
from psgd_bench.suites.errors import Place, SuiteError
from psgd_bench.suites.format.document import Node, parse
from psgd_bench.suites.format.options import read
from psgd_bench.suites.format.schema import Item, NonNegative, RecipeSettings, Suite
from psgd_bench.suites.problem import USAGE

_RECIPE_KEYS = [*RecipeSettings.model_fields, "groups"]


@dataclass
class Request:
    label: str
    problem: str | None
    seed: int | None
    trial_id: str | None
    # Each is KEY=VALUE.
    assignments: Sequence[str]
    device: str


@dataclass
class _Stored:
    """The trials of a contestant on one problem, in the suite as last run."""

    tuned: list[str]
    finals: list[Trial]
    trials: dict[str, tuple[Trial, Outcome]]
    repeats: int = 1


@dataclass
class Replay:
    entry: PlannedEntry
    trial: Trial
    folder: Path
    imports: list[str]
    # How the same trial ended in the store, if it is there.
    stored: Outcome | None


def _read_stored(out: Path, label: str) -> dict[str, _Stored]:
    """By problem."""
    try:
        with Store(out) as store:
            entries = [entry for entry in Study(store).entries if entry.label == label] if store.manifest() else []
            return {
                entry.problem: _Stored(
                    entry.tuned,
                    [run.trial for run in entry.final],
                    {run.id: (run.trial, run.outcome) for run in entry.tune + entry.final + entry.speedup},
                    len(entry.searches) or 1,
                )
                for entry in entries
            }
    except NoStore:
        return {}


def _settable(keys: Known) -> Known:
    return {key: option for key, option in keys.items() if key != "label"}


def _key_and_text(assignment: str) -> tuple[str, str]:
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not (key and equals and text):
        raise SuiteError(f"--set takes KEY=VALUE, as in lr=0.01, got {assignment!r}")
    return key, text


def _assigned(assignments: Sequence[str], of_optimizer: Known, of_problem: Known) -> tuple[Nodes, Nodes]:
    """The nodes for the optimizer and for the problem. Where both have a key, it is the optimizer's."""
    optimizer: Nodes = {}
    problem: Nodes = {}
    recipe: Nodes = {}
    for assignment in itertools.filterfalse(_is_for_a_group, assignments):
        key, text = _key_and_text(assignment)
        place = Place("--set", 0, key)
        node, (scope, _, name) = parse(text, "--set", key)[0].placed(place), key.partition(".")
        if not name or name.isdigit():  # As in betas.0
            scope, name = "", key
        name = "lr" if name == "lr_params" else name
        scopes = {
            "optimizer": (optimizer, of_optimizer),
            "recipe": (recipe, _RECIPE_KEYS),
            "problem": (problem, of_problem),
        }
        candidates = [each for title, each in scopes.items() if scope in ("", title)]
        found = next(((nodes, known) for nodes, valid in candidates if (known := match(name, valid))), None)
        if found is None:
            raise place.error(
                unknown("key", name, [key for _, valid in candidates or scopes.values() for key in valid])
            )
        found[0][found[1]] = node
    return optimizer | ({"recipe": Node(recipe, Place("--set", 0, "recipe"))} if recipe else {}), problem


def _problem_label(request: Request, labels: list[str], stored: dict[str, _Stored], out: Path) -> str:
    if request.trial_id:
        labels = [label for label in labels if label in stored and request.trial_id in stored[label].trials]
        if not labels:
            raise StoreError(
                f"{out} has no trial {request.trial_id!r} of {request.label}; the table `trials` lists them"
            )
    if request.problem is None and len(labels) > 1 and not request.trial_id:
        raise SuiteError(f"the suite has several problems; choose one with --problem: {', '.join(labels)}")
    return chosen_label("problem", request.problem or labels[0], labels, SuiteError)


def _sets_steps(request: Request) -> bool:
    return any(assignment.partition("=")[0].strip().endswith("steps") for assignment in request.assignments)


def _refuse_overridden(for_problem: Nodes, entry: PlannedEntry, arena: Arena) -> None:
    """The optimizer's own key wins over the problem's, so setting that would do nothing."""
    as_set = {"steps": arena.problem.steps, "schedule": arena.schedule, "warmup": arena.warmup}
    as_run = {"steps": entry.steps, "schedule": entry.schedule, "warmup": entry.written_warmup}
    for key in (key for key in as_set if key in for_problem and as_set[key] != as_run[key]):
        raise for_problem[key].error(f"{entry.label} has its own {key}, which wins; use --set {key}=VALUE")


def _is_for_a_group(assignment: str) -> bool:
    return OF_GROUP in assignment.partition("=")[0]


def _of_groups(assignments: Sequence[str], entry: PlannedEntry) -> Setting:
    """The values that are given for the rates of roles, and for the settings that groups tune."""
    values, valid = {}, [*entry.tuned_in_groups, *ROLE_RATES]
    for key, text in map(_key_and_text, filter(_is_for_a_group, assignments)):
        node = parse(text, "--set", key)[0].placed(Place("--set", 0, key))
        if not (name := match(key, valid)):
            raise node.error(unknown("key", key, valid))
        is_number = name in ROLE_RATES or isinstance(entry.axes[name].values[0], float)
        values[name] = read(node, NonNegative if is_number else Any)
    return values


def _trial(request: Request, entry: PlannedEntry, stored: _Stored, out: Path) -> Trial:
    earlier = stored.trials[request.trial_id][0] if request.trial_id else None
    seed = request.seed if request.seed is not None else earlier.seed if earlier else 0
    if earlier and not request.assignments:
        return replace(earlier, seed=seed, context=entry.problem.context | entry.context)
    # Final seeds take turns among the winners of the repeats.
    source = earlier or (stored.finals[seed % min(stored.repeats, len(stored.finals))] if stored.finals else None)
    known = {name: source.setting(name) for name in stored.tuned} if source else {}
    # A release that tuned fewer settings by default ran the others at their presets.
    presets = {name: value for name, value in entry.start.items() if entry.axes[name].may_widen and name != "lr"}
    set_here = _of_groups(request.assignments, entry)
    known = (presets if source else {}) | (with_elements(earlier.options) if earlier else {}) | known | set_here
    if entry.unmeasured and not source:
        raise StoreError(f"{out} has no measured steps for {entry}. Run the suite first, or give --set steps=N")
    if source and (entry.unmeasured or (source.phase == "speedup" and not _sets_steps(request))):
        entry = entry.lasting(source.steps)
    if missing := [name for name in entry.axes if name not in known]:
        raise StoreError(
            f"{out} has no tuned {missing[0]} for {entry}. Run the suite first, name its results with --out, "
            f"or give --set {missing[0]}=VALUE"
        )
    return entry.trial(
        {name: known[name] for name in entry.axes} | set_here, seed, earlier.phase if earlier else "final"
    )


def _script_facts(problem: PlannedProblem, folder: Path, out: Path) -> ScriptFacts:
    """From the results, unless the script has changed. An error of the script's shows in the message."""
    known = None
    with suppress(NoStore), Store(out) as store:
        known = store.memo(problem.script_key, parsing.script_facts)
    say(f"checking {problem.label} with its own optimizer")
    (result,) = examine(problem.check_job(folder, known, "length"))
    assert isinstance(result, Examined) and result.facts
    return result.facts


def prepare(suite: Suite, out: Path, request: Request) -> Replay:
    """Only the chosen problem's data is loaded. The working directory becomes the suite's folder."""
    where = out.absolute()
    os.chdir(suite.path.parent)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # As in a worker, whose rounding this is to repeat.
    make_gpu_exact()
    sources = Sources(suite.path.parent, suite.imports)
    contestants = {label: (item, own) for item in optimizer_items(suite, sources) for label, own in item.contestants}
    request = replace(request, label=chosen_label("contestant", request.label, contestants, SuiteError))
    items = [problem_item(suite, item, sources) for item in suite.problems]
    problems = {label: (item, nodes) for item in items for label, nodes in item.variations()}
    stored = _read_stored(where, request.label)
    problem = _problem_label(request, list(problems), stored, out)
    (optimizer_item, written), (chosen, nodes) = contestants[request.label], problems[problem]
    for_optimizer, for_problem = _assigned(request.assignments, *map(_settable, (optimizer_item.keys, chosen.keys)))
    make_arena = partial(
        chosen.arena, problem, nodes | for_problem, *choose_device(request.device, False, suite, sources)
    )
    if (arena := make_arena()).problem.is_script:
        sources.script_facts[arena.problem.script_key] = _script_facts(arena.problem, sources.folder, where)
        arena = make_arena()
    arena.overrides = [*arena.overrides, Item(request.label, Place("--set", 0), for_optimizer)]
    earlier = stored.get(problem, _Stored([], [], {}))
    if searched_rate(earlier.tuned):  # Another rate keeps the other tuned settings.
        arena.problem.has_implied_budget = False
    entry, groups = optimizer_item.entry(arena, request.label, written)
    _refuse_overridden(for_problem, entry, arena)
    Membership(sources.folder).assign(entry, optimizer_item.optimizer, groups)
    trial = _trial(request, entry, earlier, out)
    if reason := find_skips([entry], sources.folder, [])[0]:
        raise SuiteError(f"{entry} can't run: {reason}")
    for remark in filter(None, [*entry.remarks, entry.warmup_remark()]):
        say(f"warning: {remark}")
    outcomes = {each.identity: outcome for each, outcome in earlier.trials.values()}
    is_as_tuned = entry.axes and not (request.assignments or request.trial_id)
    if is_as_tuned and outcomes and replace(trial, seed=0).identity not in outcomes:
        say("warning: the suite has changed since these settings were tuned")
    return Replay(entry, trial, sources.folder, sources.imports.sources, outcomes.get(trial.identity))


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={number(value, 6)}" for name, value in values.items())


def _costs(outcome: Outcome) -> str:
    step = f"{1000 * (outcome.seconds or 0) / max(outcome.steps, 1):.3g} ms a step"
    return f"{outcome.gradients + outcome.hvps:,} evaluations, {size(outcome.state_bytes)} of state, {step}"


def _conclusion(outcome: Outcome, stored: Outcome | None, best_step: int | None, device: str) -> str:
    if outcome.status == "ok" and best_step:
        text = f"ok: {outcome.metric} {outcome.score!r} at step {best_step:,}, its best in {outcome.steps:,} steps"
    elif outcome.status == "ok":
        text = f"ok: {outcome.metric} {outcome.score!r} after {outcome.steps:,} steps"
    else:
        text = f"{outcome.status} at step {outcome.steps:,}"
        text += f": {cause_text(outcome.divergence, outcome, outcome.metric or 'score')}" * bool(outcome.divergence)
    if stored is None:
        return text
    if (stored.status, stored.score) == (outcome.status, outcome.score):
        return f"{text}, as stored"
    if stored.status == outcome.status == "diverged":
        return f"{text}. The stored trial diverged too, at step {stored.steps:,}"
    earlier = f"had {stored.score!r}" if stored.status == "ok" else f"is {stored.status}"
    if stored.seconds is None:
        cause = "it ran in a stack, which rounds differently"
    elif device == "cuda":
        cause = "some kernels of a GPU sum in any order, so a trial there need not repeat even if nothing has changed"
    else:
        cause = "its code, data or machine may differ"
    return f"{text}. The stored trial {earlier}; {cause}"


def _heading(replay: Replay) -> str:
    trial = replay.trial
    chosen = {name: value for name, value in trial.options.items() if name not in replay.entry.defaulted}
    of_groups = [*replay.entry.tuned_in_groups, *(group_setting("lr_scale", [role]) for role in trial.lr_scales)]
    chosen |= {name: trial.setting(name) for name in of_groups}
    return f"{replay.entry}, seed {trial.seed}: {_pairs(chosen)}".removesuffix(": ")


def _point_line(point: Point) -> str:
    metrics = {name: x for name, x in point.items() if not (name in AXES or is_diagnostic(name))}
    return f"step {point['step']}: {_pairs(metrics)}"


def _ending(replay: Replay, result: Result) -> str:
    """The best point is shown again, as it gets its test metrics only now."""
    planned, outcome = replay.entry.problem, result.outcome
    is_best = result.trial.select != "last" and outcome.status == "ok"
    best = result.curve[scored_index(result.trial, outcome, result.curve)] if is_best else {}
    maximize = planned.maximize if planned.has_direction else by_name(outcome.metric or "") is not False
    conclusion = _conclusion(outcome.judged(maximize), replay.stored, best.get("step"), result.trial.context["device"])
    lines = [_costs(outcome), conclusion]
    return "\n".join([f"the best is {_point_line(best)}", *lines] if best else lines)


def run_script(replay: Replay, show: Callable[[str], None], save: Path | None, pdb: bool) -> bool:
    """It prints its own output, and its traceback. Returns whether it came to its end, or diverged."""
    planned, folder = replay.entry.problem, replay.folder
    if save and planned.facts and planned.facts.has_shards:
        raise SuiteError("--save can't gather a sharded model; have the script save it")
    show(_heading(replay))
    job = Job([replay.trial], folder, folder, replay.imports, script=ScriptJob(planned.facts))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as place:
        orders = replace(orders_for(job, Path(place)), save=save, pdb=pdb)
        result = ScriptExecution(job, lambda _: None, orders).run(sys.stdout)
    outcome = result.outcome
    show(_ending(replay, result) if outcome.finished else f"failed: {(outcome.error or '').splitlines()[-1]}")
    return outcome.finished


@dataclass
class Trained:
    solo: Solo
    # Where the best evaluation is selected, the model's state at that.
    best: dict[str, Any] | None = None

    def keep_as_best(self) -> None:
        self.best = deepcopy(self.solo.model.state_dict())


def train(replay: Replay, show: Callable[[str], None]) -> Trained:
    """An error of the problem or the optimizer passes through."""
    trial, folder, device = replay.trial, replay.folder, replay.trial.context["device"]
    show(_heading(replay))
    problem = make_problem(problem_reference(trial.problem), trial.problem_options, trial.dtype, device, folder)
    is_traced = USAGE in vars(problem) or trial.diagnostics
    if is_traced and not replay.entry.problem.built_in:  # Finding its head may change it.
        problem = new_instance(problem)
    solo, schedule = Solo(problem, trial, load_classes(trial, folder)), load_schedule(trial.schedule, folder)
    trained, machine = Trained(solo), describe_machine(device)
    training = Training(solo, schedule, lambda _, point: show(_point_line(point)), machine, "", trained.keep_as_best)
    for _ in training.steps():
        pass
    for result in filter(None, training.results()):
        show(_ending(replay, result))
    return trained


def save_model(trained: Trained, path: Path) -> None:
    """As it was evaluated, which for an average or a schedule-free optimizer isn't as it was trained."""
    try:
        with trained.solo.evaluating(), replacing(path) as file:
            torch.save(trained.best or trained.solo.model.state_dict(), file)
    except (OSError, RuntimeError) as error:
        raise WriteError(f"can't write {path}: {error}") from None
