"""The ranked tables as text, the same in the terminal, the report, Markdown and LaTeX."""

from dataclasses import dataclass

from psgd_bench.results.formatting import number, size
from psgd_bench.results.study import Study
from psgd_bench.results.tables import Row, summary_rows, warning_lines
from psgd_bench.results.targets import Race, races

HEADER = ["#", "optimizer", "score", "interval", "seeds", "tuned", "budget", "to target", "seconds", "state"]
TEXT_COLUMNS = (1, 5)
METRIC_NAMES = {
    "val_loss": "validation loss",
    "train_loss": "training loss",
    "precond_error": "preconditioner error",
}


@dataclass
class Ranking:
    problem: str
    caption: str
    rows: list[list[str]]
    warnings: list[str]


def metric_name(study: Study, problem: str) -> str:
    return METRIC_NAMES.get(study.metric(problem), study.metric(problem))


def _cells(row: Row) -> list[str]:
    lost = "diverged" if row["diverged"] >= row["failed"] else "failed"
    interval = (
        "–"
        if row["low"] is None or row["seeds"] == 1
        else f"{number(row['low'], 3)} – {number(row['high'] if row['high'] is not None else lost, 3)}"
    )
    finished = row["seeds"] - row["diverged"] - row["failed"]
    return [
        str(row["rank"]),
        row["optimizer"],
        lost if row["score"] is None else number(row["score"]),
        interval,
        str(finished) if finished == row["seeds"] else f"{finished} of {row['seeds']}",
        ", ".join(f"{name}={number(row['params'].get(name), 2)}" for name in row["tuned"]) or "–",
        str(row["tuning_trials"]),
        "missed" if row["steps_to_target"] is None else number(row["steps_to_target"]),
        number(row["seconds"], 2),
        size(row["state_bytes"]),
    ]


def rankings(study: Study, all_races: dict[str, Race] | None = None) -> list[Ranking]:
    all_races = races(study) if all_races is None else all_races
    tables = {
        problem: Ranking(problem, "No results.", [], lines)
        for problem, lines in warning_lines(study, all_races).items()
    }
    for row in summary_rows(study, all_races):
        tables[row["problem"]].rows.append(_cells(row))
    for problem, cells in study.ranked.items():
        caption = f"Median {metric_name(study, problem)} after {cells[0].final[0].trial.steps:,} steps; "
        caption += "lower is better. The budget is in tuning trials."
        if race := all_races.get(problem):
            caption += f" Steps to a target of {number(race.target)}{' (derived)' if race.derived else ''}."
        tables[problem].caption = f"{caption} {study.manifest.notes.get(problem, '')}".strip()
    return list(tables.values())
