"""Each problem's probe: from the store if nothing that it used has changed, or else from a worker."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from psgd_bench.common.names import OWN
from psgd_bench.results.analysis.direction import by_name
from psgd_bench.results.storage import parsing
from psgd_bench.results.storage.records import MADE_ANEW, Probe, Result, ScriptFacts, digest
from psgd_bench.results.storage.store import Store
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.planning.plan import Plan, PlannedEntry, PlannedProblem
from psgd_bench.runners.planning.power_laws import refuse_unfit_score
from psgd_bench.runners.progress import say
from psgd_bench.runners.training.jobs import Examined, Job
from psgd_bench.runners.workers import calls
from psgd_bench.runners.workers.process import ProcessLost
from psgd_bench.runners.workers.worker import Worker

# A trial's timeout leaves out imports and loading, which a probe may have to do.
_LOADING_SECONDS = 20.0
Runner = Callable[[Job], list[Result | None]]


def _seconds(problem: PlannedProblem) -> float | None:
    return problem.timeout and problem.timeout + _LOADING_SECONDS


def adopt(problem: PlannedProblem, probe: Probe, is_preview: bool) -> None:
    """Settle the score's direction, for all that follows. A preview may have left the probe out."""
    if probe.needs_new_instances:
        problem.context |= MADE_ANEW
    if problem.has_direction or (is_preview and not probe.complete):
        return
    if probe.maximize is None:
        entry = "{script: …, maximize: true}" if problem.is_script else "{name: …, maximize: true}"
        in_class = ", or set `maximize = True` or `False` in its class" * (not problem.is_script)
        raise replace(problem.place, key=problem.label).error(
            f"is a higher {probe.metric or 'score'} better? Add `maximize: true` or `maximize: false` to this problem, "
            f"as in {entry}{in_class}"
        )
    problem.maximize, problem.has_direction = probe.maximize, True


def _of_script(facts: ScriptFacts) -> Probe:
    return Probe(facts.warnings, complete=bool(facts.steps), metric=facts.metric, maximize=by_name(facts.metric or ""))


class Probes:
    """By the problem's label. A built-in problem needs none, unless the suite chooses its score."""

    def __init__(self, plan: Plan, worker: Worker) -> None:
        self._plan, self._worker = plan, worker
        self.found = {problem.label: Probe(complete=not problem.is_script) for problem in plan.problems}
        self._adopted: dict[str, Probe] = {}
        self._unsaved: dict[str, Any] = {}

    def _script_facts(self, problem: PlannedProblem, store: Store | None, run: Runner, is_quick: bool) -> ScriptFacts:
        known = store.memo(problem.script_key, parsing.script_facts) if store else None
        whole = "all of it if it has changed" if known else "all of it, once"
        how = "only its first steps, and not yet its seeds or its score" if is_quick else whole
        say(f"checking {problem.label} with its own optimizer: {how}")
        (result,) = run(problem.check_job(self._plan.folder, known, "look" if is_quick else "all"))
        if not (isinstance(result, Examined) and result.facts):
            raise replace(problem.place, key=problem.label).error(
                f"its check failed: {result and result.outcome.error}"
            )
        if result.facts.steps:
            self._unsaved[problem.script_key] = result.facts
        return result.facts

    def check_scripts(self, store: Store | None, run: Runner, is_quick: bool) -> dict[str, ScriptFacts]:
        """By `script_key`. Raises SuiteError for a script that can't be trusted."""
        scripts = {problem.script_key: problem for problem in self._plan.problems if problem.is_script}
        return {key: self._script_facts(problem, store, run, is_quick) for key, problem in scripts.items()}

    def _stored(self, key: str, store: Store | None) -> Probe | None:
        probe, inputs = (store and store.memo(key, parsing.probe)) or (None, {})
        return probe if probe and self._worker.call(calls.changes, [inputs], self._plan.folder) == [{}] else None

    def _made(self, key: str, problem: PlannedProblem, only_if_quick: bool) -> Probe:
        plan, seconds = self._plan, _seconds(problem)
        try:
            probe, inputs = self._worker.call_within(
                seconds, calls.probe, problem, plan.folder, plan.imports, only_if_quick
            )
        except (ProcessLost, TimeoutError) as error:  # Its trials will meet the same end, and report it.
            return Probe().cut_short(f"its worker {str(error) or 'timed out'}")
        if probe.complete:
            self._unsaved[key] = probe, inputs
        return probe

    def examine(self, store: Store | None, only_if_quick: bool = False) -> None:
        """Of all but the scripts."""
        for problem in (x for x in self._plan.problems if (x.score or not x.built_in) and not x.is_script):
            written = [problem.name, problem.options, problem.dtype, problem.has_dtype, problem.score]
            key = digest([*written, problem.context, self._plan.imports])
            self._adopt(problem, self._stored(key, store) or self._made(key, problem, only_if_quick), only_if_quick)

    def _adopt(self, problem: PlannedProblem, probe: Probe, is_preview: bool) -> None:
        self.found[problem.label] = self._adopted[problem.label] = probe
        adopt(problem, probe, is_preview)
        if self._plan.power_law:
            refuse_unfit_score(problem)
        for warning in probe.warnings:
            say(f"warning: {problem.label}: {warning}")

    def move_to(self, plan: Plan, is_preview: bool) -> None:
        """To the plan that was made with the scripts' facts."""
        self._plan = plan
        for problem in plan.problems:
            if problem.facts:
                self._adopt(problem, _of_script(problem.facts), is_preview)
            elif problem.label in self._adopted:
                adopt(problem, self._adopted[problem.label], is_preview)

    def try_steps(self, entries: list[PlannedEntry]) -> None:
        """Where the problem or an optimizer is the user's. A crash or a hang is left to cost only its trials."""
        for entry in entries:
            names = [entry.name, *(group.get("optimizer", entry.name) for group in entry.recipe.get("groups", []))]
            is_tried = entry.problem.built_in or entry.problem.is_script
            is_known, plan = is_tried and {*OPTIMIZERS, OWN} >= set(names), self._plan
            if self.found[entry.problem.label].complete and not is_known:
                with suppress(ProcessLost, TimeoutError):
                    self._worker.call_within(_seconds(entry.problem), calls.try_step, entry, plan.folder, plan.imports)

    def save(self, store: Store) -> None:
        for key, memo in self._unsaved.items():
            store.add_memo(key, memo)
