"""Scores and costs over the recorded checks."""

import re
from collections.abc import Iterator
from itertools import zip_longest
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
HEADER = ["optimizer", "commit", "subject", "result", "score", "evaluations", "state", "step time"]
CAPTION = "Medians, in the order of the commits. Step time is in plain gradients; + marks uncommitted changes."
_SUBJECT_LENGTH = 40
_TITLES = ("score", "evaluations", "state bytes", "step time, in gradients")


def _commit(check: Check) -> str:
    return (check["commit"] or "no git")[:7] + "+" * check["dirty"]


def in_commit_order(checks: list[Check]) -> list[Check]:
    """By ancestry where every check knows it, or else by date. Checks of one commit stay in the order that they ran."""
    if all(check.get("depth") for check in checks):
        return sorted(checks, key=lambda check: (check["depth"], check["committed"], check["commit"]))
    return sorted(checks, key=lambda check: (check.get("committed") or check["time"], check.get("depth") or 0))


def _subject(check: Check) -> str:
    """An earlier release recorded none, nor a baseline."""
    text = check.get("subject") or f"checked {check['time'][:16].replace('T', ' ')}"
    return text if len(text) <= _SUBJECT_LENGTH else text[: _SUBJECT_LENGTH - 1] + "…"


def _cells(row: dict[str, Any]) -> list[str]:
    return [number(row["score"]), number(row["evaluations"]), size(row["state_bytes"]), number(row["relative_time"], 3)]


def _by_problem(checks: list[Check]) -> dict[str, dict[str, dict[int, dict[str, Any]]]]:
    series: dict[str, dict[str, dict[int, dict[str, Any]]]] = {}
    for index, check in enumerate(checks):
        for row, baseline in zip_longest(check["rows"], check.get("baseline", [])):
            series.setdefault(row["problem"], {}).setdefault(row["optimizer"], {})[index] = row | {"baseline": baseline}
    return series


def history_tables(checks: list[Check]) -> Iterator[tuple[str, list[list[str]]]]:
    for problem, series in _by_problem(checks).items():
        rows = []
        for label, entries in series.items():
            shown = None
            for index, row in entries.items():
                if row["baseline"] and row["baseline"] != shown:
                    rows.append([label, "", "", "baseline", *_cells(shown := row["baseline"])])
                cause = re.split("[:,;]", str(row.get("details", "")))[0]
                result = f"REGRESSED: {cause}".removesuffix(": ") if row["regressed"] else "ok"
                rows.append([label, _commit(checks[index]), _subject(checks[index]), result, *_cells(row)])
        yield problem, rows


def plot_history(checks: list[Check], folder: Path) -> list[Path]:
    paths, ticks = [], range(0, len(checks), max(1, len(checks) // 8))
    styles = styles_for(list(dict.fromkeys(row["optimizer"] for check in checks for row in check["rows"])))
    with house_style():
        for problem, series in _by_problem(checks).items():
            figure, rows = Titled(share_y=False).panels(
                f"{problem}: recorded checks",
                ["× marks a regression; the faint level is the baseline"],
                list(series),
                styles,
                4,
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
                        level = np.array([(e["baseline"] or {}).get(measure) for e in entries], float)
                        axes.hlines(
                            level, x - 0.5, x + 0.5, color=styles.line[label]["color"], alpha=0.3, linewidth=2.5
                        )
                        drawn += [value for value in (*y, *level) if np.isfinite(value)]
                    if not drawn:
                        axes.set_axis_off()
                    if measure == "score" and any(e.get("maximize") for e in series[members[0]].values()):
                        title += "; higher is better"
                    axes.set(ylabel=title, yscale="log" if drawn and 0 < 10 * min(drawn) < max(drawn) else "linear")
                    axes.set_xticks(ticks, [_commit(checks[i]) for i in ticks], rotation=45, ha="right")
            name = f"history-{file_stem(problem)}"
            save(figure, folder, name)
            paths.append(folder / f"{name}.png")
    return paths
