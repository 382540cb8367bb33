"""Getting trials done: from the store if they are there, else on the pool."""

import queue
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from psgd_bench.results.storage.folder import CHECKPOINTS
from psgd_bench.results.storage.records import Outcome, Point, Result, Trial
from psgd_bench.results.storage.store import Store
from psgd_bench.runners.planning.plan import Plan, PlannedEntry, StackBudget
from psgd_bench.runners.progress import Bar, say
from psgd_bench.runners.rounds.contest import Wanted
from psgd_bench.runners.rounds.live import LiveStatus
from psgd_bench.runners.rounds.reuse import Reuse, changed_inputs, describe
from psgd_bench.runners.rounds.stacking import partition
from psgd_bench.runners.training import jobs
from psgd_bench.runners.training.jobs import Event, Job
from psgd_bench.runners.workers.local import Pool
from psgd_bench.suites.format.schema import Suite

# A wait that ends now and then lets signals in on every platform.
_WAIT_SECONDS = 1.0


def _taking_turns(wanted: Wanted) -> Wanted:
    """Seed by seed within each problem, so that a slow spell of the machine doesn't fall on one contestant."""
    places = {label: place for place, label in enumerate(dict.fromkeys(entry.problem.label for entry, _ in wanted))}
    return sorted(wanted, key=lambda item: (places[item[0].problem.label], item[1].seed))


@dataclass
class _RunningJob:
    entry: PlannedEntry
    job: Job
    steps_done: int = 0


@dataclass
class Dispatcher:
    """Without a store, nothing is kept. Without `stack_budget`, every trial runs alone."""

    suite: Suite
    plan: Plan
    pool: Pool
    reuse: Reuse
    store: Store | None
    stack_budget: Callable[[PlannedEntry], StackBudget] | None
    rerun: bool = False
    yardstick_threads: int | None = None
    # Hears of each trial's points as they come, with its id, and then of its whole curve and final outcome.
    on_progress: Callable[[str, Trial, Outcome, list[Point]], None] = lambda *_: None
    status: LiveStatus | None = None
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    _ids: dict[str, str] = field(default_factory=dict)

    def complete(self, title: str, wanted: Wanted, timed: bool) -> None:
        """Afterwards, `outcomes` has all the wanted trials, by key. Timed ones run alone."""
        decisions = self.reuse.decide(trial for _, trial in wanted if trial.key not in self.outcomes)
        self._ids.update((key, decision.id) for key, decision in decisions.items())
        self.outcomes.update((key, decision.outcome) for key, decision in decisions.items() if decision.outcome)
        say("\n".join([describe(title, decisions.values()), *changed_inputs(decisions.values())]))

        def is_needed(trial: Trial) -> bool:
            return trial.key not in self.outcomes

        distinct = list({trial.key: (entry, trial) for entry, trial in wanted}.values())
        if not any(is_needed(trial) for _, trial in distinct):
            return
        if self.stack_budget and not timed:
            groups = list(partition(distinct, is_needed, self.stack_budget))
        else:
            groups = [(entry, [trial]) for entry, trial in _taking_turns(distinct) if is_needed(trial)]
        self._run(title, [_RunningJob(entry, self._job(entry, trials, timed)) for entry, trials in groups])

    def _job(self, entry: PlannedEntry, trials: list[Trial], timed: bool) -> Job:
        return Job(
            trials,
            folder=self.plan.folder,
            code=self.plan.folder,
            imports=self.plan.imports,
            timeout=entry.problem.timeout,
            checkpoints=self.store.folder.absolute() / CHECKPOINTS if self.store else None,
            checkpoint_every=self.suite.settings.checkpoint_every,
            yardstick_threads=self.yardstick_threads if timed else None,
            expected=entry.problem.expected | entry.expected,
        )

    def _run(self, title: str, waiting: list[_RunningJob]) -> None:
        work: Counter[str] = Counter()
        for item in waiting:
            work[item.entry.problem.label] += item.entry.steps * len(item.job.trials)
        running: dict[str, _RunningJob] = {}
        bar = Bar(title, work, sum(len(item.job.trials) for item in waiting))
        if self.status:
            self.status.bar = bar
        try:
            while waiting or running:
                for item in waiting:
                    if self.rerun:
                        item.job.discard_checkpoint()
                    running[item.job.key] = item
                    self.pool.submit(item.job)
                waiting = []
                try:
                    key, event = self.pool.events.get(timeout=_WAIT_SECONDS)
                except queue.Empty:
                    continue
                if key in running and self.status:
                    self.status.hear(running[key].entry, running[key].job, event)
                if key in running and isinstance(event, jobs.Finished):
                    waiting = self._finish(running.pop(key), event.results, bar)
                elif key in running:
                    self._hear(running[key], event, bar)
        finally:
            bar.close()

    def _hear(self, item: _RunningJob, event: Event, bar: Bar) -> None:
        match event:
            case jobs.Aborted(error):
                raise error
            case jobs.Evaluated(outcome, point):
                trial = item.job.trials[0]
                self.on_progress(self._ids[trial.key], trial, replace(outcome, status="running"), [point])
            case jobs.Resumed(step):
                say(f"{item.entry} resumes from its checkpoint at step {step}")
            case jobs.DroppedCheckpoint(cause):
                say(f"{item.entry} starts over, without its checkpoint: {cause}")
            case jobs.Unstacked(cause):
                say(f"{item.entry} runs {len(item.job.trials)} trials alone, as their stack failed: {cause}")
            case jobs.Stepped(steps):
                bar.advance(item.entry.problem.label, (steps - item.steps_done) * len(item.job.trials))
                item.steps_done = steps

    def _finish(self, item: _RunningJob, answers: list[Result | None], bar: Bar) -> list[_RunningJob]:
        """Returns the trials that a stack has handed back, to be run alone."""
        job, problem = item.job, item.entry.problem
        results = [(self._ids[result.trial.key], result) for result in answers if result]
        if self.store:
            self.store.add(results)
        # A lost worker or a timeout leaves the checkpoint, for the next attempt to continue from.
        if all(result.outcome.finished for _, result in results):
            job.discard_checkpoint()
        for trial_id, result in results:
            self.reuse.hear(result.trial, result.inputs)
            self.outcomes[result.trial.key] = result.outcome
            self.on_progress(trial_id, result.trial, result.outcome, result.curve)
        bar.advance(problem.label, item.entry.steps * len(results) - item.steps_done * len(job.trials), len(results))
        returned = [trial for trial, result in zip(job.trials, answers) if result is None]
        return [_RunningJob(item.entry, replace(job, trials=[trial])) for trial in returned]
