"""The three tables, as rows of plain values."""

import math
import statistics
from collections.abc import Iterator
from typing import Any

from scipy import special

from psgd_bench.common.names import SCRIPT
from psgd_bench.results.analysis.caveats import warnings_by_entry
from psgd_bench.results.analysis.comparison import against_standards
from psgd_bench.results.analysis.speedups import Speedup, speedups
from psgd_bench.results.analysis.statistics import Verdict
from psgd_bench.results.analysis.study import COSTS, ScoredEntry, Study, standing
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
        "divergence",
    ],
    "curves": ["trial", *AXES, "metric", "value"],
    "summary": [
        *("problem", "optimizer", "rank", "score", "low", "high", "seeds", "diverged", "params", "warnings"),
        *("failed", "tuned", "tuning_trials", "evaluations", "seconds", "state_bytes", "target", "reached"),
        *(f"{axis}_to_target" for axis in COSTS),
        *("metrics", "note", "maximize", "steps", "setting", "verdict"),
        *("speedup", "speedup_low", "speedup_high", "speedup_seconds", "speedup_over", "speedup_under"),
        *("against", "difference", "difference_low", "difference_high", "scale"),
        *("speedup_seconds_low", "speedup_seconds_high"),
    ],
}


def trial_rows(study: Study) -> Iterator[Row]:
    for entry, run in study.runs():
        trial = run.trial
        settings = {name: getattr(trial, name) for name in ("steps", "dtype", "schedule", "warmup")}
        if trial.problem == SCRIPT:  # That has its own.
            settings = {"steps": trial.steps}
        settings |= {"recipe": trial.recipe} if trial.recipe else {}
        settings |= {"select": "best"} if trial.select != "last" else {}
        row = {"trial": run.id, "problem": entry.problem, "optimizer": entry.label, "phase": trial.phase}
        row |= {"seed": trial.seed, "params": trial.options}  # type: ignore[dict-item]
        row |= {name: getattr(run.outcome, name) for name in [*_OUTCOME, "skipped_steps"]}
        row |= {} if run.outcome.status == "ok" else {"score": None}  # type: ignore[dict-item]
        row |= {"problem_params": trial.problem_options | settings}  # type: ignore[dict-item]
        yield finite_or_none(row | {"machine": run.outcome.machine, "divergence": run.outcome.divergence})


def curve_rows(study: Study) -> Iterator[Row]:
    for run in {run.id: run for _, run in study.runs()}.values():
        for point in run.curve():
            where = {"trial": run.id} | {axis: point.pop(axis) for axis in AXES}
            for metric, value in point.items():
                yield {**where, "metric": metric, "value": value}


def median_interval(scores: list[float]) -> tuple[float, float]:
    """The order statistics that hold the true median with 95% confidence; for up to 8 seeds, the extremes."""
    count = len(scores)
    # The binomial's quantile. scipy.stats has it by name, but would add a second to every ranking.
    cut = max(0, int(special.bdtr(range(count), count, 0.5).searchsorted(0.025)) - 1)
    ordered = sorted(scores)
    return ordered[cut], ordered[-1 - cut]


def _factor_cells(column: str, found: Speedup) -> Row:
    """Past the measured lengths there is no value. An end of the interval that is past them on the value's own
    side is the last length, which is all that is known; one on the other side is missing."""
    return {
        column: found.value if found.is_measured else None,
        f"{column}_low": found.most if found.low == math.inf else found.low or None,
        f"{column}_high": found.least if found.high == 0 else found.high,
    }


def _speedup_cells(found: Speedup | None) -> Row:
    if found is None:
        return {}
    cells = _factor_cells("speedup", found) | {
        "speedup_over": found.most if found.value == math.inf else None,
        "speedup_under": found.least if found.value == 0 else None,
    }
    return cells | (_factor_cells("speedup_seconds", timed) if (timed := found.by_seconds()) else {})


def _verdict_cells(standard: str, found: Verdict) -> Row:
    interval = {"difference": found.difference, "difference_low": found.low, "difference_high": found.high}
    return {"verdict": found.verdict, "against": standard, "scale": found.scale} | interval


def _score_cells(entry: ScoredEntry, race: Race | None) -> Row:
    low, high = median_interval(entry.scores)
    gradients, hvps = entry.typical("gradients"), entry.typical("hvps")
    times = {axis: by_label[entry.label] for axis, by_label in race.times.items()} if race else {}
    return {
        "score": entry.median,
        "low": low,
        "high": high,
        "evaluations": None if gradients is None or hvps is None else gradients + hvps,
        "seconds": entry.typical("seconds"),
        "state_bytes": entry.typical("state_bytes"),
        "reached": sum(map(math.isfinite, times.get("steps", []))),
        "steps": entry.steps,
    } | {f"{axis}_to_target": statistics.median(seeds) for axis, seeds in times.items()}


def summary_rows(study: Study, all_races: dict[str, Race] | None = None) -> Iterator[Row]:
    """A contestant whose search has failed comes last, without a score."""
    all_races = races(study) if all_races is None else all_races
    warnings = warnings_by_entry(study, all_races)
    for problem in study.maximize:
        race, ranks = all_races.get(problem), {}  # type: ignore[var-annotated]
        verdicts, faster = against_standards(study, problem), speedups(study, problem)
        for position, entry in enumerate(study.ranked.get(problem, []) + study.failed(problem), 1):
            row = dict.fromkeys(COLUMNS["summary"]) | {
                "problem": problem,
                "optimizer": entry.label,
                "rank": ranks.setdefault(standing(entry) if entry.final else None, position),
                "seeds": len(entry.final),
                "diverged": entry.count("diverged"),
                "params": entry.params,
                "warnings": [warning.text for warning in warnings[problem, entry.label]],
                "failed": entry.count("failed", "timeout") if entry.final else len(entry.tune),
                "tuned": entry.tuned,
                "tuning_trials": len(entry.tune),
                "target": race.target if race else None,
                "reached": 0,
                "metrics": entry.metrics,
                "note": study.manifest.notes.get(problem),
                "maximize": entry.maximize,
                "setting": entry.setting,
            }
            row |= _verdict_cells(*verdicts[entry.label]) if entry.label in verdicts else {}
            row |= _score_cells(entry, race) if entry.final else {}
            yield finite_or_none(row | _speedup_cells(faster.get(entry.label)))


ROWS = {"trials": trial_rows, "curves": curve_rows, "summary": summary_rows}
