"""The seconds that `kron` needs to reach Muon's final loss on `llama`: python -m benchmarks.race TEXT

Both are tuned alike, on a ladder of widths. `kron` keeps its settings at other lengths, each with a whole schedule, and
the length that ends at Muon's loss is interpolated. Then they take turns at those lengths, with one worker.
"""

import argparse
import math
import statistics
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.common import hardware, table
from benchmarks.running import run_in
from psgd_bench.results.analysis.speedups import Scores, Speedup, speedup
from psgd_bench.results.analysis.study import ScoredEntry
from psgd_bench.runners.optimizers.precision import has_bfloat16

COMMON = {"schedule": "cosine", "warmup": "5%"}
COMMON |= {"recipe": {"clip": 1.0, "groups": [{"params": ["norm"], "weight_decay": 0}]}}
SEARCHED_WIDTH, BUDGET = 32, 16
WIDTHS = f"rising multiples of {SEARCHED_WIDTH}, from {2 * SEARCHED_WIDTH}"
# Each further length of `kron` is this many times longer or shorter than the last.
STRIDE, MOST_STRIDES = 1.25, 3
Item = dict[str, Any]
FORMS: dict[str, Item] = {"`kron`": {}}
if has_bfloat16():  # Muon then multiplies in it too.
    FORMS["`kron` with bfloat16 factors"] = {"preconditioner_dtype": "bfloat16"}


def _scores(entry: ScoredEntry) -> Scores:
    return {run.trial.seed: run.outcome.rank_score(False) for run in entry.final}


def _winner(entry: ScoredEntry, searched: ScoredEntry) -> Item:
    return {"name": entry.label, **{name: entry.final[0].trial.setting(name) for name in searched.tuned}}


def _trained(folder: Path, problem: Item, item: Item, steps: int, **keys: Any) -> ScoredEntry:
    return run_in(folder, **COMMON, steps=steps, problems=[problem], optimizers=[item], **keys).entries[0]


def _seconds(problem: Item, item: Item, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return _trained(Path(folder), problem, item, steps, seeds=1).typical("seconds") or math.nan


def _length(given: argparse.Namespace, problem: Item, item: Item, muons: Scores) -> tuple[float, Speedup | None]:
    """That form of `kron`: its loss at Muon's length, and the share of that length which ends at Muon's loss."""

    def loss_after(steps: int) -> float:
        curve[steps] = _scores(_trained(given.out, problem, item, steps, seeds=given.seeds, timed=False))
        return statistics.fmean(curve[steps].values())

    curve: dict[int, Scores] = {}
    goal, reached = statistics.fmean(muons.values()), loss_after(given.steps)
    is_ahead = reached < goal
    for stride in range(1, MOST_STRIDES + 1):
        if (loss_after(round(given.steps * STRIDE ** (-stride if is_ahead else stride))) < goal) != is_ahead:
            break
    length = speedup(dict(sorted(curve.items())), muons, given.steps, maximize=False, floor=0.0)
    return reached, length if length and length.is_measured else None


def _race(given: argparse.Namespace, problem: Item, muons: Scores, muon: Item, kron: Item) -> list[list[str]]:
    width = str(problem["width"])
    rows = {"muon": [width, "`muon`", f"{statistics.fmean(muons.values()):.3f}", str(given.steps)]}
    runs = {"muon": partial(_seconds, problem, muon, given.steps)}
    for name, options in FORMS.items():
        reached, length = _length(given, problem, kron | options, muons)
        rows[name] = [width, name, f"{reached:.3f}", "not found"]
        if length:
            needed, low, high = (given.steps * share for share in (length.value, length.low, length.high))
            ends = [f"{end:.0f}" if 0 < end < math.inf else "?" for end in (low, high)]  # Past the lengths that ran.
            rows[name][-1] = f"{needed:.0f} ({' to '.join(ends)})"
            runs[name] = partial(_seconds, problem, kron | options, round(needed))
    rounds = [{name: runs[name]() for name in list(runs)[:: (-1) ** index]} for index in range(given.rounds)]
    for name, row in rows.items():
        if rounds and name in runs:
            row.append(f"{statistics.median(each[name] for each in rounds):.1f}")
            row.append(f"{statistics.median(each['muon'] / each[name] for each in rounds):.2f}×")
        else:
            row += ["–", "–"]
    return list(rows.values())


def main(given: argparse.Namespace) -> None:
    llama = {"name": "llama", "dataset": str(given.text.absolute()), "layers": given.layers, "context": 64}
    llama |= {"batch_size": given.batch_size, "eval_every": 10**6}
    ladder = llama | {"sweep": {"width": [SEARCHED_WIDTH, *given.widths]}, "transfer": {"width": SEARCHED_WIDTH}}
    suite = COMMON | {"steps": given.steps, "seeds": given.seeds, "timed": False, "tuning": {"budget": BUDGET}}
    entries = run_in(given.out, **suite, problems=[ladder], optimizers=["muon", "kron"]).entries
    searched, *rungs = (entries[start : start + 2] for start in range(0, len(entries), 2))
    rows = []
    for width, pair in zip(given.widths, rungs):
        rows += _race(given, llama | {"width": width}, _scores(pair[0]), *map(_winner, pair, searched))
    table(["Width", "", f"Loss at {given.steps} steps", "Steps to Muon's loss", "Seconds", "Muon's over these"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="tinyshakespeare.txt")
    parser.add_argument("--out", type=Path, default=Path("runs/race"), help="a stopped run continues from here")
    parser.add_argument("--widths", nargs="+", type=int, default=[128, 256], help=WIDTHS)
    for name, default in {"layers": 2, "batch-size": 16, "steps": 300, "seeds": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rounds", type=int, default=2, help="of timing")
    given = parser.parse_args()
    if any(width % SEARCHED_WIDTH or width <= last for last, width in pairwise([SEARCHED_WIDTH, *given.widths])):
        parser.error(f"--widths must be {WIDTHS}")
    print(hardware(), end="\n\n")
    main(given)
