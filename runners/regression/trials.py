"""The trials that a baseline records, and that a check runs again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from psgd_bench.results.storage.baseline import Seed
from psgd_bench.results.storage.records import Outcome, Trial
from psgd_bench.runners.planning.plan import Plan, PlannedEntry
from psgd_bench.runners.rounds.contest import Wanted
from psgd_bench.runners.session import Session
from psgd_bench.runners.workers.local import Pool

# Speed needs trials that run alone, but few of them. The other seeds may be stacked.
TIMED_SEEDS = 3
# A twin is a seed's run again with other rounding and other noise, which shows how far chance moves that seed.
# A twin's learning rate is off by this share, which changes the rounding of every step and nothing else.
_NUDGE, _HALF_PRECISION_NUDGE = 1e-6, 1e-3


def environment_of(plan: Plan) -> dict[str, Any]:
    return {**plan.versions, **plan.hardware}


def timed_threads(environment: dict[str, Any]) -> int:
    count = environment.get("threads per trial")
    return count if isinstance(count, int) and count > 0 else 1


@dataclass
class Frozen:
    """A contestant on a problem, with its settings."""

    entry: PlannedEntry
    options: dict[str, Any]

    def trial(self, seed: int, twin: int = 0) -> Trial:
        """The gate looks at no curves, so it evaluates as seldom as tuning does."""
        trial = self.entry.trial(self.options, seed, "final", with_curve=False)
        options = dict(trial.options)
        if twin and isinstance(options.get("lr"), int | float):
            options["lr"] *= 1 - twin * (_HALF_PRECISION_NUDGE if trial.dtype.endswith("16") else _NUDGE)
        return replace(trial, options=options, twin=twin)

    def wanted(self, seeds: Iterable[int], twins: Sequence[int] = (0,)) -> Wanted:
        return [(self.entry, self.trial(seed, twin)) for seed in seeds for twin in twins]


class Measurer:
    """It stores nothing and reuses nothing. Timed trials have `threads`, whatever the others have."""

    def __init__(self, session: Session, pool: Pool, threads: int) -> None:
        self._dispatcher = replace(session.dispatcher(pool, None), yardstick_threads=threads)
        self._timed_seeds = TIMED_SEEDS if session.suite.settings.timed else 0

    def __getitem__(self, trial: Trial) -> Outcome:
        return self._dispatcher.outcomes[trial.key]

    def seeds(self, wanted: Wanted, maximize: bool) -> list[Seed]:
        return [Seed.of(trial.seed, self[trial]).judged(maximize) for _, trial in wanted]

    def run(self, title: str, wanted: Wanted, timed: bool) -> None:
        if wanted:
            # Seed by seed, so that a slow spell of the machine can't hit all the timings of one contestant.
            self._dispatcher.complete(title, sorted(wanted, key=lambda item: (item[1].seed, item[1].twin)), timed)

    def run_timing_the_first(self, wanted: Wanted, title: str = "trials") -> None:
        self.run(f"timed {title}", [item for item in wanted if item[1].seed < self._timed_seeds], timed=True)
        self.run(f"untimed {title}", [item for item in wanted if item[1].seed >= self._timed_seeds], timed=False)
