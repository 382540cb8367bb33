"""Making a baseline, and checking the code as it is now against one."""

import statistics
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from psgd_bench.common.git import revision
from psgd_bench.results.analysis.caveats import ENOUGH_SEEDS
from psgd_bench.results.analysis.direction import direction_doubt, is_maximised
from psgd_bench.results.analysis.gate import judge, second_looks
from psgd_bench.results.analysis.gate.costs import SPEEDS
from psgd_bench.results.analysis.gate.finding import Finding, measured
from psgd_bench.results.storage.baseline import (
    Baseline,
    BaselineEntry,
    Seed,
    check_replaceable,
    read_baseline,
    write_baseline,
)
from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.storage.records import Trial, finite_or_none
from psgd_bench.results.text.check_output import history_record
from psgd_bench.results.text.commands import trial_with
from psgd_bench.results.wandb.runs import check_uploads
from psgd_bench.runners.folders import exclusive_store, locked
from psgd_bench.runners.gate_trials import TIMED_SEEDS, Frozen, Measurer
from psgd_bench.runners.planning.plan import Plan, PlannedEntry
from psgd_bench.runners.progress import say
from psgd_bench.runners.rounds.contest import Wanted
from psgd_bench.runners.session import Session, planned
from psgd_bench.runners.tracking import Mirror, wandb_settings
from psgd_bench.runners.workers import calls
from psgd_bench.runners.workers.local import Pool
from psgd_bench.suites.format.schema import SHIPPED, Suite

# A baseline's reserve has this many times the suite's seeds. Stacked ones cost little, so they make a total of 64.
_RESERVE_FACTOR, _STACKED_SEEDS = 3, 64
# The twins that a second look runs of each timed seed, and of each seed that looks harmed.
_RETIMING_TWINS, _SUSPECTS_TWINS = range(1, 3), range(3, 9)
# By the labels of problem and contestant, the suite's entry, or why it is skipped.
Matched = dict[tuple[str, str], PlannedEntry | str]


def _portable(value: Any) -> Any:
    """Strict JSON has no infinity, so it is written as text."""
    if isinstance(value, dict):
        return {key: _portable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_portable(item) for item in value]
    return {"float": str(value)} if isinstance(value, float) and finite_or_none(value) is None else value


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        return (
            float(value["float"])
            if value.keys() == {"float"}
            else {key: _restored(item) for key, item in value.items()}
        )
    return [_restored(item) for item in value] if isinstance(value, list) else value


def _as_written(entry: PlannedEntry, data: str) -> dict[str, Any]:
    """What the suite says of an entry. Defaults are left out: a change to one is a change to the code."""
    problem = entry.problem
    written = {
        "problem": problem.name,
        "problem options": problem.written,
        "data": data,
        "steps": entry.steps,
        "dtype": problem.dtype,
        "optimizer": entry.name,
        "options": entry.written,
        "tuned": sorted(entry.axes),
        "schedule": entry.schedule,
        "warmup": entry.warmup,
        "seeds": problem.seeds,
    }
    later = {"recipe": entry.written_recipe, "score": problem.score, "train_for": problem.design.train_for}
    return _portable(written | {name: value for name, value in later.items() if value})


def _data_digests(session: Session, baseline: Baseline | None = None) -> dict[str, str]:
    """By the problem's label."""
    frozen = {entry.problem: entry.suite.get("data") for entry in baseline.entries} if baseline else {}
    return {
        problem.label: session.planner.call(calls.data_digest, problem, session.plan.folder, frozen.get(problem.label))
        for problem in session.plan.problems
    }


def _environment(plan: Plan) -> dict[str, Any]:
    return {**plan.versions, **plan.hardware}


def _threads(environment: dict[str, Any]) -> int:
    count = environment.get("threads per trial")
    return count if isinstance(count, int) and count > 0 else 1


