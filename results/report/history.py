"""Scores and costs over the recorded checks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from psgd_bench.results.formatting import file_stem, number, size
from psgd_bench.results.report.canvas import house_style
from psgd_bench.results.report.gallery import save
from psgd_bench.results.report.sheets import Titled
from psgd_bench.results.report.styles import styles_for
from psgd_bench.results.text.check_output import MEASURES

Check = dict[str, Any]
HEADER = ["optimizer", "time", "commit", "result", "score", "evaluations", "state", "step time"]
_TITLES = ("score", "evaluations", "state bytes", "step time, in gradients")


def _commit(check: Check) -> str:
    return (check["commit"] or "no git")[:7] + "+" * check["dirty"]


def _by_problem(checks: list[Check]) -> dict[str, dict[str, dict[int, dict[str, Any]]]]:
    series: dict[str, dict[str, dict[int, dict[str, Any]]]] = {}
    for index, check in enumerate(checks):
        for row in check["rows"]:
            series.setdefault(row["problem"], {}).setdefault(row["optimizer"], {})[index] = row
    return series


def history_tables(checks: list[Check]) -> Iterator[tuple[str, list[list[str]]]]:
    for problem, series in _by_problem(checks).items():
        rows = []
        for label, entries in series.items():
            for index, row in entries.items():
                when = [checks[index]["time"][:16].replace("T", " "), _commit(checks[index])]
                values = [
                    number(row["score"]),
                    number(row["evaluations"]),
                    size(row["state_bytes"]),
                    number(row["relative_time"], 3),
                ]
                rows.append([label, *when, "REGRESSED" if row["regressed"] else "ok", *values])
        yield problem, rows


def plot_history(checks: list[Check], folder: Path) -> list[Path]:
    paths, ticks = [], range(0, len(checks), max(1, len(checks) // 8))
    styles = styles_for(list(dict.fromkeys(row["optimizer"] for check in checks for row in check["rows"])))
    with house_style():
        for problem, series in _by_problem(checks).items():
            figure, rows = Titled(share_y=False).panels(
                f"{problem}: recorded checks", ["× marks a regression"], list(series), styles, 4
            )
            for members, row in rows:
                for axes, measure, title in zip(row, MEASURES, _TITLES):
                    drawn = []
                    for label in members:
                        x, entries = np.array(list(series[label])), series[label].values()
                        y, bad = (
                            np.array([e[measure] for e in entries], float),
                            np.array([e["regressed"] for e in entries]),
                        )
                        axes.plot(x, y, **styles.line[label])
                        axes.plot(x[bad], y[bad], "x", color=styles.line[label]["color"], markersize=9)
                        drawn += y[np.isfinite(y)].tolist()
                    if measure == "score" and any(e.get("maximize") for e in series[members[0]].values()):
                        title += "; higher is better"
                    axes.set(ylabel=title, yscale="log" if drawn and 0 < 10 * min(drawn) < max(drawn) else "linear")
                    axes.set_xticks(ticks, [_commit(checks[i]) for i in ticks], rotation=45, ha="right")
            name = f"history-{file_stem(problem)}"
            save(figure, folder, name)
            paths.append(folder / f"{name}.png")
    return paths
