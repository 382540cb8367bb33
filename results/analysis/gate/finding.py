"""What a check has measured of one contestant on one problem, and what it makes of that."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from psgd_bench.results.storage.baseline import BaselineEntry, Seed
from psgd_bench.results.storage.records import rank_score


@dataclass
class Finding:
    """`now` has the suite's seeds, and is empty if the contestant is missing."""

    before: BaselineEntry
    now: list[Seed]
    error: str | None = None
    maximize: bool = False
    # A second look: the baseline's reserve seeds, twins of seeds that look harmed, and more timed runs.
    reserve: list[Seed] = field(default_factory=list)
    twins: list[Seed] = field(default_factory=list)
    retimed: list[Seed] = field(default_factory=list)
    # The mean scores, before and now, that `change` compares. They are geometric for a positive loss.
    means: tuple[float, float] | None = None
    change: str = "–"
    # The seeds that those are over: the ones that neither side lost.
    survivors: int = 0
    p_value: float | None = None
    # The seeds that show a regression, the worst first, and the command that runs that one.
    culprits: list[int] = field(default_factory=list)
    command: str | None = None
    regressions: list[str] = field(default_factory=list)
    improvements: list[str] = field(default_factory=list)
    # What was seen, but could not be judged.
    notes: list[str] = field(default_factory=list)

    @property
    def paired(self) -> list[Seed]:
        """The runs that have a score in the baseline. Their places are their seeds."""
        return self.now + self.reserve

    @property
    def runs(self) -> list[Seed]:
        return self.paired + self.twins + self.retimed

    def ranked(self, scores: Sequence[float | None]) -> list[float]:
        return [rank_score("ok", score, self.maximize) for score in scores]

    def scores(self) -> tuple[list[float], list[float]]:
        """Before and now, by seed. A lost seed has the infinity that ranks last."""
        before = [seed.rank_score(self.maximize) for seed in self.before.seeds]
        before += self.ranked(self.before.reserve[: len(self.reserve)])
        return before, [seed.rank_score(self.maximize) for seed in self.paired]


def measured(seeds: Sequence[Seed], name: str) -> list[float]:
    """A cost, on the seeds that ended well. Only the first few are timed."""
    return [value for seed in seeds if seed.status == "ok" and (value := getattr(seed, name)) is not None]


def typical(seeds: Sequence[Seed], name: str, maximize: bool = False) -> float | None:
    """The median over seeds, of a cost, or of the score with a lost seed as the worst."""
    values = [seed.rank_score(maximize) for seed in seeds] if name == "score" else measured(seeds, name)
    return statistics.median(values) if values else None
