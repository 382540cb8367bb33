"""Writes what the study keeps of a finished run to results/NAME/: `python -m study.record runs/NAME`."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from psgd_bench.results import Results, load_results
from psgd_bench.results.analysis.comparison import Field
from psgd_bench.results.analysis.ladders import ladder_leads
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.records import FIRST_TUNING_SEED
from psgd_bench.results.storage.store import Store

RESULTS = Path(__file__).parent / "results"
SEARCHES = 2  # Seed s has the winner of search s mod 2.
MARGIN = 0.01
_FROM_SUMMARY = ["problem", "optimizer", "score", "low", "high", "seeds", "diverged", "steps", "seconds", "state_bytes"]
_DIAGNOSTICS = ["whiteness/hidden", "update_rms/hidden", "weight_rms/hidden", "gradient_rms/hidden", "clipping_rate"]


def by_search(ours: pandas.Series, theirs: pandas.Series) -> list[float]:
    """The mean difference of two contestants' scores, which are indexed by seed, on each search's own seeds."""
    differences = ours - theirs
    return differences.groupby(differences.index % SEARCHES).mean().tolist()


def is_confirmed(verdict: str, differences: list[float], margin: float) -> bool:
    holds = {"better": lambda x: x < 0, "worse": lambda x: x > 0, "equivalent": lambda x: abs(x) < margin}
    return verdict in holds and all(map(holds[verdict], differences))


def seed_table(results: Results) -> pandas.DataFrame:
    """A row for each trial on a final seed, the reference's other lengths included."""
    trials = results.trials()
    scored = trials[trials.seed < FIRST_TUNING_SEED]
    columns = ["problem", "optimizer", "phase", "steps", "seed", "status", "score", "seconds"]
    lengths = scored.problem_params.map(lambda params: params["steps"])
    return scored.assign(steps=lengths)[columns].sort_values(columns[:5])


def paired_scores(seeds: pandas.DataFrame, verdict: Any) -> list[pandas.Series]:
    """Those of both sides of a verdict, by seed and on its scale. A divergence counts as infinite."""
    judged = seeds[(seeds.problem == verdict.problem) & (seeds.phase == "final") & (seeds.seed < verdict.seeds)]
    scores = judged.score.where(judged.status == "ok", math.inf)
    judged = judged.assign(score=scores if verdict.scale == "difference" else np.log10(scores))
    return [judged[judged.optimizer == each].set_index("seed").score for each in (verdict.optimizer, verdict.against)]


def verdict_table(study: Study, seeds: pandas.DataFrame) -> pandas.DataFrame:
    """A row for each planned comparison, with what each search alone says of it."""
    rows = []
    for problem in study.ranked:
        for (label, against), found in Field.of(study, problem).planned_verdicts().items():
            row = {"problem": problem, "optimizer": label, "against": against}
            row |= {name: getattr(found, name) for name in ("verdict", "difference", "low", "high", "scale", "seeds")}
            sides = paired_scores(seeds, pandas.Series(row))
            margin = MARGIN * pandas.concat(sides).mean() if found.scale == "difference" else math.log10(1 + MARGIN)
            first, second = by_search(*sides)
            confirmed = is_confirmed(found.verdict, [first, second], margin)
            rows.append(row | {"first_search": first, "second_search": second, "confirmed": confirmed})
    return pandas.DataFrame(rows)


def _winners(finals: pandas.DataFrame, names: list[str]) -> str:
    def value(trial: pandas.Series, name: str) -> Any:
        if role := name.partition("lr_scale@")[2]:
            return trial.problem_params.get("recipe", {}).get("lr_scales", {}).get(role, 1.0)
        option, _, element = name.partition(".")
        return trial.params[option][int(element)] if element else trial.params[option]

    trials = finals.set_index("seed")
    return json.dumps([{name: value(trials.loc[seed], name) for name in names} for seed in range(SEARCHES)])


def contestant_table(results: Results) -> pandas.DataFrame:
    """A row for each contestant on each problem, with its costs and both searches' winners."""
    summary, trials, rows = results.summary(), results.trials().query("phase == 'final'"), []
    for _, entry in summary.iterrows():
        own = trials[(trials.problem == entry.problem) & (trials.optimizer == entry.optimizer)]
        rows.append(
            dict(entry[[*_FROM_SUMMARY, *summary.filter(like="speedup")]])
            | {name: entry.metrics.get(name) for name in ("test_loss", "test_accuracy")}
            | {"winners": _winners(own, list(entry.setting)), "warnings": "; ".join(entry.warnings)}
            | {"machine": "; ".join(sorted(set(own.machine)))}
        )
    return pandas.DataFrame(rows).dropna(axis=1, how="all")


def trend_table(study: Study) -> pandas.DataFrame:
    """A row for each rival on a ladder: how its lead changes from the smallest size to the largest."""
    return pandas.DataFrame(
        {"optimizer": lead.label, "against": found.standard, "trend": lead.trend}
        | {"change": lead.change.value, "low": lead.change.low, "high": lead.change.high}
        | {"parameters": " ".join(str(rung.parameters) for rung in found.ladder.rungs)}
        for found in ladder_leads(study)
        for lead in found.leads
        if lead.change
    )


def diagnostics_table(results: Results) -> pandas.DataFrame:
    """The median over the final seeds of each quantity, at each step that has it."""
    finals = results.trials().query("phase == 'final'")[["trial", "problem", "optimizer"]]
    curves = finals.merge(results.curves(), on="trial")
    kept = curves[curves.metric.isin(_DIAGNOSTICS)]
    return kept.groupby(["problem", "optimizer", "metric", "step"], as_index=False).value.median()


def tables(folder: Path) -> dict[str, pandas.DataFrame]:
    results = load_results(folder)
    found = {"contestants": contestant_table(results), "seeds": seed_table(results)}
    with Store(folder) as store:
        study = Study(store)
        found |= {"verdicts": verdict_table(study, found["seeds"]), "trends": trend_table(study)}
    return found | {"diagnostics": diagnostics_table(results)}


def main(folder: Path) -> None:
    (RESULTS / folder.name).mkdir(parents=True, exist_ok=True)
    for name, table in tables(folder).items():
        if len(table):
            table.to_csv(RESULTS / folder.name / f"{name}.csv", index=False, float_format="%.6g")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
