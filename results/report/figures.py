"""The figures of final trials."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from psgd_bench.results.analysis.direction import sign
from psgd_bench.results.analysis.profiles import MAX_RATIO, Profile
from psgd_bench.results.analysis.study import COSTS, ScoredEntry, Study, cost
from psgd_bench.results.formatting import number
from psgd_bench.results.report.canvas import fit_rising_scores, fit_scores, label_inches, panel_grid, text
from psgd_bench.results.report.styles import Styles
from psgd_bench.results.text.ranking import METRIC_NAMES, length, metric_name

AXIS_NAMES = {"steps": "steps", "evaluations": "gradient + Hessian-vector evaluations", "seconds": "seconds"}
_MAX_RANKED = 40
HIGHER = "; higher is better"
BACKGROUND = {"color": "#dcdcdc", "linewidth": 0.7, "zorder": 1}


@dataclass
class _Band:
    """A contestant's curve: the median cost on each axis, and the lowest, median and highest seed."""

    costs: dict[str, np.ndarray]
    low: np.ndarray
    middle: np.ndarray
    high: np.ndarray


def _band(entry: ScoredEntry, metric: str, maximize: bool) -> _Band | None:
    """After a seed has diverged it counts as infinitely bad: the band opens that way."""
    curves = [curve for run in entry.final if (curve := run.curve()) and metric in curve[0]]
    if not curves:
        return None
    points = max(map(len, curves))

    def table(read: Callable, missing: float) -> np.ndarray:
        rows = [[missing if (x := read(point)) is None else x for point in curve] for curve in curves]
        return np.array([row + [missing] * (points - len(row)) for row in rows], dtype=float)

    values = table(lambda point: point.get(metric), sign(maximize) * math.inf)
    costs = {axis: table(lambda point, axis=axis: cost(point, axis), math.nan) for axis in COSTS}
    medians = {axis: np.nanmedian(x, 0) for axis, x in costs.items() if not np.isnan(x).all(0).any()}
    return _Band(medians, values.min(0), np.median(values, 0), values.max(0))


def titled(study: Study, problem: str, title: str) -> str:
    note = study.manifest.notes.get(problem)
    return f"{problem}: {title}" + (f". {note}" if note else "")


