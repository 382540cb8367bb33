"""The drawings of one problem's final trials."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from psgd_bench.results.analysis import speedups
from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.curves import Band, Curve, band, rises
from psgd_bench.results.analysis.direction import sign
from psgd_bench.results.analysis.study import COSTS, ScoredEntry
from psgd_bench.results.formatting import number, settings_text, span
from psgd_bench.results.report.drawings.model import Axis, Drawing, Trace, outline, score_axis, spread, with_gaps
from psgd_bench.results.text.ranking import METRIC_NAMES, metric_name, when_scored
from psgd_bench.results.text.verdicts import speedup_text

_COST_TITLES = {"evaluations": "gradient + Hessian-vector evaluations"}
# By label.
Curves = Mapping[str, list[Curve]]


def note(contents: Contents, problem: str) -> str:
    return contents.study.manifest.notes.get(problem, "")


def _starts(seeds: Curves, metric: str) -> list[float]:
    return [curve.metrics[metric][0] for curves in seeds.values() for curve in curves if metric in curve.metrics]


def _seed(label: str, curve: Curve, metric: str, cost: str, worst: float) -> Iterator[Trace]:
    """Its line, and if it has no score, a cross at its last finite value."""
    x = curve.costs.get(cost, np.empty(0))
    y = curve.metrics.get(metric, np.full(len(x), math.nan))[: len(x)]
    is_measured, finite, trials = ~np.isnan(y), np.flatnonzero(np.isfinite(y)), [curve.run.id]
    if len(finite):
        yield Trace(label, "seed", x[is_measured], with_gaps(y[is_measured]), trials)
    if curve.run.outcome.status != "ok":
        end, value = (x[finite[-1]], y[finite[-1]]) if len(finite) else (0, worst)
        yield Trace(label, "cross", [end], [value], trials)


def _median(entry: ScoredEntry, found: Band, cost: str) -> Iterator[Trace]:
    remark = f"The median of {len(entry.final)} seed{'s' * (len(entry.final) > 1)}\n{settings_text(entry.setting)}"
    yield outline(entry.label, found.costs[cost], found.low, found.high)
    yield Trace(entry.label, "line", found.costs[cost], with_gaps(found.middle), remark=remark)


def curves(contents: Contents, problem: str, seeds: Curves, metric: str) -> dict[str, Drawing]:
    """By each way of counting cost that was measured."""
    entries, maximize = contents.shown.ranked(problem), rises(contents.study, problem, metric)
    bands = {entry.label: found for entry in entries if (found := band(seeds[entry.label], metric, maximize))}
    if not bands:
        return {}
    is_score, worst = metric == contents.study.metric(problem), sign(maximize) * math.inf
    entries = [entry for entry in entries if is_score or entry.label in bands]
    counts = span([len(entry.final) for entry in entries])
    key = {"": f"The median of {counts} seed{'s' * (counts != '1')}", "band": "shaded: their range"}
    key |= {"seed": "thin lines: each seed", "cross": "×: a seed that diverged or failed", "target": "dotted: target"}
    values = np.concatenate([line for each in bands.values() for line in (each.low, each.high)])
    y = score_axis(METRIC_NAMES.get(metric, metric), maximize, values, _starts(seeds, metric))

    def by(cost: str) -> Drawing:
        traces: list[Trace] = []
        for entry in entries:
            traces += _median(entry, bands[entry.label], cost) if entry.label in bands else ()
            for curve in seeds[entry.label]:
                traces += _seed(entry.label, curve, metric, cost, worst)
        options = {"problem": problem} | ({} if is_score else {"metric": metric}) | {"x": cost}
        x, target = Axis(_COST_TITLES.get(cost, cost), "cost"), contents.target(problem) if is_score else None
        return Drawing("curves", options, problem, x, y, traces, key, note(contents, problem), target=target)

    return {cost: by(cost) for cost in COSTS if all(cost in each.costs for each in bands.values())}


def _row(row: int, label: str, ends: list[float], curves: list[Curve]) -> Iterator[Trace]:
    places = [row + spread(len(ends), order, 0.5) for order in range(len(ends))]
    yield Trace(label, "trials", ends, places, [curve.run.id for curve in curves])
    yield Trace(label, "median", with_gaps([np.median(ends)]), [row])


def finals(contents: Contents, problem: str, seeds: Curves, metric: str, most: int | None = None) -> Drawing:
    """Every seed's scored value, which the curves are too coarse to show. Each league has its `most` leaders."""
    study, maximize = contents.study, rises(contents.study, problem, metric)
    labels = [entry.label for league in contents.shown.leagues(problem) for entry in league[:most]]
    ends = {label: [curve.end(metric, maximize) for curve in seeds[label]] for label in labels}
    traces = [trace for row, label in enumerate(labels) for trace in _row(row, label, ends[label], seeds[label])]
    values = [value for each in ends.values() for value in each]
    x = score_axis(METRIC_NAMES.get(metric, metric), maximize, values, _starts(seeds, metric))
    words = "A dot for each seed, and a bar at their median"
    if metric == study.metric(problem):
        words += f"; further {'right' if maximize else 'left'} is better"
    key = {"": words, "off": "×: no score, or off the chart"}
    remark = f"These are the leading {len(labels)}. " * (len(labels) < len(seeds)) + note(contents, problem)
    options = {"problem": problem} | ({} if metric == study.metric(problem) else {"metric": metric})
    title = f"{problem}: {when_scored(study, problem)}"
    return Drawing("finals", options, title, x, Axis("", names=labels), traces, key, remark, row_labels=labels)


def scaling(contents: Contents, problem: str) -> Drawing | None:
    """The reference's final score at each length. A level line runs from each rival to the length that matches it."""
    study, faster = contents.study, contents.speedups[problem]
    if not (curve := speedups.scaling(study, problem, faster)):
        return None
    traces, reference, name = [], curve.reference.label, metric_name(study, problem)
    for entry in (entry for entry in contents.shown.ranked(problem) if entry.label in faster):
        found, mean = faster[entry.label], curve.rivals[entry.label]
        matched, words = entry.steps * found.clamped, f"Mean {name}: {number(mean)}\nSpeed-up: {speedup_text(found)}"
        traces += [
            Trace(entry.label, "path", [entry.steps, matched], [mean, mean]),
            Trace(entry.label, "points", [entry.steps], [mean], notes=[words]),
            Trace(entry.label, "end" if found.is_measured else "right" if found.value else "left", [matched], [mean]),
        ]
    traces += [
        outline(reference, curve.steps, curve.low, curve.high),
        Trace(reference, "path", *curve.joined),
        Trace(reference, "points", curve.steps, curve.middle, remark="The mean over seeds"),
    ]
    start = curve.reference.final[0].outcome.initial_score or 0
    y = score_axis(f"final {name}", study.maximize[problem], [*curve.high, *curve.rivals.values()], [start])
    key = {
        "": f"The mean of {reference} at each length, with a whole schedule",
        "band": "shaded: its range",
        "end": "|: the length that matches a rival's mean, adjusted to the same seeds",
        "left": "◀: even the shortest beats that rival",
        "right": "▶: even the longest doesn't match that rival",
    }
    x, remark = Axis("steps", scale="log", ticks=list(curve.steps)), note(contents, problem)
    return Drawing("scaling", {"problem": problem}, problem, x, y, traces, key, remark, shown_with={reference: []})
