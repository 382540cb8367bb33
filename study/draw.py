"""Draws the study's figures from results/, and prints the tables of docs/study.md. It trains nothing."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from psgd_bench.results.formatting import size

HERE = Path(__file__).parent
MARGIN = 0.01
PROBLEMS = {"small_gpt": "Small GPT", "larger_gpt": "Larger GPT", "resnet": "ResNet"}
RIVALS = {f"rivals_{name}": title for name, title in PROBLEMS.items()}
GEOMETRIES = {f"geometries_{name}": title for name, title in PROBLEMS.items()}
GEOMETRIES["newton_small_gpt"] = "Small GPT, Newton"
_CONTESTANTS = ["kron", "kron_newton", "soap", "muon", "adamw"]
_BLUE, _ORANGE, _GREY = "#0072B2", "#D55E00", "#dddddd"


def _read(name: str) -> pandas.DataFrame:
    return pandas.read_csv(HERE / "results" / f"{name}.csv")


def _recorded(pieces: dict[str, str]) -> dict[str, str]:
    return {name: title for name, title in pieces.items() if (HERE / "results" / f"{name}.csv").exists()}


def _against(name: str, reference: str) -> pandas.DataFrame:
    rows = _read(name)
    return rows[rows.reference == reference].set_index("optimizer")


def _geometries(name: str) -> pandas.DataFrame:
    rows = _read(name)
    return rows.set_index(rows.optimizer.str.extract(r"dQ=(.*)\]")[0]).sort_index()


def _markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def _verdict(row: Any) -> str:
    if pandas.isna(row.verdict):
        return "–"
    doubt = "†" if row.verdict != "inconclusive" and not row.confirmed else ""
    interval = f"{row.low:+.3f} to {row.high:+.3f}; {row.verdict_seeds:.0f} seeds"
    return f"{row.verdict}{doubt}, {row.difference:+.3f} ({interval})".replace("-", "−")


def _speedups(row: Any) -> list[str]:
    if pandas.notna(row.speedup_over) or pandas.notna(row.speedup_under):
        raise ValueError(f"the speed-up of {row.name} is past the lengths that ran")
    if pandas.isna(row.speedup):
        return ["–", "–"]
    return [f"{row.speedup:.2f}× ({row.speedup_low:.2f} to {row.speedup_high:.2f})", f"{row.speedup_seconds:.2f}×"]


def tables() -> Iterator[str]:
    for name, title in _recorded(RIVALS).items():
        adamw, kron = _against(name, "adamw"), _against(name, "kron")
        # A contestant has more seeds in the family where its verdict stayed open for longer.
        fullest = _read(name).sort_values("seeds").groupby("optimizer").last().sort_values("score")
        header = [title, "Loss", "Against `adamw`", "Against `kron`", "Speed-up by steps", "By seconds", "State"]
        rows = []
        for label, row in fullest.iterrows():
            verdicts = [_verdict(family.loc[label]) for family in (adamw, kron)]
            costs = [*_speedups(adamw.loc[label]), size(row.state_bytes)]
            rows.append([f"`{label}`", f"{row.score:.3f}", *verdicts, *costs])
        yield _markdown(header, rows)
    pieces = {title: _geometries(name).dropna(subset="verdict") for name, title in _recorded(GEOMETRIES).items()}
    if pieces:
        columns = pandas.DataFrame({title: rows.apply(_verdict, axis=1) for title, rows in pieces.items()})
        yield _markdown(["Against Q0.5EQ1.5", *pieces], columns.reset_index().values.tolist())


def _rows(axes: Axes, labels: Iterable[str]) -> None:
    names = list(labels)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)


def _losses(axes: Axes, name: str) -> None:
    seeds = _read(f"{name}-seeds")
    finals = seeds[seeds.steps == seeds.steps.mode()[0]]
    for search, (colour, marker, label) in enumerate([(_BLUE, "o", "first search"), (_ORANGE, "s", "second search")]):
        own = finals[finals.seed % 2 == search]
        heights = own.optimizer.map(_CONTESTANTS.index) + 0.3 * search - 0.15
        axes.scatter(own.score, heights, 14, colour, marker=marker, alpha=0.7, linewidths=0, label=label)
    _rows(axes, _CONTESTANTS)
    axes.set_xlabel("validation loss of each seed (lower is better)")


def _gains(axes: Axes, name: str) -> None:
    rows = _against(name, "adamw").loc[_CONTESTANTS[:-1]]
    heights, spread = range(len(rows)), [rows.speedup - rows.speedup_low, rows.speedup_high - rows.speedup]
    axes.axvline(1, color="black", linewidth=0.8)
    axes.errorbar(rows.speedup, heights, xerr=spread, fmt="o", color="black", markersize=4, label="by steps")
    axes.plot(rows.speedup_seconds, heights, "D", color="black", fillstyle="none", markersize=5, label="by seconds")
    _rows(axes, rows.index)
    axes.set_xlabel("speed-up over AdamW (higher is better)")


def rivals_figure() -> Figure:
    pieces = _recorded(RIVALS)
    figure = Figure((3.4 * len(pieces) + 0.8, 5), layout="constrained")
    top, bottom = figure.subplots(2, len(pieces), sharey="row", squeeze=False)
    for losses, gains, (name, title) in zip(top, bottom, pieces.items()):
        losses.set_title(title)
        gains.sharex(bottom[0])
        _losses(losses, name)
        _gains(gains, name)
    handles = [handle for axes in (top[0], bottom[0]) for handle in axes.get_legend_handles_labels()[0]]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    return figure


def geometries_figure() -> Figure:
    pieces = _recorded(GEOMETRIES)
    figure = Figure((2.6 * len(pieces) + 0.8, 3.2), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, len(pieces), sharey=True, squeeze=False)[0], pieces.items()):
        everyone = _geometries(name)
        rows, margin = everyone.dropna(subset="verdict"), MARGIN * everyone.score["Q0.5EQ1.5"]
        heights, spread = range(len(rows)), [rows.difference - rows.low, rows.high - rows.difference]
        axes.axvspan(-margin, margin, color=_GREY, label="the margin")
        axes.axvline(0, color="black", linewidth=0.8)
        axes.errorbar(
            rows.difference, heights, xerr=spread, fmt="o", color="black", markersize=4, label="both searches"
        )
        axes.plot(rows.first_search, [y - 0.2 for y in heights], "o", color=_BLUE, markersize=3, label="first search")
        axes.plot(
            rows.second_search, [y + 0.2 for y in heights], "s", color=_ORANGE, markersize=3, label="second search"
        )
        _rows(axes, rows.index)
        axes.set_title(title)
        axes.set_xlabel("loss above Q0.5EQ1.5's")
        axes.locator_params("x", nbins=4)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def main() -> None:
    for name, pieces, draw in (("rivals", RIVALS, rivals_figure), ("geometries", GEOMETRIES, geometries_figure)):
        if _recorded(pieces):
            draw().savefig(HERE / "figures" / f"{name}.png", dpi=130)
    print("\n\n".join(tables()))


if __name__ == "__main__":
    main()
