"""Learn the lists of settings that budgeted searches begin with: python -m benchmarks.starts

Each kind of optimizer is searched on every problem here. The best settings of all those searches then run on every
problem, on a fresh seed. A list is chosen from them greedily, so that each problem has a member near its best.
Tiny problems favour extremes, so two members are the preset, at its best rates: they serve where the others don't.
Searches stay near where they begin, so where all members lie to one side of a range, its middle is tried too.
The present lists are the starting point, so another pass refines them. benchmarks/search.py has other problems.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import table
from benchmarks.running import run_in
from psgd_bench.results.analysis.study import ScoredEntry
from psgd_bench.results.analysis.tuning import tried_settings
from psgd_bench.results.formatting import settings_text
from psgd_bench.results.storage.records import FIRST_TUNING_SEED
from psgd_bench.runners.optimizers.axes import Setting, rounded
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.optimizers.spaces import Space
from psgd_bench.runners.optimizers.starts import STARTS_FILE, starts_of, whole_space
from psgd_bench.runners.rounds.searches import distinct

_TEXT = {"name": "gpt", "dataset": "python_docs", "eval_windows": 64}
_VIT, _RESNET = {"name": "vit", "dataset": "digits"}, {"name": "cifar_resnet", "dataset": "digits", "depth": 8}
PROBLEMS: dict[str, dict[str, Any]] = {
    "short gpt": _TEXT | {"layers": 1, "width": 32, "context": 32, "batch_size": 16, "steps": 100},
    "long gpt": _TEXT | {"layers": 1, "width": 16, "context": 16, "batch_size": 4, "steps": 400},
    "wide gpt": _TEXT | {"layers": 2, "width": 64, "context": 16, "batch_size": 8, "steps": 80},
    "deep gpt": _TEXT | {"layers": 3, "width": 24, "context": 32, "batch_size": 16, "steps": 150},
    "short vit": _VIT | {"layers": 1, "width": 16, "batch_size": 32, "steps": 100},
    "noisy vit": _VIT | {"layers": 1, "width": 32, "patch": 2, "batch_size": 8, "steps": 200},
    "short resnet": _RESNET | {"width": 4, "batch_size": 32, "steps": 60},
    "noisy resnet": _RESNET | {"width": 8, "batch_size": 4, "steps": 120},
}
COMMON = {"schedule": "cosine", "warmup": "5%", "timed": False, "seeds": 1}
LENGTH, _PRESETS = 6, 2
# As shares of a range: how far members keep from its ends, and how far from its middle is to one side.
_MARGIN, _FAR = 0.04, 0.2
# Of each search, this many of the best settings are candidates, and so is their centre.
_BEST = 3
# A setting's own mean regret counts this much beside the list's, so that one which is good in general is preferred.
_GENERALITY = 0.1


def _centre(settings: list[Setting], space: Space) -> Setting:
    """The median along each axis, of the settings that have it. It keeps off the edges, where a search would widen."""
    positions = {name: [axis.position(s[name]) for s in settings if name in s] for name, axis in space.items()}
    medians = {name: statistics.median(found) for name, found in positions.items() if found}
    inside = {name: min(max(u, _MARGIN), 1 - _MARGIN) for name, u in medians.items()}
    return {
        name: space[name].near(u if space[name].is_limit(space[name].near(u)) else inside[name])
        for name, u in medians.items()
    }


def candidates(entries: list[ScoredEntry], space: Space) -> list[Setting]:
    """Where a model lacks a role, its settings get the usual rate of those that have it."""
    first_seeds = [[run for run in entry.tune if run.trial.seed == FIRST_TUNING_SEED] for entry in entries]
    tried = map(tried_settings, entries, first_seeds)
    best = [[each.values for each in sorted(own, key=lambda each: each.score)[:_BEST]] for own in tried]
    usual = _centre([setting for own in best for setting in own], space)
    found = [usual, *(_centre(own, space) for own in best), *(setting for own in best for setting in own)]
    return [_centre([usual | setting], space) for setting in found]


def presets_of(entries: list[ScoredEntry], kind: str) -> list[Setting]:
    """The preset, which a search tries first, at rates a factor of two apart."""
    preset = max((tried_settings(entry, entry.tune)[0].values for entry in entries), key=len)
    low, high = OPTIMIZERS[kind].lr_range
    rates = np.geomspace(low, high, 1 + round(np.log2(high / low)))
    return [preset | {"lr": rounded(float(rate), 2)} for rate in rates]


def regrets(scores: np.ndarray) -> np.ndarray:
    """(settings, problems) → the same: 0 for a problem's best score, a half for its median, and 1 for the worst."""
    behind = np.minimum(scores, np.finfo(np.float32).max) - scores.min(0)
    return behind / (behind + np.median(behind, 0))


