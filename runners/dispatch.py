"""Getting trials done: from the store if they are there, else on the pool."""

import queue
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from psgd_bench.results.records import Outcome, Point, Result, Trial
from psgd_bench.results.store import Store
from psgd_bench.runners.jobs import Event, Job
from psgd_bench.runners.plan import Pair, Plan, Task
from psgd_bench.runners.pool import Pool
from psgd_bench.runners.progress import Bar, say
from psgd_bench.runners.stacking import partition
from psgd_bench.runners.worker import Worker
from psgd_bench.suites.schema import Suite

Wanted = list[tuple[Pair, Trial]]


def reasons_to_run(store: Store | None, trials: list[Trial], timed: bool) -> tuple[dict[str, Outcome], dict[str, str]]:
    """By key: the outcomes that can be reused, and why each of the other trials has to run."""
    stored = store.outcomes(trial.key for trial in trials) if store else {}
    absent = [trial for trial in trials if trial.key not in stored]
    earlier = store.latest_contexts(trial.identity for trial in absent) if store else {}
    reasons = {key: "failed before" for key, outcome in stored.items() if not outcome.finished}
    if timed:
        reasons |= {
            key: "stored without seconds"
            for key, outcome in stored.items()
            if outcome.finished and outcome.seconds is None
        }
    for trial in absent:
        context = earlier.get(trial.identity)
        changed = [name for name, value in trial.context.items() if context and context.get(name) != value]
        reasons[trial.key] = f"{' and '.join(changed)} changed" if changed else "new"
    return {key: outcome for key, outcome in stored.items() if key not in reasons}, reasons


def describe(title: str, stored: int, reasons: dict[str, str]) -> str:
    causes = ", ".join(
        f"{count} {reason}" if reason == "new" else f"{count}: {reason}"
        for reason, count in Counter(reasons.values()).most_common()
    )
    return f"{title}: {len(reasons)} to run{f' ({causes})' if causes else ''}, {stored} stored"


def _taking_turns(wanted: Wanted) -> Wanted:
    """Seed by seed within each problem, so that a slow spell of the machine doesn't fall on one contestant."""
    places = {label: place for place, label in enumerate(dict.fromkeys(pair.task.label for pair, _ in wanted))}
    return sorted(wanted, key=lambda item: (places[item[0].task.label], item[1].seed))


@dataclass
class _Running:
    pair: Pair
    job: Job
    steps_done: int = 0


@dataclass
class Dispatcher:
    """Without a store, everything runs afresh and nothing is kept."""

    suite: Suite
    plan: Plan
    planner: Worker
    pool: Pool
    store: Store | None
    stack: bool = True
    rerun: bool = False
    yardstick: bool = False
    on_point: Callable[[Trial, Point], None] = lambda trial, point: None
    on_result: Callable[[Result], None] = lambda result: None
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    _budgets: dict[str, tuple[int, int, int]] = field(default_factory=dict)

    def _budget(self, task: Task) -> tuple[int, int, int]:
        if task.label not in self._budgets:
            self._budgets[task.label] = self.planner.call("preflight:stack_budget", task, self.plan.folder)
        return self._budgets[task.label]

    def _checkpoints(self) -> Path | None:
        if self.store is None:
            return None
        folder = self.store.folder.absolute() / "checkpoints"
        folder.mkdir(exist_ok=True)
        return folder

    def complete(self, title: str, wanted: Wanted, timed: bool) -> None:
        """Afterwards, `outcomes` has all the wanted trials. Timed ones run alone."""
        trials = [trial for _, trial in wanted if trial.key not in self.outcomes]
        stored, reasons = reasons_to_run(None if self.rerun else self.store, trials, timed)
        self.outcomes |= stored
        say(describe(title, len(stored), dict.fromkeys(reasons, "asked for by --rerun") if self.rerun else reasons))
        if not reasons:
            return
        distinct = list({trial.key: (pair, trial) for pair, trial in wanted}.values())
        if self.stack and not timed:
            groups = list(partition(distinct, lambda trial: trial.key in reasons, self._budget))
        else:
            groups = [(pair, [trial]) for pair, trial in _taking_turns(distinct) if trial.key in reasons]
        folder, every = self.plan.folder, self.suite.settings.checkpoint_every
        template = Job(
            [], folder, folder, self.plan.imports, None, self._checkpoints(), every, self.yardstick and timed
        )
        self._run(
            title,
            [_Running(pair, replace(template, trials=trials, timeout=pair.task.timeout)) for pair, trials in groups],
        )

    def _run(self, title: str, waiting: list[_Running]) -> None:
        work: Counter[str] = Counter()
        for item in waiting:
            work[item.pair.task.label] += item.pair.task.steps * len(item.job.trials)
        running: dict[str, _Running] = {}
        bar = Bar(title, work, sum(len(item.job.trials) for item in waiting))
        try:
            while waiting or running:
                for item in waiting:
                    if self.rerun:
                        item.job.discard_checkpoint()
                    running[item.job.key] = item
                    self.pool.submit(item.job)
                try:
                    event = self.pool.events.get(timeout=1)  # The timeout lets signals in on every platform.
                except queue.Empty:
                    event = Event("idle", "")
                waiting = self._handle(event, running, bar) if event.job in running else []
        finally:
            bar.close()

    def _handle(self, event: Event, running: dict[str, _Running], bar: Bar) -> list[_Running]:
        """Returns the trials that a stack has handed back, to be run alone."""
        item = running[event.job]
        task, job = item.pair.task, item.job
        if event.kind == "error":
            raise event.payload
        if event.kind == "point":
            self.on_point(job.trials[0], event.payload[1])
        elif event.kind == "resumed":
            say(f"{item.pair.label} on {task.label} resumes from its checkpoint at step {event.payload}")
        elif event.kind == "step":
            bar.advance(task.label, (event.payload - item.steps_done) * len(job.trials))
            item.steps_done = event.payload
        elif event.kind == "done":
            del running[event.job]
            results = [result for result in event.payload if result]
            self._keep(item, results)
            bar.advance(task.label, task.steps * len(results) - item.steps_done * len(job.trials), len(results))
            returned = [trial for trial, result in zip(job.trials, event.payload) if result is None]
            return [_Running(item.pair, replace(job, trials=[trial])) for trial in returned]
        return []

    def _keep(self, item: _Running, results: list[Result]) -> None:
        if self.store:
            self.store.add(results)
        # A lost worker or a timeout leaves the checkpoint, for the next attempt to continue from.
        if all(result.outcome.finished for result in results):
            item.job.discard_checkpoint()
        for result in results:
            self.outcomes[result.trial.key] = result.outcome
            self.on_result(result)
