"""The rows of `psgd-bench compare`."""

import math
from dataclasses import asdict
from typing import Any

from psgd_bench.common.names import chosen_label
from psgd_bench.results.analysis.caveats import warnings_by_entry
from psgd_bench.results.analysis.comparison import Field
from psgd_bench.results.analysis.speedups import speedups
from psgd_bench.results.analysis.statistics import Verdict
from psgd_bench.results.analysis.study import COSTS, Study
from psgd_bench.results.analysis.targets import Race, races
from psgd_bench.results.formatting import listed, number
from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.storage.records import finite_or_none
from psgd_bench.results.text.terminal import wrapped
from psgd_bench.results.text.verdicts import sentence, speedup_text, tuning_text


def _race_between(race: Race | None, a: str, b: str) -> dict[str, Any]:
    """The target, who misses it on most seeds, and a's median cost of reaching it over b's."""
    medians = {axis: race.medians(axis) for axis in race.times} if race else {}
    missed = [label for label in (a, b) if race and medians["steps"][label] == math.inf]
    ratios = {axis: times[a] / times[b] for axis, times in medians.items() if times[b] and not missed}
    by_axis = {f"{axis}_to_target_ratio": ratios.get(axis) for axis in COSTS}
    return {"target": race.target if race else None, "missed_target": missed, **by_axis}


def compare(study: Study, a: str, b: str) -> list[dict[str, Any]]:
    """A row for each problem that both have results on."""
    a, b = (chosen_label("contestant", label, study.contestants, StoreError) for label in (a, b))
    if a == b:
        raise StoreError("give two different labels to compare")
    all_races = races(study)
    rows, warnings = [], warnings_by_entry(study, all_races)
    for problem, entries in study.ranked.items():
        by_label = {entry.label: entry for entry in entries}
        if a not in by_label or b not in by_label:
            continue
        nothing = Verdict("inconclusive", math.nan, math.nan, math.nan, "difference", 0, None, (0, 0))
        verdict = Field.of(study, problem).all_verdicts().get((a, b), nothing)
        costs = {}
        for field in ("seconds", "state_bytes"):
            first, second = by_label[a].typical(field), by_label[b].typical(field)
            costs[f"{field}_ratio"] = first / second if first is not None and second else None
        notes = [
            f"{label}: {warning.text}" for label in (a, b) for warning in warnings[problem, label] if not warning.shared
        ]
        notes += dict.fromkeys(w.text for label in (a, b) for w in warnings[problem, label] if w.shared)
        reference = study.reference(problem)
        if not Field.of(study, problem).planned_verdicts().keys() & {(a, b), (b, a)} and verdict is not nothing:
            planned = f"only comparisons with {reference.label}" if reference else "no such comparison of an ablation"
            notes.append(f"the suite planned {planned}, so this is corrected for all pairs")
        words = sentence(by_label[a], by_label[b], verdict)
        faster = speedups(study, problem) if reference and reference.label in (a, b) else {}
        row = {"problem": problem, **asdict(verdict), **costs, "sentence": words, "warnings": notes}
        row |= _race_between(all_races.get(problem), a, b) | {"note": study.manifest.notes.get(problem)}
        row["tuning"] = tuning_text(by_label[a], by_label[b])
        row["speedup_text"] = next(
            (f"Speed-up of {x}: {speedup_text(faster[x])}." for x in (a, b) if x in faster), None
        )
        row["maximize"] = study.maximize[problem]
        rows.append(finite_or_none(row))
    if not rows:
        failed = next((entry.label for entry in study.entries if entry.failed and entry.label in (a, b)), None)
        cause = f": every tuning trial of {failed} failed" if failed else ""
        raise StoreError(f"{a} and {b} have no problem in common with stored results{cause}")
    return rows


def _multiples(ratios: dict[str, float | None]) -> str:
    return listed([f"{number(ratio, 3)}× the {name}" for name, ratio in ratios.items() if ratio is not None])


def paragraph(row: dict[str, Any]) -> str:
    """A row of `compare` as text."""
    heading = row["problem"] + ", where higher is better" * row["maximize"]
    lines, target = [f"{heading}: {row['sentence']}"], number(row["target"])
    lines += filter(None, [row["speedup_text"], row["tuning"]])
    if costs := _multiples({"time": row["seconds_ratio"], "optimizer memory": row["state_bytes_ratio"]}):
        lines.append(f"The first takes {costs}.")
    if costs := _multiples({axis: row[f"{axis}_to_target_ratio"] for axis in COSTS}):
        lines.append(f"To reach {target}, the first needs {costs}.")
    if row["missed_target"]:
        lines.append(f"The target of {target} is missed by {listed(row['missed_target'])}.")
    lines += filter(None, [row["note"], *(f"warning: {warning}" for warning in row["warnings"])])
    first, *rest = lines
    return "\n".join([wrapped(first, "  "), *(wrapped(line, "  ", margin="  ") for line in rest)])
