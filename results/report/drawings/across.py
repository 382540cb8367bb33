"""The drawings that go across problems."""

import math
from collections.abc import Iterator

import numpy as np

from psgd_bench.common.names import family
from psgd_bench.results.analysis.ablations import Worth, worths
from psgd_bench.results.analysis.comparison import Estimate, on_one_scale
from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.ladders import SPEEDUP, Leads
from psgd_bench.results.analysis.power_laws import power_laws
from psgd_bench.results.analysis.profiles import Profile
from psgd_bench.results.analysis.tallies import counts_every_pair, records
from psgd_bench.results.formatting import listed, number
from psgd_bench.results.report.drawings.estimates import with_intervals
from psgd_bench.results.report.drawings.model import Axis, Drawing, Trace, spread
from psgd_bench.results.text.ladders import lead_name
from psgd_bench.results.text.ranking import metric_name
from psgd_bench.results.text.verdicts import estimate_text

# The share of a ladder's length over which the marks of one size are spread.
_SPREAD = 0.06
_MOST_OFFSET = 0.04  # between profiles, as a share of problems
_BAR = 0.36  # half its thickness, in rows


def _notes(contents: Contents) -> str:
    return " ".join(f"{problem}: {words}" for problem, words in contents.study.manifest.notes.items())


def wins(contents: Contents, most: int | None = None) -> Drawing | None:
    """A bar of verdicts for each contestant, or for the `most` that lead."""
    found = [record for record in records(contents.study) if record.label in contents.shown]
    if len(contents.study.ranked) < 2 or not found:
        return None
    traces, labels = [], [record.label for record in found[:most]]
    for row, record in enumerate(found[:most]):
        start = 0
        for word in ("better", "equivalent", "inconclusive", "worse"):
            if count := record.verdicts[word]:
                sides = [start, start + count, start + count, start]
                traces.append(Trace(record.label, word, sides, row + _BAR * np.array([-1, -1, 1, 1])))
                start += count
    rivals = "each rival" if counts_every_pair(contents.study) else "the reference or leader"
    x = Axis("verdicts", "count")
    key = {
        "": f"Verdicts against {rivals} on each problem",
        "better": "blue: wins",
        "equivalent": "dark grey: ties",
    }
    key |= {"inconclusive": "pale grey: the seeds can't tell", "worse": "orange: losses"}
    remark = f"These are the leading {len(labels)}. " * (len(labels) < len(found)) + _notes(contents)
    title, y = "Wins, ties and losses", Axis("", names=labels)
    return Drawing("wins", {}, title, x, y, traces, key, remark, row_labels=labels)


def _profile(profile: Profile, cost: str, offset: float, room: float) -> Trace:
    taus, shares = profile.steps()
    notes = [f"{s:.0%} of problems within {number(t, 3)} times the {cost} of the fastest" for t, s in zip(taus, shares)]
    return Trace(profile.label, "steps", taus, np.array(shares) * (1 - room) + offset, notes=notes)


def profiles(contents: Contents) -> dict[str, Drawing]:
    """By each way of counting cost."""
    drawings, y = {}, Axis("share of problems", includes=[0, 1])
    key = {"": "The share of problems solved within τ times the cost of the fastest of all contestants"}
    key["steps"] = "equal lines are set slightly apart"
    for cost, found in contents.profiles.items():
        room = min(0.008 * (len(found) - 1), _MOST_OFFSET)
        placed = zip(found, np.linspace(room, 0, len(found)))
        if traces := [_profile(each, cost, offset, room) for each, offset in placed if each.label in contents.shown]:
            x, title = Axis(f"τ, by {cost}"), "Performance profiles"
            drawings[cost] = Drawing("profiles", {"x": cost}, title, x, y, traces, key, _notes(contents))
    return drawings


def power_law(contents: Contents) -> Drawing | None:
    traces = []
    for law in power_laws(contents.study):
        if law.label in contents.shown and law.exponent is not None:
            ends = np.array([law.options[0], law.options[-1]], float)
            traces.append(Trace(law.label, "points", law.options, law.steps))
            traces.append(Trace(law.label, "path", ends, law.factor * ends**law.exponent))
    if not traces or not (asked := contents.study.manifest.power_law):
        return None
    x, y = Axis(asked.option, scale="log"), Axis("steps for a factor of e", scale="log")
    key = {"": "Marks are from the mean rate over seeds, and lines are the fitted power laws"}
    return Drawing("power_law", {}, "Steps to lower the score by a factor of e", x, y, traces, key)


