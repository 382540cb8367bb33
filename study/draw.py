"""Draws the study's figures from results/. It trains nothing."""

from collections.abc import Iterable
from pathlib import Path

import pandas
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from study.record import MARGIN, SEARCHES
from study.tables import LADDERS, RIVALS, diagnostics, geometry, read, with_sizes

FIGURES = Path(__file__).parent / "figures"
_BLUE, _ORANGE, _GREEN, _GREY = "#0072B2", "#D55E00", "#009E73", "#dddddd"
_SEARCH_STYLES = [(_BLUE, "o", "first search"), (_ORANGE, "s", "second search")]
_LOSS_LABEL = "validation loss of each seed (lower is better)"
_RIVAL_STYLES = {"adamw": ("black", "o"), "normuon": (_BLUE, "s"), "soap": (_GREEN, "D")}


def _name_rows(axes: Axes, labels: Iterable[str]) -> None:
    names = list(labels)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)


def _seeds(axes: Axes, seeds: pandas.DataFrame, order: list[str]) -> None:
    finals = seeds[seeds.phase == "final"]
    for search, (colour, marker, label) in enumerate(_SEARCH_STYLES):
        own = finals[finals.seed % SEARCHES == search]
        heights = own.optimizer.map(order.index) + 0.3 * search - 0.15
        axes.scatter(own.score, heights, 14, colour, marker=marker, alpha=0.7, linewidths=0, label=label)
    _name_rows(axes, order)


def _speedups(axes: Axes, rows: pandas.DataFrame) -> None:
    axes.axvline(1, color="black", linewidth=0.8)
    for column, shift, style, label in [
        ("speedup", -0.13, "full", "by steps"),
        ("speedup_seconds", 0.13, "none", "by seconds"),
    ]:
        spread = [rows[column] - rows[f"{column}_low"], rows[f"{column}_high"] - rows[column]]
        heights = [place + shift for place in range(len(rows))]
        axes.errorbar(rows[column], heights, xerr=spread, fmt="Dk", fillstyle=style, markersize=4, label=label)
    _name_rows(axes, rows.optimizer)
    axes.set_xlabel("speed-up over kron (above 1, the rival is faster)")


def rivals_figure() -> Figure:
    figure = Figure((8.5, 5.1), layout="constrained")
    grid = figure.subplots(len(RIVALS), 2, sharey="row")
    for (losses, speedups), suite in zip(grid, RIVALS):
        rows = read(suite, "contestants")
        _seeds(losses, read(suite, "seeds"), list(rows.optimizer))
        losses.set_xlabel(_LOSS_LABEL)
        losses.set_title(RIVALS[suite], loc="left")
        speedups.sharex(grid[0, 1])
        _speedups(speedups, rows)
    handles = [handle for axes in grid[0] for handle in axes.get_legend_handles_labels()[0]]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    return figure


def ladders_figure() -> Figure:
    figure = Figure((8.5, 3.2), layout="constrained")
    grid = figure.subplots(1, len(LADDERS), sharey=True)
    for axes, suite in zip(grid, LADDERS):
        found = with_sizes(suite)
        kron = found[found.optimizer == "kron"]
        axes.fill_between(kron["at"], -MARGIN * kron.score, MARGIN * kron.score, color=_GREY, label="the margin")
        axes.axhline(0, color="black", linewidth=0.8)
        for label, rows in found[found.optimizer != "kron"].groupby("optimizer"):
            colour, marker = _RIVAL_STYLES[label]
            spread = [rows.difference - rows.low, rows.high - rows.difference]
            axes.errorbar(rows["at"], rows.difference, spread, color=colour, marker=marker, markersize=4, label=label)
        axes.set_xscale("log")
        axes.minorticks_off()
        axes.set_xticks(kron["at"], [f"{at:,}" for at in kron["at"]])
        axes.set_xlabel(LADDERS[suite].lower())
        axes.spines[["top", "right"]].set_visible(False)
    grid[0].set_ylabel("loss above kron's\n(below 0, the rival leads)")
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def geometries_figure() -> Figure:
    figure = Figure((8.5, 3.0), layout="constrained")
    losses, whiteness = figure.subplots(1, 2, sharey=True)
    order = list(read("geometries", "contestants").optimizer)
    _seeds(losses, read("geometries", "seeds"), order)
    losses.set_xlabel(_LOSS_LABEL)
    by_step = diagnostics("geometries", "whiteness/hidden")[order]
    for (step, values), fill in zip(by_step.iloc[[0, -1]].iterrows(), ("none", "full")):
        whiteness.plot(values, range(len(order)), "Dk", fillstyle=fill, markersize=4, label=f"step {step}")
    whiteness.set(xlim=(0, 1), xlabel="whiteness in the hidden layers (1 is white)")
    _name_rows(whiteness, map(geometry, order))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def pinn_figure() -> Figure:
    figure = Figure((8.5, 3.0), layout="constrained")
    grid, seeds = figure.subplots(1, 2, sharex=True), read("pinn", "seeds")
    for axes, (equation, rows) in zip(grid, read("pinn", "contestants").groupby("problem")):
        _seeds(axes, seeds[seeds.problem == equation], list(rows.optimizer))
        axes.set_xscale("log")
        axes.set_xlabel("relative error of each seed (lower is better)")
        axes.set_title(equation.capitalize(), loc="left")
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def main() -> None:
    figures = {"rivals": rivals_figure, "ladders": ladders_figure, "geometries": geometries_figure, "pinn": pinn_figure}
    for name, draw in figures.items():
        draw().savefig(FIGURES / f"{name}.png", dpi=130)


if __name__ == "__main__":
    main()
