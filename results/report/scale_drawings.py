"""The drawings of ladders and ablations."""

import math
from collections.abc import Iterator

from psgd_bench.common.names import family
from psgd_bench.results.analysis.ablations import Worth, worths
from psgd_bench.results.analysis.comparison import Estimate, on_one_scale
from psgd_bench.results.analysis.ladders import SPEEDUP, Leads
from psgd_bench.results.analysis.selection import Selection
from psgd_bench.results.formatting import listed
from psgd_bench.results.report.drawings import Drawing, Trace, spread
from psgd_bench.results.text.ladders import lead_name
from psgd_bench.results.text.ranking import metric_name

# The share of a ladder's length over which the marks of one size are spread.
_SPREAD = 0.06


def ladder_drawing(shown: Selection, found: Leads) -> Drawing | None:
    sizes = [rung.size for rung in found.ladder.rungs]
    leads, traces = [lead for lead in found.leads if lead.label in shown], []
    for order, lead in enumerate(leads):
        shift = (sizes[-1] / sizes[0]) ** spread(len(leads), order, _SPREAD)
        if known := [(size, each) for size, each in zip(sizes, lead.at) if each]:
            traces.append(Trace(lead.label, [size * shift for size, _ in known], [each for _, each in known]))
    if not traces:
        return None
    is_ratio = found.measure != "difference"
    caption = f"95% intervals over seeds; above the line is ahead of {found.standard}"
    if any(each.arrows for trace in traces for each in trace.estimates):
        caption += "; an arrow is past the reference's measured lengths"
    caption += f". Trend{'s' if len(leads) > 1 else ''}: " + "; ".join(f"{lead.label} {lead.trend}" for lead in leads)
    title = f"Ladder of {found.ladder.name}" + (", by speed-up" if found.measure == SPEEDUP else "")
    names = found.ladder.option, lead_name(shown.study, found)
    return Drawing(title, caption + ".", *names, traces, is_ratio, sizes, level=float(is_ratio))


def _short(problem: str, problems: list[str]) -> str:
    """Within one sweep, only what is swept."""
    stem = f"{family(problem)}["
    return (
        problem[len(stem) : -1] if all(each.startswith(stem) and each.endswith("]") for each in problems) else problem
    )


def _of_worths(shown: Selection, metric: str, found: list[Worth]) -> Drawing:
    problems = list(dict.fromkeys(worth.entry.problem for worth in found))
    is_ratio, verdicts = on_one_scale(shown.study, problems)
    labels = list(dict.fromkeys(worth.entry.label for worth in found))
    rows: list[str] = []
    traces = {label: Trace(label, [], []) for label in labels}
    for worth in sorted(found, key=lambda worth: labels.index(worth.entry.label)):
        entry = worth.entry
        estimate = Estimate.of_loss(verdicts[entry.problem][entry.label, worth.standard.label], entry.maximize)
        name = worth.ablation.change if len({each.ablation.full for each in found}) == 1 else entry.label
        name += f", {_short(entry.problem, problems)}" if len(problems) > 1 else ""
        if estimate and math.isfinite(estimate.value):
            traces[entry.label].places.append(len(rows))
            traces[entry.label].estimates.append(estimate)
        rows.append(name + (" (diverged)" if worth.verdict.diverged[0] else ""))
    fulls = listed(list(dict.fromkeys(worth.ablation.full for worth in found)))
    caption = f"Ablations of {fulls}, with paired 95% intervals. To the right of the line, the component helps."
    value_name = f"worth in {metric}" + (", as a ratio" if is_ratio else "")
    drawn = [trace for trace in traces.values() if trace.places]
    return Drawing(
        listed(problems), caption, "", value_name, drawn, is_ratio, rows=rows, level=float(is_ratio), style="dots"
    )


def ablation_drawings(shown: Selection, problem: str | None = None) -> Iterator[Drawing]:
    """One for each metric that ranks a problem. Showing a full optimizer shows its ablations."""
    by_metric: dict[str, list[Worth]] = {}
    for worth in worths(shown.study):
        if problem in (None, worth.entry.problem) and (worth.entry.label in shown or worth.ablation.full in shown):
            by_metric.setdefault(metric_name(shown.study, worth.entry.problem), []).append(worth)
    return (_of_worths(shown, metric, found) for metric, found in by_metric.items())
