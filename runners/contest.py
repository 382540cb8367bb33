"""Tune, then confirm: the rounds of a suite."""

from collections.abc import Callable
from dataclasses import dataclass

from psgd_bench.results.records import Outcome, Pairing, Trial
from psgd_bench.results.store import Store
from psgd_bench.runners.dispatch import Dispatcher, Wanted, describe, reasons_to_run
from psgd_bench.runners.plan import FIRST_TUNING_SEED, Pair, Plan
from psgd_bench.runners.progress import say
from psgd_bench.runners.search import Search, Setting
from psgd_bench.runners.worker import Worker
from psgd_bench.suites.schema import Suite


@dataclass
class Entrant:
    """A pair on its way through the rounds. `proposed` are the settings that it will try next."""

    suite: Suite
    pair: Pair

    def __post_init__(self) -> None:
        pair, tuning = self.pair, self.suite.tuning
        self.search = Search(pair.axes, tuning.trials, tuning.extend)
        self.pairing = Pairing(pair.task.label, pair.label, params=pair.options, tuned=list(pair.axes))
        self._propose(self.search.first())

    def _propose(self, settings: list[Setting]) -> None:
        seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + self.suite.tuning.seeds)
        self.proposed = [(setting, [self.pair.trial(setting, seed, "tune") for seed in seeds]) for setting in settings]
        self.final: list[Trial] = []
        if not settings:
            self.final = [
                self.pair.trial(self.search.best(), seed, "final") for seed in range(self.suite.settings.seeds)
            ]
            self.pairing.params, self.pairing.edge = self.final[0].options, self.search.edge_warning()
        self.pairing.tune += [trial.key for trial in self.tuning_trials()]
        self.pairing.final = [trial.key for trial in self.final]

    def tuning_trials(self) -> list[Trial]:
        return [trial for _, trials in self.proposed for trial in trials]

    def hear(self, outcomes: dict[str, Outcome]) -> None:
        """Take the outcomes of the proposed settings, and propose more or settle on the best."""
        for setting, trials in self.proposed:
            self.search.record(setting, [outcomes[trial.key] for trial in trials])
        self._propose(self.search.further())


def skip_reasons(pairs: list[Pair], plan: Plan, planner: Worker) -> list[str | None]:
    return planner.call("preflight:find_skips", pairs, plan.folder, plan.imports) if pairs else []


class Contest:
    def __init__(self, suite: Suite, plan: Plan, planner: Worker, store: Store | None) -> None:
        """Raises SuiteError for bad options. A pair whose first trials are stored needs no trying out."""
        self.suite = suite
        everyone = [Entrant(suite, pair) for pair in plan.pairs]
        firsts = [entrant.tuning_trials() or entrant.final for entrant in everyone]
        stored, _ = reasons_to_run(store, [trial for trials in firsts for trial in trials], timed=False)
        unproven = [e for e, trials in zip(everyone, firsts) if any(trial.key not in stored for trial in trials)]
        for entrant, reason in zip(unproven, skip_reasons([e.pair for e in unproven], plan, planner)):
            if reason:
                entrant.pairing = Pairing(entrant.pairing.problem, entrant.pairing.optimizer, skipped=reason)
                say(f"skipping {entrant.pair.label} on {entrant.pair.task.label}: {reason}")
        self.pairings = [entrant.pairing for entrant in everyone]
        self.entrants = [entrant for entrant in everyone if not entrant.pairing.skipped]
        if not self.entrants:
            raise plan.pairs[0].place.error(f"nothing can run: {self.pairings[0].skipped}")

    def finals(self) -> Wanted:
        return [(entrant.pair, trial) for entrant in self.entrants for trial in entrant.final]

    def tune(self, dispatcher: Dispatcher, before_round: Callable[[], None] = lambda: None) -> None:
        title = "tuning"
        while searching := [entrant for entrant in self.entrants if entrant.proposed]:
            before_round()
            dispatcher.complete(title, [(e.pair, trial) for e in searching for trial in e.tuning_trials()], timed=False)
            for entrant in searching:
                entrant.hear(dispatcher.outcomes)
            title = "extending grids"

    def preview(self, store: Store | None) -> list[str]:
        """What would run, following each search as far as stored results take it."""
        lines, later = [], 0
        all_stored: dict[str, Outcome] = {}
        all_reasons: dict[str, str] = {}
        for entrant in self.entrants:
            reused: dict[str, Outcome] = {}
            while True:
                tuning = entrant.tuning_trials()
                stored, reasons = reasons_to_run(
                    store, tuning or entrant.final, self.suite.settings.timed and not tuning
                )
                reused |= stored
                if reasons or not tuning:
                    break
                entrant.hear(stored)
            waiting = self.suite.settings.seeds if entrant.proposed else 0
            line = describe(f"{entrant.pair.label} on {entrant.pair.task.label}", len(reused), reasons)
            lines.append(line + (f", then {waiting} final" if waiting else ""))
            all_stored |= reused
            all_reasons |= reasons
            later += waiting
        tail = f", then {later} final trials and any grid extensions" if later else ""
        return [*lines, describe("in all", len(all_stored), all_reasons) + tail]
