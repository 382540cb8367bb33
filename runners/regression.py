"""Making a baseline, and checking the code as it is now against one."""

import subprocess
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from psgd_bench.results.baseline import Baseline, Frozen, Seed, check_replaceable, read_baseline, write_baseline
from psgd_bench.results.check_output import history_rows
from psgd_bench.results.gate import Finding, judge
from psgd_bench.results.records import Outcome, Trial, finite_or_none
from psgd_bench.results.store import StoreError
from psgd_bench.results.wandb_runs import check_uploads
from psgd_bench.runners.contest import Contest, skip_reasons
from psgd_bench.runners.dispatch import Dispatcher
from psgd_bench.runners.plan import Pair
from psgd_bench.runners.progress import say
from psgd_bench.runners.session import Session, exclusive_store, planned
from psgd_bench.runners.tracking import Mirror, wandb_settings
from psgd_bench.suites.schema import SHIPPED, Suite

# Speed needs trials that run alone, but few of them. The other seeds may be stacked.
_TIMED_SEEDS = 3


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


def _as_written(suite: Suite, pair: Pair) -> dict[str, Any]:
    """What the suite says of a pair. Defaults are left out: a change to one is a change to the code."""
    task = pair.task
    described = {
        "problem": task.name,
        "problem options": task.written,
        "data": task.context["data"],
        "steps": task.steps,
    }
    described |= {"dtype": task.dtype, "optimizer": pair.name, "options": pair.written, "tuned": sorted(pair.axes)}
    return _portable(described | {"schedule": pair.schedule, "warmup": pair.warmup, "seeds": suite.settings.seeds})


def _measure(dispatcher: Dispatcher, wanted: list[tuple[Pair, Trial]]) -> dict[str, Outcome]:
    timed = _TIMED_SEEDS if dispatcher.suite.settings.timed else 0
    # Seed by seed, so that a slow spell of the machine can't hit all the timings of one contestant.
    for title, is_timed in (("timed trials", True), ("untimed trials", False)):
        if chosen := sorted(
            (item for item in wanted if (item[1].seed < timed) == is_timed), key=lambda item: item[1].seed
        ):
            dispatcher.complete(title, chosen, is_timed)
    return dispatcher.outcomes


def _final(pair: Pair, options: dict[str, Any], seed: int) -> Trial:
    """The gate looks at no curves, so it evaluates as seldom as tuning does."""
    return replace(pair.trial(options, seed, "final"), eval_every=pair.task.tuning_eval_every)


def _dispatcher(session: Session, workers: int | None) -> Dispatcher:
    return Dispatcher(session.suite, session.plan, session.planner, session.pool(workers), store=None, yardstick=True)


def make_baseline(suite: Suite, path: Path, folder: Path, workers: int | None, device: str) -> list[str]:
    """Tune, run the winners and write the file. If trials fail, nothing is written and their errors are returned.

    Tuning trials are kept in the folder's store; the winners run afresh, as they will in a check.
    """
    check_replaceable(path)
    with planned(suite, device) as session:
        contest, dispatcher = Contest(suite, session.plan, session.planner, None), _dispatcher(session, workers)
        contest.tune(replace(dispatcher, store=session.cleanup.enter_context(exclusive_store(folder))))
        finals = [[_final(e.pair, trial.options, trial.seed) for trial in e.final] for e in contest.entrants]
        outcomes = _measure(
            dispatcher, [(e.pair, trial) for e, trials in zip(contest.entrants, finals) for trial in trials]
        )
    entries, errors = [], []
    for entrant, trials in zip(contest.entrants, finals):
        pair, name = entrant.pair, f"{entrant.pair.label} on {entrant.pair.task.label}"
        options = {key: value for key, value in trials[0].options.items() if key not in pair.defaulted}
        seeds = [Seed.of(trial.seed, outcomes[trial.key]) for trial in trials]
        entries.append(
            Frozen(
                problem=pair.task.label,
                optimizer=pair.label,
                suite=_as_written(suite, pair),
                options=_portable(options),
                seeds=seeds,
            )
        )
        errors += [f"{name}: {outcomes[t.key].error}" for t in trials if not outcomes[t.key].finished][:1]
        if count := sum(seed.status == "diverged" for seed in seeds):
            say(f"warning: {name} diverged on {count} of {len(seeds)} seeds")
    if suite.settings.seeds < 5:
        say(f"warning: with {suite.settings.seeds} seeds a check sees only large changes; 8 or more are advised")
    if not errors:
        write_baseline(Baseline(suite=suite.name, environment=session.plan.environment, entries=entries), path)
    return errors


