"""The three tables, as rows of plain values, and the warnings that go with them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from psgd_bench.results.records import AXES, finite_or_none
from psgd_bench.results.study import COSTS, Cell, Study, standing
from psgd_bench.results.targets import Race, races

Row = dict[str, Any]
ENOUGH_SEEDS = 5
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
    ],
    "curves": ["trial", *AXES, "metric", "value"],
    "summary": [
        *("problem", "optimizer", "rank", "score", "low", "high", "seeds", "diverged", "params", "warnings"),
        *("failed", "tuned", "tuning_trials", "evaluations", "seconds", "state_bytes", "target", "reached"),
        *(f"{axis}_to_target" for axis in COSTS),
        *("metrics", "note"),
    ],
}


def trial_rows(study: Study) -> Iterator[Row]:
    for cell, run in study.runs():
        trial = run.trial
        settings = {name: getattr(trial, name) for name in ("steps", "dtype", "schedule", "warmup")}
        row = {"trial": run.key, "problem": cell.pairing.problem, "optimizer": cell.label, "phase": trial.phase}
        row |= {"seed": trial.seed, "params": trial.options}  # type: ignore[dict-item]
        row |= {name: getattr(run.outcome, name) for name in [*_OUTCOME, "skipped_steps"]}
        yield finite_or_none({**row, "problem_params": trial.problem_options | settings})


def curve_rows(study: Study) -> Iterator[Row]:
    for key in dict.fromkeys(run.key for _, run in study.runs()):
        for point in study.store.curve(key):
            where = {"trial": key} | {axis: point.pop(axis) for axis in AXES}
            for metric, value in point.items():
                yield {**where, "metric": metric, "value": value}


def median_interval(scores: list[float]) -> tuple[float, float]:
    """The order statistics that hold the true median with 95% confidence; for up to 8 seeds, the extremes."""
    count, cut = len(scores), 0
    tail, term = 1, 1  # Σ C(count, i) for i ≤ cut, and its last term
    while 40 * (tail + (term := term * (count - cut) // (cut + 1))) <= 2**count:
        tail, cut = tail + term, cut + 1
    ordered = sorted(scores)
    return ordered[cut], ordered[-1 - cut]


@dataclass(frozen=True)
class Caveat:
    """A warning on a row of the summary. A `shared` one is about the whole problem."""

    text: str
    shared: bool = False


def _own_warnings(cell: Cell) -> Iterator[str]:
    if cell.pairing.edge:
        yield cell.pairing.edge
    for status, wording in (("diverged", "diverged"), ("failed", "failed"), ("timeout", "timed out")):
        if count := cell.count(status):
            yield f"{count} of {len(cell.final)} seeds {wording}"
    if count := sum(not run.outcome.finished for run in cell.tune):
        yield f"{count} of {len(cell.tune)} tuning trials failed or timed out"
    if count := sum(run.outcome.skipped_steps for run in cell.final if run.outcome.status == "ok"):
        yield f"{count} steps were skipped for non-finite gradients"


def _shared_warnings(study: Study, cells: list[Cell], race: Race | None) -> Iterator[str]:
    if not study.manifest.complete:
        yield "the run is unfinished; the same command continues it"
    budgets = [max(1, len(cell.tune)) for cell in cells]
    if max(budgets) > 2 * min(budgets):
        yield f"unequal tuning budgets: from {min(len(cell.tune) for cell in cells)} to {max(budgets)} trials"
    if (seeds := min(len(cell.final) for cell in cells)) < ENOUGH_SEEDS:
        yield f"too few seeds for firm verdicts: {seeds}, where {ENOUGH_SEEDS} or more are advised"
    comparable = len(study.leagues(cells[0].pairing.problem)) == 1
    if race and comparable and (winners := race.axis_winners()):
        fastest = ", ".join(f"{label} by {axis}" for axis, label in winners.items())
        yield f"the winner depends on the cost axis; first to the target is {fastest}"


def warnings_by_cell(study: Study, all_races: dict[str, Race] | None = None) -> dict[tuple[str, str], list[Caveat]]:
    all_races = races(study) if all_races is None else all_races
    found = {}
    for problem, cells in study.ranked.items():
        shared = [Caveat(text, shared=True) for text in _shared_warnings(study, cells, all_races.get(problem))]
        for cell in cells:
            found[problem, cell.label] = [*map(Caveat, _own_warnings(cell)), *shared]
    return found


def warning_lines(study: Study, all_races: dict[str, Race]) -> dict[str, list[str]]:
    """For each problem, every warning once, with the contestants that it is about."""
    subjects: dict[str, dict[Caveat, list[str]]] = {problem: {} for problem in study.manifest.targets}
    for (problem, label), caveats in warnings_by_cell(study, all_races).items():
        for caveat in caveats:
            subjects[problem].setdefault(caveat, []).append(label)
    for pairing in study.skipped:
        subjects[pairing.problem].setdefault(Caveat(f"skipped, because {pairing.skipped}"), []).append(
            pairing.optimizer
        )
    return {
        problem: [c.text if c.shared else f"{', '.join(labels)}: {c.text}" for c, labels in caveats.items()]
        for problem, caveats in subjects.items()
    }


def summary_rows(study: Study, all_races: dict[str, Race] | None = None) -> Iterator[Row]:
    all_races = races(study) if all_races is None else all_races
    warnings = warnings_by_cell(study, all_races)
    for problem, cells in study.ranked.items():
        race, ranks = all_races.get(problem), {}  # type: ignore[var-annotated]
        to_target = {axis: race.medians(axis) for axis in race.times} if race else {}
        for position, cell in enumerate(cells, 1):
            low, high = median_interval(cell.scores)
            gradients, hvps = cell.typical("gradients"), cell.typical("hvps")
            row = {
                "problem": problem,
                "optimizer": cell.label,
                "rank": ranks.setdefault(standing(cell), position),
                "score": cell.median,
                "low": low,
                "high": high,
                "seeds": len(cell.final),
                "diverged": cell.count("diverged"),
                "params": cell.pairing.params,
                "warnings": [warning.text for warning in warnings[problem, cell.label]],
                "failed": cell.count("failed", "timeout"),
                "tuned": cell.pairing.tuned,
                "tuning_trials": len(cell.tune),
                "evaluations": None if gradients is None or hvps is None else gradients + hvps,
                "seconds": cell.typical("seconds"),
                "state_bytes": cell.typical("state_bytes"),
                "target": race.target if race else None,
                "reached": sum(map(math.isfinite, race.times["steps"][cell.label])) if race else 0,
            }
            row |= {f"{axis}_to_target": to_target.get(axis, {}).get(cell.label) for axis in COSTS}
            yield finite_or_none(row | {"metrics": cell.metrics, "note": study.manifest.notes.get(problem)})


ROWS = {"trials": trial_rows, "curves": curve_rows, "summary": summary_rows}
