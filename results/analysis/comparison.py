"""Verdicts between the contestants of a study."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from psgd_bench.common.names import family
from psgd_bench.results.analysis.once import once_per_problem
from psgd_bench.results.analysis.sequential import sequential_verdicts
from psgd_bench.results.analysis.statistics import Paired, Verdict, rounding_floor
from psgd_bench.results.analysis.study import ScoredEntry, Study, in_leagues
from psgd_bench.results.storage.records import Design, Outcome

Labels = tuple[str, str]
_LARGEST_EXPONENT = 308  # of a float
# A wider table of verdicts can't be read, and its cost grows with the square of the contestants.
MAX_PAIRED = 40


@dataclass
class Finals:
    """A contestant's final outcomes, by seed."""

    label: str
    criterion: str | None
    outcomes: dict[int, Outcome]


def _negated(verdict: Verdict) -> Verdict:
    return replace(verdict, difference=-verdict.difference, low=-verdict.high, high=-verdict.low)


def _mirrored(verdict: Verdict) -> Verdict:
    word = {"better": "worse", "worse": "better"}.get(verdict.verdict, verdict.verdict)
    return replace(_negated(verdict), verdict=word, diverged=(verdict.diverged[1], verdict.diverged[0]))


def _both_ways(found: dict[Labels, Verdict]) -> dict[Labels, Verdict]:
    return found | {(b, a): _mirrored(verdict) for (a, b), verdict in found.items()}


@dataclass
class Estimate:
    """A value with its interval. `beyond` is +1 or −1 where the value is only known to be above or below that."""

    value: float
    low: float
    high: float
    beyond: int = 0
    # Whether the interval goes on below `low`, and above `high`.
    open_ends: tuple[bool, bool] = (False, False)

    @property
    def has_interval(self) -> bool:
        """One seed gives none, nor does a value that is beyond all doubt out of range."""
        is_known = math.isfinite(self.high) or (math.isfinite(self.low) and self.low != 0)
        return is_known and not (self.beyond and self.low == self.high)

    @property
    def arrows(self) -> list[tuple[float, int]]:
        """Where a figure must show that it goes on, and to which side."""
        sides = {-1: (self.low, self.open_ends[0]), 1: (self.high, self.open_ends[1])}
        return [
            (self.value if side == self.beyond else end, side)
            for side, (end, is_open) in sides.items()
            if is_open or side == self.beyond
        ]

    @classmethod
    def of_loss(cls, verdict: Verdict, maximize: bool) -> "Estimate | None":
        """How much worse the first contestant is, as a difference or a ratio. None if no seed has both scores."""
        verdict = _negated(verdict) if maximize else verdict
        values = [verdict.difference, verdict.low, verdict.high]
        if verdict.scale != "difference":
            values = [10.0**x if x < _LARGEST_EXPONENT else math.inf for x in values]
        return None if math.isnan(verdict.difference) else cls(values[0], values[1], values[2])

    @classmethod
    def of_lead(cls, verdict: Verdict, maximize: bool) -> "Estimate | None":
        return cls.of_loss(verdict, not maximize)


