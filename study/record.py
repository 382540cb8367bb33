"""Writes what the study keeps of a finished run: `python study/record.py runs/NAME`.

results/NAME.csv has a row for each contestant and reference, and NAME-seeds.csv one for each trial on a final seed.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import pandas

from psgd_bench.results import Results, load_results

RESULTS = Path(__file__).parent / "results"
SEARCHES = 2  # Seed s has the winner of search s mod 2.
MARGIN = 0.01
_FROM_SUMMARY = ["optimizer", "score", "seeds", "diverged", "seconds", "state_bytes"]
_SPEEDUPS = ["speedup", "speedup_low", "speedup_high", "speedup_seconds", "speedup_over", "speedup_under"]


def by_search(ours: pandas.Series, theirs: pandas.Series) -> list[float]:
    """The mean difference of two contestants' scores, which are indexed by seed, on each search's own seeds."""
    differences = ours - theirs
    return differences.groupby(differences.index % SEARCHES).mean().tolist()


def is_confirmed(verdict: str, differences: list[float], loss: float) -> bool:
    holds = {"better": lambda x: x < 0, "worse": lambda x: x > 0, "equivalent": lambda x: abs(x) < MARGIN * loss}
    return verdict in holds and all(map(holds[verdict], differences))


def _verdict(results: Results, finals: pandas.DataFrame, problem: str, label: str, reference: str) -> dict[str, Any]:
    found = results.compare(label, reference).set_index("problem").loc[problem]
    if found.scale != "difference":
        raise ValueError(f"{label} is compared by a {found.scale}, and the study's figures show differences")
    judged = finals[finals.seed < found.seeds]
    judged = judged.assign(score=judged.score.where(judged.status == "ok", math.inf))
    scores = judged.pivot(index="seed", columns="optimizer", values="score")
    first, second = by_search(scores[label], scores[reference])
    return {
        **found[["verdict", "difference", "low", "high"]],
        "verdict_seeds": found.seeds,
        "first_search": first,
        "second_search": second,
        "confirmed": is_confirmed(found.verdict, [first, second], scores[[label, reference]].stack().mean()),
    }


def _winners(finals: pandas.DataFrame, tuned: list[str]) -> str:
    def value(trial: pandas.Series, name: str) -> Any:
        if role := name.partition("lr_scale@")[2]:
            return trial.problem_params.get("recipe", {}).get("lr_scales", {}).get(role, 1.0)
        option, _, element = name.partition(".")
        return trial.params[option][int(element)] if element else trial.params[option]

    trials = finals.set_index("seed")
    return json.dumps([{name: value(trials.loc[seed], name) for name in tuned} for seed in range(SEARCHES)])


def verdict_table(results: Results) -> pandas.DataFrame:
    trials, rows = results.trials(), []
    for problem, summary in results.summary().groupby("problem", sort=False):
        finals = trials[(trials.problem == problem) & (trials.phase == "final")]
        (reference,) = summary.optimizer[summary.verdict.isna()]
        for _, entry in summary.iterrows():
            own = finals[finals.optimizer == entry.optimizer]
            row = {"reference": reference, **entry[_FROM_SUMMARY]}
            if entry.optimizer != reference:
                row |= _verdict(results, finals, problem, entry.optimizer, reference) | dict(entry[_SPEEDUPS])
            rows.append(
                row
                | {name: entry.metrics.get(name) for name in ("test_loss", "test_accuracy")}
                | {"winners": _winners(own, entry.tuned), "warnings": "; ".join(entry.warnings)}
                | {"machine": "; ".join(sorted(set(own.machine)))}
            )
    return pandas.DataFrame(rows).round(5)


def seed_table(results: Results) -> pandas.DataFrame:
    trials = results.trials()
    scored = trials[trials.phase.isin(["final", "speedup"]) & (trials.seed < 10_000)].drop_duplicates("trial")
    steps = scored.problem_params.map(lambda params: params["steps"])
    columns = ["optimizer", "steps", "seed", "status", "score", "seconds"]
    return scored.assign(steps=steps)[columns].sort_values(columns[:3]).round(5)


def main(folder: Path) -> None:
    results = load_results(folder)
    RESULTS.mkdir(exist_ok=True)
    for suffix, table in (("", verdict_table(results)), ("-seeds", seed_table(results))):
        table.to_csv(RESULTS / f"{folder.name}{suffix}.csv", index=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
