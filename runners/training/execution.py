"""Running a job: load its parts, train from the start or from a checkpoint, and record what was used."""

import os
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from psgd_bench.results.formatting import listed
from psgd_bench.results.storage.errors import StoreError, WriteError
from psgd_bench.results.storage.records import Inputs, Outcome, Point, Result
from psgd_bench.runners.provenance import gpu_modes, names, stamps
from psgd_bench.runners.provenance.machine import describe_machine
from psgd_bench.runners.provenance.watch import Watch, loop_inputs
from psgd_bench.runners.training import checkpoints, jobs, timing
from psgd_bench.runners.training.behaviour import Behaviour, stamp_of
from psgd_bench.runners.training.building import make_problem, new_instance, problem_context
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
# A checkpoint keeps what so many steps after it gave, and a resumed trial must repeat that.
_SEQUEL_STEPS = 3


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
    return listed(list(dict.fromkeys(map(names.in_words, changed))))


class _Execution:
    def __init__(self, job: Job, emit: Emit) -> None:
        self._job, self._emit, self._trial = job, emit, job.trials[0]
        self._is_stack = len(job.trials) > 1
        self._watch = Watch(parts_of(self._trial, self._is_stack), job.folder, job.code)
        self._held: list[jobs.Evaluated] | None = None
        self._has_lost_state = False

    def run(self) -> list[Result | None]:
        with self._watch.observing(), timing.on_threads(self._job.yardstick_threads):
            with _as_the_trials_fault():
                self._load()
            self._refuse_other_inputs()
            self._emit(jobs.Started())  # The timeout also ends a look that hangs.
            with _as_the_trials_fault():
                self._behaviour = Behaviour(self._job)
                self._looks = self._behaviour.before_training()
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

    def _load_again(self) -> None:
        try:
            self._load()
        except Exception as error:
            raise RuntimeError(
                f"the code keeps state between trials, so it must be loaded anew for each, and that failed: {error}. "
                "Move what can run only once to a module in the suite's `imports`"
            ) from error

    def _refuse_other_inputs(self) -> None:
        other = [name for name, value in self._context.items() if self._trial.context[name] != value]
        if expected := self._job.expected:
            # Here, a file that an option names may be a log. On another machine it may be other data.
            here = names.flattened(self._watch.inputs(named=self._job.code != self._job.folder, own_files=False))
            shared = [name for name in expected if here.get(name, names.UNSTEADY) != names.UNSTEADY]
            other += [
                names.in_words(name) for name in shared if names.meaning(here[name]) != names.meaning(expected[name])
            ]
        if other:
            raise TrialFailed(f"this worker's {listed(other)} differs from what the run was planned with")

    def _fresh_checkpoint(self) -> Checkpoint:
        assert self._job.checkpoint
        checkpoint = checkpoints.load(self._job.checkpoint)
        if not checkpoint.sequel:
            raise NotResumable("it is from an earlier release, which kept nothing to check a resumed trial by")
        if names.UNKNOWN in self._looks.values():
            raise NotResumable("its behaviour couldn't be checked, or doesn't repeat")
        if self._behaviour.is_stateful:
            raise NotResumable("its code keeps state outside the model and the optimizer")
        (changes,) = stamps.changes([checkpoint.inputs], self._job.folder, self._job.code)
        looks = checkpoint.inputs.get(names.BEHAVIOUR, {})
        other_looks = [name for name, stamp in self._looks.items() if not names.agree(stamp, looks.get(name, ""))]
        changed = [name for found in changes.values() for name in found] or other_looks
        if changed:
            raise NotResumable(f"{_in_words(changed)} changed")
        return checkpoint

    def _inputs(self, checkpoint: Checkpoint | None) -> Inputs:
        """A resumed trial won't read again what its first steps read."""
        looks = {names.BEHAVIOUR: self._looks} if self._looks else {}
        return names.merged(
            checkpoint.inputs if checkpoint else {}, self._watch.inputs() | loop_inputs(__name__) | looks
        )

    def _trainee(self) -> Trainee:
        self._load_again()  # A look may have made the problem anew.
        if not self._is_stack:
            timing.warm_up(self._problem, self._trial, self._classes)
        elif self._behaviour.is_stateful:
            raise ValueError("its code keeps state outside the model, which the trials of a stack would share")
        self._starts_clean = self._behaviour.is_stateful or self._has_lost_state
        if self._starts_clean:
            self._behaviour.load_anew()
            self._load_again()
        self._loose_state = self._behaviour.loose_state()
        if self._is_stack:
            return Stack(self._problem, self._job.trials, self._classes, self._stacked_classes)
        return Solo(self._problem, self._trial, self._classes)

    def _yardstick(self, solo: Solo) -> timing.Yardstick:
        """Its model and its passes must not change a problem that keeps state."""
        keeps_state = self._starts_clean or solo.problem is not self._problem
        return timing.Yardstick(solo, new_instance(solo.problem) if keeps_state else solo.problem)

    def _on_point(self, outcome: Outcome, point: Point) -> None:
        if self._held is not None:
            self._held.append(jobs.Evaluated(replace(outcome), point))
        elif not self._is_stack:
            self._emit(jobs.Evaluated(outcome, point))

    def _resume(self, training: Training, steps: Iterator[int], checkpoint: Checkpoint) -> None:
        """Nobody hears of its points until it has repeated the steps that followed the checkpoint."""
        if checkpoint.moved:
            raise NotResumable(f"{checkpoint.moved} changes as it trains, and no checkpoint holds that")
        training.load_state_dict(unscrubbed(checkpoint.state, self._trial.as_dict()))
        self._emit(jobs.Resumed(training.step))
        losses: list[float] = []
        while training.step < checkpoint.sequel_step and next(steps, None):
            losses += training.losses
        if not names.agree(stamp_of(training.trainee, losses), checkpoint.sequel):
            self._has_lost_state = bool(self._looks)
            on_gpu = ", or a kernel of the GPU sums in any order" * (self._problem.device.type == "cuda")
            raise NotResumable(f"the steps after it didn't repeat, so it doesn't hold all the state{on_gpu}")
        for event in [] if self._is_stack else self._held or []:
            self._emit(event)
        self._held = None

    def _train(self, checkpoint: Checkpoint | None) -> list[Result | None]:
        self._emit(jobs.Started())
        self._held = [] if checkpoint else None
        with _as_the_trials_fault():
            trainee = self._trainee()
        revision = names.revision(self._inputs(None))
        machine = describe_machine(self._problem.device.type)
        training = Training(trainee, self._schedule, self._on_point, machine, revision)
        with _as_the_trials_fault():
            steps = training.steps()
            if checkpoint:
                self._resume(training, steps, checkpoint)
            is_gauged = self._job.yardstick_threads is not None
            yardstick = self._yardstick(trainee) if is_gauged and isinstance(trainee, Solo) else None
            meter = timing.LoadMeter(trainee, checkpoint.seconds_waiting if checkpoint else None)
            self._run_steps(training, steps, yardstick, meter, checkpoint)
            results, seconds_waiting = training.results(), meter.seconds_waiting()
            for result in filter(None, results):
                result.outcome.seconds_waiting = seconds_waiting
                if yardstick:
                    yardstick.record(result.outcome)
            del trainee, training, steps, yardstick, meter  # A look needs the room for a model of its own.
            self._looks = self._behaviour.after_training(self._loose_state)
        if self._behaviour.is_stateful and not self._starts_clean:  # It began with what others had left.
            self._job.discard_checkpoint()
            return self._train(None)
        inputs = self._inputs(checkpoint)
        return [result and replace(result, inputs=inputs) for result in results]

    def _run_steps(
        self,
        training: Training,
        steps: Iterator[int],
        yardstick: timing.Yardstick | None,
        meter: timing.LoadMeter,
        start: Checkpoint | None,
    ) -> None:
        job, path, last = self._job, self._job.checkpoint, self._trial.steps - 1
        # A cluster's worker may not see the results folder. Here, its loss is an error.
        has_place = path and (job.code == job.folder or path.parent.is_dir())
        can_save = has_place and all(hasattr(part, "state_dict") for part in training.trainee.adapter.parts)
        problem = training.trainee.problem
        loose_state = self._behaviour.loose_state(problem) if can_save else {}
        reported = saved = time.monotonic()
        # The checkpoints that wait for their sequels, with the losses so far.
        waiting: deque[tuple[Checkpoint, list[float]]] = deque()
        for step in steps:
            if yardstick:
                yardstick.measure()
            now = time.monotonic()
            if now - reported > _PROGRESS_SECONDS:
                self._emit(jobs.Stepped(step))
                reported = now
            for _, losses in waiting:
                losses += training.losses
            while path and waiting and waiting[0][0].sequel_step == step:
                checkpoint, losses = waiting.popleft()
                sequel, inputs = stamp_of(training.trainee, losses), self._inputs(start)
                moved = checkpoint.moved or self._behaviour.moved_since(loose_state, problem)
                checkpoints.save(path, replace(checkpoint, sequel=sequel, inputs=inputs, moved=moved))
                self._emit(jobs.Checkpointed())
            if can_save and step < last and now - saved > job.checkpoint_every:
                state = checkpoints.frozen(scrubbed(training.state_dict(), self._trial.as_dict()))
                end, moved = min(step + _SEQUEL_STEPS, last), self._behaviour.moved_since(loose_state, problem)
                waiting.append((Checkpoint(state, {}, meter.seconds_waiting(), "", end, moved), []))
                # What has been made on the way must hold still from now on.
                loose_state = loose_state if moved else self._behaviour.loose_state(problem)
                saved = time.monotonic()


def _present_behaviour(job: Job) -> list[Result | None]:
    """The trials are of one problem."""
    stored, results = defaultdict(list), []
    for name, stamp in {item for inputs in job.stored or [] for item in inputs.get(names.BEHAVIOUR, {}).items()}:
        stored[name].append(stamp)
    with _as_the_trials_fault():
        load_imports(job.imports, job.folder, job.code)
        for trial in job.trials:
            with Watch(parts_of(trial, stacked=False), job.folder, job.code).observing():
                looks = Behaviour(replace(job, trials=[trial])).present(stored)
            results.append(Result(trial, Outcome("ok"), inputs={names.BEHAVIOUR: looks}))
    return list(results)


def execute(job: Job, emit: Emit) -> list[Result | None]:
    """Raises TrialFailed if the problem or the optimizer does."""
    os.chdir(job.folder if job.folder.is_dir() else job.code)
    results = _Execution(job, emit).run() if job.stored is None else _present_behaviour(job)
    gpu_modes.note_left_by(job.problem)
    if job.stack_share:  # Another worker on this GPU may get the next stack.
        torch.cuda.empty_cache()
    return results
