"""One run of a suite, from the file to the report."""

import importlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from psgd_bench.common.names import SCRIPT
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.errors import NoStore
from psgd_bench.results.storage.folder import CHECKPOINTS, STORE
from psgd_bench.results.storage.records import Inputs, Manifest, Result, Trial
from psgd_bench.results.storage.store import Store
from psgd_bench.results.view import Results
from psgd_bench.results.wandb.runs import study_uploads
from psgd_bench.runners.folders import default_folder, locked, stores_to_reuse
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.planning.plan import PlannedEntry, Question, StackBudget
from psgd_bench.runners.progress import displaying, say
from psgd_bench.runners.provenance.names import BEHAVIOUR, script_look
from psgd_bench.runners.rounds import proposals
from psgd_bench.runners.rounds.contest import Contest, Wanted
from psgd_bench.runners.rounds.dispatch import Dispatcher
from psgd_bench.runners.rounds.live import LiveStatus
from psgd_bench.runners.rounds.preview import cost_line, preview
from psgd_bench.runners.rounds.probes import Probes
from psgd_bench.runners.rounds.reuse import Changes, Freshness, Reuse
from psgd_bench.runners.tracking import Mirror, wandb_settings
from psgd_bench.runners.training.jobs import Job
from psgd_bench.runners.workers import calls
from psgd_bench.runners.workers.local import LocalPool, Pool, default_workers
from psgd_bench.runners.workers.process import ProcessLost
from psgd_bench.runners.workers.worker import NO_GPU, Worker
from psgd_bench.suites.errors import SuiteError
from psgd_bench.suites.format.schema import SHIPPED, Suite, load_suite

PathLike = str | os.PathLike[str]


def _searches(suite: Suite) -> bool:
    """Whether it seems to have a budget, before it is planned."""
    is_open = any(item.tunes is None and "lr" not in item.options | item.sweep for item in suite.optimizers)
    return bool(suite.tuning.budget) or (is_open and suite.leaves_tuning_open)


def _slow_imports(suite: Suite) -> list[str]:
    """What the workers of a budgeted suite will need."""
    references = [OPTIMIZERS[item.name].reference for item in suite.optimizers if item.name in OPTIMIZERS]
    modules = [reference.partition(":")[0] for reference in references]
    compiler = ["torch._dynamo"] * (set(modules) != {"psgd"})  # The first of torch's optimizers imports it.
    return [*modules, *compiler, f"{__package__}.training.execution", f"{__package__}.planning.sampler", "scipy.stats"]