def _recorded(session: Session, frozen: Frozen, reserve: int | None) -> tuple[Wanted, Wanted, Wanted]:
    """The suite's seeds, their twins and the reserve."""
    count = frozen.entry.problem.seeds
    if reserve is None:
        reserve = max(_RESERVE_FACTOR * count, _STACKED_SEEDS - count if session.stacks(frozen.entry) else 0)
    return frozen.wanted(range(count)), frozen.wanted(range(count), [1]), frozen.wanted(range(count, count + reserve))


def _seeds(wanted: Wanted, outcomes: Measurer, maximize: bool) -> list[Seed]:
    return [Seed.of(trial.seed, outcomes[trial]).judged(maximize) for _, trial in wanted]


def _baseline_entry(recorded: tuple[Wanted, Wanted, Wanted], outcomes: Measurer, data: dict[str, str]) -> BaselineEntry:
    entry, first = recorded[0][0]
    options = {key: value for key, value in first.options.items() if key not in entry.defaulted}
    if "warmup" in entry.axes:
        options["warmup"] = first.setting("warmup")
    maximize = is_maximised(entry.problem.maximize, (outcomes[trial] for _, trial in recorded[0]))
    seeds, twins, reserve = (_seeds(wanted, outcomes, maximize) for wanted in recorded)
    for seed, twin in zip(seeds, twins):
        for name in SPEEDS:
            times = measured([seed, twin], name)
            setattr(seed, name, float(f"{statistics.fmean(times):.3g}") if times else None)
    return BaselineEntry(
        problem=entry.problem.label,
        optimizer=entry.label,
        suite=_as_written(entry, data[entry.problem.label]),
        options=_portable(options),
        seeds=seeds,
        maximize=maximize,
        twins=[run.score and float(f"{run.score:.9g}") for run in twins],
        reserve=[run.score and float(f"{run.score:.9g}") for run in reserve],
    )


def make_baseline(
    suite: Suite, path: Path, folder: Path, workers: int | None, device: str, reserve: int | None = None
) -> list[str]:
    """Tune, run the winners and write the file. If trials fail, nothing is written and their errors are returned.

    Tuning trials are kept in the folder's store; the winners run afresh, as they will in a check.
    """
    check_replaceable(path)
    with planned(suite, device) as session:
        data = _data_digests(session)
        contest, pool = session.contest(session.reuse(None)), session.pool(workers)
        session.probes.examine(session.existing_store(folder))
        session.cleanup.enter_context(locked(folder))
        tuner = session.dispatcher(pool, session.store_for_trials(folder))
        for round_ in contest.tuning_rounds(tuner.outcomes):
            tuner.complete(round_.title, round_.wanted, round_.timed)
        if failed := [entry for entry in contest.entries if entry.has_failed]:
            return [f"{entry.planned}: {tuner.outcomes[entry.tune[0].key].error}" for entry in failed]
        environment = _environment(session.plan)
        outcomes = Measurer(session, pool, _threads(environment))
        finals = [_recorded(session, Frozen(e.planned, e.winner()), reserve) for e in contest.entries]
        wanted = [item for seeds, _, _ in finals for item in seeds]
        # Apart from their twins, the seeds form the stacks that they will in a check.
        outcomes.run_timing_the_first(wanted)
        outcomes.run_timing_the_first([item for _, twins, _ in finals for item in twins], "twins")
        outcomes.run("reserve seeds", [item for _, _, spare in finals for item in spare], timed=False)
    entries, errors, doubts = [_baseline_entry(recorded, outcomes, data) for recorded in finals], [], {}
    for recorded, frozen in zip(finals, entries):
        entry, ended = recorded[0][0][0], [outcomes[trial] for items in recorded for _, trial in items]
        errors += [f"{entry}: {outcome.error}" for outcome in ended if not outcome.finished][:1]
        if count := sum(seed.status == "diverged" for seed in frozen.seeds):
            say(f"warning: {entry} diverged on {count} of {len(frozen.seeds)} seeds")
    for running in contest.entries:
        for remark in [*running.remarks(), *running.edge_warnings()]:
            say(f"warning: {running.planned}: {remark}")
    for problem in session.plan.problems:
        trials = [t for e in contest.entries if e.planned.problem.label == problem.label for t in e.tune]
        known = [tuner.outcomes[t.key] for t in trials] + [outcomes[t] for e, t in wanted if e.problem is problem]
        if doubt := direction_doubt(problem.maximize, known):
            doubts[problem.label] = doubt
            say(f"warning: {problem.label}: {doubt}")
    if (fewest := min(problem.seeds for problem in session.plan.problems)) < ENOUGH_SEEDS:
        say(f"warning: with {fewest} seeds a check sees only large changes; 8 or more are advised")
    if not errors:
        write_baseline(Baseline(suite=suite.name, environment=environment, entries=entries, doubts=doubts), path)
    return errors


