"""Verdicts between the contestants of a study."""

import itertools
import math
from dataclasses import replace

from psgd_bench.results.analysis.statistics import Paired, Verdict, rounding_floor, verdicts
from psgd_bench.results.analysis.study import ScoredEntry, Study

# Scores that have all fallen by this factor are compared as ratios.
_TWO_DECADES = 100


def _paired(a: ScoredEntry, b: ScoredEntry) -> Paired | None:
    """On the seeds that both finished. A crash says nothing about an optimizer, where a divergence does."""
    first, second = ({run.trial.seed: run.outcome for run in c.final if run.outcome.finished} for c in (a, b))
    seeds = sorted(first.keys() & second.keys())
    if not seeds:
        return None
    initial = first[seeds[0]].initial_score
    ours, theirs = ([side[seed].rank_score(a.maximize) for seed in seeds] for side in (first, second))
    fell_decades = all(_TWO_DECADES * score < (initial or 0) for score in ours + theirs if math.isfinite(score))
    return Paired.of(ours, theirs, rounding_floor(a.final[0].trial.dtype, initial), fell_decades or None, a.maximize)


def _negated(verdict: Verdict) -> Verdict:
    return replace(verdict, difference=-verdict.difference, low=-verdict.high, high=-verdict.low)


def _mirrored(verdict: Verdict) -> Verdict:
    word = {"better": "worse", "worse": "better"}.get(verdict.verdict, verdict.verdict)
    return replace(_negated(verdict), verdict=word, diverged=(verdict.diverged[1], verdict.diverged[0]))


def all_verdicts(study: Study, problem: str) -> dict[tuple[str, str], Verdict]:
    """For every ordered pair of contestants. All the pairs on one problem are corrected as one family."""
    rivals = [two for league in study.leagues(problem) for two in itertools.combinations(league, 2)]
    pairs = {(a.label, b.label): pair for a, b in rivals if (pair := _paired(a, b))}
    found = dict(zip(pairs, verdicts(list(pairs.values()), study.manifest.margin)))
    if study.maximize[problem]:  # Differences are of the scores as the problem reports them.
        found = {labels: _negated(verdict) for labels, verdict in found.items()}
    return found | {(b, a): _mirrored(verdict) for (a, b), verdict in found.items()}
