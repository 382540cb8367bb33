"""The drawings of one problem's tuning trials."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.study import ScoredEntry
from psgd_bench.results.analysis.tuning import TriedSetting, best_so_far, is_number, tried_settings
from psgd_bench.results.report.drawings.finals import note
from psgd_bench.results.report.drawings.model import Axis, Drawing, Trace, score_axis, with_gaps
from psgd_bench.results.storage.records import searched_rate
from psgd_bench.results.text.ranking import metric_name

_MOST_SETTINGS = 6
_LEAST_SHARE = 0.25
# An entry, the setting that is drawn, and by search, what it tried.
_Search = tuple[ScoredEntry, str, list[list[TriedSetting]]]


def _score_axis(contents: Contents, entries: list[ScoredEntry], scores: list[list[float]]) -> Axis:
    """Scores above the start would flatten the valleys, though each entry's best is always on the chart."""
    starts = [run.outcome.initial_score or 0 for entry in entries for run in entry.tune]
    starts += [] if entries[0].maximize else map(min, scores)
    title = f"{metric_name(contents.study, entries[0].problem)}, tuning seeds"
    return score_axis(title, entries[0].maximize, (x for each in scores for x in each), starts, 1.1)


def _suits_log(names: set[str], values: list[float]) -> bool:
    """Rates and decays act as factors. Other settings must span a factor of 10, and not be shares, as momenta are."""
    positive = [value for value in values if value > 0] or [1]
    is_share = max(positive) < 1 and statistics.median(positive) > _LEAST_SHARE
    is_factor = all(searched_rate([name]) or name.startswith(("lr_scale", "weight_decay")) for name in names)
    return is_factor or (max(positive) >= 10 * min(positive) and not is_share)


def _setting_axis(names: set[str], values: list[Any]) -> tuple[Axis, Callable[[Any], float]]:
    """With the function that places a value on it."""
    title = " or ".join(sorted(names))
    if all(map(is_number, values)):
        return Axis(title, scale="log" if _suits_log(names, values) else "linear"), float
    texts = sorted(set(map(str, values)))
    return Axis(title, names=texts), lambda value: texts.index(str(value))


def _tried(search: _Search, place: Callable[[Any], float]) -> Iterator[Trace]:
    entry, name, repeats = search
    chosen = entry.setting
    alike = [each for each in repeats[0] if each.values | {name: chosen[name]} == chosen]
    alike.sort(key=lambda each: place(each.values[name]))
    yield Trace(entry.label, "path", [place(each.values[name]) for each in alike], [each.score for each in alike])
    runs = [run for tried in repeats for each in tried for run in each.runs]
    x, y = [place(run.trial.setting(name)) for run in runs], [run.outcome.rank_score(entry.maximize) for run in runs]
    yield Trace(entry.label, "trials", x, y, [run.id for run in runs])
    for each in (each for each in alike if each.values == chosen and math.isfinite(each.score)):
        yield Trace(entry.label, "ring", [place(chosen[name])], [each.score])


def _against(contents: Contents, problem: str, names: dict[str, str], options: dict[str, str]) -> Drawing:
    """`names` has the setting of each contestant that is drawn."""
    entries = [entry for entry in contents.shown.ranked(problem) if entry.label in names]
    searches = [(e, names[e.label], [tried_settings(e, runs) for runs in e.by_search()]) for e in entries]
    values = [each.values[name] for _, name, repeats in searches for tried in repeats for each in tried]
    x, place = _setting_axis(set(names.values()), values)
    y = _score_axis(contents, entries, [[run.outcome.rank_score(e.maximize) for run in e.tune] for e in entries])
    others = " of those that share the winner's other settings" * any(len(entry.tuned) > 1 for entry in entries)
    key = {"": f"A dot for each tuning trial; a line joins the means{others}", "ring": "○: chosen"}
    key["off"] = "×: no score, or off the chart"
    traces = [trace for search in searches for trace in _tried(search, place)]
    title, options = f"{problem}: sensitivity to {x.title}", {"problem": problem} | options
    return Drawing("sensitivity", options, title, x, y, traces, key, note(contents, problem))


def tuned_names(contents: Contents, problem: str) -> list[str]:
    return list(dict.fromkeys(name for entry in contents.shown.ranked(problem) if entry.tune for name in entry.tuned))


def sensitivity(contents: Contents, problem: str, setting: str | None = None) -> Drawing | None:
    """Scores against a setting. By default that is the learning rate, whatever each contestant calls it."""
    names = {
        entry.label: name
        for entry in contents.shown.ranked(problem)
        if entry.tune and (name := setting or searched_rate(entry.tuned) or "") in entry.tuned
    }
    return _against(contents, problem, names, {"x": setting} if setting else {}) if names else None


def mattered(contents: Contents, problem: str) -> list[list[Drawing]]:
    """A row for each leading contestant, with its scores against the settings that mattered most."""
    rows = []
    for entry in contents.shown.ranked(problem):
        if not (shares := contents.importances[problem].get(entry.label)):
            continue
        # The worst quarter would hide the differences among the good ones.
        scores = sorted((run.outcome.rank_score(entry.maximize) for run in entry.tune), reverse=entry.maximize)
        cut, row = scores[math.ceil(0.75 * len(scores)) - 1], []
        for name, share in list(shares.items())[:_MOST_SETTINGS]:
            drawing = _against(contents, problem, {entry.label: name}, {"x": name})
            y = replace(drawing.y, limit=cut) if math.isfinite(cut) else drawing.y
            row.append(replace(drawing, x=replace(drawing.x, title=f"{name}: {share:.0%}"), y=y))
        rows.append(row)
    return rows


def progress(contents: Contents, problem: str) -> Drawing | None:
    """A grid's trials count in the order that they were asked for."""
    entries = [entry for entry in contents.shown.ranked(problem) if entry.tune]
    lines = [(entry.label, *best_so_far(entry, runs)) for entry in entries for runs in entry.by_search() if runs]
    if not lines:
        return None
    traces = [Trace(label, "steps", spent, with_gaps(best)) for label, spent, best in lines]
    y = _score_axis(contents, entries, [best.tolist() for _, _, best in lines])
    key = {"": "The best score so far" + ", for each repeat" * any(len(entry.searches) > 1 for entry in entries)}
    x = Axis("tuning trials", "cost")
    return Drawing("tuning", {"problem": problem}, problem, x, y, traces, key, note(contents, problem))