def _matched(session: Session, baseline: Baseline, path: Path) -> dict[tuple[str, str], Pair | str]:
    """The suite's pairs, or why they are skipped. Raises StoreError if the baseline is of another suite."""
    frozen = {(entry.problem, entry.optimizer): entry for entry in baseline.entries}
    found: dict[tuple[str, str], Pair | str] = {}
    for pair, skipped in zip(session.plan.pairs, skip_reasons(session.plan.pairs, session.plan, session.planner)):
        key, cause = (pair.task.label, pair.label), None
        found[key] = skipped or pair
        if key in frozen:
            before, now = frozen[key].suite, _as_written(session.suite, pair)
            if name := next((name for name in now if before.get(name) != now[name]), None):
                cause = f"{name}: {before.get(name)} in the baseline, {now[name]} in the suite"
            if not cause and [seed.seed for seed in frozen[key].seeds] != list(range(session.suite.settings.seeds)):
                cause = "its list of seeds is damaged"
        elif not skipped:
            cause = "the baseline doesn't have it"
        if cause:
            raise StoreError(
                f"{path} doesn't match the suite: {pair.label} on {pair.task.label}: {cause}. "
                "Renew it with `psgd-bench baseline`"
            )
    return found


def _git(folder: Path, *arguments: str) -> str:
    try:
        return subprocess.run(
            ["git", *arguments], cwd=folder, capture_output=True, text=True, timeout=20, check=True
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def _revision(suite: Suite) -> dict[str, Any]:
    """The commit of the suite's repository; for a shipped suite, or one outside git, of the working directory's."""
    for folder in [Path.cwd()] if suite.path.parent == SHIPPED else [suite.path.parent, Path.cwd()]:
        if commit := _git(folder, "rev-parse", "HEAD"):
            return {"commit": commit, "dirty": bool(_git(folder, "status", "--porcelain", "--untracked-files=no"))}
    return {"commit": None, "dirty": False}


def measure_against(
    session: Session, dispatcher: Dispatcher, baseline: Baseline, pairs: dict[tuple[str, str], Pair | str]
) -> list[Finding]:
    wanted: list[list[tuple[Pair, Trial]]] = []
    for entry in baseline.entries:
        pair = pairs.get((entry.problem, entry.optimizer))
        wanted.append(
            [(pair, _final(pair, _restored(entry.options), s.seed)) for s in entry.seeds]
            if isinstance(pair, Pair)
            else []
        )
    outcomes, findings = _measure(dispatcher, [item for items in wanted for item in items]), []
    for entry, items in zip(baseline.entries, wanted):
        pair = pairs.get((entry.problem, entry.optimizer))
        error = pair if isinstance(pair, str) else next(filter(None, (outcomes[t.key].error for _, t in items)), None)
        findings.append(Finding(entry, [Seed.of(trial.seed, outcomes[trial.key]) for _, trial in items], error))
    judge(findings, session.suite.tolerances.model_dump())
    return findings


def check(suite: Suite, path: Path, folder: Path, workers: int | None, device: str, wandb: str | None) -> list[Finding]:
    """Run the baseline's settings afresh, judge them, and record the check in the folder's store."""
    baseline, tracking = read_baseline(path), wandb_settings(suite, wandb)
    with planned(suite, device) as session:
        pairs = _matched(session, baseline, path)
        store = session.cleanup.enter_context(exclusive_store(folder))
        environment = session.plan.environment
        for name in ("torch", "device", "processor"):
            if baseline.environment.get(name) != environment[name]:
                say(f"note: the baseline's {name} was {baseline.environment.get(name)}; here it is {environment[name]}")
        findings = measure_against(session, _dispatcher(session, workers), baseline, pairs)
        record = {"suite": suite.name, "time": datetime.now(UTC).isoformat(timespec="seconds"), **_revision(suite)}
        store.add_check(record | {"environment": environment, "wandb": tracking, "rows": history_rows(findings)})
        with Mirror(store, tracking) as mirror:
            mirror.finish(check_uploads(store.checks(), mirror.sent))
    return findings