def curves(study: Study, problem: str, metric: str, styles: Styles, target: float | None) -> Figure | None:
    entries = {entry.label: entry for entry in study.ranked[problem]}
    maximize = study.maximize[problem] and metric == study.metric(problem)
    bands = {label: band for label, entry in entries.items() if (band := _band(entry, metric, maximize))}
    if not bands:
        return None
    axes_names = [axis for axis in COSTS if all(axis in band.costs for band in bands.values())]
    seeds = max(len(entry.final) for entry in entries.values())
    figure, rows = panel_grid(
        titled(study, problem, f"median and range of {seeds} seed{'s' * (seeds > 1)}"),
        list(bands),
        styles,
        len(axes_names),
    )
    shown = [value for band in bands.values() for value in (*band.middle, *(band.high if maximize else band.low))]
    starts, yaxis = [band.middle[0] for band in bands.values()], rows[0][1][0].yaxis
    floor = (
        fit_rising_scores(yaxis, shown, min(starts))
        if maximize
        else fit_scores(yaxis, shown, 3 * max(map(abs, starts)))
    )
    top = rows[0][1][0].get_ylim()[1]
    for members, row in rows:
        row[0].set_ylabel(text(METRIC_NAMES.get(metric, metric) + HIGHER * maximize, 30))
        for axis, axes in zip(axes_names, row):
            for order, (label, band) in enumerate(bands.items()):
                x = band.costs[axis]
                y = np.where(np.isfinite(band.middle), band.middle.clip(floor, None), np.nan)
                if label not in members:
                    axes.plot(x, y, **BACKGROUND)
                    continue
                style, spacing = styles.line[label], max(1, len(x) // 5)
                axes.fill_between(
                    x,
                    band.low.clip(floor, top),
                    band.high.clip(floor, top),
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


def finals(study: Study, problem: str, styles: Styles) -> Figure:
    """Every seed's final score, which the curves are too coarse to show."""
    entries = [entry for league in study.leagues(problem) for entry in league[:_MAX_RANKED]]
    labels = [text(entry.label) for entry in entries]
    maximize = study.maximize[problem]
    title = text(titled(study, problem, f"final scores after {length(study, problem)}{HIGHER * maximize}"), 70)
    height = 0.9 + 0.2 * sum(line.count("\n") + 1 for line in [title, *labels])
    figure = Figure((4.2 + label_inches(labels), height), layout="constrained")
    figure.suptitle(title, x=0.008, ha="left", fontsize=9.5)
    axes = figure.subplots()
    starts = [run.outcome.initial_score or 0 for entry in entries for run in entry.final]
    shown = [score for entry in entries for score in entry.scores]
    if maximize:
        floor = fit_rising_scores(axes.xaxis, shown, min(starts))
    else:
        floor = fit_scores(axes.xaxis, shown, 3 * max(map(abs, starts)) or math.inf)
    edge = axes.get_xlim()[1]
    for row, entry in enumerate(entries):
        scores, colour = np.array(entry.scores).clip(floor, edge), styles.line[entry.label]["color"]
        rows, off = row + np.linspace(-0.2, 0.2, len(scores) + 2)[1:-1], scores == (floor if maximize else edge)
        axes.plot(scores[~off], rows[~off], "o", color=colour, alpha=0.6, markeredgewidth=0, markersize=4.5)
        axes.plot(scores[off], rows[off], "x", color=colour, markersize=5, clip_on=False)
        if math.isfinite(entry.median):
            axes.plot(max(entry.median, floor), row, "|", color="black", markersize=11, markeredgewidth=1.3)
    axes.set_yticks(range(len(entries)), labels)
    axes.set(ylim=(len(entries) - 0.4, -0.6))
    axes.set_xlabel(text(metric_name(study, problem)) + " (● seed, | median, × diverged or off the chart)")
    axes.tick_params(axis="y", length=0)
    return figure


def _heat_number(x: float) -> str:
    """Losses such as 2.23 often differ only in their fourth digit."""
    return number(x, 4 if 1 <= abs(x) < 10 else 3)


def heat_map(
    study: Study,
    title: str,
    value: Callable[[ScoredEntry], float | None],
    show: Callable[[float], str] = _heat_number,
    of_scores: bool = False,
) -> Figure:
    """Contestants by problems. In each column the colour runs from its best value to its worst."""
    problems = list(study.ranked)
    rising = [problem for problem in problems if of_scores and study.maximize[problem]]
    if of_scores:
        title += f"{HIGHER} where marked ↑" if rising else "; lower is better"
    found = {(c.label, problem): value(c) for problem, entries in study.ranked.items() for c in entries}
    labels = [label for label in study.contestants if any((label, problem) in found for problem in problems)][:120]
    values = np.array([[found.get((label, problem)) for problem in problems] for label in labels], dtype=float)
    shades = np.full_like(values, np.nan)
    for problem, column, shade in zip(problems, values.T, shades.T):
        for league in study.leagues(problem):
            members = np.isin(labels, [entry.label for entry in league]) & np.isfinite(column)
            if members.any():
                x = -column[members] if problem in rising else column[members]
                x = np.log(x.clip(x[x > 0].min())) if x.min() >= 0 and x.max() > 0 else x
                shade[members] = (x - x.min()) / (np.ptp(x) or 1)
    if any(len(study.leagues(problem)) > 1 for problem in problems):
        title += ". Newton and whitening are coloured apart"
    headers = [
        text(problem.replace("[", " [") + " ↑" * (problem in rising), 20 if len(problems) <= 6 else 10)
        for problem in problems
    ]
    longest = max(len(line) for header in headers for line in header.split("\n"))
    width = 1.5 + label_inches(labels) + max(0.7, 0.072 * longest) * len(problems)
    notes = [f"{problem}: {note}" for problem in problems if (note := study.manifest.notes.get(problem))]
    footer = "\n".join(text(note, int(15 * max(width, 5))) for note in notes)
    height = 0.8 + 0.23 * len(labels) + 0.14 * (max(h.count("\n") for h in headers) + len(footer.splitlines()))
    figure = Figure((max(width, 5), max(height, 1.6)), layout="constrained")
    figure.suptitle(text(title, 100), x=0.008, ha="left", fontsize=9.5)
    if footer:
        figure.supxlabel(footer, x=0.008, ha="left", fontsize=8)
    axes = figure.subplots()
    mesh = axes.pcolormesh(shades, cmap="cividis_r", vmin=0, vmax=1, edgecolors="white", linewidth=1)
    for (i, j), x in np.ndenumerate(values):
        word = "–" if math.isnan(x) else "no score" if math.isinf(x) else show(float(x))
        axes.text(
            j + 0.5,
            i + 0.5,
            word,
            ha="center",
            va="center",
            fontsize=8,
            color="white" if shades[i, j] > 0.45 else "black",
            in_layout=False,
        )
    axes.set_xticks(np.arange(len(problems)) + 0.5, headers, fontsize=8)
    axes.set_yticks(np.arange(len(labels)) + 0.5, [text(label) for label in labels])
    axes.invert_yaxis()
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    bar = figure.colorbar(mesh, ticks=[0, 1], aspect=30, shrink=0.7, pad=0.01, fraction=0.03)
    bar.ax.set_yticklabels(["best\nin column", "worst"])
    bar.ax.invert_yaxis()
    return figure


def performance_profiles(by_axis: dict[str, list[Profile]], styles: Styles) -> Figure:
    labels = [profile.label for profile in next(iter(by_axis.values()))]
    title = "Performance profiles: the share of problems solved within τ times the cost of the fastest"
    figure, rows = panel_grid(title, labels, styles, len(by_axis))
    for members, row in rows:
        row[0].set(ylabel="share of problems", ylim=(-0.05, 1.05))
        for axes, profiles in zip(row, by_axis.values()):
            for profile in (profile for profile in profiles if profile.label in members):
                taus = sorted({1.0, MAX_RATIO, *(r for r in profile.ratios if r <= MAX_RATIO)})
                # A slight offset keeps equal profiles from hiding each other.
                offset = 0.008 * (members.index(profile.label) - (len(members) - 1) / 2)
                shares = [np.mean(np.array(profile.ratios) <= tau) - offset for tau in taus]
                axes.step(taus, shares, where="post", **styles.line[profile.label])
    for axes, axis in zip(rows[-1][1], by_axis):
        axes.set_xlabel(f"τ, by {axis}")
    return figure
