"""From a trial's plain description to live problems, models and optimizers."""

import copy
import hashlib
import inspect
import json
import random
import sys
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from psgd._harness import criterion
from psgd_bench.suites.plugins import load
from psgd_bench.suites.problem import Problem


class Stream(IntEnum):
    """What a trial's seed fixes. An optimizer's `seed` option picks a stream above NOISE."""

    WEIGHTS = 0
    BATCHES = 1
    DROPOUT = 2
    NOISE = 3


def stream_seed(seed: int, stream: int) -> int:
    """The factors keep 10,000s of seeds apart, within numpy's 32 bits. Every stored score depends on them."""
    return (seed * 7919 + stream * 104_729_031) % 2**32


def seed_everything(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():  # Before that, torch would queue a call for every trial.
        torch.cuda.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@lru_cache(maxsize=256)
def _parameters(cls: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(cls).parameters


def _arguments(cls: Any, options: dict[str, Any]) -> dict[str, Any]:
    """JSON has neither tuples nor dtypes, so they are restored here."""
    parameters = _parameters(cls)
    arguments = copy.deepcopy(options)
    for name, value in options.items():
        if isinstance(value, list) and name in parameters and isinstance(parameters[name].default, tuple):
            arguments[name] = tuple(value)
        elif name.endswith("dtype") and isinstance(getattr(torch, str(value), None), torch.dtype):
            arguments[name] = getattr(torch, value)
    return arguments


def make_problem(reference: str, options: dict[str, Any], dtype: str, device: str, code: Path) -> Problem:
    """Kept for the next trials, with its data."""
    return _problem(reference, json.dumps(options, sort_keys=True), dtype, device, code, Path.cwd())


@lru_cache(maxsize=8)
def _problem(reference: str, options: str, dtype: str, device: str, code: Path, _folder: Path) -> Problem:
    cls = load(reference, code)
    seed_everything(0)  # A constructor may draw data, and must draw the same in every worker.
    problem = cls(**_arguments(cls, json.loads(options)))
    problem.dtype, problem.device = getattr(torch, dtype), torch.empty(0, device=device).device
    return problem


def data_context(fingerprint: str) -> str:
    return hashlib.sha256(fingerprint.encode()).hexdigest()[:16]


def problem_context(problem: Problem) -> dict[str, str]:
    """What a trial's key has besides its settings."""
    return {
        "device": problem.device.type,
        "torch version": str(torch.__version__),
        "Python version": f"{sys.version_info.major}.{sys.version_info.minor}",
        "data": data_context(problem.fingerprint()),
    }


def make_model(problem: Problem, seed: int) -> nn.Module:
    seed_everything(stream_seed(seed, Stream.WEIGHTS))
    model = problem.model()
    if not isinstance(model, nn.Module):
        raise TypeError(f"model() must return a torch.nn.Module, not {type(model).__name__}")
    is_complex = any(p.is_complex() for p in model.parameters())
    return model.to(problem.device) if is_complex else model.to(problem.device, problem.dtype)


def lr_name(cls: Any) -> str | None:
    """What the constructor calls its learning rate, or None if it has none."""
    parameters = _parameters(cls)
    if "lr" not in parameters and "lr_params" in parameters:
        return "lr_params"
    return "lr" if "lr" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else None


def optimizer_arguments(cls: Any, options: dict[str, Any], seed: int) -> dict[str, Any]:
    arguments = _arguments(cls, options)
    if "lr" in arguments:
        arguments[lr_name(cls) or "lr"] = arguments.pop("lr")
    if criterion(cls) and "seed" in arguments:  # The option picks one of several streams for each trial seed.
        arguments["seed"] = stream_seed(seed, Stream.NOISE + (arguments["seed"] or 0))
    return arguments


def make_optimizer(cls: Any, params: Sequence[Tensor], options: dict[str, Any], seed: int) -> Any:
    seed_everything(stream_seed(seed, Stream.NOISE))
    return cls(params, **optimizer_arguments(cls, options, seed))
