"""The figures of tuning trials, and of the reference's other lengths."""

import math
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from psgd_bench.results.analysis import speedups
from psgd_bench.results.analysis.selection import Selection
from psgd_bench.results.analysis.speedups import Speedup
from psgd_bench.results.analysis.study import ScoredEntry, Study
from psgd_bench.results.analysis.tuning import TriedSetting, best_so_far, is_number, tried_settings
from psgd_bench.results.formatting import listed, number
from psgd_bench.results.report.canvas import fit_rising_scores, fit_scores, text
from psgd_bench.results.report.figures import BACKGROUND, HIGHER, note
from psgd_bench.results.report.sheets import Sheet
from psgd_bench.results.report.styles import styles_for
from psgd_bench.results.storage.records import searched_rate
from psgd_bench.results.text.ranking import metric_name

_MAX_COLUMNS = 6
_SMALL_PANEL = (1.75, 1.55)  # inches
_PLAIN_NUMBERS = ticker.FuncFormatter(lambda value, _: number(float(value), 3))


def _fit(axes: Axes, entries: list[ScoredEntry], scores: list[float], bests: list[float]) -> tuple[float, float]:
    """Limits in which scores above the start don't flatten the valleys. Returns where those off the chart go."""
    starts = [run.outcome.initial_score or 0 for entry in entries for run in entry.tune]
    if entries[0].maximize:
        floor = fit_rising_scores(axes.yaxis, scores, min(starts))
    else:
        valleys = [1.1 * best for best in bests if best < math.inf]
        floor = fit_scores(axes.yaxis, scores, max([*map(abs, starts), *valleys]) or math.inf)
    return floor, axes.get_ylim()[1]


def _score_label(study: Study, problem: str) -> str:
    maximize = study.maximize[problem]
    return text(f"{metric_name(study, problem)}, tuning seeds{HIGHER * maximize}", 24 + 6 * maximize)


def _dots(axes: Axes, x: Any, scores: Any, limits: tuple[float, float], maximize: bool, style: dict[str, Any]) -> None:
    x, scores = np.array(x), np.array(scores, dtype=float)
    drawn, off = scores.clip(*limits), scores < limits[0] if maximize else scores > limits[1]
    axes.plot(x[~off], drawn[~off], style["marker"], color=style["color"], alpha=0.7, markeredgewidth=0, markersize=4)
    axes.plot(x[off], drawn[off], "x", color=style["color"], markersize=5, clip_on=False)


def _ring(axes: Axes, x: float, y: float, colour: str) -> None:
    axes.plot(x, y, "o", color=colour, markersize=9, fillstyle="none", clip_on=False)


def sensitivity(shown: Selection, sheet: Sheet, problem: str) -> Figure | None:
    """A line joins the points that have the winner's other settings. The rest are dots."""
    study = shown.study
    rates = {e.label: name for e in shown.ranked(problem) if e.tune and (name := searched_rate(e.tuned))}
    entries = {entry.label: entry for entry in shown.ranked(problem) if entry.label in rates}
    tried = {
        label: [each for each in tried_settings(entry, entry.by_search()[0]) if each.values[rates[label]] > 0]
        for label, entry in entries.items()
    }
    tried = {label: sorted(each, key=lambda x: x.values[rates[label]]) for label, each in tried.items() if each}
    if not tried:
        return None
    others = "; points off a line differ in other settings" * any(len(entry.tuned) > 1 for entry in entries.values())
    remarks = [f"○ chosen, × no score or off the chart{others}", note(study, problem)]
    figure, rows = sheet.panels(
        f"{problem}: learning-rate sensitivity", remarks, list(tried), styles_for(shown.study.contestants)
    )
    scores, maximize = [[each.score for each in settings] for settings in tried.values()], study.maximize[problem]
    limits = _fit(rows[0][1][0], list(entries.values()), [x for each in scores for x in each], list(map(min, scores)))
    for members, (axes,) in rows:
        axes.set(xscale="log", ylabel=_score_label(study, problem))
        for label, settings in tried.items():
            name, chosen, style = rates[label], entries[label].setting, styles_for(shown.study.contestants).line[label]
            x, y = np.array([each.values[name] for each in settings]), np.array([each.score for each in settings])
            on_line = np.array([each.values | {name: chosen[name]} == chosen for each in settings])
            if label not in members:
                axes.plot(x[on_line], y[on_line].clip(*limits), **BACKGROUND)
                continue
            is_off = y < limits[0] if maximize else y > limits[1]
            _dots(axes, x[~on_line | is_off], y[~on_line | is_off], limits, maximize, style)
            axes.plot(x[on_line], y[on_line].clip(*limits), markevery=list(~is_off[on_line]), **style)
            for index in np.flatnonzero(on_line & (x == chosen[name])):
                _ring(axes, x[index], y[index].clip(*limits), style["color"])
    rows[-1][1][0].set_xlabel(" or ".join(sorted(set(rates.values()))))
    return figure