def _mismatch(frozen: BaselineEntry, written: dict[str, Any]) -> str | None:
    for name in written | frozen.suite:
        if frozen.suite.get(name) != written.get(name):
            return f"{name}: {frozen.suite.get(name)} in the baseline, {written.get(name)} in the suite"
    is_whole = [seed.seed for seed in frozen.seeds] == list(range(written["seeds"]))
    return None if is_whole else "its list of seeds is damaged"


def _matched(session: Session, baseline: Baseline, path: Path) -> Matched:
    """Raises StoreError if the baseline is of another suite."""
    frozen = {(entry.problem, entry.optimizer): entry for entry in baseline.entries}
    data = _data_digests(session, baseline)
    found: Matched = {}
    for entry, skipped in zip(session.plan.entries, session.find_skips(session.plan.entries)):
        labels = (entry.problem.label, entry.label)
        if entry.unmeasured and labels in frozen:  # The steps were measured once, and are frozen with the rest.
            steps = frozen[labels].suite.get("steps")
            entry = entry.lasting(steps) if isinstance(steps, int) and steps > 0 else entry
        found[labels] = skipped or entry
        if labels in frozen:
            cause = _mismatch(frozen[labels], _as_written(entry, data[entry.problem.label]))
        else:
            cause = None if skipped else "the baseline doesn't have it"
        if cause:
            raise StoreError(f"{path} doesn't match the suite: {entry}: {cause}. Renew it with `psgd-bench baseline`")
    return found


def _check_direction(frozen: BaselineEntry, maximize: bool) -> None:
    """A baseline that was tuned the other way guards the worst setting. An earlier release minimised every score."""
    if maximize != bool(frozen.maximize):
        way = "highest" if frozen.maximize else "lowest"
        cause = f"the baseline tuned {frozen.optimizer} on {frozen.problem} for the {way} score, which is now the worst"
        if frozen.maximize is not None:
            raise StoreError(f"{cause}. Renew it with `psgd-bench baseline`")
        say(f"warning: {cause}; renew it")


def _command(suite: Suite, entry: PlannedEntry, trial: Trial) -> str:
    """It sets what was tuned, and whatever else the baseline has frozen at a value that the suite no longer gives."""
    settings = {name: value for name, value in trial.options.items() if entry.options.get(name, value) != value}
    settings |= {name: trial.setting(name) for name in entry.axes if name.rpartition(".")[0] not in settings}
    settings |= {"steps": trial.steps} if entry.problem.design.train_for else {}
    named = suite.path.stem if suite.path.parent == SHIPPED else suite.path
    return trial_with(named, entry.problem.label, entry.label, trial.seed, settings)


def _first_finding(before: BaselineEntry, wanted: Wanted, outcomes: Measurer) -> Finding:
    ended = [outcomes[trial] for _, trial in wanted]
    maximize = is_maximised(wanted[0][0].problem.maximize, ended)
    if any(outcome.metric for outcome in ended) and before.suite.get("tuned"):
        _check_direction(before, maximize)
    before = before.model_copy(update={"seeds": [seed.judged(maximize) for seed in before.seeds]})
    error = next(filter(None, (outcome.error for outcome in ended)), None)
    return Finding(before, _seeds(wanted, outcomes, maximize), error, maximize)


