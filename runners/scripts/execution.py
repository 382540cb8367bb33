"""A trial of a script, in a worker."""

import contextlib
import math
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from psgd_bench.results.formatting import listed
from psgd_bench.results.storage.errors import WriteError
from psgd_bench.results.storage.records import Inputs, Outcome, Point, Result
from psgd_bench.runners.provenance import names, stamps
from psgd_bench.runners.provenance.watch import Watch
from psgd_bench.runners.scripts import faults
from psgd_bench.runners.scripts.curve import Curve, recorded
from psgd_bench.runners.scripts.inputs import NAMED, Used
from psgd_bench.runners.scripts.journal import News, Orders
from psgd_bench.runners.scripts.running import Run, base_of, run_script, script_of
from psgd_bench.runners.training import jobs, selection
from psgd_bench.runners.training.jobs import Emit, Job
from psgd_bench.runners.training.parts import load_classes, load_imports, parts_of

OUTPUT = "output.log"
# Progress is told from this many times the start-up on. Before that, the time left would be mostly start-up.
_SETTLED = 1.25
_CONTENTS = (names.Kind.CODE, names.Kind.FILE, names.Kind.TREE)


def _optimizers_inputs(job: Job) -> Inputs:
    load_imports(job.imports, job.folder, job.code)
    watch = Watch(parts_of(job.trials[0], stacked=False), job.folder, job.code)
    with watch.observing():
        load_classes(job.trials[0], job.code)
    return watch.inputs()


def _differing(inputs: list[str]) -> str | None:
    words = sorted(map(names.in_words, inputs))
    return f"{listed(words)} differs from what the run was planned with" if words else None


