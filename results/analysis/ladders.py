"""Each contestant's lead at each size of a ladder, and whether that grows, holds or shrinks. It never extrapolates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from psgd_bench.results.analysis.comparison import Estimate, Field, on_one_scale
from psgd_bench.results.analysis.speedups import Speedup, speedups
from psgd_bench.results.analysis.statistics import Paired, Verdict, verdicts
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.records import Ladder

SPEEDUP = "speed-up"
_TRENDS = {"better": "grows", "worse": "shrinks", "equivalent": "holds", "inconclusive": "unclear"}
# A speed-up holds if its intervals at both ends fit within this factor.
HOLDING_SPEEDUP = 1.2


@dataclass
class Lead:
    """`at` has an item for each size, which is None without results. `change` is from the smallest to the largest."""

    label: str
    at: list[Estimate | None]
    trend: str = "unknown"
    change: Estimate | None = None
    # Those that the change rests on, and that would settle it.
    seeds: int = 0
    seeds_needed: int | None = None


@dataclass
class Leads:
    """Over the contestant `standard`. They are a "difference", a "ratio" or a "speed-up", and higher is ahead."""

    ladder: Ladder
    standard: str
    measure: str
    leads: list[Lead]


def _change(ends: list[Field], label: str, standard: str, is_ratio: bool) -> Paired | None:
    """Seed by seed: its score on the smallest model if it had its lead on the largest, against the one that it has.

    Only the seeds of the first look count, as the number of the others depends on the scores.
    """
    first = ends[0]
    found = [
        {each.label: each.outcomes for each in end.finals}.get(who, {}) for end in ends for who in (label, standard)
    ]
    seeds = range(min(end.design.looks[0] for end in ends))
    if not all(seed in outcomes and outcomes[seed].status == "ok" for outcomes in found for seed in seeds):
        return None
    small, small_standard, large, large_standard = np.array([[each[s].score for s in seeds] for each in found], float)
    if is_ratio and large_standard.min() <= 0:
        return None
    moved = large * (small_standard / large_standard) if is_ratio else large + (small_standard - large_standard)
    pair = Paired.of(moved.tolist(), small.tolist(), np.finfo(float).tiny, is_ratio, first.maximize)
    return pair if pair.ratio == is_ratio else None


def _add_trends(study: Study, found: Leads) -> None:
    """The changes of one ladder are one family of comparisons."""
    problems = [found.ladder.rungs[end].problem for end in (0, -1)]
    if not all(problem in study.ranked for problem in problems):
        return
    ends = [Field.of(study, problem) for problem in problems]
    pairs = [(lead, _change(ends, lead.label, found.standard, found.measure == "ratio")) for lead in found.leads]
    known = [(lead, pair) for lead, pair in pairs if pair]
    changes: list[Verdict] = verdicts([pair for _, pair in known], study.manifest.margin)
    for (lead, _), verdict in zip(known, changes):
        lead.trend, lead.seeds, lead.seeds_needed = _TRENDS[verdict.verdict], verdict.seeds, verdict.seeds_needed
        lead.change = Estimate.of_lead(verdict, maximize=False)  # A pair's scores are all minimised.


def _gaps(study: Study, ladder: Ladder, standard: str, rivals: list[str]) -> Leads:
    is_ratio, by_problem = on_one_scale(study, [rung.problem for rung in ladder.rungs])

    def gap(label: str, problem: str) -> Estimate | None:
        verdict = by_problem.get(problem, {}).get((label, standard))
        return Estimate.of_lead(verdict, study.maximize[problem]) if verdict else None

    leads = [Lead(label, [gap(label, rung.problem) for rung in ladder.rungs]) for label in rivals]
    _add_trends(study, found := Leads(ladder, standard, "ratio" if is_ratio else "difference", leads))
    return found


def _within_lengths(found: Speedup | None) -> Estimate | None:
    if found is None:
        return None
    low, high = (min(max(end, found.least), found.most) for end in (found.low, found.high))
    beyond = (found.value == math.inf) - (found.value == 0)
    return Estimate(found.clamped, low, high, beyond, open_ends=(found.low == 0, found.high == math.inf))


def speedup_trend(small: Speedup | None, large: Speedup | None) -> str:
    """It takes 95% intervals that don't overlap. An end past the measured lengths bounds nothing on that side."""
    if not (small and large):
        return "unknown"
    if math.isnan(small.low + large.low):
        return "unclear"
    if min(large.low, large.most) > max(small.high, small.least):
        return "grows"
    if min(small.low, small.most) > max(large.high, large.least):
        return "shrinks"
    return (
        "holds"
        if 0 < max(small.high, large.high) <= HOLDING_SPEEDUP * min(small.low, large.low) < math.inf
        else "unclear"
    )


def _speedups(study: Study, ladder: Ladder, standard: str, rivals: list[str]) -> Leads:
    faster, leads = [speedups(study, rung.problem) for rung in ladder.rungs], []
    for label in rivals:
        own = [each.get(label) for each in faster]
        leads.append(Lead(label, list(map(_within_lengths, own)), speedup_trend(own[0], own[-1])))
    return Leads(ladder, standard, SPEEDUP, leads)


def ladder_leads(study: Study) -> Iterator[Leads]:
    """For each ladder, the speed-ups if the suite asks for them, and the gaps. Without a reference, the first is it.

    Losses lie closer together on larger models, so a gap can shrink while the speed-up holds.
    """
    for ladder in study.manifest.ladders:
        design, problems = study.design(ladder.start), [rung.problem for rung in ladder.rungs]
        ran = {entry.label for problem in problems for entry in study.ranked.get(problem, [])}
        labels = [label for label in study.contestants if label in ran and label not in design.ablations]
        standard = design.reference or next(iter(labels), "")
        if rivals := [label for label in labels if label != standard]:
            measures = [_speedups, _gaps] if design.speedup else [_gaps]
            yield from (measure(study, ladder, standard, rivals) for measure in measures)