def _look_again(present: list[tuple[Frozen, Finding]], outcomes: Measurer, tolerances: dict[str, float]) -> None:
    further = []
    for (frozen, finding), look in zip(present, second_looks([finding for _, finding in present], tolerances)):
        count = len(finding.now)
        reserve = frozen.wanted(range(count, count + look.reserve * len(finding.before.reserve)))
        retimed = frozen.wanted(range(min(count, look.timing * TIMED_SEEDS)), _RETIMING_TWINS)
        further.append((reserve, frozen.wanted(look.twins, _SUSPECTS_TWINS), retimed))
    outcomes.run("a second look at scores", [item for own in further for item in own[0] + own[1]], timed=False)
    outcomes.run("a second look at speed", [item for own in further for item in own[2]], timed=True)
    for (_, finding), own in zip(present, further):
        finding.reserve, finding.twins, finding.retimed = (_seeds(wanted, outcomes, finding.maximize) for wanted in own)
        errors = (outcomes[trial].error for wanted in own for _, trial in wanted)
        finding.error = finding.error or next(filter(None, errors), None)


def measure_against(session: Session, pool: Pool, baseline: Baseline, matched: Matched) -> list[Finding]:
    suite, threads, tolerances = session.suite, _threads(baseline.environment), session.suite.tolerances.model_dump()
    outcomes, entries = (
        Measurer(session, pool, threads),
        [matched.get((e.problem, e.optimizer)) for e in baseline.entries],
    )
    # What a preset has gained since is not frozen.
    frozen = {
        index: Frozen(entry, entry.defaults | _restored(before.options))
        for index, (entry, before) in enumerate(zip(entries, baseline.entries))
        if isinstance(entry, PlannedEntry)
    }
    wanted = {index: frozen[index].wanted(range(len(baseline.entries[index].seeds))) for index in frozen}
    outcomes.run_timing_the_first([item for items in wanted.values() for item in items])
    findings = [
        _first_finding(before, wanted[index], outcomes)
        if isinstance(entry, PlannedEntry)
        else Finding(before, [], entry, bool(before.maximize))
        for index, (entry, before) in enumerate(zip(entries, baseline.entries))
    ]
    present = [(frozen[index], findings[index]) for index in frozen]
    _look_again(present, outcomes, tolerances)
    judge(findings, tolerances, threads)
    for settings, finding in present:
        if finding.culprits:
            finding.command = _command(suite, settings.entry, settings.trial(finding.culprits[0]))
    return findings


def check(suite: Suite, path: Path, folder: Path, workers: int | None, device: str, wandb: str | None) -> list[Finding]:
    """Run the baseline's settings afresh, judge them, and record the check in the folder's store."""
    baseline, tracking = read_baseline(path), wandb_settings(suite, wandb)
    with planned(suite, device) as session:
        matched = _matched(session, baseline, path)
        store = session.cleanup.enter_context(exclusive_store(folder))
        environment = _environment(session.plan)
        for name in ("torch", "device", "processor"):
            if baseline.environment.get(name) != environment[name]:
                say(f"note: the baseline's {name} was {baseline.environment.get(name)}; here it is {environment[name]}")
        if not all(entry.twins for entry in baseline.entries):
            say(f"note: {path} is from an earlier release. Renew it to judge the mean step, and single seeds closely")
        for problem in session.plan.problems:  # A gate that faces the wrong way calls a collapse an improvement.
            if problem.maximize is None and problem.label in baseline.doubts:
                say(f"warning: {problem.label}: {baseline.doubts[problem.label]}")
        session.probes.examine(store)
        session.probes.save(store)
        findings = measure_against(session, session.pool(workers), baseline, matched)
        record = {"suite": suite.name, "time": datetime.now(UTC).isoformat(timespec="seconds")}
        record |= revision([Path.cwd()] if suite.path.parent == SHIPPED else [suite.path.parent, Path.cwd()])
        store.add_check(record | {"environment": environment, "wandb": tracking, **history_record(findings)})
        with Mirror(store, tracking) as mirror:
            mirror.finish(check_uploads(store.checks(), mirror.sent))
    return findings
