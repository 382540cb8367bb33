"""Mistakes in a user's problem that would give a wrong answer in silence. Each raises ValueError, with its cure."""

import contextlib
import difflib
import inspect
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from psgd_bench.results.storage.records import digest
from psgd_bench.runners.training import snapshots
from psgd_bench.runners.training.building import (
    Stream,
    first_batch,
    make_model,
    new_instance,
    seed_batch,
    seed_everything,
    stream_seed,
)
from psgd_bench.suites.datasets import DatasetProblem, collated, has_own_weight, placed, splits_of, weight_of
from psgd_bench.suites.problem import Problem
from psgd_bench.suites.streams import RESTART_CURE, Cursor, HeldOut, TrainingStream

_OPTIONAL_MEMBERS = ("metrics", "evaluate", "test", "roles", "fingerprint", "maximize", "batch_size", "collate_fn")
_SAMPLED_EXAMPLES = {"train": 20_000, "validation": 500, "test": 500}
_SAMPLING_SECONDS = 1.0  # for each split
_WEIGHED_PAIRS = 6
_REPEATED_BATCHES, _FEWEST_REPEATED = 200, 5


def _names_used(code: CodeType) -> set[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_used(constant))
    return {*code.co_names, *(text for text in code.co_consts if isinstance(text, str)), *inner}


def refuse_unread_members(problem: Problem) -> None:
    """One that nothing reads, and that is named like an optional member, was meant to be that."""
    classes = [cls for cls in type(problem).__mro__ if not cls.__module__.startswith(("psgd_bench.", "builtins"))]
    members = {name: value for cls in reversed(classes) for name, value in vars(cls).items()}
    functions = [inspect.unwrap(getattr(x, "fget", None) or getattr(x, "__func__", x)) for x in members.values()]
    read = {name for function in filter(inspect.isfunction, functions) for name in _names_used(function.__code__)}
    read |= set(dir(DatasetProblem if isinstance(problem, DatasetProblem) else Problem))
    unread = [name for name in members if name not in read and not name.startswith("_")]
    if "metrics" in unread and callable(members["metrics"]):
        raise ValueError("only a DatasetProblem's `metrics` is called; give this problem an evaluate(model)")
    lacking = [name for name in _OPTIONAL_MEMBERS if name not in members and hasattr(problem, name)]
    for name in [*unread, *vars(problem).keys() & {"maximise"}]:
        is_method = callable(getattr(problem, name))
        alike = [x for x in lacking if is_method == (x == "collate_fn" or callable(getattr(problem, x)))]
        for meant in difflib.get_close_matches(name.lower(), alike, 1, 0.75) or set(alike) & set(name.split("_")):
            raise ValueError(f"nothing reads its `{name}`. Rename it `{meant}`, or `_{name}` if it is a helper")


def refuse_sleeping_layers(model: nn.Module) -> None:
    """A plain loop calls `model.train()`. We don't, as that would undo the freezing of a layer."""

    def is_asleep(layer: nn.Module) -> bool:
        drops = "Drop" in type(layer).__name__ and getattr(layer, "p", getattr(layer, "drop_prob", 0))
        return not layer.training and bool(drops or getattr(layer, "track_running_stats", False))

    for name, module in model.named_modules():
        inner = list(module.modules())[1:]
        if not module.training and any(map(is_asleep, inner)) and any(p.requires_grad for p in module.parameters()):
            part = f"its {name}" if name else "the model"
            raise ValueError(
                f"{part} is in eval mode, as after from_pretrained, so it would train without dropout or batch "
                "statistics. Call .train() on it in model(), and then .eval() on any single layer that is to hold still"
            )


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield from [node.variable] if hasattr(node, "variable") else []


def refuse_stray_parameters(problem: Problem, model: nn.Module) -> None:
    loss = problem.loss(model, first_batch(problem))
    own = set(model.parameters())
    for leaf in _leaves(loss) if isinstance(loss, Tensor) else []:
        if isinstance(leaf, nn.Parameter) and leaf not in own:
            raise ValueError(
                f"the loss uses a parameter of shape {tuple(leaf.shape)} that the model doesn't hold, so no optimizer "
                "would train it. Put it in the model (a list of layers needs nn.ModuleList), or call "
                "requires_grad_(False) on it"
            )