def _gap_axis(title: str, is_ratio: bool) -> Axis:
    return Axis(title, scale="log" if is_ratio else "linear", includes=[float(is_ratio)])


def ladder(contents: Contents, found: Leads) -> Drawing | None:
    sizes, option = [rung.size for rung in found.ladder.rungs], found.ladder.option
    is_ratio, name, traces = found.measure != "difference", lead_name(contents.study, found), list[Trace]()
    leads = [lead for lead in found.leads if lead.label in contents.shown]
    for order, lead in enumerate(leads):
        if known := {size: each for size, each in zip(sizes, lead.at) if each}:
            shift = (sizes[-1] / sizes[0]) ** spread(len(leads), order, _SPREAD)
            notes = [f"{option} {number(size)}\n{name}: {estimate_text(x, is_ratio)}" for size, x in known.items()]
            traces += with_intervals(lead.label, "line", [x * shift for x in known], [*known.values()], notes, False)
    if not traces:
        return None
    key = {"": f"95% intervals over seeds; above the line is ahead of {found.standard}"}
    key |= {side: f"{arrow}: past the reference's measured lengths" for side, arrow in (("up", "▲"), ("down", "▼"))}
    trends = [f"{lead.label} {lead.trend}" for lead in leads]
    remark = f"Trend{'s' * (len(trends) > 1)}: {'; '.join(trends)}."
    title = f"Ladder of {found.ladder.name}" + (", by speed-up" if found.measure == SPEEDUP else "")
    options = {"problem": found.ladder.name, "metric": "speedup" if found.measure == SPEEDUP else "gap"}
    x, y = Axis(option, scale="log", ticks=sizes), _gap_axis(name, is_ratio)
    return Drawing("ladder", options, title, x, y, traces, key, remark, level=float(is_ratio))


def _short(problem: str, problems: list[str]) -> str:
    """Within one sweep, only what is swept."""
    stem = f"{family(problem)}["
    is_one_sweep = all(each.startswith(stem) and each.endswith("]") for each in problems)
    return problem[len(stem) : -1] if is_one_sweep else problem


def _of_worths(contents: Contents, metric: str, found: list[Worth], options: dict[str, str]) -> Drawing:
    problems = list(dict.fromkeys(worth.entry.problem for worth in found))
    is_ratio, verdicts = on_one_scale(contents.study, problems)
    fulls = {worth.entry.label: worth.ablation.full for worth in found}
    found = sorted(found, key=lambda worth: list(fulls).index(worth.entry.label))
    rows, traces = list[str](), list[Trace]()
    for row, worth in enumerate(found):
        entry = worth.entry
        estimate = Estimate.of_loss(verdicts[entry.problem][entry.label, worth.standard.label], entry.maximize)
        name = worth.ablation.change if len(set(fulls.values())) == 1 else entry.label
        name += f", {_short(entry.problem, problems)}" if len(problems) > 1 else ""
        if estimate and math.isfinite(estimate.value):
            notes = [f"{entry.problem}\nWorth in {metric}: {estimate_text(estimate, is_ratio)}"]
            traces += with_intervals(entry.label, "points", [row], [estimate], notes, True)
        rows.append(name + (" (diverged)" if worth.verdict.diverged[0] else ""))
    key = {"": f"Ablations of {listed(list(dict.fromkeys(fulls.values())))}, with corrected 95% intervals"}
    x, y = _gap_axis(f"worth in {metric}" + ", as a ratio" * is_ratio, is_ratio), Axis("", names=rows)
    remark = "To the right of the line, the component helps."
    drawing = Drawing("ablation", options, listed(problems), x, y, traces, key, remark, level=float(is_ratio))
    drawing.row_labels = [worth.entry.label for worth in found]
    drawing.shown_with = {label: [label, full] for label, full in fulls.items()}
    return drawing


def ablations(contents: Contents, problem: str | None = None) -> Iterator[Drawing]:
    """One for each metric that ranks a problem. Showing a full optimizer shows its ablations."""
    study, shown = contents.study, contents.shown
    by_metric: dict[str, list[Worth]] = {}
    for worth in worths(study):
        if problem in (None, worth.entry.problem) and (worth.entry.label in shown or worth.ablation.full in shown):
            by_metric.setdefault(study.metric(worth.entry.problem), []).append(worth)
    for metric, found in by_metric.items():
        options = ({"problem": problem} if problem else {}) | {"metric": metric}
        yield _of_worths(contents, metric_name(study, found[0].entry.problem), found, options)
