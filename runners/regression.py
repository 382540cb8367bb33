"""Making a baseline, and checking the code as it is now against one."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from psgd_bench.common.git import revision
from psgd_bench.results.analysis.caveats import ENOUGH_SEEDS
from psgd_bench.results.analysis.direction import direction_doubt, is_maximised
from psgd_bench.results.analysis.gate import Finding, judge
from psgd_bench.results.storage.baseline import (
    Baseline,
    BaselineEntry,
    Seed,
    check_replaceable,
    read_baseline,
    write_baseline,
)
from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.storage.records import Outcome, Trial, finite_or_none
from psgd_bench.results.text.check_output import history_record
from psgd_bench.results.text.commands import trial_with
from psgd_bench.results.wandb.runs import check_uploads
from psgd_bench.runners.folders import exclusive_store, locked
from psgd_bench.runners.planning.plan import Plan, PlannedEntry
from psgd_bench.runners.progress import say
from psgd_bench.runners.rounds.contest import Wanted
from psgd_bench.runners.rounds.dispatch import Dispatcher
from psgd_bench.runners.session import Session, planned
from psgd_bench.runners.tracking import Mirror, wandb_settings
from psgd_bench.runners.workers import calls
from psgd_bench.runners.workers.local import Pool
from psgd_bench.suites.format.schema import SHIPPED, Suite

# Speed needs trials that run alone, but few of them. The other seeds may be stacked.
_TIMED_SEEDS = 3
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


def _measure(dispatcher: Dispatcher, wanted: Wanted) -> dict[str, Outcome]:
    timed_seeds = _TIMED_SEEDS if dispatcher.suite.settings.timed else 0
    # Seed by seed, so that a slow spell of the machine can't hit all the timings of one contestant.
    by_seed = sorted(wanted, key=lambda item: item[1].seed)
    for title, is_timed in (("timed trials", True), ("untimed trials", False)):
        if chosen := [(entry, trial) for entry, trial in by_seed if (trial.seed < timed_seeds) == is_timed]:
            dispatcher.complete(title, chosen, is_timed)
    return dispatcher.outcomes


def _final(entry: PlannedEntry, options: dict[str, Any], seed: int) -> Trial:
    """The gate looks at no curves, so it evaluates as seldom as tuning does."""
    return entry.trial(options, seed, "final", with_curve=False)


def _environment(plan: Plan) -> dict[str, Any]:
    return {**plan.versions, **plan.hardware}


def make_baseline(suite: Suite, path: Path, folder: Path, workers: int | None, device: str) -> list[str]:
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
        finals = [
            (e.planned, [_final(e.planned, e.winner(), seed) for seed in range(e.planned.problem.seeds)])
            for e in contest.entries
        ]
        wanted = [(entry, trial) for entry, trials in finals for trial in trials]
        outcomes = _measure(session.dispatcher(pool, None, yardstick=True), wanted)
    entries, errors, doubts = [], [], {}
    for entry, trials in finals:
        options = {key: value for key, value in trials[0].options.items() if key not in entry.defaulted}
        if "warmup" in entry.axes:
            options["warmup"] = trials[0].setting("warmup")
        maximize = is_maximised(entry.problem.maximize, (outcomes[trial.key] for trial in trials))
        seeds = [Seed.of(trial.seed, outcomes[trial.key]).judged(maximize) for trial in trials]
        entries.append(
            BaselineEntry(
                problem=entry.problem.label,
                optimizer=entry.label,
                suite=_as_written(entry, data[entry.problem.label]),
                options=_portable(options),
                seeds=seeds,
                maximize=maximize,
            )
        )
        errors += [f"{entry}: {outcomes[t.key].error}" for t in trials if not outcomes[t.key].finished][:1]
        if count := sum(seed.status == "diverged" for seed in seeds):
            say(f"warning: {entry} diverged on {count} of {len(seeds)} seeds")
    for running in contest.entries:
        for remark in [*running.remarks(), *running.edge_warnings()]:
            say(f"warning: {running.planned}: {remark}")
    for problem in session.plan.problems:
        trials = [t for e in contest.entries if e.planned.problem.label == problem.label for t in e.tune]
        known = [tuner.outcomes[t.key] for t in trials] + [outcomes[t.key] for e, t in wanted if e.problem is problem]
        if doubt := direction_doubt(problem.maximize, known):
            doubts[problem.label] = doubt
            say(f"warning: {problem.label}: {doubt}")
    if (fewest := min(problem.seeds for problem in session.plan.problems)) < ENOUGH_SEEDS:
        say(f"warning: with {fewest} seeds a check sees only large changes; 8 or more are advised")
    if not errors:
        environment = _environment(session.plan)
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


def measure_against(session: Session, pool: Pool, baseline: Baseline, matched: Matched) -> list[Finding]:
    def wanted_for(frozen: BaselineEntry) -> Wanted:
        entry = matched.get((frozen.problem, frozen.optimizer))
        if not isinstance(entry, PlannedEntry):
            return []
        options = entry.defaults | _restored(frozen.options)  # What a preset has gained since is not frozen.
        return [(entry, _final(entry, options, seed.seed)) for seed in frozen.seeds]

    wanted = [wanted_for(frozen) for frozen in baseline.entries]
    outcomes = _measure(session.dispatcher(pool, None, yardstick=True), [item for items in wanted for item in items])
    findings = []
    for frozen, items in zip(baseline.entries, wanted):
        skipped = matched.get((frozen.problem, frozen.optimizer))
        errors = [skipped] if isinstance(skipped, str) else [outcomes[trial.key].error for _, trial in items]
        seeds = [Seed.of(trial.seed, outcomes[trial.key]) for _, trial in items]
        maximize = bool(items) and is_maximised(items[0][0].problem.maximize, (outcomes[t.key] for _, t in items))
        has_scores = any(outcomes[trial.key].metric for _, trial in items)
        if has_scores and frozen.suite.get("tuned"):
            _check_direction(frozen, maximize)
        frozen = frozen.model_copy(update={"seeds": [seed.judged(maximize) for seed in frozen.seeds]})
        judged = [seed.judged(maximize) for seed in seeds]
        findings.append(Finding(frozen, judged, next(filter(None, errors), None), maximize))
    judge(findings, session.suite.tolerances.model_dump())
    for finding, items in zip(findings, wanted):
        if finding.culprits:
            finding.command = _command(session.suite, *items[finding.culprits[0]])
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
