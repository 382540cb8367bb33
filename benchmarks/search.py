"""The loss against the tuning budget: python -m benchmarks.search --text FILE --images ARCHIVE

Each optimizer gets several independent searches at each budget. All their winners then run on the same fresh seeds.
A figure is the median over the searches of a winner's median loss. The lists that searches begin with were learned on
other data and other shapes (benchmarks/starts.py). With --earlier, another version's searches are scored beside ours.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from benchmarks.common import hardware, quietly, table
from benchmarks.running import run_in, written
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.store import Store
from psgd_bench.runners.optimizers.axes import Setting

COMMON = {"schedule": "cosine", "warmup": "5%", "timed": False}
# By the problem and the optimizer, each search's winner.
Winners = dict[tuple[str, str], list[Setting]]


def held_out(text: Path, images: Path) -> list[dict[str, Any]]:
    pictures = {"dataset": str(images.absolute()), "augment": False}
    gpt = {"name": "gpt", "dataset": str(text.absolute()), "layers": 2, "width": 24, "context": 24, "batch_size": 12}
    return [
        gpt | {"steps": 150},
        {"name": "vit", **pictures, "layers": 1, "width": 24, "patch": 8, "batch_size": 24, "steps": 150},
        {"name": "cifar_resnet", **pictures, "depth": 8, "width": 4, "batch_size": 16, "steps": 80},
    ]


def _winners(study: Study) -> Winners:
    """With as many final seeds as repeats, each has one search's winner."""
    return {
        (entry.problem, entry.label): [{name: run.trial.setting(name) for name in entry.tuned} for run in entry.final]
        for entry in study.entries
    }


def searched(given: argparse.Namespace, problems: list[dict[str, Any]]) -> dict[str, Winners]:
    """By the column's title. A larger budget reuses a smaller one's trials."""
    suite, found = COMMON | {"problems": problems, "optimizers": given.optimizers, "seeds": given.searches}, {}
    for budget in given.budgets:
        tuning = {"budget": budget, "repeats": given.searches}
        found[f"{budget} trials"] = _winners(run_in(given.out / "searches", **suite, tuning=tuning))
    if given.earlier:
        folder, tuning = given.out / "earlier", {"budget": given.earlier_budget, "repeats": given.searches}
        path = written(folder, **suite, tuning=tuning)
        quietly([str(given.earlier), "run", str(path), "--out", str(folder), "--device", "cpu", "--no-report"])
        found[f"Earlier, {given.earlier_budget} trials"] = _winners(Study(Store(folder)))
    return found


def main(given: argparse.Namespace) -> None:
    problems, rows = held_out(given.text, given.images), []
    found = searched(given, problems)
    for problem in problems:
        items = [
            {"name": name, "label": f"{name}, {title}, {index}", **setting}
            for title, winners in found.items()
            for name in given.optimizers
            for index, setting in enumerate(winners[problem["name"], name])
        ]
        suite = COMMON | {"problems": [problem | {"eval_every": problem["steps"]}], "optimizers": items}
        scores = {e.label: e.median for e in run_in(given.out / "winners", **suite, seeds=given.seeds).entries}
        for name in given.optimizers:
            by_budget = [[scores[f"{name}, {title}, {index}"] for index in range(given.searches)] for title in found]
            cells = [f"{statistics.median(own):.3f} ({max(own):.3f})" for own in by_budget]
            rows.append([problem["name"], name, *cells])
    print("The validation loss of the median search, and in brackets that of the worst.\n")
    table(["Problem", "Optimizer", *found], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="the GPT's text")
    parser.add_argument("--images", type=Path, required=True, help="a folder or tar of images of 32 × 32")
    parser.add_argument("--out", type=Path, default=Path("runs/search"), help="a stopped run continues from here")
    parser.add_argument("--optimizers", nargs="+", default=["adamw", "muon", "soap", "kron"])
    parser.add_argument("--budgets", nargs="+", type=int, default=[10, 16])
    parser.add_argument("--searches", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--earlier", type=Path, help="the psgd-bench command of another version")
    parser.add_argument("--earlier-budget", type=int, default=32)
    print(hardware())
    main(parser.parse_args())
