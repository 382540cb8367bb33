"""What the terminal's answer, the page and the figures rest on, worked out once."""

from functools import cached_property

from psgd_bench.results.analysis.comparison import MAX_PAIRED, Field, Labels, is_crowded, known_verdicts
from psgd_bench.results.analysis.curves import Curve
from psgd_bench.results.analysis.ladders import Leads, ladder_leads
from psgd_bench.results.analysis.profiles import Profile, profiles
from psgd_bench.results.analysis.selection import Selection
from psgd_bench.results.analysis.speedups import Speedup, speedups
from psgd_bench.results.analysis.statistics import Verdict
from psgd_bench.results.analysis.study import COSTS
from psgd_bench.results.analysis.targets import Race, races
from psgd_bench.results.analysis.tuning import importances

# Each takes a forest, so only the leaders get them.
_MAX_IMPORTANCES = 8


class Contents:
    def __init__(self, shown: Selection) -> None:
        self.shown, self.study = shown, shown.study
        self.problems = [problem for problem in self.study.ranked if shown.ranked(problem)]

    @cached_property
    def races(self) -> dict[str, Race]:
        return races(self.study)

    @cached_property
    def profiles(self) -> dict[str, list[Profile]]:
        return {axis: found for axis in COSTS if (found := profiles(self.races, self.study.contestants, axis))}

    @cached_property
    def speedups(self) -> dict[str, dict[str, Speedup]]:
        return {problem: speedups(self.study, problem) for problem in self.problems}

    @cached_property
    def verdicts(self) -> dict[str, dict[Labels, Verdict]]:
        """By problem, for every pair of the whole study. There are none where too many contestants are shown."""
        return {problem: self._every_pair(problem) for problem in self.problems}

    def _every_pair(self, problem: str) -> dict[Labels, Verdict]:
        if not is_crowded(self.study, problem):
            return known_verdicts(self.study, problem)
        return Field.of(self.study, problem).all_verdicts() if len(self.shown.ranked(problem)) <= MAX_PAIRED else {}

    @cached_property
    def importances(self) -> dict[str, dict[str, dict[str, float]]]:
        """By problem and label."""
        searched = {problem: [e for e in self.shown.ranked(problem) if len(e.tuned) > 1] for problem in self.problems}
        return {p: {e.label: importances(e) for e in entries[:_MAX_IMPORTANCES]} for p, entries in searched.items()}

    @cached_property
    def ladders(self) -> list[Leads]:
        return list(ladder_leads(self.study))

    def target(self, problem: str) -> float | None:
        return self.races[problem].target if problem in self.races else None

    def curves(self, problem: str) -> dict[str, list[Curve]]:
        """By label. They aren't kept, so memory holds one problem's at a time."""
        return {entry.label: [Curve.of(run) for run in entry.final] for entry in self.shown.ranked(problem)}
