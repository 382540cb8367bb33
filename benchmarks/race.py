"""The seconds that `kron` needs to reach Muon's final loss on `llama`: python -m benchmarks.race TEXT

Both are tuned alike, on a ladder of widths. `kron` keeps its settings at other lengths, each with a whole schedule, and
the length that ends at Muon's loss is interpolated. Then the two take turns at those lengths, with one worker.
"""

import argparse
import math
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import hardware, paired, table
from benchmarks.running import run_in
from psgd_bench.results.analysis.speedups import Scores, speedup
from psgd_bench.results.analysis.study import ScoredEntry

COMMON = {"schedule": "cosine", "warmup": "5%"}
COMMON |= {"recipe": {"clip": 1.0, "groups": [{"params": ["norm"], "weight_decay": 0}]}}
SEARCHED_WIDTH, BUDGET = 32, 16
# Each further length of `kron` is this many times longer or shorter than the last.
STRIDE, MOST_STRIDES = 1.25, 3
Item = dict[str, Any]


def _scores(entry: ScoredEntry) -> Scores:
    return {run.trial.seed: run.outcome.rank_score(False) for run in entry.final}


def _winner(entry: ScoredEntry, searched: ScoredEntry) -> Item:
    return {"name": entry.label, **{name: entry.final[0].trial.setting(name) for name in searched.tuned}}


def _trained(folder: Path, problem: Item, item: Item, steps: int, **keys: Any) -> ScoredEntry:
    return run_in(folder, **COMMON, steps=steps, problems=[problem], optimizers=[item], **keys).entries[0]


def _seconds(problem: Item, item: Item, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return _trained(Path(folder), problem, item, steps, seeds=1).typical("seconds") or math.nan


def _race(given: argparse.Namespace, problem: Item, entries: list[ScoredEntry], items: list[Item]) -> list[str]:
    muons, krons = map(_scores, entries)
    goal, reached = (statistics.fmean(scores.values()) for scores in (muons, krons))
    curve, is_ahead = {given.steps: krons}, reached < goal
    for stride in range(1, MOST_STRIDES + 1):
        steps = round(given.steps * STRIDE ** (-stride if is_ahead else stride))
        curve[steps] = _scores(_trained(given.out, problem, items[1], steps, seeds=given.seeds, timed=False))
        if (statistics.fmean(curve[steps].values()) < goal) != is_ahead:
            break
    row = [str(problem["width"]), f"{goal:.3f}", f"{reached:.3f}"]
    length = speedup(dict(sorted(curve.items())), muons, given.steps, maximize=False, floor=0.0)
    if length is None or not length.is_measured:
        return [*row, f"not from {min(curve)} to {max(curve)}", "–", "–"]
    needed = round(length.value * given.steps)
    row.append(f"{needed} ({length.low * given.steps:.0f} to {length.high * given.steps:.0f})")
    if not given.rounds:
        return [*row, "–", "–"]
    timers = [partial(_seconds, problem, item, steps) for item, steps in zip(items, (given.steps, needed))]
    theirs, ours, ratio = paired(*timers, given.rounds)
    return [*row, f"{theirs:.1f} s; {ours:.1f} s", f"{ratio:.2f}×"]


def main(given: argparse.Namespace) -> None:
    llama = {"name": "llama", "dataset": str(given.text.absolute()), "layers": given.layers, "context": 64}
    llama |= {"batch_size": given.batch_size, "eval_every": 10**6}
    ladder = llama | {"sweep": {"width": [SEARCHED_WIDTH, *given.widths]}, "transfer": {"width": SEARCHED_WIDTH}}
    suite = COMMON | {"steps": given.steps, "seeds": given.seeds, "timed": False, "tuning": {"budget": BUDGET}}
    entries = run_in(given.out, **suite, problems=[ladder], optimizers=["muon", "kron"]).entries
    searched, *rungs = (entries[start : start + 2] for start in range(0, len(entries), 2))
    rows = [
        _race(given, llama | {"width": width}, pair, list(map(_winner, pair, searched)))
        for width, pair in zip(given.widths, rungs)
    ]
    losses = [f"Muon's loss at {given.steps} steps", "`kron`'s"]
    table(["Width", *losses, "Steps of `kron` to Muon's loss", "Muon's seconds; `kron`'s", "Ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="tinyshakespeare.txt")
    parser.add_argument("--out", type=Path, default=Path("runs/race"), help="a stopped run continues from here")
    parser.add_argument("--widths", nargs="+", type=int, default=[128, 256], help=f"rising, from over {SEARCHED_WIDTH}")
    for name, default in {"layers": 2, "batch-size": 16, "steps": 200, "seeds": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rounds", type=int, default=2, help="of timing")
    print(hardware(), end="\n\n")
    main(parser.parse_args())
