"""How near a budgeted search gets to the best setting known: python -m benchmarks.search PROBLEM

Several searches run on each optimizer, and one long one. Then their winners, the winner of a learning-rate grid and
any settings known from elsewhere run on the same fresh seeds. The best known is the best of all those.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.common import hardware, table
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.formatting import settings_text
from psgd_bench.results.storage.store import Store
from psgd_bench.runners import run_suite

# The spaces were designed on the first. --data gives its text.
PROBLEMS: dict[str, dict[str, Any]] = {
    "gpt": {"name": "gpt", "layers": 1, "width": 32, "context": 32, "batch_size": 16},
    "vit": {"name": "vit", "dataset": "digits", "layers": 1, "width": 16, "batch_size": 32, "steps": 100},
    "resnet": {"name": "cifar_resnet", "dataset": "digits", "depth": 8, "width": 4, "batch_size": 32, "steps": 60},
}
# The best that other searches, of up to 512 trials, have found on the GPT.
KNOWN: dict[str, list[dict[str, Any]]] = {
    "adamw": [{"lr": 0.0204, "betas": [0.645, 0.8]}, {"lr": 0.023, "betas": [0.6, 0.949]}],
    "kron_whiten": [
        {"lr": 0.013, "momentum": 0.695, "lr_preconditioner": 0.505, "whiten_grad": False},
        {"lr": 0.018, "momentum": 0.554, "lr_preconditioner": 1.0, "whiten_grad": False},
    ],
    "soap": [{"lr": 0.023, "betas": [0.616, 0.8]}, {"lr": 0.02, "betas": [0.75, 0.95]}],
}
COMMON = {"steps": 200, "schedule": "cosine", "warmup": 10, "timed": False}


def _run(folder: Path, **suite: Any) -> Study:
    (path := folder / "suite.yaml").write_text(json.dumps(COMMON | suite))
    run_suite(path, folder, device="cpu", report=False)
    return Study(Store(folder))


def _winners(folder: Path, problem: dict[str, Any], names: list[str], **tuning: int) -> dict[str, list[dict[str, Any]]]:
    study = _run(folder, problems=[problem], optimizers=names, tuning=tuning, seeds=tuning.get("repeats", 1))
    return {e.label: [{name: run.trial.setting(name) for name in e.tuned} for run in e.final] for e in study.entries}


def main(given: argparse.Namespace) -> None:
    problem = PROBLEMS[given.problem] | ({"dataset": str(given.data.absolute())} if given.data else {})
    folder, names = given.out.absolute(), given.optimizers
    folder.mkdir(parents=True, exist_ok=True)
    found = {
        "search": _winners(folder, problem, names, budget=given.budget, repeats=given.searches),
        "long": _winners(folder, problem, names, budget=given.long, seeds=2) if given.long else {},
        "grid": _winners(folder, problem, names),
        "known": KNOWN if given.problem == "gpt" else {},
    }
    settings = {
        f"{name} {kind} {index}": {"name": name, **setting}
        for kind, by_name in found.items()
        for name in names
        for index, setting in enumerate(by_name.get(name, []))
    }
    items = [{**item, "label": label} for label, item in settings.items()]
    scores = {e.label: e.median for e in _run(folder, problems=[problem], optimizers=items, seeds=given.seeds).entries}
    rows = []
    for name in names:
        own = {label: score for label, score in scores.items() if label.startswith(f"{name} ")}
        for label in sorted(own, key=own.__getitem__):
            print(f"{own[label]:.4f} {label}: {settings_text(settings[label])}")
        best = min(own.values())
        gaps = [score - best for label, score in own.items() if " search " in label]
        figures = (best, statistics.median(gaps), max(gaps), own[f"{name} grid 0"] - best)
        rows.append([name, *(f"{figure:.3f}" for figure in figures)])
    table(["Optimizer", "Best known", "Median search", "Worst search", "Only lr tuned"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=PROBLEMS)
    parser.add_argument("--data", type=Path, help="the problem's dataset")
    parser.add_argument("--out", type=Path, default=Path("runs/search"), help="a stopped run continues from here")
    parser.add_argument("--optimizers", nargs="+", default=["adamw", "kron_whiten", "soap"])
    parser.add_argument("--budget", type=int, default=32)
    parser.add_argument("--searches", type=int, default=5)
    parser.add_argument("--long", type=int, default=128, help="the trials of the long search, two for each setting")
    parser.add_argument("--seeds", type=int, default=16)
    print(hardware())
    main(parser.parse_args())
