"""A short `llama` suite, run as a user runs one. Its text comes with Python."""

import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.common import command
from benchmarks.gpu.records import emit
from benchmarks.gpu.sizes import SIZES

_RATES = {"adamw": 3e-3, "muon": 3e-3, "kron": 2e-3}


def run(device: str) -> None:
    sizes = SIZES[device]
    problem = {"name": "llama", "dataset": "python_docs", "layers": 2, "width": sizes.suite_width, "eval_windows": 32}
    suite = {
        "steps": sizes.suite_steps,
        "seeds": 2,
        "timed": False,
        "recipe": {"clip": 1.0, "autocast": "bfloat16"},
        "problems": [problem | {"context": sizes.context // 4}],
        "optimizers": [{"name": name, "lr": lr} for name, lr in _RATES.items()],
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "llama.yaml").write_text(json.dumps(suite), "utf-8")
        flags = [f"--device={device}", "--out=out", "--workers=1", "--wandb=disabled", "--no-report"]
        subprocess.run(command("run", "llama.yaml", *flags), cwd=folder, check=True)
        export = command("export", "out", "--table=trials", "--format=json")
        trials = json.loads(subprocess.check_output(export, cwd=folder))
    # A trial that diverges is a result to the harness, and a failure here.
    if bad := [each for each in trials if each["status"] != "ok" or not each["score"] < each["initial_score"]]:
        raise SystemExit(f"These trials didn't lower the loss: {bad}")
    for name in _RATES:
        own = [each for each in trials if each["optimizer"] == name]
        first, last = (statistics.mean(each[key] for each in own) for key in ("initial_score", "score"))
        emit("suite", name=name, steps=sizes.suite_steps, seeds=len(own), first=first, last=last)
