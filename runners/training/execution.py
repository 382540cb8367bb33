"""Running a job: load its parts, train from the start or from a checkpoint, and record what was used."""

import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from psgd_bench.results.formatting import listed
from psgd_bench.results.storage.errors import StoreError, WriteError
from psgd_bench.results.storage.records import Inputs, Outcome, Point, Result
from psgd_bench.runners.provenance import names, stamps
from psgd_bench.runners.provenance.machine import describe_machine
from psgd_bench.runners.provenance.watch import Watch, loop_inputs
from psgd_bench.runners.training import checkpoints, jobs, timing
from psgd_bench.runners.training.building import make_problem, problem_context
from psgd_bench.runners.training.checkpoints import Checkpoint
from psgd_bench.runners.training.jobs import Emit, Job, TrialFailed
from psgd_bench.runners.training.loop import Training
from psgd_bench.runners.training.parts import load_classes, load_imports, parts_of, problem_reference
from psgd_bench.runners.training.schedules import load_schedule
from psgd_bench.runners.training.snapshots import NotResumable
from psgd_bench.runners.training.solo import Solo
from psgd_bench.runners.training.stack import Stack
from psgd_bench.runners.training.trainee import Trainee
from psgd_bench.suites.variables import scrubbed, unscrubbed

_PROGRESS_SECONDS = 0.5


@contextmanager
def _as_the_trials_fault() -> Iterator[None]:
    """An error outside this is the harness's own, and stops the run."""
    try:
        yield
    except (StoreError, WriteError):
        raise
    except (Exception, SystemExit):
        raise TrialFailed(traceback.format_exc()) from None


def _in_words(changed: list[str]) -> str:
    return listed([names.in_words(name) for name in changed])


class _Execution:
    def __init__(self, job: Job, emit: Emit) -> None:
        self._job, self._emit, self._trial = job, emit, job.trials[0]
        self._is_stack = len(job.trials) > 1
        self._watch = Watch(parts_of(self._trial, self._is_stack), job.folder, job.code)

    def run(self) -> list[Result | None]:
        with self._watch.observing(), timing.on_threads(self._job.yardstick_threads):
            with _as_the_trials_fault():
                self._load()
            self._refuse_other_inputs()
            if (path := self._job.checkpoint) and path.is_file():
                try:
                    return self._train(self._fresh_checkpoint())
                except (NotResumable, TrialFailed) as error:
                    self._job.discard_checkpoint()
                    cause = scrubbed(str(error)).strip().splitlines()[-1]
                    self._emit(jobs.DroppedCheckpoint(cause.removeprefix(f"{NotResumable.__module__}.NotResumable: ")))
            return self._train(None)

    def _load(self) -> None:
        job, trial = self._job, self._trial
        load_imports(job.imports, job.folder, job.code)
        reference, device = problem_reference(trial.problem), trial.context["device"]
        self._problem = make_problem(reference, trial.problem_options, trial.dtype, device, job.code)
        self._context = problem_context(self._problem)
        self._classes, self._schedule = load_classes(trial, job.code), load_schedule(trial.schedule, job.code)
        if self._is_stack:
            self._stacked_classes = load_classes(trial, job.code, stacked=True)
        else:
            timing.finish_imports(self._classes)

    def _refuse_other_inputs(self) -> None:
        other = [name for name, value in self._context.items() if self._trial.context[name] != value]
        if expected := self._job.expected:
            # Here, a file that an option names may be a log. On another machine it may be other data.
            here = names.flattened(self._watch.inputs(guesses=self._job.code != self._job.folder, own_files=False))
            other += [names.in_words(name) for name in expected if here.get(name, expected[name]) != expected[name]]
        if other:
            raise TrialFailed(f"this worker's {listed(other)} differs from what the run was planned with")

    def _fresh_checkpoint(self) -> Checkpoint:
        assert self._job.checkpoint
        checkpoint = checkpoints.load(self._job.checkpoint)
        if not checkpoint.inputs:
            raise NotResumable("it is from a release that didn't record what a trial used")
        (changed,) = stamps.changes([checkpoint.inputs], self._job.folder, self._job.code)
        if changed:
            raise NotResumable(f"{_in_words([name for found in changed.values() for name in found])} changed")
        return checkpoint

    def _inputs(self, checkpoint: Checkpoint | None) -> Inputs:
        """A resumed trial won't read again what its first steps read."""
        return names.merged(checkpoint.inputs if checkpoint else {}, self._watch.inputs() | loop_inputs(__name__))

    def _trainee(self) -> Trainee:
        if self._is_stack:
            return Stack(self._problem, self._job.trials, self._classes, self._stacked_classes)
        timing.warm_up(self._problem, self._trial, self._classes)
        return Solo(self._problem, self._trial, self._classes)

    def _on_point(self, outcome: Outcome, point: Point) -> None:
        if not self._is_stack:
            self._emit(jobs.Evaluated(outcome, point))

    def _train(self, checkpoint: Checkpoint | None) -> list[Result | None]:
        self._emit(jobs.Started())
        with _as_the_trials_fault():
            trainee = self._trainee()
        revision = names.revision(self._inputs(None))
        machine = describe_machine(self._problem.device.type)
        training = Training(trainee, self._schedule, self._on_point, machine, revision)
        with _as_the_trials_fault():
            if checkpoint:
                training.load_state_dict(unscrubbed(checkpoint.state, self._trial.as_dict()))
                self._emit(jobs.Resumed(training.step))
            is_gauged = self._job.yardstick_threads is not None
            yardstick = timing.Yardstick(trainee) if is_gauged and isinstance(trainee, Solo) else None
            meter = timing.LoadMeter(trainee, checkpoint.seconds_waiting if checkpoint else None)
            self._run_steps(training, yardstick, meter, checkpoint)
            results = training.results()
        seconds_waiting, inputs = meter.seconds_waiting(), self._inputs(checkpoint)
        for result in filter(None, results):
            result.inputs = inputs
            result.outcome.seconds_waiting = seconds_waiting
            if yardstick:
                yardstick.record(result.outcome)
        return results

    def _run_steps(
        self, training: Training, yardstick: timing.Yardstick | None, meter: timing.LoadMeter, start: Checkpoint | None
    ) -> None:
        job, path = self._job, self._job.checkpoint
        # A cluster's worker may not see the results folder. Here, its loss is an error.
        has_place = path and (job.code == job.folder or path.parent.is_dir())
        can_save = has_place and all(hasattr(part, "state_dict") for part in training.trainee.adapter.parts)
        reported = saved = time.monotonic()
        for step in training.steps():
            if yardstick:
                yardstick.measure()
            now = time.monotonic()
            if now - reported > _PROGRESS_SECONDS:
                self._emit(jobs.Stepped(step))
                reported = now
            if path and can_save and now - saved > job.checkpoint_every:
                state = scrubbed(training.state_dict(), self._trial.as_dict())
                checkpoints.save(path, Checkpoint(state, self._inputs(start), meter.seconds_waiting()))
                self._emit(jobs.Checkpointed())
                saved = time.monotonic()


def execute(job: Job, emit: Emit) -> list[Result | None]:
    """Raises TrialFailed if the problem or the optimizer does."""
    os.chdir(job.folder if job.folder.is_dir() else job.code)
    return _Execution(job, emit).run()