@dataclass
class Field:
    """The contestants on one problem. A run asks it which verdicts are open, and a report what they are."""

    finals: list[Finals]
    design: Design
    margin: float
    maximize: bool
    dtype: str
    # Whether scores are compared by their ratios. By default, each pair's own scores decide.
    ratio: bool | None = None

    @classmethod
    def of(cls, study: Study, problem: str) -> "Field":
        entries = [entry for entry in study.entries if entry.problem == problem and entry.final]
        finals = [Finals(e.label, e.criterion, {run.trial.seed: run.outcome for run in e.final}) for e in entries]
        dtype = entries[0].final[0].trial.dtype
        return cls(finals, study.design(problem), study.manifest.margin, study.maximize[problem], dtype)

    def _leagues(self) -> list[list[Finals]]:
        names = (outcome.metric for each in self.finals for outcome in each.outcomes.values())
        return in_leagues(self.finals, next(filter(None, names), ""))

    def _paired(self, a: Finals, b: Finals, count: int | None) -> Paired | None:
        """On the seeds that both finished. A crash says nothing about an optimizer, where a divergence does."""
        common = a.outcomes.keys() & b.outcomes.keys()
        if count and not common.issuperset(range(count)):
            return None
        seeds = [
            s for s in (range(count) if count else sorted(common)) if a.outcomes[s].finished and b.outcomes[s].finished
        ]
        if not seeds:
            return None
        initial = a.outcomes[seeds[0]].initial_score
        ours, theirs = ([side.outcomes[seed].rank_score(self.maximize) for seed in seeds] for side in (a, b))
        return Paired.of(ours, theirs, rounding_floor(self.dtype, initial), self.ratio, self.maximize, initial)

    def _verdicts(self, rivals: list[tuple[Finals, Finals]], of: Collection[str] = ()) -> dict[Labels, Verdict]:
        by_labels, is_sequential = {(a.label, b.label): (a, b) for a, b in rivals}, len(self.design.looks) > 1

        def pair_at(labels: Labels, look: int) -> Paired | None:
            is_wanted = not of or labels[0] in of or labels[1] in of
            return self._paired(*by_labels[labels], look if is_sequential else None) if is_wanted else None

        found = sequential_verdicts(list(by_labels), pair_at, self.design.looks or [0], self.margin)
        # Differences are of the scores as the problem reports them.
        return {labels: _negated(verdict) if self.maximize else verdict for labels, verdict in found.items()}

    def planned_verdicts(self) -> dict[Labels, Verdict]:
        """Each contestant against the reference, or else all pairs; and each ablation against its full optimizer.

        They are one family.
        """
        by_label, ablations = {each.label: each for each in self.finals}, self.design.ablations
        pairs = [(label, each.standard) for label, each in ablations.items() if label != each.standard]
        rivals = [(by_label[a], by_label[b]) for a, b in pairs if a in by_label and b in by_label]
        for league in ([each for each in league if each.label not in ablations] for league in self._leagues()):
            reference = next((each for each in league if each.label == self.design.reference), None)
            rivals += (
                [(each, reference) for each in league if each is not reference]
                if reference
                else itertools.combinations(league, 2)
            )
        return self._verdicts(rivals)

    def all_verdicts(self, of: Collection[str] = ()) -> dict[Labels, Verdict]:
        """For every ordered pair. Those that weren't planned are corrected as if all pairs had been.

        With `of`, pairs without one of those labels may be left out. They keep their shares of the error rate.
        """
        every_pair = [two for league in self._leagues() for two in itertools.combinations(league, 2)]
        found: dict[Labels, Verdict] = {}
        plans_fewer = self.design.reference or self.design.ablations
        for each in [self._verdicts(every_pair, of), *([self.planned_verdicts()] if plans_fewer else [])]:
            found |= _both_ways(each)
        return found


def contenders(study: Study, problem: str) -> list[list[ScoredEntry]]:
    """The leagues, from best to worst, without ablations: those only say what a component is worth."""
    ablations = study.design(problem).ablations
    return [[e for e in league if e.label not in ablations] or league for league in study.leagues(problem)]


def is_crowded(study: Study, problem: str) -> bool:
    return len(study.ranked[problem]) > MAX_PAIRED


def _front_runners(study: Study, problem: str) -> set[str]:
    """The reference, and the best of each league and of each sweep in it."""
    found = {study.design(problem).reference or ""}
    for league in contenders(study, problem):
        best = {family(entry.label): entry.label for entry in reversed(league) if family(entry.label) != entry.label}
        found |= {league[0].label, *best.values()}
    return found


@once_per_problem
def known_verdicts(study: Study, problem: str) -> dict[Labels, Verdict]:
    """For every ordered pair, or on a crowded problem, for those with a front runner.

    The pairs that are left out pass no share of the error rate on, so `compare` may settle a pair that is open here.
    """
    return Field.of(study, problem).all_verdicts(_front_runners(study, problem) if is_crowded(study, problem) else ())


def against_leaders(study: Study, problem: str) -> Iterator[tuple[ScoredEntry, ScoredEntry, Verdict]]:
    """Each contender, the leader of its league, and the verdict on the first."""
    verdicts = known_verdicts(study, problem)
    for leader, *rest in contenders(study, problem):
        yield from (
            (entry, leader, verdicts[key]) for entry in rest if (key := (entry.label, leader.label)) in verdicts
        )


def on_one_scale(study: Study, problems: list[str]) -> tuple[bool, dict[str, dict[Labels, Verdict]]]:
    """The planned verdicts on those problems, both ways, and whether they are ratios. If any is one, all try to be."""

    def found(ratio: bool | None) -> dict[str, dict[Labels, Verdict]]:
        fields = {name: replace(Field.of(study, name), ratio=ratio) for name in problems if name in study.ranked}
        return {name: _both_ways(field.planned_verdicts()) for name, field in fields.items()}

    for ratio in (None, True, False):
        verdicts = found(ratio)
        scales = {v.scale for each in verdicts.values() for v in each.values() if not math.isnan(v.difference)}
        if len(scales) < 2:
            break
    return bool(scales - {"difference"}), verdicts


def against_standards(study: Study, problem: str) -> dict[str, tuple[str, Verdict]]:
    """By label, each contestant's verdict against the reference or its full optimizer, with the label of that."""
    design = study.design(problem)
    has_standards = problem in study.ranked and (study.reference(problem) or design.ablations)
    found = Field.of(study, problem).planned_verdicts() if has_standards else {}
    return {a: (b, verdict) for (a, b), verdict in found.items() if a in design.ablations or b == design.reference}


def against_reference(study: Study, problem: str) -> dict[str, Verdict]:
    """By the contestant's label. It is empty without a reference."""
    reference = study.design(problem).reference
    return {
        label: verdict for label, (other, verdict) in against_standards(study, problem).items() if other == reference
    }
