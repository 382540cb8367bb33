"""A matrix as a picture. The page has the same one as a table."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from psgd_bench.results.report.canvas import text, text_inches
from psgd_bench.results.report.matrices import Matrix

_MOST_ROWS = 120


def heat_map(matrix: Matrix, notes: Mapping[str, str]) -> Figure:
    labels, shades = matrix.labels[:_MOST_ROWS], matrix.shades[:_MOST_ROWS]
    headers = [text(header.replace("[", " ["), 20 if len(matrix.headers) <= 6 else 10) for header in matrix.headers]
    longest = max(len(line) for header in headers for line in header.split("\n"))
    width = 1.5 + max(text_inches(text(label)) for label in labels) + max(0.7, 0.072 * longest) * len(headers)
    footer = "\n".join(text(f"{problem}: {words}", int(15 * max(width, 5))) for problem, words in notes.items())
    height = 0.8 + 0.23 * len(labels) + 0.14 * (max(h.count("\n") for h in headers) + len(footer.splitlines()))
    figure = Figure((max(width, 5), max(height, 1.6)), layout=(engine := ConstrainedLayoutEngine()))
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
    # Laid out once: with an engine, each file would be drawn twice.
    engine.execute(figure)
    figure.set_layout_engine(None)
    return figure
