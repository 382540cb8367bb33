"""The three tables, as rows of plain values."""

import math
from collections.abc import Iterator
from typing import Any

from psgd_bench.results.analysis.caveats import warnings_by_entry
from psgd_bench.results.analysis.study import COSTS, Study, standing
from psgd_bench.results.analysis.targets import Race, races
from psgd_bench.results.storage.records import AXES, finite_or_none

Row = dict[str, Any]
_OUTCOME = ["status", "score", "initial_score", "steps", "gradients", "hvps", "seconds", "state_bytes", "error"]
COLUMNS = {
    "trials": [
        "trial",
        "problem",
        "optimizer",
        "phase",
        "seed",
        "params",
        *_OUTCOME,
        "skipped_steps",
        "problem_params",
        "machine",
    ],
    "curves": ["trial", *AXES, "metric", "value"],
    "summary": [
        *("problem", "optimizer", "rank", "score", "low", "high", "seeds", "diverged", "params", "warnings"),
        *("failed", "tuned", "tuning_trials", "evaluations", "seconds", "state_bytes", "target", "reached"),
        *(f"{axis}_to_target" for axis in COSTS),
        *("metrics", "note", "maximize"),
    ],
}


def trial_rows(study: Study) -> Iterator[Row]:
    for entry, run in study.runs():
        trial = run.trial
        settings = {name: getattr(trial, name) for name in ("steps", "dtype", "schedule", "warmup")}
        settings |= {"recipe": trial.recipe} if trial.recipe else {}
        row = {"trial": run.id, "problem": entry.problem, "optimizer": entry.label, "phase": trial.phase}
        row |= {"seed": trial.seed, "params": trial.options}  # type: ignore[dict-item]
        row |= {name: getattr(run.outcome, name) for name in [*_OUTCOME, "skipped_steps"]}
        yield finite_or_none(
            {**row, "problem_params": trial.problem_options | settings, "machine": run.outcome.machine}
        )


def curve_rows(study: Study) -> Iterator[Row]:
    for run in {run.id: run for _, run in study.runs()}.values():
        for point in run.curve():
            where = {"trial": run.id} | {axis: point.pop(axis) for axis in AXES}
            for metric, value in point.items():
                yield {**where, "metric": metric, "value": value}


def median_interval(scores: list[float]) -> tuple[float, float]:
    """The order statistics that hold the true median with 95% confidence; for up to 8 seeds, the extremes."""
    count, cut = len(scores), 0
    term = count  # C(count, cut + 1)
    tail = 1 + term  # Σ C(count, i) for i ≤ cut + 1
    while 40 * tail <= 2**count:  # One more score can go while the tail's probability is at most 1/40.
        cut += 1
        term = term * (count - cut) // (cut + 1)
        tail += term
    ordered = sorted(scores)
    return ordered[cut], ordered[-1 - cut]


def summary_rows(study: Study, all_races: dict[str, Race] | None = None) -> Iterator[Row]:
    all_races = races(study) if all_races is None else all_races
    warnings = warnings_by_entry(study, all_races)
    for problem, entries in study.ranked.items():
        race, ranks = all_races.get(problem), {}  # type: ignore[var-annotated]
        to_target = {axis: race.medians(axis) for axis in race.times} if race else {}
        for position, entry in enumerate(entries, 1):
            low, high = median_interval(entry.scores)
            gradients, hvps = entry.typical("gradients"), entry.typical("hvps")
            row = {
                "problem": problem,
                "optimizer": entry.label,
                "rank": ranks.setdefault(standing(entry), position),
                "score": entry.median,
                "low": low,
                "high": high,
                "seeds": len(entry.final),
                "diverged": entry.count("diverged"),
                "params": entry.params,
                "warnings": [warning.text for warning in warnings[problem, entry.label]],
                "failed": entry.count("failed", "timeout"),
                "tuned": entry.tuned,
                "tuning_trials": len(entry.tune),
                "evaluations": None if gradients is None or hvps is None else gradients + hvps,
                "seconds": entry.typical("seconds"),
                "state_bytes": entry.typical("state_bytes"),
                "target": race.target if race else None,
                "reached": sum(map(math.isfinite, race.times["steps"][entry.label])) if race else 0,
            }
            row |= {f"{axis}_to_target": to_target.get(axis, {}).get(entry.label) for axis in COSTS}
            row |= {"metrics": entry.metrics, "note": study.manifest.notes.get(problem), "maximize": entry.maximize}
            yield finite_or_none(row)


ROWS = {"trials": trial_rows, "curves": curve_rows, "summary": summary_rows}
