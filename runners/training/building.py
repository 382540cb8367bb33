"""From a trial's plain description to live problems, models and optimizers."""

import copy
import hashlib
import json
import random
import sys
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from psgd._harness import criterion
from psgd_bench.results.storage.records import Trial
from psgd_bench.runners.optimizers.conventions import constructor_parameters, lr_name, takes_roles
from psgd_bench.runners.optimizers.grouping import build_optimizer
from psgd_bench.suites.datasets import DatasetProblem, splits_of
from psgd_bench.suites.plugins import load
from psgd_bench.suites.problem import Problem, roles_of
from psgd_bench.suites.variables import expanded

# By their names in a trial, the classes of its optimizers.
Classes = dict[str, Any]
_SHARES = "_psgd_bench_shares_tensors"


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


def seed_batch(seed: int, index: int) -> None:
    """For a `batch` that draws from the global generators. A tuple of ints hashes alike in every process."""
    seed_everything(hash((seed, Stream.BATCHES.value, index)) % 2**32)


def is_built_in(problem: Problem) -> bool:
    """Ours are known to keep the contract, so they are spared the cost of making sure."""
    return type(problem).__module__.startswith("psgd_bench.suites.problems.")


def _arguments(cls: Any, options: dict[str, Any]) -> dict[str, Any]:
    """JSON has neither tuples nor dtypes, so they are restored here."""
    parameters = constructor_parameters(cls)
    arguments = expanded(options)
    for name, value in arguments.items():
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
    if isinstance(problem, DatasetProblem):
        splits_of(problem, seed_everything)
    return problem


def forget_problems() -> None:
    """After a use that may have changed them."""
    _problem.cache_clear()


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


def _new_model(problem: Problem, seed: int) -> nn.Module:
    seed_everything(stream_seed(seed, Stream.WEIGHTS))
    model = problem.model()
    if not isinstance(model, nn.Module):
        raise TypeError(f"model() must return a torch.nn.Module, not {type(model).__name__}")
    return model


def _memory_of(model: nn.Module) -> set[int]:
    def address(x: Tensor) -> int:
        has_storage = not nn.parameter.is_lazy(x) and x.layout is torch.strided and x.numel()
        return x.untyped_storage().data_ptr() if has_storage else id(x)

    return {address(x) for x in (*model.parameters(), *model.buffers())}


def _shares_tensors(problem: Problem) -> bool:
    """Whether its models have tensors in common, such as a backbone, so that one trial would train the next."""
    if _SHARES not in vars(problem):
        first, second = _new_model(problem, 0), _new_model(problem, 0)
        vars(problem)[_SHARES] = bool(_memory_of(first) & _memory_of(second))
    return vars(problem)[_SHARES]


def make_model(problem: Problem, seed: int) -> nn.Module:
    needs_copy = not is_built_in(problem) and _shares_tensors(problem)
    model = copy.deepcopy(_new_model(problem, seed)) if needs_copy else _new_model(problem, seed)
    is_complex = any(p.is_complex() for p in model.parameters())
    return model.to(problem.device) if is_complex else model.to(problem.device, problem.dtype)


def optimizer_arguments(cls: Any, options: dict[str, Any], seed: int) -> dict[str, Any]:
    arguments = _arguments(cls, options)
    if "lr" in arguments:
        arguments[lr_name(cls) or "lr"] = arguments.pop("lr")
    if criterion(cls) and "seed" in arguments:  # The option picks one of several streams for each trial seed.
        arguments["seed"] = stream_seed(seed, Stream.NOISE + (arguments["seed"] or 0))
    return arguments


def group_arguments(trial: Trial, classes: Classes) -> list[dict[str, Any]]:
    """The recipe's groups, as `build_optimizer` takes them."""
    groups = []
    for group in trial.groups:
        name, options, scale = group.get("optimizer"), dict(group["options"]), group.get("lr_scale")
        cls = classes[name or trial.optimizer]
        rate = options.get("lr", trial.options.get("lr"))
        if (name or scale is not None) and lr_name(cls) and rate is not None:
            options["lr"] = rate if scale is None else rate * scale
        own = {"optimizer": cls} if name else {}
        groups.append({"params": group["params"], **own, **optimizer_arguments(cls, options, trial.optimizer_seed)})
    return groups


def make_optimizer(problem: Problem, model: nn.Module, trial: Trial, classes: Classes) -> Any:
    cls = classes[trial.optimizer]
    options, groups = optimizer_arguments(cls, trial.options, trial.optimizer_seed), group_arguments(trial, classes)
    roles = roles_of(problem, model) if groups or takes_roles(cls) else None
    seed_everything(stream_seed(trial.optimizer_seed, Stream.NOISE))
    if roles is None:
        return cls([p for p in model.parameters() if p.requires_grad], **options)
    return build_optimizer(model, cls, options, groups, roles)