class ScriptExecution:
    """Raises SuiteError if the run shows that no trial of the script can be trusted."""

    def __init__(self, job: Job, emit: Emit, orders: Orders) -> None:
        assert job.script and job.script.facts and job.script.facts.metric
        self._job, self._emit, self._orders, self._script = job, emit, orders, script_of(job)
        self._trial, self._facts, self._checked_at = job.trials[0], job.script.facts, job.script.checked_at
        (self._score,) = recorded({job.script.facts.metric: 0.0})
        self._outcome = Outcome("running", metric=self._score)
        self._started, self._start_up = time.monotonic(), 0.0
        self._curve = Curve(self._score, self._trial.steps, self._on_point, self._trial.select)

    def _on_point(self, point: Point) -> None:
        self._emit(jobs.Evaluated(replace(self._outcome), point))

    def _hear(self, news: News) -> bool:
        outcome, kind = self._outcome, news["kind"]
        if news["rank"] != 0:
            return False
        vars(outcome).update(news.get("counts", {}))
        if kind == "began":
            outcome.machine = news["machine"]
            self._emit(jobs.Began(news["stamp"]))
            self._start_up = time.monotonic() - self._started
        elif kind == "stepped" and time.monotonic() - self._started > _SETTLED * self._start_up:
            self._emit(jobs.Stepped(min(outcome.steps, self._trial.steps)))
        elif kind == "report":
            self._curve.hear(news)
            score = recorded(news["metrics"]).get(self._score)
            if score is not None and not outcome.steps:
                outcome.initial_score = score if math.isfinite(score) else None
            elif score is not None and not math.isfinite(score):
                outcome.diverge("score_not_finite")
        return outcome.status == "diverged"

    def _refuse_others_files(self, run: Run, used: Used) -> None:
        began, known = run.first("began"), names.flattened(self._facts.inputs)
        new = used.read_and_changed(self._checked_at) if self._checked_at else []
        shared = [name for name in new if f"{names.Kind.FILE}:{name}" not in known]
        shared = shared or (used.read_and_changed(began["time"]) if began else [])
        if cause := faults.shared_files(shared, used.unseen_outputs()):
            raise faults.Untrusted(self._script.script, cause)

    def _fault(self, run: Run, curve: list[Point]) -> str | None:
        steps, end = self._outcome.steps, run.latest["end"].get(0)
        scored_at = curve[-1]["step"] if curve else None
        fault = faults.missing_steps(run) or faults.late_score(self._score, scored_at, steps)
        if end and not fault and self._trial.steps != self._facts.steps:
            history = next(filter(None, end["rates"]))
            return faults.unstretched(self._script, self._facts, self._trial.steps, steps, history)
        return fault

    def _changed(self, inputs: Inputs) -> str | None:
        here, expected = names.flattened(inputs), names.flattened(self._facts.inputs) | self._job.expected
        shared = [name for name in expected.keys() & here.keys() if name.startswith(_CONTENTS)]
        return _differing([name for name in shared if not names.agree(here[name], expected[name])])

    def run(self, log: IO[str] | None) -> Result:
        job, outcome, facts = self._job, self._outcome, self._facts
        (edits,) = stamps.changes([{"": facts.inputs["problem source"]}], base_of(job), base_of(job))
        if edits:
            return Result(self._trial, replace(outcome, status="failed", error=_differing(edits[""])))
        known = names.merged(facts.inputs, of_optimizers := _optimizers_inputs(job))
        outcome.revision = names.revision(known)
        self._emit(jobs.Started())
        args = self._script.stretched(self._trial.steps / facts.steps)
        run = run_script(job, self._orders, args, log, self._hear)
        if run.refusal:
            raise faults.Untrusted(self._script.script, run.refusal)
        used, curve, ends = Used(job, run), self._curve.end(), run.latest["end"].values()
        self._refuse_others_files(run, used)
        inputs = used.inputs()
        outcome.state_bytes = max((end["state_bytes"] for end in ends), default=None)
        outcome.last_loss = curve[-1].get("train_loss") if curve else None
        if error := self._changed(inputs | {NAMED: {}}):
            outcome.status, outcome.divergence = "failed", None
        elif outcome.divergence or not all(end["is_finite"] for end in ends):
            outcome.diverge(outcome.divergence or "parameters_not_finite")
        elif error := run.failure() or self._fault(run, curve):
            outcome.status = "timeout" if run.stopped else "failed"
        else:
            chosen = self._curve.chosen or curve[-1]  # A run of one step may report only before it.
            selection.conclude(self._trial, outcome, chosen[self._score], curve[-1][self._score])
        outcome.error = error
        # The script's process has run the optimizer's code too, but that has a cause of its own.
        elsewhere = names.flattened(of_optimizers).keys()
        new = {cause: {name: each[name] for name in each.keys() - elsewhere} for cause, each in inputs.items()}
        behaviour = {names.BEHAVIOUR: {names.script_look(self._trial.problem_options): facts.look}}
        return Result(self._trial, outcome, curve, names.merged(known, new) | behaviour)


def orders_for(job: Job, place: Path) -> Orders:
    assert job.script
    is_gauged = job.yardstick_threads is not None
    return Orders(job.trials[0], base_of(job), job.imports, place / "files", job.script.facts, is_gauged=is_gauged)


@contextlib.contextmanager
def _empty_folder(wanted: Path | None) -> Iterator[Path]:
    """What an earlier attempt has left must not be resumed from. A cluster's worker may not see the results."""
    if wanted is None or not wanted.parents[1].is_dir():
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            yield Path(folder)
        return
    try:
        if wanted.exists():
            shutil.rmtree(wanted)
        wanted.mkdir(parents=True)
    except OSError as error:
        raise WriteError(f"can't make the folder {wanted}: {error.strerror}") from None
    yield wanted


def execute(job: Job, emit: Emit) -> list[Result | None]:
    assert job.script
    with _empty_folder(job.script.place) as place, (place / OUTPUT).open("w", encoding="utf-8") as log:
        result = ScriptExecution(job, emit, orders_for(job, place)).run(log)
        if result.outcome.error and place == job.script.place:
            result.outcome.error = f"All its output is in {place / OUTPUT}\n{result.outcome.error}"
    return [result]
