"""Scores and costs over the recorded checks."""

import math
import re
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from psgd_bench.results.formatting import file_stem, number, size
from psgd_bench.results.report.drawings.model import Axis, Drawing, Trace, score_axis
from psgd_bench.results.report.gallery import save
from psgd_bench.results.report.sheets import in_panels
from psgd_bench.results.report.styles import styles_for
from psgd_bench.results.text.check_output import MEASURES

Check = dict[str, Any]
# By label, its row in each check that has one, by the place of the check.
_Series = dict[str, dict[int, dict[str, Any]]]
HEADER = ["optimizer", "commit", "subject", "result", "score", "evaluations", "state", "step time"]
CAPTION = (
    "Medians, in the order of the commits. The step time is a multiple of one forward and backward pass. A + marks "
    "uncommitted changes."
)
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


def _by_problem(checks: list[Check]) -> dict[str, _Series]:
    series: dict[str, _Series] = {}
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


def _drawing(problem: str, series: _Series, measure: str, title: str, commits: list[str]) -> Drawing:
    traces = []
    for label, entries in series.items():
        x, is_bad = np.array(list(entries)), np.array([each["regressed"] for each in entries.values()])
        y = np.array([each[measure] for each in entries.values()], float)
        level = np.array([(each["baseline"] or {}).get(measure) for each in entries.values()], float)
        sides = (x[:, None] + [-0.5, 0.5, math.nan]).ravel()
        traces += [Trace(label, "line", x, y), Trace(label, "cross", x[is_bad], y[is_bad])]
        traces.append(Trace(label, "baseline", sides, level.repeat(3)))
    rises = measure == "score" and any(each.get("maximize") for own in series.values() for each in own.values())
    key = {"": "× marks a regression in any measure; the faint level is the baseline"}
    axes = Axis("", names=commits), score_axis(title, rises, [], [])
    return Drawing("history", {}, f"{problem}: recorded checks", *axes, traces, key)


def plot_history(checks: list[Check], folder: Path) -> list[Path]:
    paths, commits = [], list(map(_commit, checks))
    styles = styles_for(list(dict.fromkeys(row["optimizer"] for check in checks for row in check["rows"])))
    for problem, series in _by_problem(checks).items():
        every = [_drawing(problem, series, measure, title, commits) for measure, title in zip(MEASURES, _TITLES)]
        drawings = [each for each in every if any(np.isfinite(trace.y).any() for trace in each.traces)] or every[:1]
        name = save(f"history-{file_stem(problem)}", partial(in_panels, drawings, styles), folder)
        paths.append(folder / f"{name}.png")
    return paths
