"""Each problem's probe: from the store if nothing that it used has changed, or else from a worker."""

from contextlib import suppress
from dataclasses import replace

from psgd_bench.results.storage import parsing
from psgd_bench.results.storage.records import MADE_ANEW, Inputs, Probe, digest
from psgd_bench.results.storage.store import Store
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.planning.plan import Plan, PlannedEntry, PlannedProblem
from psgd_bench.runners.progress import say
from psgd_bench.runners.workers import calls
from psgd_bench.runners.workers.process import ProcessLost
from psgd_bench.runners.workers.worker import Worker

# A trial's timeout leaves out imports and loading, which a probe may have to do.
_LOADING_SECONDS = 20.0


def _seconds(problem: PlannedProblem) -> float | None:
    return problem.timeout and problem.timeout + _LOADING_SECONDS


def adopt(problem: PlannedProblem, probe: Probe, is_preview: bool) -> None:
    """Settle the score's direction, for all that follows. A preview may have left the probe out."""
    if probe.needs_new_instances:
        problem.context |= MADE_ANEW
    if problem.has_direction or (is_preview and not probe.complete):
        return
    if probe.maximize is None:
        raise replace(problem.place, key=problem.label).error(
            f"is a higher {probe.metric or 'score'} better? Add `maximize: true` or `maximize: false` to this problem"
        )
    problem.maximize, problem.has_direction = probe.maximize, True


class Probes:
    """By the problem's label. A built-in problem needs none, unless the suite chooses its score."""

    def __init__(self, plan: Plan, worker: Worker) -> None:
        self._plan, self._worker = plan, worker
        self.found = {problem.label: Probe() for problem in plan.problems}
        self._unsaved: dict[str, tuple[Probe, Inputs]] = {}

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
        for problem in (problem for problem in self._plan.problems if problem.score or not problem.built_in):
            written = [problem.name, problem.options, problem.dtype, problem.has_dtype, problem.score]
            key = digest([*written, problem.context, self._plan.imports])
            self.found[problem.label] = probe = self._stored(key, store) or self._made(key, problem, only_if_quick)
            adopt(problem, probe, only_if_quick)
            for warning in probe.warnings:
                say(f"warning: {problem.label}: {warning}")

    def try_steps(self, entries: list[PlannedEntry]) -> None:
        """Where the problem or an optimizer is the user's. A crash or a hang is left to cost only its trials."""
        for entry in entries:
            names = [entry.name, *(group.get("optimizer", entry.name) for group in entry.recipe.get("groups", []))]
            is_known, plan = entry.problem.built_in and OPTIMIZERS.keys() >= set(names), self._plan
            if self.found[entry.problem.label].complete and not is_known:
                with suppress(ProcessLost, TimeoutError):
                    self._worker.call_within(_seconds(entry.problem), calls.try_step, entry, plan.folder, plan.imports)

    def save(self, store: Store) -> None:
        for key, (probe, inputs) in self._unsaved.items():
            store.add_memo(key, [probe, inputs])
