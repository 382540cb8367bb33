"""Making a baseline."""

import statistics
from pathlib import Path

from psgd_bench.results.analysis.caveats import ENOUGH_SEEDS
from psgd_bench.results.analysis.gate.costs import SPEEDS
from psgd_bench.results.analysis.gate.finding import measured
from psgd_bench.results.storage.baseline import (
    Baseline,
    BaselineEntry,
    check_replaceable,
    write_baseline,
)
from psgd_bench.results.storage.records import OF_GROUP
from psgd_bench.runners.folders import locked
from psgd_bench.runners.progress import say
from psgd_bench.runners.regression.matching import (
    as_written,
    data_digests,
    portable,
)
from psgd_bench.runners.regression.trials import Frozen, Measurer, environment_of, timed_threads
from psgd_bench.runners.rounds.contest import Wanted
from psgd_bench.runners.session import Session, planned
from psgd_bench.suites.format.schema import Suite

# The reserve is further seeds, which a check runs for a result that leans worse. More of them find smaller changes.
# A baseline's reserve has this many times the suite's seeds. Stacked ones cost little, so they make a total of 64.
_RESERVE_FACTOR, _STACKED_SEEDS = 3, 64


def _recorded(session: Session, frozen: Frozen, reserve: int | None) -> tuple[Wanted, Wanted, Wanted]:
    """The suite's seeds, their twins and the reserve."""
    count = frozen.entry.problem.seeds
    if reserve is None:
        reserve = max(_RESERVE_FACTOR * count, _STACKED_SEEDS - count if session.stacks(frozen.entry) else 0)
    return frozen.wanted(range(count)), frozen.wanted(range(count), [1]), frozen.wanted(range(count, count + reserve))


def _baseline_entry(recorded: tuple[Wanted, Wanted, Wanted], outcomes: Measurer, data: dict[str, str]) -> BaselineEntry:
    entry, first = recorded[0][0]
    options = {key: value for key, value in first.options.items() if key not in entry.defaulted}
    # These are no options of the constructor.
    options |= {name: first.setting(name) for name in entry.axes if name == "warmup" or OF_GROUP in name}
    maximize = entry.problem.maximize
    seeds, twins, reserve = (outcomes.seeds(wanted, maximize) for wanted in recorded)
    for seed, twin in zip(seeds, twins):
        for name in SPEEDS:
            times = measured([seed, twin], name)
            setattr(seed, name, float(f"{statistics.fmean(times):.3g}") if times else None)
    return BaselineEntry(
        problem=entry.problem.label,
        optimizer=entry.label,
        suite=as_written(entry, data[entry.problem.label]),
        options=portable(options),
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
        session.check_scripts(earlier := session.existing_store(folder))
        data = {label: digest for label, (digest, _) in data_digests(session).items()}
        session.probes.examine(earlier)
        contest, pool = session.contest(session.reuse(None)), session.pool(workers)
        session.cleanup.enter_context(locked(folder))
        tuner = session.dispatcher(pool, session.store_for_trials(folder))
        for round_ in contest.tuning_rounds(tuner.outcomes):
            tuner.complete(round_.title, round_.wanted, round_.timed, round_.ahead)
        if failed := [entry for entry in contest.entries if entry.has_failed]:
            causes = [tuner.outcomes[e.tune[0].key].error if e.tune else "; ".join(e.remarks()) for e in failed]
            return [f"{entry.planned}: {cause}" for entry, cause in zip(failed, causes)]
        environment = environment_of(session.plan) | {"data digest": 2}
        outcomes = Measurer(session, pool, timed_threads(environment))
        finals = [_recorded(session, Frozen(e.planned, e.winner()), reserve) for e in contest.entries]
        wanted = [item for seeds, _, _ in finals for item in seeds]
        # Apart from their twins, the seeds form the stacks that they will in a check.
        outcomes.run_timing_the_first(wanted)
        outcomes.run_timing_the_first([item for _, twins, _ in finals for item in twins], "twins")
        outcomes.run("reserve seeds", [item for _, _, spare in finals for item in spare], timed=False)
    entries, errors = [_baseline_entry(recorded, outcomes, data) for recorded in finals], []
    for recorded, frozen in zip(finals, entries):
        entry, ended = recorded[0][0][0], [outcomes[trial] for items in recorded for _, trial in items]
        errors += [f"{entry}: {outcome.error}" for outcome in ended if not outcome.finished][:1]
        if count := sum(seed.status == "diverged" for seed in frozen.seeds):
            say(f"warning: {entry} diverged on {count} of {len(frozen.seeds)} seeds")
    for running in contest.entries:
        for remark in [*running.remarks(), *running.edge_warnings()]:
            say(f"warning: {running.planned}: {remark}")
    if (fewest := min(problem.seeds for problem in session.plan.problems)) < ENOUGH_SEEDS:
        say(f"warning: with {fewest} seed{'s' * (fewest > 1)} a check sees only large changes; 8 or more are advised")
    if not errors:
        write_baseline(Baseline(suite=suite.name, environment=environment, entries=entries), path)
    return errors