class Session:
    """A planned suite, and the processes that serve it until `cleanup` closes. `spares` start while it is planned."""

    def __init__(
        self, suite: Suite, device: str, remote: bool, cleanup: ExitStack, others: list[Store], spares: int = 0
    ) -> None:
        self.suite, self.cleanup, self._others = suite, cleanup, others
        self.planner = Worker(NO_GPU if device == "cpu" else None)
        self._spares = [Worker(NO_GPU) for _ in range(spares)]
        for worker in [self.planner, *self._spares]:
            cleanup.callback(worker.close)
        for worker in [self.planner, *self._spares] if spares else []:
            worker.preload(_slow_imports(suite))
        if spares:  # This process needs it for a search's first points, and would otherwise keep the workers waiting.
            importlib.import_module("scipy.stats")
        self._make_plan = lambda facts: self.planner.call(calls.make_plan, suite, device, remote, facts)
        self.plan = self._make_plan({})
        if self.plan.has_idle_gpu:  # The planner runs trials too.
            self.planner.stop()
            self.planner.gpu = NO_GPU
            self.plan = self._make_plan({})
        while self.plan.gpus and self._spares:  # A worker must be told its GPU as it starts.
            self._spares.pop().close()
        self._freshness = Freshness(self._find_changes, self._find_behaviour)
        self._pool: Pool | None = None
        self.probes = Probes(self.plan, self.planner)
        self._budgets: dict[str, StackBudget] = {}
        self._say_once = cache(say)
        self._idle: Callable[[], list[Worker]] = lambda: [self.planner]
        self._store: Store | None = None
        self._is_writing = False

    def _find_changes(self, records: list[Inputs]) -> list[Changes]:
        return self._idle()[0].call(calls.changes, records, self.plan.folder)

    def _find_behaviour(self, trials: list[Trial], stored: list[Inputs]) -> list[dict[str, str] | None]:
        """Where the trials would run, as a cluster may have other devices and variables."""
        if trials[0].problem == SCRIPT:  # Their checks have just looked.
            looks = {script_look(each.options): each.facts.look for each in self.plan.problems if each.facts}
            names = [script_look(trial.problem_options) for trial in trials]
            return [{name: looks[name]} if name in looks else None for name in names]
        results = self._run_now(Job(trials, self.plan.folder, self.plan.folder, self.plan.imports, stored=stored))
        return [result.inputs.get(BEHAVIOUR) if result else None for result in results]

    def _run_now(self, job: Job) -> list[Result | None]:
        return self._pool.run_now(job) if self._pool else self.planner.run(job, lambda _: None)

    def check_scripts(self, store: Store | None, is_quick: bool = False) -> None:
        """Before anything else uses the plan, as that is made anew with the scripts' models and lengths."""
        if facts := self.probes.check_scripts(store, self._run_now, is_quick):
            self.plan = self._make_plan(facts)
            self.probes.move_to(self.plan, is_quick)

    def find_skips(self, entries: list[PlannedEntry]) -> list[str | None]:
        return self.planner.call(calls.find_skips, entries, self.plan.folder, self.plan.imports) if entries else []

    def try_steps(self, entries: list[PlannedEntry]) -> None:
        self.probes.try_steps(entries)

    def find_invalid(self, trials: Wanted) -> list[str | None]:
        return self._idle()[0].call(calls.find_invalid, trials, self.plan.folder, self.plan.imports) if trials else []

    def answers(self, questions: list[Question]) -> list[proposals.Answer]:
        return proposals.answers(questions, self._store, self._others, self._idle(), keep=self._is_writing)

    def _alone(self, subject: object, cause: str) -> StackBudget:
        self._say_once(f"{subject} runs its trials alone, not stacked: {cause}")
        return StackBudget()

    def _stack_budget(self, entry: PlannedEntry) -> StackBudget:
        problem, probe = entry.problem, self.probes.found[entry.problem.label]
        if probe.unstackable:
            return self._alone(problem.label, probe.unstackable)
        if problem.label not in self._budgets:
            self._budgets[problem.label] = self._idle()[0].call(calls.stack_budget, problem, self.plan.folder)
        budget = self._budgets[problem.label]
        return self._alone(entry, entry.unstackable) if budget.limit and entry.unstackable else budget

    def stacks(self, entry: PlannedEntry) -> bool:
        return entry.per_trial is not None and bool(self._stack_budget(entry).limit)

    def reuse(self, store: Store | None, rerun: bool = False, stack: bool = True) -> Reuse:
        return Reuse(store, self._freshness, self.suite.settings.timed, rerun, self._others, self._is_writing, stack)

    def contest(self, reuse: Reuse) -> Contest:
        return Contest(self.plan, reuse, self, self.suite.settings.margin, self.suite.settings.timed)

    def pool(self, workers: int | None, scheduler: str | None = None) -> Pool:
        pool: Pool
        if scheduler:
            from psgd_bench.runners.workers.cluster import ClusterPool

            scripts = [problem.options["script"] for problem in self.plan.problems if problem.is_script]
            pool = ClusterPool(scheduler, self.plan.folder, self.planner.call(calls.files_to_ship, self.suite, scripts))
        else:
            pool = LocalPool(self.planner, workers, self.plan.gpus, self._spares)
            self._idle = pool.idle
        self.cleanup.callback(pool.close)
        self._pool = pool
        return pool

    def dispatcher(self, pool: Pool, store: Store | None, *, stack: bool = True, rerun: bool = False) -> Dispatcher:
        budget = self._stack_budget if stack else None
        return Dispatcher(self.suite, self.plan, pool, self.reuse(store, rerun, stack), store, budget, rerun)

    def existing_store(self, folder: Path) -> Store | None:
        try:
            self._store = self.cleanup.enter_context(Store(folder))
        except NoStore:
            self._store = None
        return self._store

    def store_for_trials(self, folder: Path) -> Store:
        """The folder must be locked."""
        store = self.cleanup.enter_context(Store(folder, create=True))
        if kept := store.migrate():
            if (folder / CHECKPOINTS).is_dir() and not (kept / CHECKPOINTS).exists():
                (folder / CHECKPOINTS).rename(kept / CHECKPOINTS)
            say(
                f"{folder} is from an earlier release, so its trials and checkpoints can't be proved fresh. None is "
                f"lost: {kept} has them as they were, for `report` and `export`."
            )
        (folder / CHECKPOINTS).mkdir(exist_ok=True)
        self.probes.save(store)
        self._store, self._is_writing = store, True
        return store


@contextmanager
def planned(
    suite: Suite, device: str = "auto", remote: bool = False, others: Iterable[Store] = (), spares: int = 0
) -> Iterator[Session]:
    if device not in ("auto", "cpu", "cuda"):
        raise SuiteError(f"device must be auto, cpu or cuda, got {device!r}")
    with ExitStack() as cleanup:
        try:
            yield Session(suite, device, remote, cleanup, list(others), spares)
        except ProcessLost as error:
            cause = f"while loading the suite's problems and optimizers, the worker {error}"
            raise SuiteError(f"{suite.path}: {cause}") from None