def progress(shown: Selection, sheet: Sheet, problem: str) -> Figure | None:
    """A grid's trials count in the order that they were asked for."""
    study, entries = shown.study, [entry for entry in shown.ranked(problem) if entry.tune]
    lines = {entry.label: [best_so_far(entry, runs) for runs in entry.by_search() if runs] for entry in entries}
    if not lines:
        return None
    key = "The best score so far" + ", for each repeat" * any(len(entry.searches) > 1 for entry in entries)
    figure, rows = sheet.panels(problem, [key, note(study, problem)], list(lines), styles_for(shown.study.contestants))
    bests = [scores for repeats in lines.values() for _, scores in repeats]
    limits = _fit(rows[0][1][0], entries, [x for scores in bests for x in scores], [scores[-1] for scores in bests])
    for members, (axes,) in rows:
        axes.set_ylabel(_score_label(study, problem))
        for label, repeats in lines.items():
            for spent, scores in repeats:
                style = (
                    styles_for(shown.study.contestants).line[label] | {"markevery": [-1]}
                    if label in members
                    else BACKGROUND
                )
                axes.step(spent, np.where(np.isfinite(scores), scores.clip(*limits), np.nan), where="post", **style)
    rows[-1][1][0].set(xlabel="tuning trials", xlim=(0, None))
    rows[-1][1][0].xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return figure


def _placed(axes: Axes, values: list[Any]) -> list[float]:
    """Where the values of one setting lie, on an axis that suits them."""
    if not all(map(is_number, values)):
        names = sorted(set(map(str, values)))
        axes.set_xticks(range(len(names)), [text(name, 12) for name in names], fontsize=7)
        axes.set_xlim(-0.5, len(names) - 0.5)
        return [names.index(str(value)) for value in values]
    low, high = min(values), max(values)
    if low > 0 and high > 10 * low and not 0.9 <= high < 1:
        axes.set_xscale("log")
        axes.xaxis.set(major_formatter=_PLAIN_NUMBERS, minor_locator=ticker.NullLocator())
    else:
        axes.locator_params(axis="x", nbins=3)
    return values


def _slices(row: Any, entry: ScoredEntry, shares: dict[str, float], style: dict[str, Any]) -> None:
    tried: list[TriedSetting] = [each for runs in entry.by_search() for each in tried_settings(entry, runs)]
    scores = [each.score for each in tried]
    # The worst quarter would hide the differences among the good ones.
    shown = sorted(scores, reverse=entry.maximize)[: math.ceil(0.75 * len(scores))]
    limits = _fit(row[0], [entry], shown, shown[:1])
    for axes, (name, share) in zip(row, shares.items()):
        x = _placed(axes, [each.values[name] for each in tried])
        _dots(axes, x, scores, limits, entry.maximize, style)
        for position, each in zip(x, tried):
            if each.values == entry.setting:
                _ring(axes, position, min(max(each.score, limits[0]), limits[1]), style["color"])
        axes.set_xlabel(text(f"{name}: {share:.0%}", 26))
    for axes in row[len(shares) :]:
        axes.set_visible(False)
    row[0].set_ylabel(text(entry.label, 20))