def content_digest(value: Any) -> str:
    return digest(snapshots.contents(value))


def _briefly(digests: Iterable[str], limit: int, fewest: int = 1) -> list[str]:
    """The time runs from the first, which may have had to fill a stream's buffer."""
    deadline, found = 0.0, []
    for each in itertools.islice(digests, limit):
        found.append(each)
        deadline = deadline or time.monotonic() + _SAMPLING_SECONDS
        if len(found) >= fewest and time.monotonic() > deadline:
            break
    return found


def batch_digests(problem: Problem, seed: int) -> Callable[[int], str]:
    """By their index, those of one trial's batches."""
    generator = Cursor().manual_seed(stream_seed(seed, Stream.BATCHES))

    def of(index: int) -> str:
        seed_batch(seed, index)
        return content_digest(placed(problem, problem.batch(index, generator)))

    return of


def refuse_unrepeatable_streams(problem: DatasetProblem) -> None:
    """A stream must give the same again: after a trial, beside another seed's, and in another worker's instance."""
    splits = splits_of(problem)
    if not any(isinstance(split, TrainingStream | HeldOut) for split in splits.values()):
        return
    other = new_instance(problem)
    assert isinstance(other, DatasetProblem)

    def repeats(name: str) -> bool:
        if isinstance(splits[name], HeldOut):
            ours, theirs = splits[name], splits_of(other)[name]
            rows = range(0, len(ours), 1 + len(ours) // _SAMPLED_EXAMPLES[name])
            return len(ours) == len(theirs) and all(
                content_digest(ours[row]) == content_digest(theirs[row]) for row in rows
            )
        if not isinstance(splits[name], TrainingStream):
            return True
        first = _briefly(map(batch_digests(problem, 0), itertools.count()), _REPEATED_BATCHES, _FEWEST_REPEATED)
        again, beside, elsewhere = batch_digests(problem, 0), batch_digests(problem, 1), batch_digests(other, 0)
        return all(again(index) == x == elsewhere(index) and beside(index) for index, x in enumerate(first))

    for name in itertools.filterfalse(repeats, splits):
        raise ValueError(
            f"dataset({name!r}) gives other examples when it is read again, so contestants wouldn't meet the same "
            f"problem. {RESTART_CURE}"
        )


def _examples(dataset: Any, limit: int) -> list[str]:
    def example(index: int) -> Any:
        seed_everything(0)  # An example is then augmented alike wherever it stands.
        return dataset[index]

    examples = dataset.sample() if isinstance(dataset, TrainingStream) else map(example, range(len(dataset)))
    return _briefly(map(content_digest, examples), limit)


def _sampled_share(dataset: Any, sample: list[str]) -> float:
    """Of a stream without a length, it may be next to nothing. But one that repeats examples can overlap by chance."""
    length = dataset.length if isinstance(dataset, TrainingStream) else len(dataset)
    return min(1, len(sample) / length) if length else float(len(set(sample)) < len(sample))


def refuse_leaks(problem: DatasetProblem) -> None:
    """Judged from the first examples of each split. One that a stream has augmented isn't recognised."""
    splits = {name: dataset for name, dataset in splits_of(problem).items() if dataset is not None}
    seen = {name: _examples(dataset, _SAMPLED_EXAMPLES[name]) for name, dataset in splits.items()}
    for held_out, other in (("validation", "train"), ("test", "train"), ("test", "validation")):
        distinct = set(seen.get(held_out, []))
        shared, sampled_share = len(distinct & set(seen[other])), _sampled_share(splits[other], seen[other])
        # Where examples repeat within a split, there are few possible ones, and overlap is no mistake.
        if shared >= 3 and 4 * shared > len(distinct) * sampled_share and len(distinct) > 0.9 * len(seen[held_out]):
            raise ValueError(
                f"`dataset` gives many of the same examples for {held_out} as for {other}, so it isn't held out. "
                f"Return others or None for {held_out!r}; or if this is meant, add `splits_overlap = True` to the class"
            )


def _first_share(problem: DatasetProblem, model: nn.Module, batches: list[Any]) -> float:
    """The s for which loss(A and B) = s·loss(A) + (1 − s)·loss(B)."""
    first, second, both = (float(problem.loss(model, placed(problem, batch))) for batch in batches)
    if not abs(first - second) > 1e4 * torch.finfo(problem.dtype).eps * abs(both):
        raise ValueError("rounding would decide it")
    return (both - second) / (first - second)


@torch.no_grad()
def refuse_wrong_weights(problem: DatasetProblem) -> None:
    """The loss of two batches together is a weighted mean of their own if the weights are the same for any model.

    Those must then be the weights that evaluation and accumulation go by.
    """
    if has_own_weight(problem):
        return
    dataset, models = splits_of(problem)["validation"], [make_model(problem, seed).eval() for seed in (0, 1)]
    for p in (p for p in models[1].parameters() if p.requires_grad):  # Pretrained weights are the same for all seeds.
        p.mul_(1 + torch.randn_like(p) / 2).add_(torch.randn_like(p) / 20)
    rows = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))[: 4 * _WEIGHED_PAIRS]
    for four in rows.split(4):
        ours = theirs = again = 0.0
        with contextlib.suppress(Exception):  # It may need a whole batch, or a graph.
            batches = [collated(problem, dataset, part.tolist()) for part in (four[:2], four[2:], four)]
            first, second = (weight_of(problem, batch, count) for batch, count in zip(batches, (2, len(four) - 2)))
            ours, theirs, again = first / (first + second), *(_first_share(problem, x, batches) for x in models)
        if abs(theirs - again) < 1e-3 and abs(theirs - ours) > 0.01:
            raise ValueError(
                f"batches can't be averaged: `loss` weighs two of them {theirs:.0%} to {1 - theirs:.0%}, where their "
                f"counts of labels or examples are {first:g} and {second:g}. Add a method that returns what it divides "
                "by, as in `def weight(self, batch): return (batch[1] != PAD).sum()`, or `len(batch[0])` for examples"
            )


