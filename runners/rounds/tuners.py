"""A search, joined to the trials that it asks for."""

from collections.abc import Mapping
from dataclasses import replace

from psgd_bench.results.storage.records import FIRST_TUNING_SEED, Outcome, Trial
from psgd_bench.runners.optimizers.axes import Setting, consistent, grid, rounded
from psgd_bench.runners.planning.plan import PlannedEntry
from psgd_bench.runners.rounds.brief import BriefSearch, tunable
from psgd_bench.runners.rounds.budgeted import BudgetSearch
from psgd_bench.runners.rounds.searches import GridSearch, Search, SobolSearch, merit
from psgd_bench.suites.format.schema import MAX_BUDGET

_FEWEST_FOR_A_SIZE, _MOST_FOR_AN_ABLATION = 4, 12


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

    def carried_to(self, planned: PlannedEntry) -> "Tuner":
        """Its winner on another size of the problem, or in an ablation, where it is tuned briefly."""
        kept = {name: value for name, value in (planned.start | self.best()).items() if name in planned.axes}
        kept |= {name: rounded(kept[name] * x, 3) for name, x in carrying_factors(self.planned, planned).items()}
        start = consistent(kept, planned.axes, planned.options)
        outcomes = self.search.tried[repr(self.search.best())].outcomes[: self.search.seeds]
        search = _brief_search(planned, start, merit(outcomes, planned.problem.maximize)[1])
        return Tuner(planned, search, self._first_seed, fixed=start)


def carrying_factors(source: PlannedEntry, planned: PlannedEntry) -> dict[str, float]:
    """By setting, those that aren't 1."""
    if not planned.rule or planned.is_ablation:
        return {}
    names = [name for name, axis in planned.axes.items() if axis.is_ordered and axis.size > 1]
    factors = {name: rounded(planned.rule.factor(name, planned.size / source.size)) for name in names}
    return {name: factor for name, factor in factors.items() if factor != 1}


def _search(planned: PlannedEntry, repeat: int) -> Search:
    axes, tuning, maximize = planned.axes, planned.problem.tuning, planned.problem.maximize
    if tuning.budget:
        axes = {name: replace(axis, may_widen=axis.may_widen and tuning.extend) for name, axis in axes.items()}
        return BudgetSearch(axes, tuning.seeds, maximize, tuning.budget, planned.start, repeat, planned.starts)
    if tuning.trials and axes:
        return SobolSearch(axes, tuning.seeds, maximize, tuning.extend, tuning.trials)
    return GridSearch(axes, tuning.seeds, maximize, tuning.extend)


def _brief_search(planned: PlannedEntry, start: Setting, sources_score: float = 0.0) -> BriefSearch:
    """Another size gets a third of a full search's trials.

    An ablation has its rate tuned until that is bracketed, as taking a component away can change the size of the step.
    """
    tuning, axes = planned.problem.tuning, planned.axes
    meanings = ["lr"] if planned.is_ablation else ["lr", "weight decay"]
    searched = {name: axes[name] for meant in meanings if (name := tunable(axes, meant))}
    whole = _search(planned, 0).trials()[0] // tuning.seeds
    settings = _MOST_FOR_AN_ABLATION if planned.is_ablation else max(_FEWEST_FOR_A_SIZE, whole // 3)
    settings = min(settings, tuning.budget // tuning.seeds) if tuning.budget else settings
    to_beat = sources_score if planned.is_ablation else None
    return BriefSearch(searched, tuning.seeds, planned.problem.maximize, start, settings, to_beat)


def tuners_of(planned: PlannedEntry) -> list[Tuner]:
    """One for each repeat, with seeds of its own."""
    repeats = planned.problem.tuning.repeats if planned.axes else 1
    if planned.source:  # They only stand for the cost of those to come.
        return [Tuner(planned, _brief_search(planned, next(grid(planned.axes))), 0) for _ in range(repeats)]
    return [Tuner(planned, _search(planned, i), FIRST_TUNING_SEED + i * MAX_BUDGET) for i in range(repeats)]