def greedy(regret: np.ndarray, length: int, presets: int) -> list[int]:
    """The rows that, one after another, most lower the mean over the problems of the least regret so far.

    The first rows are `presets`, and it begins with the best of those.
    """
    chosen: list[int] = regret[:presets].mean(1).argsort()[:_PRESETS].tolist()
    while len(chosen) < length:
        cost = np.minimum(regret, regret[chosen].min(0, initial=1.0)).mean(1) + _GENERALITY * regret.mean(1)
        cost[chosen] = np.inf
        chosen.append(int(cost.argmin()))
    return chosen


def towards_the_middle(settings: list[Setting], space: Space) -> list[Setting]:
    """Each setting again, for each range whose middle is far from most of them."""
    usual = _centre(settings, space)
    names = [name for name, axis in space.items() if axis.scale and abs(axis.position(usual[name]) - 0.5) > _FAR]
    return [setting | {name: space[name].near(0.5)} for name in names for setting in settings]


def learn(kind: str, folder: Path, budget: int) -> list[Setting]:
    problems = [problem | {"label": label, "eval_every": problem["steps"]} for label, problem in PROBLEMS.items()]
    suite, space = COMMON | {"problems": problems}, whole_space(kind)

    def regrets_of(pool: list[Setting]) -> np.ndarray:
        items = [{"name": kind, "label": str(index), **setting} for index, setting in enumerate(pool)]
        entries = run_in(folder / f"{kind} candidates", **suite, optimizers=items).entries
        scores = {(entry.label, entry.problem): entry.scores[0] for entry in entries}
        return regrets(np.array([[scores[item["label"], problem] for problem in PROBLEMS] for item in items]))

    searched = run_in(folder / f"{kind} searches", **suite, optimizers=[kind], tuning={"budget": budget}).entries
    presets = presets_of(searched, kind)
    pool = distinct(presets + starts_of(kind, space) + candidates(searched, space))
    learned = [pool[index] for index in greedy(regrets_of(pool), LENGTH, len(presets))[_PRESETS:]]
    pool = distinct(pool + towards_the_middle(learned, space))
    chosen = greedy(regret := regrets_of(pool), LENGTH, len(presets))
    rows = [[settings_text(pool[index]), *(f"{x:.2f}" for x in regret[index])] for index in chosen]
    table([f"The regret of {kind}", *PROBLEMS], rows)
    return [pool[index] for index in chosen]


def _write(lists: dict[str, list[Setting]]) -> None:
    blocks = [f'"{kind}": [\n  ' + ",\n  ".join(map(json.dumps, lists[kind])) + "\n]" for kind in sorted(lists)]
    STARTS_FILE.write_text("{\n" + ",\n".join(blocks) + "\n}\n", "utf-8")


if __name__ == "__main__":
    kinds = sorted({record.kind for record in OPTIMIZERS.values()})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--budget", type=int, default=20, help="of each search")
    parser.add_argument("--out", type=Path, default=Path("runs/starts"), help="a stopped run continues from here")
    given = parser.parse_args()
    for kind in given.kinds:
        learned = learn(kind, given.out.absolute(), given.budget)
        _write(json.loads(STARTS_FILE.read_text("utf-8")) | {kind: learned})
