"""This code against an earlier release, for speed and for scores: python -m benchmarks.earlier FOLDER

FOLDER is made by `pip install --no-deps --target FOLDER CHECKOUT`. Everything is held to one core.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.common import command, hardware, paired, table
from benchmarks.step import MODELS
from benchmarks.sweep import SWEEP

# It times a burst of steps for each line that it reads, so that two versions can take turns.
STEPPER = """
import json, sys, time, torch, psgd
torch.set_num_threads(1)
params = [torch.randn(shape, requires_grad=True) for shape in json.loads(sys.argv[1])]
optimizer = psgd.KronWhiten(params, momentum=0.9, preconditioner_init_scale=1.0)
for p in params:
    p.grad = torch.randn_like(p)
for _ in sys.stdin:
    start = time.perf_counter()
    for _ in range(10):
        optimizer.step()
    print((time.perf_counter() - start) / 10, flush=True)
"""
EVERYTHING = """
steps: 20
seeds: 3
schedule: cosine
warmup: 2
problems:
  - rosenbrock
  - logistic_regression
  - {name: quadratic, dtype: bfloat16}
  - tensor_decomposition
  - {name: delayed_xor, length: 4}
  - {name: cifar_resnet, dataset: digits, depth: 8, width: 2, batch_size: 16}
  - {name: vit, dataset: digits, layers: 1, width: 8, dropout: 0.1}
  - {name: gpt, dataset: text.txt, layers: 1, width: 8, context: 8, eval_windows: 8}
x-grid: &grid {tune: {lr: [0.001, 0.003, 0.01]}}
optimizers:
  - {<<: *grid, name: kron_whiten, sweep: {dQ: all}}
OTHERS
tuning: {seeds: 1, extend: false}
"""
OTHERS = [
    "kron_newton",
    "lra_whiten",
    "lra_newton",
    "apollo",
    "accsgd",
    "sgd",
    "adamw",
    "rmsprop",
    "soap",
    "schedule_free_adamw",
]
Environments = dict[str, dict[str, str]]


def _by_turns(measures: dict[str, Callable[[], float]], rounds: int) -> list[str]:
    now, earlier, ratio = paired(measures["now"], measures["earlier"], rounds)
    return [f"{now:.3g} s", f"{earlier:.3g} s", f"{ratio:.2f}×"]


def _step(environments: Environments, model: str) -> list[str]:
    arguments, pipe = [sys.executable, "-P", "-c", STEPPER, json.dumps(MODELS[model])], subprocess.PIPE

    def burst(process: "subprocess.Popen[str]") -> float:
        assert process.stdin and process.stdout
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with (
        subprocess.Popen(arguments, stdin=pipe, stdout=pipe, text=True, env=environments["now"]) as now,
        subprocess.Popen(arguments, stdin=pipe, stdout=pipe, text=True, env=environments["earlier"]) as earlier,
    ):
        return [f"Step: {model}", *_by_turns({"now": lambda: burst(now), "earlier": lambda: burst(earlier)}, 100)]


def _bench(environment: dict[str, str], *arguments: object) -> str:
    return subprocess.run(command(*arguments), env=environment, check=True, capture_output=True, text=True).stdout


def _run(environments: Environments, suite: Path, name: str, *flags: str) -> float:
    start = time.perf_counter()
    out = suite.with_suffix(f".{name}")
    _bench(environments[name], "run", suite, "--out", out, "--workers", 1, "--device", "cpu", "--no-report", *flags)
    return time.perf_counter() - start


def speed(environments: Environments, folder: Path) -> None:
    rows = [_step(environments, model) for model in ("GPT, 4 layers, width 64", "ResNet-20", "Vector of 10")]
    (suite := folder / "sweep.yaml").write_text(SWEEP)
    for title, flags, rounds in (("The sweep of 448 trials", ["--rerun"], 8), ("The same suite, stored", [], 16)):
        runs = {name: lambda name=name, flags=flags: _run(environments, suite, name, *flags) for name in environments}
        rows.append([title, *_by_turns(runs, rounds)])
    table(["Measure", "Now", "Earlier", "Ratio of times"], rows)


def scores(environments: Environments, folder: Path) -> bool:
    others = "\n".join(f"  - {{<<: *grid, name: {name}}}" for name in OTHERS)
    (suite := folder / "everything.yaml").write_text(EVERYTHING.replace("OTHERS", others))
    (folder / "text.txt").write_text(" ".join(str(number**2) for number in range(2000)))
    values = {}
    for name, environment in environments.items():
        _run(environments, suite, name)
        exported = _bench(environment, "export", suite.with_suffix(f".{name}"), "--table", "curves", "--format", "json")
        values[name] = [(row["step"], row["metric"], row["value"]) for row in json.loads(exported)]
    same = sum(now == then for now, then in zip(*values.values(), strict=True))
    print(f"{same:,} of {len(values['now']):,} points of the curves are the same, bit for bit")
    return same == len(values["now"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=["speed", "scores"])
    given = parser.parse_args()
    if not (given.folder / "psgd_bench").is_dir():
        raise SystemExit(f"{given.folder} has no psgd_bench")
    both = {"now": dict(os.environ), "earlier": {**os.environ, "PYTHONPATH": str(given.folder.absolute())}}
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print(hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        if given.only != "scores":
            speed(both, Path(scratch))
        raise SystemExit(given.only != "speed" and not scores(both, Path(scratch)))
