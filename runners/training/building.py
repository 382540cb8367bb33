"""From a trial's plain description to live problems, models and optimizers."""

import copy
import hashlib
import inspect
import json
import os
import random
import re
import sys
from collections import Counter
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from psgd._harness import criterion
from psgd_bench.results.storage.records import MADE_ANEW, Trial
from psgd_bench.runners.optimizers.conventions import (
    construct,
    constructor_parameters,
    lr_name,
    takes_model,
    takes_roles,
)
from psgd_bench.runners.optimizers.grouping import Parameters, assemble, with_kernels
from psgd_bench.runners.provenance.gpu_modes import follow_chosen_precision
from psgd_bench.runners.training.snapshots import data_checksum
from psgd_bench.runners.training.tracing import traced_usage
from psgd_bench.suites.datasets import DatasetProblem, placed, splits_of
from psgd_bench.suites.plugins import load
from psgd_bench.suites.problem import USAGE, Batch, Problem
from psgd_bench.suites.roles import Usage
from psgd_bench.suites.variables import expanded

# By their names in a trial, the classes of its optimizers.
Classes = dict[str, Any]
_SHARES, _ARGUMENTS = "_psgd_bench_shares_tensors", "_psgd_bench_arguments"
# The attribute with the checksum of a user's data.
DATA = "_psgd_bench_data"
_LONG_TEXT = 1000


class Stream(IntEnum):
    """What a trial's seed fixes. An optimizer's `seed` option picks a stream above NOISE."""

    LAZY_WEIGHTS = -1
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


def _declared(cls: Any, name: str) -> inspect.Parameter | None:
    """The argument of that name, also where `**kwargs` hands it to a base."""
    owners = [base for base in cls.__mro__[:-1] if "__init__" in vars(base)] if inspect.isclass(cls) else [cls]
    return next((found for owner in owners if (found := constructor_parameters(owner).get(name))), None)