@torch.no_grad()
def refuse_score_that_is_no_mean(problem: DatasetProblem, score: str) -> None:
    """Evaluation averages over batches, so a batch's score must be the weighted mean of its halves'.

    The loss is spared, as a contrastive one is meant to depend on its batch. So is a score that depends on the order of
    the examples, as that draws noise.
    """
    dataset, tolerance = splits_of(problem)["validation"], 1e4 * torch.finfo(problem.dtype).eps
    is_averaged = type(problem).evaluate is DatasetProblem.evaluate and len(dataset) > problem.batch_size
    if has_own_weight(problem) or not is_averaged or type(problem).metrics is DatasetProblem.metrics:
        return
    model, found = make_model(problem, 0).eval(), []

    def measured(rows: Tensor, function: Callable[[Any], Any]) -> tuple[float, float]:
        seed_everything(0)
        batch = collated(problem, dataset, rows.tolist())
        return float(function(placed(problem, batch))), weight_of(problem, batch, len(rows))

    def scored(batch: Any) -> Any:
        return next(
            x for name, x in problem.metrics(model, batch).items() if score == f"val_{name.removeprefix('val_')}"
        )

    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
    for rows in [order[: problem.batch_size], *order[: 4 * _WEIGHED_PAIRS].split(4)]:
        with contextlib.suppress(Exception):  # It may need a whole batch, or a graph.
            (a, first), (b, second) = (measured(half, scored) for half in rows.chunk(2))
            whole, backwards = measured(rows, scored)[0], measured(rows.flip(0), scored)[0]
            slack = tolerance * (abs(a) + abs(b)) / 2
            if abs(whole - backwards) > slack / 10:
                return
            mean, loss = (a * first + b * second) / (first + second), measured(rows, partial(problem.loss, model))[0]
            if abs(mean - whole) > slack and abs(loss - whole) > slack / 10:
                found.append((whole, mean))
    if found:
        whole, mean = found[0]
        raise ValueError(
            f"{score} can't be averaged over batches: one gives {whole:.4g}, and its halves {mean:.4g}. If it is no "
            "mean, as RMSE or F1, compute it in an evaluate(model) over self.batches('validation'). Otherwise add what "
            "it divides by, as in `def weight(self, batch): return len(batch[0])`"
        )
