"""The figures of final trials."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from psgd_bench.results.analysis.curves import Curve, band, rises
from psgd_bench.results.analysis.power_laws import power_laws
from psgd_bench.results.analysis.profiles import Profile
from psgd_bench.results.analysis.selection import Selection
from psgd_bench.results.analysis.study import COSTS, Study
from psgd_bench.results.report.canvas import LOG_FROM, fit_rising_scores, fit_scores, label_inches, text
from psgd_bench.results.report.matrices import Matrix
from psgd_bench.results.report.sheets import Sheet
from psgd_bench.results.report.styles import styles_for
from psgd_bench.results.text.ranking import METRIC_NAMES, when_scored

AXIS_NAMES = {"steps": "steps", "evaluations": "gradient + Hessian-vector evaluations", "seconds": "seconds"}
HIGHER = "; higher is better"
BACKGROUND = {"color": "#dcdcdc", "linewidth": 0.7, "zorder": 1}
_MAX_HEAT_ROWS = 120
# By label.
Curves = Mapping[str, list[Curve]]


def note(study: Study, problem: str) -> str:
    return study.manifest.notes.get(problem, "")


def metric_label(metric: str, maximize: bool) -> str:
    return METRIC_NAMES.get(metric, metric) + HIGHER * maximize


def _zero_remark(values: Iterable[float], maximize: bool) -> str:
    finite = [float(value) for value in values if math.isfinite(value)]
    positive = [value for value in finite if value > 0] or [1.0]
    may_be_log = not maximize and max(positive) > LOG_FROM * min(positive)
    return "On a log scale, 0 is at the least positive value" * (may_be_log and min(finite) == 0)


def curves(
    shown: Selection,
    sheet: Sheet,
    problem: str,
    seeds: Curves,
    metric: str,
    target: float | None = None,
    costs: Sequence[str] = COSTS,
) -> Figure | None:
    """A column for each of the `costs` that were measured."""
    entries, maximize = {entry.label: entry for entry in shown.ranked(problem)}, rises(shown.study, problem, metric)
    bands = {label: found for label in entries if (found := band(seeds[label], metric, maximize))}
    axes_names = [axis for axis in costs if all(axis in each.costs for each in bands.values())]
    if not bands or not axes_names:
        return None
    fewest, most = (end(len(entries[label].final) for label in bands) for end in (min, max))
    key = f"Median and range of {f'{fewest} to ' * (fewest < most)}{most} seed{'s' * (most > 1)}"
    key += "; dotted: target" * (target is not None)
    key += "; × diverged or failed" * any(math.isinf(entries[label].median) for label in bands)
    values = [value for each in bands.values() for value in (*each.low, *each.middle, *each.high)]
    remarks = [key, _zero_remark(values, maximize), note(shown.study, problem)]
    figure, rows = sheet.panels(problem, remarks, list(bands), styles_for(shown.study.contestants), len(axes_names))
    starts = [each.middle[0] for each in bands.values() if math.isfinite(each.middle[0])] or [0.0]
    yaxis = rows[0][1][0].yaxis
    if maximize:
        floor = fit_rising_scores(yaxis, values, min(starts))
    else:
        floor = fit_scores(yaxis, values, 3 * max(map(abs, starts)) or math.inf)
    top = rows[0][1][0].get_ylim()[1]
    for members, row in rows:
        row[0].set_ylabel(text(metric_label(metric, maximize), 30))
        for axis, axes in zip(axes_names, row):
            for order, (label, each) in enumerate(bands.items()):
                x = each.costs[axis]
                y = np.where(np.isfinite(each.middle), each.middle.clip(floor, None), np.nan)
                if label not in members:
                    axes.plot(x, y, **BACKGROUND)
                    continue
                style, spacing = styles_for(shown.study.contestants).line[label], max(1, len(x) // 5)
                axes.fill_between(
                    x,
                    each.low.clip(floor, top),
                    each.high.clip(floor, top),
                    color=style["color"],
                    alpha=0.12,
                    linewidth=0,
                )
                axes.plot(x, y, markevery=(order % spacing, spacing), zorder=3 - order / 1000, **style)
                alive = np.flatnonzero(np.isfinite(y))
                if math.isinf(entries[label].median) and len(alive):
                    axes.plot(
                        x[alive[-1]], min(y[alive[-1]], top), "x", color=style["color"], markersize=8, clip_on=False
                    )
            if target is not None:
                axes.axhline(target, color="#555555", linewidth=0.6, linestyle=(0, (2, 3)), zorder=2)
    for axis, axes in zip(axes_names, rows[-1][1]):
        axes.set_xlabel(AXIS_NAMES[axis])
        axes.set_xlim(left=0)
        axes.locator_params(axis="x", nbins=5)
    return figure


def finals(
    shown: Selection, sheet: Sheet, problem: str, seeds: Curves, metric: str, most: int | None = None
) -> Figure | None:
    """Every seed's scored value, which the curves are too coarse to show. Each league has its `most` leaders."""
    study, maximize = shown.study, rises(shown.study, problem, metric)
    entries = [entry for league in shown.leagues(problem) for entry in league[:most]]
    title = f"{problem}: {when_scored(study, problem)}"
    title += f", the leading {len(entries)}" * (len(entries) < len(shown.ranked(problem)))
    ends = {e.label: np.array([curve.end(metric, maximize) for curve in seeds[e.label]]) for e in entries}
    labels = [text(label) for label in ends]
    natural = 4.2 + label_inches(labels), 0.8 + 0.2 * sum(label.count("\n") + 1 for label in labels)
    firsts = [c.metrics[metric][0] for label in ends for c in seeds[label] if metric in c.metrics]
    starts, values = [x for x in firsts if math.isfinite(x)], np.concatenate(list(ends.values()))
    key = "● seed, | median, × no score or off the chart"
    figure = sheet.plain(title, [key, _zero_remark(values, maximize), note(study, problem)], natural)
    axes = figure.subplots()
    if maximize:
        floor = fit_rising_scores(axes.xaxis, values, min(starts or [min(values[np.isfinite(values)], default=0)]))
    else:
        floor = fit_scores(axes.xaxis, values, 3 * max(map(abs, starts), default=0) or math.inf)
    edge = axes.get_xlim()[1]
    for row, (label, found) in enumerate(ends.items()):
        scores, colour, median = (
            found.clip(floor, edge),
            styles_for(shown.study.contestants).line[label]["color"],
            np.median(found),
        )
        rows, off = row + np.linspace(-0.2, 0.2, len(scores) + 2)[1:-1], scores == (floor if maximize else edge)
        axes.plot(scores[~off], rows[~off], "o", color=colour, alpha=0.6, markeredgewidth=0, markersize=4.5)
        axes.plot(scores[off], rows[off], "x", color=colour, markersize=5, clip_on=False)
        if math.isfinite(median):
            axes.plot(max(median, floor), row, "|", color="black", markersize=9, markeredgewidth=1.3)
    axes.set_yticks(range(len(entries)), labels)
    axes.set(ylim=(len(entries) - 0.4, -0.6), xlabel=text(metric_label(metric, maximize), 30))
    axes.tick_params(axis="y", length=0)
    return figure


