"""Tune, then confirm: the rounds of a suite."""

from collections.abc import Callable, Iterator, Mapping

from psgd_bench.results.formatting import listed
from psgd_bench.results.storage.records import Entry, Outcome, Trial
from psgd_bench.runners.planning.axes import Setting
from psgd_bench.runners.planning.plan import FIRST_TUNING_SEED, Plan, PlannedEntry
from psgd_bench.runners.progress import say
from psgd_bench.runners.rounds.reuse import Reuse, changed_inputs, describe
from psgd_bench.runners.rounds.searches import Search

Wanted = list[tuple[PlannedEntry, Trial]]


class RunningEntry:
    """An entry on its way through the rounds. `final` is empty until its search has settled."""

    def __init__(self, planned: PlannedEntry) -> None:
        self.planned, problem = planned, planned.problem
        self.skipped: str | None = None
        self.tune: list[Trial] = []
        self.final: list[Trial] = []
        self._search = Search(planned.axes, problem.tuning.trials, problem.tuning.extend, problem.maximize)
        self._propose(self._search.first())

    def _propose(self, settings: list[Setting]) -> None:
        seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + self.planned.problem.tuning.seeds)
        self._proposed = [(x, [self.planned.trial(x, seed, "tune") for seed in seeds]) for x in settings]
        self.tune += self.proposed()
        if not settings:
            best = self._search.best()
            self.final = [self.planned.trial(best, seed, "final") for seed in range(self.planned.problem.seeds)]

    def proposed(self) -> list[Trial]:
        """The tuning trials whose outcomes it waits for."""
        return [trial for _, trials in self._proposed for trial in trials]

    def hear(self, outcomes: Mapping[str, Outcome]) -> None:
        """Take the outcomes of the proposed settings, and propose more or settle on the best."""
        for setting, trials in self._proposed:
            self._search.record(setting, [outcomes[trial.key] for trial in trials])
        self._propose(self._search.further())

    def as_stored(self, ids: Mapping[str, str], reuse: Reuse) -> Entry:
        planned = self.planned
        if self.skipped:
            return Entry(planned.problem.label, planned.label, skipped=self.skipped)
        return Entry(
            problem=planned.problem.label,
            label=planned.label,
            tune_ids=[ids[trial.key] for trial in self.tune],
            final_ids=[ids[trial.key] for trial in self.final],
            params=self.final[0].options if self.final else planned.options,
            tuned=list(planned.axes),
            edge=self._search.edge_warning() if self.final else None,
            criterion=planned.criterion,
            unsteady=reuse.unsteady(self.tune + self.final),
            remarks=planned.remarks,
        )


def _particulars(entry: PlannedEntry) -> Iterator[str]:
    for group, names in zip(entry.recipe.get("groups", []), entry.members):
        yield f"  {', '.join(group['params'])}: {listed(names) or 'no parameters'}"
    yield from (f"  warning: {remark}" for remark in entry.remarks)


class Contest:
    def __init__(self, plan: Plan, reuse: Reuse, find_skips: Callable[[list[PlannedEntry]], list[str | None]]) -> None:
        """Raises SuiteError for bad options. An entry whose first trials are stored needs no trying out."""
        self._everyone = [RunningEntry(planned) for planned in plan.entries]
        decisions = reuse.decide(trial for entry in self._everyone for trial in entry.tune + entry.final)
        unproven = [e for e in self._everyone if not all(decisions[t.key].outcome for t in e.tune + e.final)]
        for entry, reason in zip(unproven, find_skips([entry.planned for entry in unproven])):
            if reason:
                entry.skipped = reason
                say(f"skipping {entry.planned}: {reason}")
        self.entries = [entry for entry in self._everyone if not entry.skipped]
        if not self.entries:
            raise plan.entries[0].place.error(f"nothing can run: {self._everyone[0].skipped}")

    def tuning_rounds(self, outcomes: Mapping[str, Outcome]) -> Iterator[tuple[str, Wanted]]:
        """Each round's title and trials. An entry goes on to the next if its outcomes have been added by then."""
        title, searching = "tuning", self.entries
        while searching := [entry for entry in searching if entry.proposed()]:
            yield title, [(entry.planned, trial) for entry in searching for trial in entry.proposed()]
            searching = [entry for entry in searching if all(trial.key in outcomes for trial in entry.proposed())]
            for entry in searching:
                entry.hear(outcomes)
            title = "extending grids"

    def finals(self) -> Wanted:
        return [(entry.planned, trial) for entry in self.entries for trial in entry.final]

    def as_stored(self, reuse: Reuse) -> list[Entry]:
        decisions = reuse.decide(trial for entry in self.entries for trial in entry.tune + entry.final)
        ids = {key: decision.id for key, decision in decisions.items()}
        return [entry.as_stored(ids, reuse) for entry in self._everyone]

    def preview(self, reuse: Reuse) -> list[str]:
        """What would run, following each search as far as stored results take it."""
        outcomes: dict[str, Outcome] = {}
        for _, wanted in self.tuning_rounds(outcomes):
            decisions = reuse.decide(trial for _, trial in wanted)
            outcomes.update((key, decision.outcome) for key, decision in decisions.items() if decision.outcome)
        decisions = reuse.decide(trial for entry in self.entries for trial in entry.tune + entry.final)
        lines = []
        for entry in self.entries:
            line = describe(str(entry.planned), (decisions[trial.key] for trial in entry.tune + entry.final))
            lines.append(line if entry.final else f"{line}, then {entry.planned.problem.seeds} final")
            lines += _particulars(entry.planned)
        later = sum(entry.planned.problem.seeds for entry in self.entries if not entry.final)
        tail = f", then {later} final trials and any grid extensions" if later else ""
        return [
            *lines,
            describe("in all", decisions.values()) + tail,
            *changed_inputs(decisions.values(), in_full=True),
        ]
