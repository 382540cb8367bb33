"""The wait for tuned settings, beside Optuna with a bare loop: python -m benchmarks.answer REFERENCE/psgd.py TEXT

Three optimizers are tuned on a user's problem, over the same ranges. A search is judged by its winner on fresh
seeds, and a side by its median search, averaged over the three. For each of our budgets, Optuna gets the fewest trials
that do as well. Then the two take turns as whole processes, each with the machine to itself.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import own_problem
from benchmarks.bare import AXES, COMMON, Setting
from benchmarks.common import command, hardware, paired, quietly, seconds_of, table
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.store import Store
from psgd_bench.runners import run_suite
from psgd_bench.runners.optimizers.spaces import ROLE_RATES
from psgd_bench.runners.workers.local import default_workers

RANDOM_TRIALS, FRESH_SEEDS = 128, 6
BUDGETS, OPTUNAS_COUNTS = (16, 32), range(8, 65, 2)
# For each optimizer, each search's settings and scores in the order that it tried them.
Searches = dict[str, list[list[tuple[Setting, float]]]]
# For each optimizer, each search's winner.
Winners = dict[str, list[Setting]]
# The bare loop has one rate for all parameters.
OURS = [{"name": name, **dict.fromkeys(ROLE_RATES, 1)} for name in AXES]


def best_of(searches: Searches, count: int) -> Winners:
    return {name: [min(tried[:count], key=lambda each: each[1])[0] for tried in searches[name]] for name in AXES}


class Experiment:
    def __init__(self, reference: Path, text: Path, folder: Path) -> None:
        self._reference, self._text, self._folder = reference.absolute(), text.absolute(), folder.absolute()
        folder.mkdir(parents=True, exist_ok=True)

    def _suite(self, **keys: Any) -> Path:
        problems = [{"name": f"{own_problem.__file__}:NextCharacter", "text": str(self._text)}]
        (path := self._folder / "suite.yaml").write_text(json.dumps(COMMON | {"problems": problems} | keys))
        return path

    def _entries(self, **keys: Any) -> list[Any]:
        run_suite(self._suite(**keys), self._folder, device="cpu", report=False)
        return Study(Store(self._folder)).entries

    def _scores(self, settings: list[tuple[str, Setting]], seeds: int) -> list[list[float]]:
        items = [{"name": name, "label": f"n{i}", **setting} for i, (name, setting) in enumerate(settings)]
        entries = {entry.label: entry for entry in self._entries(optimizers=items, seeds=seeds, reference="n0")}
        return [[run.outcome.rank_score(False) for run in entries[item["label"]].final] for item in items]

    def at_random(self, count: int) -> Searches:
        found: Searches = {}
        for name, axes in AXES.items():
            draw = random.Random(0).random
            settings = [{key: axis.at(draw()) for key, axis in axes.items()} for _ in range(count * RANDOM_TRIALS)]
            tried = [(each, score) for each, (score,) in zip(settings, self._scores([(name, s) for s in settings], 1))]
            found[name] = [tried[start : start + RANDOM_TRIALS] for start in range(0, len(tried), RANDOM_TRIALS)]
        return found

    def ours(self, count: int, budget: int) -> Winners:
        tuning = {"budget": budget, "repeats": count, "extend": False}
        return {
            entry.label: [{name: run.trial.setting(name) for name in entry.tuned} for run in entry.final]
            for entry in self._entries(optimizers=OURS, tuning=tuning, seeds=count)
        }

    def _bare(self, trials: int, seed: int, to: Path) -> list[str]:
        return [sys.executable, "-m", "benchmarks.bare", *map(str, (self._reference, self._text, trials, seed, to))]

    def optunas(self, count: int) -> Searches:
        paths = [self._folder / f"optuna-{seed}.json" for seed in range(count)]
        missing = [self._bare(OPTUNAS_COUNTS[-1], seed, path) for seed, path in enumerate(paths) if not path.exists()]
        with ThreadPoolExecutor(default_workers()) as threads:
            list(threads.map(quietly, missing))
        return {name: [json.loads(path.read_text())[name] for path in paths] for name in AXES}

    def quality(self, found: Winners) -> list[float]:
        """For each optimizer, the median over searches of the winner's mean fresh score."""
        winners = [[json.dumps([name, each]) for each in found[name]] for name in AXES]
        distinct = sorted({each for own in winners for each in own})
        scores = self._scores(list(map(json.loads, distinct)), 1 + FRESH_SEEDS)
        fresh = {each: statistics.mean(own[1:]) for each, own in zip(distinct, scores)}  # Random trials had seed 0.
        return [statistics.median(map(fresh.__getitem__, own)) for own in winners]

    def seconds(self, budget: int, trials: int, rounds: int) -> tuple[float, float, float]:
        """Optuna's, ours, and their ratio."""
        suite = self._suite(optimizers=OURS, tuning={"budget": budget, "extend": False}, seeds=1)

        def ours() -> float:
            with tempfile.TemporaryDirectory() as out:
                return seconds_of(partial(quietly, command("run", suite, "--out", out, "--no-report")))

        theirs = partial(quietly, self._bare(trials, 0, self._folder / "timed.json"))
        return paired(partial(seconds_of, theirs), ours, rounds)


def main(reference: Path, text: Path, out: Path, searches: int, rounds: int) -> None:
    experiment = Experiment(reference, text, out)
    optunas, rows, needed = experiment.optunas(searches), [], {}

    def row(side: str, count: int, scores: list[float]) -> list[str]:
        return [side, str(count), *(f"{score:.3f}" for score in (*scores, statistics.mean(scores)))]

    for budget in BUDGETS:
        bar = experiment.quality(experiment.ours(searches, budget))
        for count in OPTUNAS_COUNTS:
            scores = experiment.quality(best_of(optunas, count))
            if sum(scores) <= sum(bar):
                break
        needed[budget] = count, "over " * (sum(scores) > sum(bar))
        rows += [row("Ours", budget, bar), row("Optuna", count, scores)]
    rows.append(row("Optuna", OPTUNAS_COUNTS[-1], experiment.quality(best_of(optunas, OPTUNAS_COUNTS[-1]))))
    rows.append(row("Random", RANDOM_TRIALS, experiment.quality(best_of(experiment.at_random(3), RANDOM_TRIALS))))
    table(["Search", "Trials", *AXES, "Mean"], rows)
    if rounds:
        rows = []
        for budget, (count, over) in needed.items():
            theirs, ours, ratio = experiment.seconds(budget, count, rounds)
            rows.append([f"{budget} trials, {ours:.0f} s", f"{count} trials, {theirs:.0f} s", f"{over}{ratio:.1f}×"])
        table(["Ours", "Optuna", "Ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("text", type=Path, help="tinyshakespeare.txt")
    parser.add_argument("--out", type=Path, default=Path("runs/answer"), help="a stopped run continues from here")
    parser.add_argument("--searches", type=int, default=3, help="on each side")
    parser.add_argument("--rounds", type=int, default=2, help="of timing")
    print(hardware(), end="\n\n")
    main(**vars(parser.parse_args()))