def performance_profiles(shown: Selection, sheet: Sheet, by_axis: dict[str, list[Profile]]) -> Figure:
    labels = [profile.label for profile in next(iter(by_axis.values())) if profile.label in shown]
    key = "The share of problems solved within τ times the cost of the fastest"
    key += " of all contestants" * shown.is_narrowed
    notes = [f"{problem}: {words}" for problem, words in shown.study.manifest.notes.items()]
    figure, rows = sheet.panels(
        "Performance profiles", [key, *notes], labels, styles_for(shown.study.contestants), len(by_axis)
    )
    for members, row in rows:
        row[0].set(ylabel="share of problems", ylim=(-0.05, 1.05))
        for axes, profiles in zip(row, by_axis.values()):
            for profile in (profile for profile in profiles if profile.label in members):
                taus, shares = profile.steps()
                # A slight offset keeps equal profiles from hiding each other.
                offset = min(0.008, 0.06 / len(members)) * (members.index(profile.label) - (len(members) - 1) / 2)
                axes.step(
                    taus,
                    np.array(shares) - offset,
                    where="post",
                    **styles_for(shown.study.contestants).line[profile.label],
                )
    for axes, axis in zip(rows[-1][1], by_axis):
        axes.set_xlabel(f"τ, by {axis}")
    return figure


