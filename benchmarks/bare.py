"""What one would write without a harness: Optuna's default sampler, a bare loop and the reference.

`benchmarks.answer` runs it as a process: python -m benchmarks.bare REFERENCE/psgd.py TEXT TRIALS SEED RESULT.json
"""

import json
import math
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import optuna
import torch
from pytorch_optimizer import SOAP

from benchmarks.common import load_reference
from benchmarks.own_problem import NextCharacter
from psgd_bench.runners.optimizers.axes import Axis
from psgd_bench.runners.optimizers.registry import OPTIMIZERS

Setting = dict[str, Any]
STEPS, WARMUP = 200, 10
COMMON = {"steps": STEPS, "schedule": "cosine", "warmup": WARMUP, "timed": False}
AXES = {name: {"lr": OPTIMIZERS[name].lr_axis, **OPTIMIZERS[name].space} for name in ("adamw", "kron_whiten", "soap")}
_DIVERGED = 1e9


def _optimizer(name: str, params: list[torch.Tensor], setting: Setting, reference: ModuleType) -> Any:
    if name == "kron_whiten":
        own = {key: value for key, value in setting.items() if key not in ("lr", "weight_decay")}
        return reference.KronWhiten(params, **OPTIMIZERS[name].preset | own)
    betas = setting["betas.0"], setting["betas.1"]
    return (SOAP if name == "soap" else torch.optim.AdamW)(params, 1.0, betas, weight_decay=setting["weight_decay"])


def _score(problem: NextCharacter, name: str, setting: Setting, reference: ModuleType, seed: int) -> float:
    torch.manual_seed(seed)
    model, batches = problem.model(), torch.Generator().manual_seed(seed)
    params = list(model.parameters())
    optimizer = _optimizer(name, params, setting, reference)
    for step in range(STEPS):
        decay = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
        lr, batch = setting["lr"] * ((step + 1) / WARMUP if step < WARMUP else decay), problem.batch(step, batches)
        if name == "kron_whiten":
            optimizer.lr_params = lr
            loss = optimizer.step(lambda batch=batch: problem.loss(model, batch))
            with torch.no_grad():  # The reference has no weight decay.
                for p in params:
                    p.mul_(1 - lr * setting["weight_decay"])
        else:
            optimizer.param_groups[0]["lr"] = lr
            optimizer.zero_grad()
            (loss := problem.loss(model, batch)).backward()
            optimizer.step()
        if not loss.isfinite():
            return _DIVERGED
    with torch.no_grad():
        score = float(problem.evaluate(model)["val_loss"])
    return score if math.isfinite(score) else _DIVERGED


def _suggested(trial: optuna.Trial, key: str, axis: Axis) -> Any:
    return axis.at(trial.suggest_float(key, 0, 1)) if axis.scale else trial.suggest_categorical(key, axis.values)


def search(
    problem: NextCharacter, name: str, reference: ModuleType, trials: int, seed: int
) -> list[tuple[Setting, float]]:
    study, tried = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), []
    for _ in range(trials):
        trial = study.ask()
        setting = {key: _suggested(trial, key, axis) for key, axis in AXES[name].items()}
        tried.append((setting, _score(problem, name, setting, reference, seed)))
        study.tell(trial, tried[-1][1])
    return tried


if __name__ == "__main__":
    reference, text, trials, seed, result = sys.argv[1:]
    torch.set_num_threads(1)
    problem, module = NextCharacter(text), load_reference(Path(reference))
    found = {name: search(problem, name, module, int(trials), int(seed)) for name in AXES}
    Path(result).write_text(json.dumps(found))
