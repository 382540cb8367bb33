"""What `psgd-bench status` prints."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from psgd_bench.results.analysis.standings import Standing, add_standings
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.formatting import number
from psgd_bench.results.storage.errors import NoStore, StoreError
from psgd_bench.results.storage.folder import STORE
from psgd_bench.results.storage.status import Status, read_status
from psgd_bench.results.storage.store import Store

_MAX_RUNNING = 16
_CONTINUES = "The same command continues it."


def _from_store(folder: Path) -> Status:
    with Store(folder) as store:
        study = Study(store)
        manifest = study.manifest
        status = Status(manifest.name, "finished" if manifest.complete else "unfinished")
        ended = [[(run.trial, run.outcome) for run in e.tune + e.final + e.speedup] for e in study.entries]
    add_standings(
        status, [Standing(e.problem, e.label, e.criterion, e.maximize, x) for e, x in zip(study.entries, ended)]
    )
    return status


def _masked(status: Status, folder: Path) -> Status:
    """The labels and errors that an earlier release left may hold the secrets of its suite."""
    with contextlib.suppress(StoreError), Store(folder, read_only=True) as store:
        store.manifest()
        for record in [status, *status.running, *status.failures, *status.leaders]:
            vars(record).update(store.masker.masked(vars(record)))
    return status


def status_of(folder: Path) -> Status:
    """A run that is under way keeps the store to itself. Raises StoreError if there is no store."""
    try:
        status = read_status(folder) if (folder / STORE).is_file() else None
        if status is None:
            return _from_store(folder)
        return status if status.state in ("running", "unresponsive") else _masked(status, folder)
    except NoStore as error:
        raise NoStore(f"{error}. A run that has just begun shows here once its suite has loaded") from None


def _span(seconds: float) -> str:
    return str(timedelta(seconds=round(max(seconds, 0))))


def _headline(status: Status) -> str:
    if status.started is None or status.updated is None or status.process is None:
        return "finished." if status.state == "finished" else f"unfinished. {_CONTINUES}"
    lasted, ago = _span(status.updated - status.started), _span(time.time() - status.updated)
    process = f"process {status.process.pid} on {status.process.host}"
    if status.state == "running":
        return f"running for {lasted}, as {process}."
    if status.state == "unresponsive":
        return f"unresponsive. Nothing has come from {process} for {ago}, so it was suspended or killed."
    ending = {"finished": "", "failed": f" Its error: {status.error}"}.get(status.state, f" {_CONTINUES}")
    return f"{status.state} {ago} ago, after {lasted}.{ending}"


def _progress(status: Status) -> Iterator[str]:
    is_live = status.state == "running"
    line = f"{'Phase' if is_live else 'Last phase'}: {status.phase}"
    line += f", {status.phase_trials_done:,} of {status.phase_trials:,} trials" * bool(status.phase_trials)
    yield line if status.phase_seconds_left is None else f"{line}, about {_span(status.phase_seconds_left)} left"
    if status.seconds_left is not None and status.seconds_left_high is not None:
        ends = dict.fromkeys(map(_span, (status.seconds_left, status.seconds_left_high)))
        yield f"Training left in all phases: roughly {' to '.join(ends)}"
    elif is_live and status.phase_trials:
        yield "Training left in all phases: not known until more has run"
    if status.running:
        yield "Running:" if is_live else "It was running:"
    for job in status.running[:_MAX_RUNNING]:
        stack = f", a stack of {job.trials} trials" * (job.trials > 1)
        yield f"  {job.optimizer} on {job.problem}{stack}: step {job.step:,} of {job.steps:,}"
    if len(status.running) > _MAX_RUNNING:
        yield f"  and {len(status.running) - _MAX_RUNNING} more"


def _standings(status: Status) -> Iterator[str]:
    yield f"Trials ended: {status.trials_done:,}. Diverged: {status.diverged:,}. Failed: {status.failed:,}."
    for failure in status.failures:
        yield f"  {failure.optimizer} on {failure.problem}, seed {failure.seed}: {failure.error}"
    if status.leaders:
        yield f"Leaders{' so far' * (status.state != 'finished')}, which is no verdict:"
    for (problem, metric, phase), leaders in itertools.groupby(
        status.leaders, lambda x: (x.problem, x.metric, x.phase)
    ):
        measure = f"median {metric} of final seeds" if phase == "final" else f"best {metric} in tuning"
        yield f"  {problem}, by {measure}:"
        for each in leaders:
            trials = f"{each.trials} trial{'s' * (each.trials > 1)}"
            yield f"    {each.rank}. {each.optimizer}: {number(each.score)} ({trials})"


def status_text(status: Status) -> str:
    progress = _progress(status) if status.phase and status.state != "finished" else ()
    return "\n".join([f"{status.suite}: {_headline(status)}", *progress, *_standings(status)])