def mattered(shown: Selection, sheet: Sheet, problem: str, importances: dict[str, dict[str, float]]) -> Figure | None:
    """A row for each contestant in `importances`, with its tuning scores against each setting."""
    study, entries = shown.study, [entry for entry in shown.ranked(problem) if entry.label in importances]
    found = [(entry, shares) for entry in entries if (shares := importances[entry.label])]
    if not found:
        return None
    columns = min(_MAX_COLUMNS, max(len(shares) for _, shares in found))
    title = (
        f"{problem}: which settings mattered. The {metric_name(study, problem)} of each tuning trial (○ chosen, "
        "× off the chart), and each setting's rough share of the variation among those trials"
        f"{HIGHER * study.maximize[problem]}"
    )
    if few := [entry.label for entry in entries if not importances[entry.label]]:
        title += f". Too few trials to tell for {listed(few)}"
    natural = max(6.0, 0.8 + _SMALL_PANEL[0] * columns), 0.4 + _SMALL_PANEL[1] * len(found)
    figure = sheet.plain(title, [note(study, problem)], natural)
    for row, (entry, shares) in zip(figure.subplots(len(found), columns, sharey="row", squeeze=False), found):
        _slices(row, entry, shares, styles_for(shown.study.contestants).line[entry.label])
    return figure


def scaling(shown: Selection, sheet: Sheet, problem: str, faster: dict[str, Speedup]) -> Figure | None:
    """The reference's final score at each length. A level line runs from each rival to the length that matches it."""
    study = shown.study
    found_curve, maximize = speedups.scaling(study, problem, faster), study.maximize[problem]
    if not found_curve:
        return None
    reference, lengths, means = found_curve.reference, found_curve.steps, found_curve.rivals
    rivals = {entry.label: entry for entry in shown.ranked(problem) if entry.label in faster}
    key = (
        f"Mean and range of {reference.label} at each length; | where it matches a rival's mean, adjusted to its seeds"
    )
    figure, rows = sheet.panels(
        problem, [key, note(study, problem)], [*rivals, reference.label], styles_for(shown.study.contestants)
    )
    low, middle, high = map(np.array, (found_curve.low, found_curve.middle, found_curve.high))
    between, joined = found_curve.joined
    values, first = [*low, *high, *(means[label] for label in rivals)], rows[0][1][0]
    start = reference.final[0].outcome.initial_score or 0
    floor = fit_rising_scores(first.yaxis, values, start) if maximize else fit_scores(first.yaxis, values)
    top, own = first.get_ylim()[1], styles_for(shown.study.contestants).line[reference.label]
    for members, (axes,) in rows:
        axes.set(xscale="log", ylabel=text(f"final {metric_name(study, problem)}{HIGHER * maximize}", 30))
        axes.fill_between(
            lengths, low.clip(floor, top), high.clip(floor, top), color=own["color"], alpha=0.12, linewidth=0
        )
        axes.plot(between, np.clip(joined, floor, top), **(own | {"marker": ""}))
        axes.plot(lengths, middle.clip(floor, top), **(own | {"linestyle": ""}))
        for entry in (rivals[label] for label in members if label in rivals):
            found, style, y = (
                faster[entry.label],
                styles_for(shown.study.contestants).line[entry.label],
                min(max(means[entry.label], floor), top),
            )
            matched = entry.steps * found.clamped
            axes.plot([entry.steps, matched], [y, y], **(style | {"markevery": [0], "markersize": 5, "linewidth": 0.9}))
            end = "|" if found.is_measured else ">" if found.value else "<"
            axes.plot(matched, y, end, color=style["color"], markersize=7)
    last = rows[-1][1][0]
    last.set_xticks(lengths, [f"{steps:,}" for steps in lengths])
    last.xaxis.set_minor_locator(ticker.NullLocator())
    last.set_xlabel("steps")
    return figure
