"""The training loop, for one trial or a stack."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

from psgd_bench.results.storage.records import Outcome, Point, Result, finite_or_none
from psgd_bench.runners.training import selection
from psgd_bench.runners.training.schedules import Schedule, lr_factor
from psgd_bench.runners.training.trainee import Trainee

# A tuning trial has run away if its loss is this many times its first, and rises through so many twentieths of the run.
_RUNAWAY_FACTOR, _RUNAWAY_STRETCHES, _STRETCHES = 1e6, 4, 20


@dataclass
class _Member:
    """One trial's record so far. Its status is "running" until it ends, or "evicted" from a stack."""

    outcome: Outcome
    curve: list[Point] = field(default_factory=list)
    loss_sum: float = 0.0
    # The summed loss of each stretch since the warm-up. The last is the one under way.
    stretches: list[float] = field(default_factory=lambda: [0.0])
    # The place in the curve of the evaluation that would give the score, and the test metrics from there.
    chosen: int | None = None
    tested: dict[str, float] = field(default_factory=dict)


def _has_run_away(member: _Member, length: int) -> bool:
    """A spike that has begun to heal hasn't."""
    sums, limit = member.stretches[-_RUNAWAY_STRETCHES:], _RUNAWAY_FACTOR * (member.outcome.first_loss or 0) * length
    return len(sums) == _RUNAWAY_STRETCHES and 0 < limit < sums[0] and all(a < b for a, b in pairwise(sums))


class Training:
    def __init__(
        self,
        trainee: Trainee,
        schedule: Schedule,
        on_point: Callable[[Outcome, Point], None],
        machine: str,
        revision: str,
        on_best: Callable[[], None] = lambda: None,
    ) -> None:
        """Where the best evaluation is selected, `on_best` is called while the model is the best so far."""
        self._on_best = on_best
        self.trainee, self._schedule, self._on_point, self._machine = trainee, schedule, on_point, machine
        self.step = 0
        # Of the last step, for each trial.
        self.losses: list[float] = []
        self._trial = trainee.trials[0]  # Trials of a stack share their steps and schedule.
        self._members = [_Member(Outcome("running", machine=machine, revision=revision)) for _ in trainee.trials]

    def _running(self) -> list[tuple[int, _Member]]:
        return [(i, member) for i, member in enumerate(self._members) if member.outcome.status == "running"]

    def _count(self, outcome: Outcome) -> None:
        trainee, adapter = self.trainee, self.trainee.adapter
        outcome.steps, outcome.gradients, outcome.hvps = self.step, adapter.gradients, adapter.hvps
        outcome.seconds = trainee.seconds if trainee.timed else None
        outcome.skipped_steps = adapter.skipped_steps()

    def _is_chosen(self, member: _Member, score: float) -> bool:
        """Whether this evaluation gives its score, unless a later one does."""
        if self._trial.select == "last":
            return self.step == self._trial.steps
        best = None if member.chosen is None else member.curve[member.chosen][member.outcome.metric or ""]
        return selection.is_better(self._trial.select, self.step, score, best)

    def _wants_test(self, scores: list[float]) -> bool:
        is_chosen = any(self._is_chosen(member, scores[i]) for i, member in self._running())
        if is_chosen and self._trial.select != "last":
            self._on_best()
        return is_chosen and self._trial.phase == "final"

    def _evaluate(self) -> None:
        name, metrics, tested = self.trainee.judge(self.step, self._wants_test)
        finite, diagnostics = self.trainee.finite(), self.trainee.diagnostics()
        for i, member in self._running():
            outcome, score = member.outcome, metrics[name][i]
            self._count(outcome)
            point = {
                "step": self.step,
                "gradients": outcome.gradients,
                "hvps": outcome.hvps,
                "seconds": outcome.seconds,
            }
            point |= {metric: values[i] for metric, values in metrics.items()}
            if self._is_chosen(member, score):
                member.chosen, member.tested = len(member.curve), {key: values[i] for key, values in tested.items()}
            if member.curve:
                point["train_loss"] = member.loss_sum / (self.step - member.curve[-1]["step"])
                outcome.last_loss = finite_or_none(point["train_loss"])
            else:
                outcome.metric, outcome.initial_score = name, finite_or_none(score)
            member.curve.append(finite_or_none(point | diagnostics[i]))
            member.loss_sum = 0.0
            if not finite[i]:
                outcome.diverge("parameters_not_finite")
            elif not math.isfinite(score):
                outcome.diverge("score_not_finite")
            elif self.step == self._trial.steps:
                assert member.chosen is not None
                member.curve[member.chosen] |= finite_or_none(member.tested)
                selection.conclude(self._trial, outcome, member.curve[member.chosen][name], score)
            self._on_point(outcome, member.curve[-1])

    def _retire(self, losses: list[float], unsound: list[bool] | None) -> list[tuple[int, _Member]]:
        for i, member in self._running():
            if not math.isfinite(losses[i]):
                self._count(member.outcome)
                member.outcome.diverge("loss_not_finite")
            elif unsound and unsound[i]:
                member.outcome.status = "evicted"
        return self._running()

    def _stop_runaways(self, losses: list[float]) -> list[tuple[int, _Member]]:
        length = math.ceil(self._trial.steps / _STRETCHES)
        for i, member in self._running():
            member.stretches[-1] += losses[i]
            if (self.step - self._trial.warmup) % length == 0:
                if _has_run_away(member, length):
                    self._count(member.outcome)
                    member.outcome.diverge("ran_away")
                member.stretches.append(0.0)
        return self._running()

    def steps(self) -> Iterator[int]:
        """Train to the end, and yield the number of steps taken after each but the last."""
        trial, trainee = self._trial, self.trainee
        if self.step == 0:
            self._evaluate()
        scheduled = trial.schedule != "constant" or trial.warmup > 0
        running = self._running()
        while running:
            if scheduled:
                trainee.adapter.scale_lr(lr_factor(trial, self._schedule, self.step))
            losses, unsound = trainee.advance(self.step), trainee.unsound()
            self.step, self.losses = self.step + 1, losses
            for i, member in running:
                member.loss_sum += losses[i]
                if self.step == 1:
                    member.outcome.first_loss = finite_or_none(losses[i])
            if unsound or not math.isfinite(sum(losses)):
                running = self._retire(losses, unsound)
            if trial.is_tuning and trial.warmup < self.step < trial.steps:
                running = self._stop_runaways(losses)
            if self.step % trial.eval_every == 0 or self.step == trial.steps:
                self._evaluate()
                running = self._running()
            if running:
                yield self.step

    def results(self) -> list[Result | None]:
        """None stands for a trial that has to be run again alone."""
        trainee = self.trainee
        for member, state_bytes in zip(self._members, trainee.state_bytes()):
            member.outcome.state_bytes = state_bytes
        pairs = zip(trainee.trials, self._members)
        return [None if m.outcome.status == "evicted" else Result(t, m.outcome, m.curve) for t, m in pairs]

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "members": [*map(asdict, self._members)], "trainee": self.trainee.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.trainee.load_state_dict(saved["trainee"])
        self.step = saved["step"]
        self._members = [_Member(**m | {"outcome": Outcome(**m["outcome"])}) for m in saved["members"]]
        for member in self._members:
            earlier = member.outcome.machine or self._machine
            member.outcome.machine = earlier if earlier.endswith(self._machine) else f"{earlier}, then {self._machine}"
            for point in member.curve:
                self._on_point(member.outcome, point)
