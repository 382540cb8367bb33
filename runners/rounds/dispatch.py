"""Getting trials done: from the store if they are there, else on the pool."""

import math
import queue
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from psgd_bench.results.storage.folder import CHECKPOINTS, TRIALS
from psgd_bench.results.storage.records import Outcome, Point, Result, Trial
from psgd_bench.results.storage.store import Store
from psgd_bench.runners.planning.plan import Plan, PlannedEntry, PlannedProblem, StackBudget
from psgd_bench.runners.progress import RoundProgress, can_redraw, displaying, say
from psgd_bench.runners.provenance.names import agree
from psgd_bench.runners.rounds.contest import Wanted
from psgd_bench.runners.rounds.live import LiveStatus
from psgd_bench.runners.rounds.reuse import Decision, Reuse, changed_inputs, describe, reasons_to_repeat
from psgd_bench.runners.rounds.stacking import partition, share_of
from psgd_bench.runners.training import jobs
from psgd_bench.runners.training.jobs import Event, Job, ScriptJob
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
    # Of the round after the one under way.
    is_early: bool = False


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
    # These three hold only early work between rounds: jobs on the pool, jobs that wait for it, and the keys of trials.
    _running: dict[str, _RunningJob] = field(default_factory=dict)
    _spare: deque[_RunningJob] = field(default_factory=deque)
    _early: set[str] = field(default_factory=set)
    # For scripts: by problem, length and seed, how a trial began; and a time after their checks.
    _starts: dict[tuple[str, int, int], str] = field(default_factory=dict)
    _made_at: int = field(default_factory=time.time_ns)
    _announced: set[str] = field(default_factory=set)

    def complete(self, title: str, wanted: Wanted, timed: bool, ahead: Callable[[], Wanted] = list) -> None:
        """Afterwards, `outcomes` has all the wanted trials, by key. Timed ones run alone.

        Workers that would be idle start on what `ahead` gives, which the next call must want.
        """
        decisions = self.reuse.decide(t for _, t in wanted if t.key not in self.outcomes or t.key in self._early)
        self.outcomes.update((key, decision.outcome) for key, decision in decisions.items() if decision.outcome)
        self._ids.update((key, decision.id) for key, decision in decisions.items())
        self._announce(title, list(decisions.values()))
        waiting = [*self._spare, *self._jobs(wanted, timed)]
        self._spare.clear()
        self._early.clear()
        if waiting or self._running:
            self._run(title, waiting, ahead)

    def _announce(self, title: str, decisions: list[Decision]) -> None:
        """Beside the display of a whole run, only why stored trials run again is news, and only once."""
        if not (self.status and can_redraw()):
            say("\n".join([describe(title, decisions), *changed_inputs(decisions)]))
            return
        for line in [*reasons_to_repeat(decisions), *changed_inputs(decisions)]:
            if line not in self._announced:
                self._announced.add(line)
                say(line)

    def _jobs(self, wanted: Wanted, timed: bool) -> list[_RunningJob]:
        """For the trials that are neither stored nor begun."""
        decisions = self.reuse.decide(t for _, t in wanted if t.key not in self.outcomes and t.key not in self._early)
        needed = {key: decision.id for key, decision in decisions.items() if not decision.outcome}
        if not needed:
            return []
        self._ids.update(needed)
        distinct = list({trial.key: (entry, trial) for entry, trial in wanted}.values())
        if self.stack_budget and not timed:
            groups = list(partition(distinct, lambda trial: trial.key in needed, self.stack_budget))
        else:
            groups = [(entry, [trial]) for entry, trial in _taking_turns(distinct) if trial.key in needed]
        return [_RunningJob(entry, self._job(entry, trials, timed)) for entry, trials in groups]

    def _job(self, entry: PlannedEntry, trials: list[Trial], timed: bool) -> Job:
        is_stack = len(trials) > 1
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
            script=self._script_job(entry.problem, trials[0]) if entry.problem.is_script else None,
            is_timed=timed or (trials[0].phase == "final" and not is_stack),  # A timed run may reuse it.
            stack_share=share_of(trials, self.stack_budget(entry)) if self.stack_budget and is_stack else 0.0,
        )

    def _script_job(self, problem: PlannedProblem, trial: Trial) -> ScriptJob:
        place = self.store.folder.absolute() / TRIALS / self._ids[trial.key] if self.store else None
        return ScriptJob(problem.facts, place, problem.patience, self._made_at)

    def _submit(self, item: _RunningJob) -> None:
        if self.rerun:
            item.job.discard_checkpoint()
        self._running[item.job.key] = item
        self.pool.submit(item.job)

    def _has_room(self, ranks: int) -> bool:
        size, running = self.pool.size, self._running.values()
        return size == math.inf or (len(running) < size and sum(item.job.ranks for item in running) + ranks <= size)

    def _fill_idle_workers(self, ahead: Callable[[], Wanted]) -> None:
        """Early jobs never queue, so the worker that ends a round is free to prepare the next."""
        if self._has_room(1) and not self._spare:
            self._spare.extend(self._jobs(ahead(), timed=False))
            self._early.update(trial.key for item in self._spare for trial in item.job.trials)
        while self._spare and self._has_room(self._spare[0].job.ranks):
            self._submit(replace(self._spare.popleft(), is_early=True))

    def _progress(self, title: str, items: list[_RunningJob]) -> RoundProgress:
        work: Counter[str] = Counter()
        for item in items:
            work[item.entry.problem.label] += (item.entry.steps - item.steps_done) * len(item.job.trials)
        progress = RoundProgress(title, work, sum(len(item.job.trials) for item in items))
        if self.status:
            self.status.progress = progress
        return progress

    def _run(self, title: str, waiting: list[_RunningJob], ahead: Callable[[], Wanted]) -> None:
        for item in self._running.values():
            item.is_early = False
        progress, left = self._progress(title, [*self._running.values(), *waiting]), len(self._running) + len(waiting)
        with nullcontext() if self.status else displaying(progress.glance):  # A status displays the whole run.
            for item in waiting:
                self._submit(item)
            while left:
                self._fill_idle_workers(ahead)
                item, returned = self._next_to_finish(progress)
                if item.is_early:
                    self._spare.extendleft(returned)
                    continue
                left += len(returned) - 1
                for alone in returned:
                    self._submit(alone)

    def _next_to_finish(self, progress: RoundProgress) -> tuple[_RunningJob, list[_RunningJob]]:
        """A job, and the trials that it has handed back."""
        while True:
            try:
                key, event = self.pool.events.get(timeout=_WAIT_SECONDS)
            except queue.Empty:
                continue
            if (item := self._running.get(key)) is None:
                continue
            if self.status:
                self.status.hear(item.entry, item.job, event)
            if isinstance(event, jobs.Finished):
                return item, self._finish(self._running.pop(key), event.results, progress)
            self._hear(item, event, progress)

    def _hear(self, item: _RunningJob, event: Event, progress: RoundProgress) -> None:
        match event:
            case jobs.Aborted(error):
                raise error
            case jobs.Evaluated(outcome, point):
                trial = item.job.trials[0]
                self.on_progress(self._ids[trial.key], trial, replace(outcome, status="running"), [point])
            case jobs.Began(stamp):
                self._refuse_unpaired(item, stamp)
            case jobs.Resumed(step):
                say(f"{item.entry} resumes from its checkpoint at step {step}")
            case jobs.DroppedCheckpoint(cause):
                say(f"{item.entry} starts over, without its checkpoint: {cause}")
            case jobs.Unstacked(cause):
                say(f"{item.entry} runs {len(item.job.trials)} trials alone, as their stack failed: {cause}")
            case jobs.Stepped(steps):
                if not item.is_early:
                    progress.advance(item.entry.problem.label, (steps - item.steps_done) * len(item.job.trials))
                item.steps_done = steps

    def _refuse_unpaired(self, item: _RunningJob, stamp: str) -> None:
        problem, trial = item.entry.problem, item.job.trials[0]
        if not agree(self._starts.setdefault((problem.label, trial.steps, trial.seed), stamp), stamp):
            raise replace(problem.place, key=problem.label).error(
                f"two trials with the seed {trial.seed} began from different weights or batches, so it may resume from "
                'another\'s files. Keep its checkpoints in `trial.folder("out")`, and seed it only by `trial.seed`'
            )

    def _finish(self, item: _RunningJob, answers: list[Result | None], progress: RoundProgress) -> list[_RunningJob]:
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
        if not item.is_early:
            steps = item.entry.steps * len(results) - item.steps_done * len(job.trials)
            progress.advance(problem.label, steps, len(results))
        returned = [trial for trial, result in zip(job.trials, answers) if result is None]
        return [_RunningJob(item.entry, replace(job, trials=[trial])) for trial in returned]
