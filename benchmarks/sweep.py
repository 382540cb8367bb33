"""Whole sweeps and the harness's overheads: python -m benchmarks.sweep REFERENCE/psgd.py

Everything is held to one core, where the system allows it.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy

import psgd
from benchmarks.common import command, hardware, interleaved, load_reference, paired, quietly, seconds_of, table
from psgd_bench.runners.optimizers.axes import Axis
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.planning.planner import make_plan
from psgd_bench.runners.training.execution import execute
from psgd_bench.runners.training.jobs import Job
from psgd_bench.suites import load_suite
from psgd_bench.suites.data.labelled import load_labelled

STEPS, SEEDS, RATES = 300, 4, Axis.spanning(1e-4, 1e-1, 16, "log").values
SWEEP = f"""
steps: {STEPS}
seeds: {SEEDS}
timed: false
problems: [logistic_regression]
optimizers: [{{name: kron_whiten, sweep: {{dQ: all, lr: {RATES}}}}}]
"""
USERS_PROBLEM = """
from psgd_bench.suites.problems.logistic_regression import LogisticRegression

class Mine(LogisticRegression):
    def __init__(self):
        super().__init__(batch_size=int(open("batch.txt").read()))
"""
PRESET = OPTIMIZERS["kron_whiten"].preset


def hand_written(make: Callable[[Any], Any], seed: int, evaluate_every: int) -> None:
    """The loop that one would write for logistic regression on digits."""
    data = load_labelled("digits")
    (x, y), (held_x, held_y) = ((data.standardised(x).flatten(1), y) for x, y in (data.train, data.validation))
    torch.manual_seed(seed)
    model = torch.nn.Linear(64, 10)
    optimizer = make(model.parameters())
    for step in range(1, STEPS + 1):
        rows = torch.randint(len(y), (64,))
        if isinstance(optimizer, torch.optim.AdamW):
            optimizer.zero_grad()
            cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        else:
            optimizer.step(lambda rows=rows: cross_entropy(model(x[rows]), y[rows]))
        if step % evaluate_every == 0:
            with torch.no_grad():
                cross_entropy(model(held_x), held_y).item()


def sweep(reference: Any, folder: Path) -> list[list[str]]:
    (folder / "sweep.yaml").write_text(SWEEP)
    run = command(
        "run", folder / "sweep.yaml", "--out", folder / "out", "--workers", 1, "--device", "cpu", "--no-report"
    )
    bare, ours = 0.0, []
    for dQ in psgd.geometries():  # Taking turns, a seventh of the bare loop at a time.
        start = time.perf_counter()
        for lr in RATES:
            for seed in range(SEEDS):
                hand_written(
                    lambda p, lr=lr, dQ=dQ: reference.KronWhiten(p, lr_params=lr, dQ=dQ, **PRESET), seed, STEPS
                )
        bare += time.perf_counter() - start
        ours.append(interleaved({"": lambda: quietly([*run, "--rerun"])}, 1)[""])
    whole = sorted(ours)[len(ours) // 2]
    times = interleaved(
        {"stored": lambda: quietly(run), "torch": lambda: quietly([sys.executable, "-c", "import torch"])}, 5
    )
    return [
        [
            "448 trials, whole process, against a bare loop over the reference",
            f"{whole:.1f} s",
            f"{bare:.0f} s",
            f"{bare / whole:.1f}× faster",
        ],
        [
            "The same suite, stored, against `import torch`",
            f"{times['stored']:.2f} s",
            f"{times['torch']:.2f} s",
            f"{times['stored'] / times['torch']:.2f}× the time",
        ],
    ]


OPTIMIZERS_BY_HAND = {
    "kron_whiten": lambda p: psgd.KronWhiten(p, lr=0.01, **PRESET),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0),
}


def _by_hand(name: str, evaluate_every: int) -> float:
    return seconds_of(lambda: hand_written(OPTIMIZERS_BY_HAND[name], 0, evaluate_every))


def solo(folder: Path) -> list[list[str]]:
    """A user's problem brings hooks into this process, so its hand-written loop runs in a fork from before them."""
    (folder / "mine.py").write_text(USERS_PROBLEM)
    (folder / "batch.txt").write_text("64")
    rows = []
    with multiprocessing.get_context("fork").Pool(1) as unobserved:
        for is_users, name in itertools.product([False, True], OPTIMIZERS_BY_HAND):
            problem = "mine.py:Mine" if is_users else "logistic_regression"
            (folder / "solo.yaml").write_text(
                f"{{steps: {STEPS}, problems: ['{problem}'], optimizers: [{{name: {name}, lr: 0.01}}]}}"
            )
            (entry,) = make_plan(load_suite(folder / "solo.yaml"), "cpu", False).entries
            job = Job([entry.trial({}, 0, "final")], folder, folder, expected=entry.problem.expected)
            by_hand = partial(_by_hand, name, job.trials[0].eval_every)
            ours, theirs, ratio = paired(
                partial(seconds_of, partial(execute, job, lambda _: None)),
                partial(unobserved.apply, by_hand) if is_users else by_hand,
                rounds=100,
            )
            title = f"A solo `{name}` trial{' on an observed problem' * is_users}, against a hand-written loop"
            rows.append([title, f"{1000 * ours:.0f} ms", f"{1000 * theirs:.0f} ms", f"{ratio:.2f}× the time"])
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    module = load_reference(parser.parse_args().reference)
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print(hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        table(["Measure", "Ours", "Yardstick", "Ratio"], sweep(module, Path(scratch)) + solo(Path(scratch)))
