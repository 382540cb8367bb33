"""What each ablated component is worth: by how much the optimizer does worse without it, seed by seed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from psgd_bench.results.analysis.comparison import against_standards
from psgd_bench.results.analysis.direction import sign
from psgd_bench.results.analysis.statistics import Verdict
from psgd_bench.results.analysis.study import ScoredEntry, Study
from psgd_bench.results.formatting import number
from psgd_bench.results.storage.records import Ablation, searched_rate

# Where the rates are this far apart, a decay that goes by the rate is quite another one.
_FAR_RATE = 10
_MOST_SEEDS = 0.8


@dataclass
class Worth:
    """The verdict is on the ablated `entry` against its `standard`."""

    ablation: Ablation
    entry: ScoredEntry
    standard: ScoredEntry
    verdict: Verdict


def worths(study: Study) -> Iterator[Worth]:
    """In the suite's order."""
    for problem, entries in study.ranked.items():
        ablations, by_label = study.design(problem).ablations, {entry.label: entry for entry in entries}
        for label, (standard, verdict) in against_standards(study, problem).items() if ablations else []:
            if label in ablations:
                yield Worth(ablations[label], by_label[label], by_label[standard], verdict)


def rate_of(entry: ScoredEntry) -> float | None:
    name = searched_rate(entry.tuned)
    return entry.setting[name] if name else None


def _against_standard(entry: ScoredEntry, standard: ScoredEntry) -> Iterator[str]:
    pairs = [(a.outcome, b.outcome) for a, b in zip(entry.final, standard.final)]
    if all(a.status == "ok" and (a.score, a.last_loss) == (b.score, b.last_loss) for a, b in pairs):
        yield "its results are identical to the full optimizer's, so that option changes nothing here"
    ours, theirs = rate_of(entry) if math.isfinite(entry.median) else None, rate_of(standard)
    if ours and theirs and entry.params.get("weight_decay") and not 1 / _FAR_RATE < ours / theirs < _FAR_RATE:
        yield (
            f"its rate is {number(ours / theirs, 2)} times the full optimizer's, and a decoupled decay has moved with "
            "it; with `weight_decay: 0`, the component's worth stands alone"
        )


def _mostly_beats(a: ScoredEntry, b: ScoredEntry, margin: float) -> bool:
    way = sign(a.maximize)
    share = fmean(way * ours < way * theirs for ours, theirs in zip(a.scores, b.scores))
    return share >= _MOST_SEEDS and way * (b.median - a.median) > margin * abs(a.median)


def ablation_warnings(study: Study, entry: ScoredEntry) -> Iterator[str]:
    """On an ablation; or on a full optimizer or its retuned twin, if the other of the two does better on most seeds."""
    by_label, margin = {each.label: each for each in study.ranked[entry.problem]}, study.manifest.margin
    for label, ablation in study.design(entry.problem).ablations.items():
        standard, full = by_label.get(ablation.standard), by_label.get(ablation.full)
        if standard and label == entry.label != standard.label:
            yield from _against_standard(entry, standard)
        if not (standard and full and label == standard.label):
            continue
        if entry is full and _mostly_beats(standard, full, margin):
            yield f"its search fell short, as {label} ends at {number(standard.median)}; raise the budget"
        elif entry is standard and _mostly_beats(full, standard, margin):
            yield (
                f"its new rate does worse than that of {full.label}, so every component seems to be worth less than it "
                "is; give `tuning` more `seeds`"
            )