def _from_text(parameter: inspect.Parameter, text: str) -> Any:
    """Text stays text, unless the argument is for a dtype or a class of optimizer."""
    kind = "" if parameter.annotation is parameter.empty else str(parameter.annotation)
    if isinstance(parameter.default, str) or (re.search(r"\bstr\b|Literal", kind) and "dtype" not in kind):
        return text
    if parameter.name.endswith("optimizer") and ":" in text:
        return load(text, Path.cwd())
    dtype = vars(torch).get(text.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        return text
    if "dtype" in kind or isinstance(parameter.default, torch.dtype) or text.startswith("torch."):
        return dtype
    if parameter.name.endswith("dtype"):
        raise ValueError(
            f"{parameter.name} may take text or a dtype. Write torch.{text} for the dtype, or annotate it as str"
        )
    return text


def _arguments(cls: Any, options: dict[str, Any]) -> dict[str, Any]:
    """JSON has no tuples, dtypes or classes, so they are restored here."""
    arguments = expanded(options)
    for name, value in arguments.items():
        if isinstance(value, list | str) and (parameter := _declared(cls, name)):
            if isinstance(value, str):
                arguments[name] = _from_text(parameter, value)
            elif isinstance(parameter.default, tuple):
                arguments[name] = tuple(value)
    return arguments


def make_problem(reference: str, options: dict[str, Any], dtype: str, device: str, code: Path) -> Problem:
    """Kept for the next trials, with its data."""
    return _problem(reference, json.dumps(options, sort_keys=True), dtype, device, code, Path.cwd())


@lru_cache(maxsize=8)
def _problem(reference: str, options: str, dtype: str, device: str, code: Path, _folder: Path) -> Problem:
    cls = load(reference, code)
    seed_everything(0)  # A constructor may draw data, and must draw the same in every worker.
    follow_chosen_precision()
    problem = cls(**_arguments(cls, json.loads(options)))
    follow_chosen_precision()
    problem.dtype, problem.device = getattr(torch, dtype), torch.empty(0, device=device).device
    if isinstance(problem, DatasetProblem):
        splits_of(problem, seed_everything)
    vars(problem)[DATA] = None if is_built_in(problem) else _held_data(problem)
    vars(problem)[_ARGUMENTS] = reference, options, dtype, device, code, _folder
    return problem


def _held_data(problem: Problem) -> int:
    """A checksum of what it has loaded, by whatever route. A lone number or text may be a time or a scratch folder."""
    own = [x for x in vars(problem).values() if not isinstance(x, float | str) or len(str(x)) > _LONG_TEXT]
    methods = [x for cls in type(problem).__mro__ for x in vars(cls).values() if inspect.isfunction(x)]
    modules = {x.__module__: getattr(inspect.unwrap(x), "__globals__", {}) for x in methods}
    shared = [x for names in modules.values() for x in names.values() if isinstance(x, Tensor | np.ndarray | Dataset)]
    return data_checksum([*own, *shared], os.path.realpath(Path.cwd()))


def new_instance(problem: Problem) -> Problem:
    return _problem.__wrapped__(*vars(problem)[_ARGUMENTS])


def for_trial(problem: Problem, trial: Trial) -> Problem:
    """The instance that a trial trains on."""
    return new_instance(problem) if MADE_ANEW.items() <= trial.context.items() else problem


def forget_problems() -> None:
    """After a use that may have changed them. What tracing has found stays, as that is such a use."""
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


def new_model(problem: Problem, seed: int) -> nn.Module:
    seed_everything(stream_seed(seed, Stream.WEIGHTS))
    model = problem.model()
    follow_chosen_precision()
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
        first, second = new_model(problem, 0), new_model(problem, 0)
        vars(problem)[_SHARES] = bool(_memory_of(first) & _memory_of(second))
    return vars(problem)[_SHARES]


def main_dtype(model: nn.Module) -> torch.dtype:
    """The real dtype that most of its weights have."""
    sizes: Counter[torch.dtype] = Counter()
    for p in (p for p in model.parameters() if p.requires_grad):
        sizes[p.dtype.to_real()] += 1 if nn.parameter.is_lazy(p) else p.numel()
    return sizes.most_common(1)[0][0] if sizes else torch.float32


def _in_dtype(model: nn.Module, problem: Problem) -> nn.Module:
    """`model.to(dtype)` would drop imaginary parts. A float32 model keeps the tensors that it has in other dtypes."""
    if main_dtype(model) is problem.dtype is torch.float32 and not is_built_in(problem):
        return model
    for x in (*model.parameters(), *model.buffers()):
        if x.is_complex():
            x.data = x.data.to(torch.promote_types(problem.dtype, torch.complex64))
    casts = {torch.float64: model.double, torch.bfloat16: model.bfloat16, torch.float16: model.half}
    return casts.get(problem.dtype, model.float)()


def first_batch(problem: Problem) -> Batch:
    seed_batch(0, 0)
    return placed(problem, problem.batch(0, torch.Generator().manual_seed(0)))


def _lazy_names(model: nn.Module) -> list[str]:
    return [name for name, x in (*model.named_parameters(), *model.named_buffers()) if nn.parameter.is_lazy(x)]


def make_model(problem: Problem, seed: int) -> nn.Module:
    needs_copy = not is_built_in(problem) and _shares_tensors(problem)
    model = copy.deepcopy(new_model(problem, seed)) if needs_copy else new_model(problem, seed)
    model = _in_dtype(model.to(problem.device), problem)
    if _lazy_names(model):  # They draw their weights in the first pass, and an optimizer needs their shapes.
        batch = first_batch(problem)
        seed_everything(stream_seed(seed, Stream.LAZY_WEIGHTS))
        with torch.enable_grad():
            problem.loss(model, batch)
        if unused := _lazy_names(model):
            raise ValueError(f"the loss doesn't reach the lazy {unused[0]}; give that layer its size")
    return model


@lru_cache(maxsize=64)
def _usage(*arguments: Any) -> Usage:
    """From a model of its own, as a pass may change one."""
    problem = _problem(*arguments)
    return traced_usage(make_model(problem, 0), first_batch(problem), problem.loss)


def roles_of(problem: Problem, model: nn.Module, may_run: bool = True) -> dict[str, str]:
    """Our own models declare their layers as they use them."""
    is_traced = may_run and _ARGUMENTS in vars(problem) and not is_built_in(problem)
    vars(problem)[USAGE] = usage = _usage(*vars(problem)[_ARGUMENTS]) if is_traced else Usage.declared(model)
    return with_kernels(type(problem).roles(problem, model), usage)


def may_draw(classes: Classes) -> bool:
    """From the global generators. Our optimizers and torch's never do."""
    return not all(cls.__module__.startswith(("psgd.", "psgd_bench.", "torch.")) for cls in classes.values())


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
        name, options = group.get("optimizer"), dict(group["options"])
        cls = classes[name or trial.optimizer]
        rate = options.get("lr", trial.options.get("lr"))
        if name and lr_name(cls) and rate is not None:
            options["lr"] = rate
        own = {"optimizer": cls} if name else {}
        own |= {"lr_scale": group["lr_scale"]} if "lr_scale" in group and rate is not None else {}
        groups.append({"params": group["params"], **own, **optimizer_arguments(cls, options, trial.optimizer_seed)})
    return groups


def make_optimizer(problem: Problem, model: nn.Module, trial: Trial, classes: Classes, may_run: bool = True) -> Any:
    cls = classes[trial.optimizer]
    options, groups = optimizer_arguments(cls, trial.options, trial.optimizer_seed), group_arguments(trial, classes)
    roles = roles_of(problem, model, may_run) if groups or trial.lr_scales or takes_roles(cls) else None
    seed_everything(stream_seed(trial.optimizer_seed, Stream.NOISE))
    if roles is None:
        return construct(
            cls, model if takes_model(cls) else [p for p in model.parameters() if p.requires_grad], options
        )
    return assemble(Parameters(model, roles), cls, options, groups, trial.lr_scales)