def preview_suite(
    suite: Suite, folder: Path, device: str, rerun: bool, remote: bool, others: Iterable[Path] = (), stack: bool = True
) -> list[str]:
    with stores_to_reuse(others, folder, rerun) as stores, planned(suite, device, remote, stores) as session:
        store = session.existing_store(folder)
        reuse = session.reuse(store, rerun, stack)
        if not remote:  # A script may run only on the cluster.
            session.check_scripts(None if rerun else store, is_quick=True)
        session.probes.examine(None if rerun else store, only_if_quick=True)
        return preview(session.contest(reuse), reuse)


def _manifest(session: Session, contest: Contest, reuse: Reuse, folder: Path, wandb: dict[str, Any]) -> Manifest:
    suite, plan = session.suite, session.plan
    return Manifest(
        name=suite.name,
        text=suite.text,
        environment=dict(plan.versions),
        margin=suite.settings.margin,
        targets={problem.label: problem.target for problem in plan.problems},
        entries=contest.as_stored(reuse),
        notes={problem.label: problem.note for problem in plan.problems if problem.note},
        wandb=wandb,
        maximize={problem.label: problem.maximize for problem in plan.problems},
        warnings={label: probe.warnings for label, probe in session.probes.found.items() if probe.warnings},
        roles={problem.label: problem.roles for problem in plan.problems if problem.roles},
        folder=os.path.relpath(plan.folder.resolve(), folder.resolve()),
        imports=plan.imports,
        designs={problem.label: problem.design for problem in plan.problems},
        file=suite.path.name,
        is_shipped=suite.path.parent == SHIPPED,
        power_law=plan.power_law,
        ladders=plan.ladders,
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
    reuse: PathLike | Iterable[PathLike] = (),
) -> Results:
    """Run a suite as `psgd-bench run` does. A trial that fails is a row of the results, not an exception.

    Raises SuiteError for a bad suite, and StoreError for a folder that can't be used.
    """
    suite = suite if isinstance(suite, Suite) else load_suite(suite)
    folder = default_folder(suite) if out is None else Path(out)
    if workers is not None and workers < 1:
        raise SuiteError(f"workers must be at least 1, got {workers}")
    tracking = wandb_settings(suite, wandb)
    others = map(Path, [reuse] if isinstance(reuse, str | os.PathLike) else reuse)
    with ExitStack() as held:
        stores, status = held.enter_context(stores_to_reuse(others, folder, rerun)), LiveStatus(folder, suite.name)

        claimed = held.enter_context(ExitStack())  # It outlasts the session, however late it is filled.

        def claim() -> None:
            claimed.enter_context(locked(folder))
            claimed.enter_context(status)

        # An earlier run's status must not pass for this one's. A new folder waits until the suite is known to be good.
        if is_used := (folder / STORE).is_file():
            claim()
        # A new search is sure to need its workers. Any other run may have nothing to train.
        spares = (workers or default_workers()) - 1 if _searches(suite) and not (is_used or scheduler) else 0
        session = held.enter_context(planned(suite, device, scheduler is not None, stores, spares))
        earlier = session.existing_store(folder)
        session.probes.examine(None if rerun else earlier)
        pool = session.pool(workers, scheduler)
        session.check_scripts(None if rerun else earlier)  # On the pool, as a script may run only there.
        contest = session.contest(session.reuse(earlier, rerun, stack))
        if any(least < most or entry.planned.has_budget for entry in contest.entries for least, most in [entry.cost()]):
            say(cost_line(contest.entries))
        if not is_used:
            claim()
        store = session.store_for_trials(folder)
        mirror = session.cleanup.enter_context(Mirror(store, tracking))
        dispatcher = session.dispatcher(pool, store, stack=stack, rerun=rerun)
        dispatcher.status = status

        def record(complete: bool = False) -> Manifest:
            manifest = replace(_manifest(session, contest, dispatcher.reuse, folder, tracking), complete=complete)
            store.set_manifest(manifest)
            return manifest

        held.enter_context(displaying(status.glance))  # Until now, a download may have shown a bar of its own.
        for round_ in contest.rounds(dispatcher.outcomes):
            manifest = record()
            status.begin_round(round_, contest.entries, dispatcher.outcomes)
            dispatcher.on_progress = mirror.follow(manifest) if round_.is_final else lambda *_: None
            dispatcher.complete(round_.title, round_.wanted, round_.timed, round_.ahead)
        record(complete=True)
        pool.close()
        study = Study(store)
        if report:
            status.begin_wrapping_up("writing the report")
            from psgd_bench.results.report.page import write_report

            write_report(study)
        status.begin_wrapping_up("uploading to W&B" if mirror.enabled else "ending")
        mirror.finish(study_uploads(study, mirror.sent | mirror.handed, with_report=report))
    return Results(folder)
