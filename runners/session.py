"""One run of a suite, from the file to the report."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from psgd_bench.results.formatting import file_stem
from psgd_bench.results.records import Manifest
from psgd_bench.results.store import NoStore, Store, StoreError
from psgd_bench.results.study import Study
from psgd_bench.results.view import Results
from psgd_bench.results.wandb_runs import study_uploads
from psgd_bench.runners.contest import Contest
from psgd_bench.runners.dispatch import Dispatcher
from psgd_bench.runners.plan import Plan
from psgd_bench.runners.pool import LocalPool, Pool
from psgd_bench.runners.progress import say
from psgd_bench.runners.tracking import Mirror, wandb_settings
from psgd_bench.runners.worker import Worker, WorkerLost
from psgd_bench.suites.errors import SuiteError
from psgd_bench.suites.schema import Suite, load_suite

PathLike = str | os.PathLike[str]


def default_folder(suite: Suite) -> Path:
    plain = (
        suite.name[0] not in ".-"
        and all(c.isalnum() or c in "_-. " for c in suite.name)
        and len(suite.name.encode()) < 200
    )
    return Path("runs") / (suite.name if plain else file_stem(suite.name))


@contextmanager
def exclusive_store(folder: Path) -> Iterator[Store]:
    """The folder's store, for one writer at a time. The system frees the lock when its process dies."""
    from filelock import FileLock, Timeout

    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock", timeout=0)
        lock.acquire()
    except Timeout:
        raise StoreError(f"another psgd-bench is running in {folder}; wait for it, or use another --out") from None
    except OSError as error:
        raise StoreError(f"can't use {folder} for results: {error.strerror}") from None
    try:
        with Store(folder, create=True) as store:
            yield store
    finally:
        lock.release()


@dataclass
class Session:
    """A planned suite, and the processes that serve it until `cleanup` closes."""

    suite: Suite
    plan: Plan
    planner: Worker
    cleanup: ExitStack

    def pool(self, workers: int | None, scheduler: str | None = None) -> Pool:
        pool: Pool
        if scheduler:
            from psgd_bench.runners.cluster import ClusterPool

            pool = ClusterPool(scheduler, self.plan)
        else:
            pool = LocalPool(self.planner, workers, self.plan.gpus)
        self.cleanup.callback(pool.close)
        return pool

    def existing_store(self, folder: Path) -> Store | None:
        try:
            return self.cleanup.enter_context(Store(folder))
        except NoStore:
            return None


@contextmanager
def planned(suite: Suite, device: str = "auto", remote: bool = False) -> Iterator[Session]:
    if device not in ("auto", "cpu", "cuda"):
        raise SuiteError(f"device must be auto, cpu or cuda, got {device!r}")
    with ExitStack() as cleanup:
        planner = Worker()
        cleanup.callback(planner.close)
        try:
            yield Session(suite, planner.call("planning:make_plan", suite, device, remote), planner, cleanup)
        except WorkerLost as error:
            raise SuiteError(f"{suite.path}: while loading the suite's problems and optimizers, {error}") from None


def preview_suite(suite: Suite, folder: Path, device: str, rerun: bool, remote: bool) -> list[str]:
    with planned(suite, device, remote) as session:
        store = session.existing_store(folder)
        return Contest(suite, session.plan, session.planner, store).preview(None if rerun else store)


def _manifest(session: Session, contest: Contest, wandb: dict[str, Any]) -> Manifest:
    suite, plan = session.suite, session.plan
    return Manifest(
        name=suite.name,
        text=suite.text,
        environment=plan.environment,
        margin=suite.settings.margin,
        targets={task.label: task.target for task in plan.tasks},
        pairings=contest.pairings,
        notes={task.label: task.note for task in plan.tasks if task.note},
        wandb=wandb,
    )


def run_suite(
    suite: Suite | PathLike,
    out: PathLike | None = None,
    *,
    workers: int | None = None,
    device: str = "auto",
    scheduler: str | None = None,
    wandb: str | None = None,
    stack: bool = True,
    report: bool = True,
    rerun: bool = False,
) -> Results:
    """Run a suite as `psgd-bench run` does. A trial that fails is a row of the results, not an exception.

    Raises SuiteError for a bad suite, and StoreError for a folder that can't be used.
    """
    suite = suite if isinstance(suite, Suite) else load_suite(suite)
    folder = default_folder(suite) if out is None else Path(out)
    if workers is not None and workers < 1:
        raise SuiteError(f"workers must be at least 1, got {workers}")
    tracking = wandb_settings(suite, wandb)
    with planned(suite, device, remote=scheduler is not None) as session:
        contest = Contest(suite, session.plan, session.planner, session.existing_store(folder))
        pool = session.pool(workers, scheduler)
        store = session.cleanup.enter_context(exclusive_store(folder))
        manifest = _manifest(session, contest, tracking)
        mirror = session.cleanup.enter_context(Mirror(store, tracking))
        dispatcher = Dispatcher(suite, session.plan, session.planner, pool, store, stack, rerun)
        contest.tune(dispatcher, before_round=lambda: store.set_manifest(manifest))
        store.set_manifest(manifest)
        dispatcher.on_point, dispatcher.on_result = mirror.follow(manifest)
        dispatcher.complete("final trials", contest.finals(), suite.settings.timed)
        manifest.complete = True
        store.set_manifest(manifest)
        pool.close()
        study = Study(store)
        if report:
            from psgd_bench.results.report import write_report

            say(f"report: {write_report(study)}")
        mirror.finish(study_uploads(study, mirror.sent | mirror.handed, with_report=report))
    return Results(folder)