def power_law(shown: Selection, sheet: Sheet) -> Figure | None:
    laws = {law.label: law for law in power_laws(shown.study) if law.label in shown and law.exponent is not None}
    if not laws or not (asked := shown.study.manifest.power_law):
        return None
    key = "Marks are from the mean rate over seeds, and lines are the fitted power laws"
    figure, rows = sheet.panels(
        "Steps to lower the score by a factor of e", [key], list(laws), styles_for(shown.study.contestants)
    )
    for members, (axes,) in rows:
        axes.set(xscale="log", yscale="log", ylabel="steps for a factor of e")
        for label in members:
            law, style = laws[label], styles_for(shown.study.contestants).line[label]
            ends = np.array([law.options[0], law.options[-1]], float)
            axes.plot(law.options, law.steps, **(style | {"linestyle": "none"}))
            axes.plot(ends, law.factor * ends ** (law.exponent or 0), **(style | {"marker": ""}))
    rows[-1][1][0].set_xlabel(text(asked.option))
    return figure


def heat_map(study: Study, matrix: Matrix) -> Figure:
    labels, shades = matrix.labels[:_MAX_HEAT_ROWS], matrix.shades[:_MAX_HEAT_ROWS]
    headers = [text(header.replace("[", " ["), 20 if len(matrix.headers) <= 6 else 10) for header in matrix.headers]
    longest = max(len(line) for header in headers for line in header.split("\n"))
    width = 1.5 + label_inches(labels) + max(0.7, 0.072 * longest) * len(headers)
    notes = [f"{problem}: {words}" for problem, words in study.manifest.notes.items()]
    footer = "\n".join(text(words, int(15 * max(width, 5))) for words in notes)
    height = 0.8 + 0.23 * len(labels) + 0.14 * (max(h.count("\n") for h in headers) + len(footer.splitlines()))
    figure = Figure((max(width, 5), max(height, 1.6)), layout="constrained")
    figure.suptitle(text(matrix.title, 100), x=0.008, ha="left", fontsize=9.5)
    if footer:
        figure.supxlabel(footer, x=0.008, ha="left", fontsize=8)
    axes = figure.subplots()
    mesh = axes.pcolormesh(shades, cmap="cividis_r", vmin=0, vmax=1, edgecolors="white", linewidth=1)
    for i, j in np.ndindex(shades.shape):
        axes.text(
            j + 0.5,
            i + 0.5,
            matrix.words[i][j],
            ha="center",
            va="center",
            fontsize=8,
            color="white" if shades[i, j] > 0.45 else "black",
            in_layout=False,
        )
    axes.set_xticks(np.arange(len(headers)) + 0.5, headers, fontsize=8)
    axes.set_yticks(np.arange(len(labels)) + 0.5, [text(label) for label in labels])
    axes.invert_yaxis()
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    bar = figure.colorbar(mesh, ticks=[0, 1], aspect=30, shrink=0.7, pad=0.01, fraction=0.03)
    bar.ax.set_yticklabels(["best\nin column", "worst"])
    bar.ax.invert_yaxis()
    return figure
