"""A search, joined to the trials that it asks for."""

from collections.abc import Mapping
from dataclasses import replace

from psgd_bench.results.storage.records import FIRST_TUNING_SEED, Outcome, Trial
from psgd_bench.runners.optimizers.axes import Setting
from psgd_bench.runners.planning.plan import PlannedEntry
from psgd_bench.runners.rounds.budgeted import BudgetSearch
from psgd_bench.runners.rounds.searches import GridSearch, Search, SobolSearch
from psgd_bench.suites.format.schema import MAX_BUDGET


class Tuner:
    """`fixed` has the entry's tuned settings that this search leaves alone."""

    def __init__(
        self, planned: PlannedEntry, search: Search, first_seed: int, phase: str = "tune", fixed: Setting | None = None
    ) -> None:
        self.planned, self.search = planned, search
        self._first_seed, self._phase, self._fixed = first_seed, phase, fixed or {}
        self.trials: list[Trial] = []
        # The round that it waits for.
        self.proposed: list[tuple[Setting, list[Trial]]] = []
        self.has_settled = False

    def propose(self, answer: list[list[float]]) -> None:
        self.proposed = [
            (setting, [self.planned.trial(self._fixed | setting, self._first_seed + i, self._phase) for i in seeds])
            for setting, seeds in self.search.ask(answer)
        ]
        self.has_settled = not self.proposed

    def leave_out(self, causes: Mapping[str, str]) -> None:
        """The causes are by the key of a setting's first trial."""
        for setting, trials in self.proposed:
            if trials[0].key in causes:
                self.search.leave_out(setting, causes[trials[0].key])
        self.proposed = [(setting, trials) for setting, trials in self.proposed if trials[0].key not in causes]

    def waiting(self) -> list[Trial]:
        return [trial for _, trials in self.proposed for trial in trials]

    def hear(self, outcomes: Mapping[str, Outcome]) -> None:
        for setting, trials in self.proposed:
            self.search.tell(setting, [outcomes[trial.key] for trial in trials])
        self.trials += self.waiting()
        self.proposed = []

    def best(self) -> Setting:
        return self._fixed | self.search.best()

    def for_length(self, planned: PlannedEntry) -> "Tuner":
        """Its winner at another length, where it is tuned again."""
        best = self.best()
        search = self.search.for_length(best, planned.steps / self.planned.steps)
        return Tuner(planned, search, self._first_seed, "speedup", best)


def _search(planned: PlannedEntry, repeat: int) -> Search:
    axes, tuning, maximize = planned.axes, planned.problem.tuning, planned.problem.maximize
    if tuning.budget:
        axes = {name: replace(axis, may_widen=axis.may_widen and tuning.extend) for name, axis in axes.items()}
        return BudgetSearch(axes, tuning.seeds, maximize, tuning.budget, planned.start, repeat, planned.starts)
    if tuning.trials and axes:
        return SobolSearch(axes, tuning.seeds, maximize, tuning.extend, tuning.trials)
    return GridSearch(axes, tuning.seeds, maximize, tuning.extend)


def tuners_of(planned: PlannedEntry) -> list[Tuner]:
    """One for each repeat, with seeds of its own."""
    repeats = planned.problem.tuning.repeats if planned.axes else 1
    return [Tuner(planned, _search(planned, i), FIRST_TUNING_SEED + i * MAX_BUDGET) for i in range(repeats)]
