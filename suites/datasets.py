"""A problem made of a model, torch Datasets and a loss."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from psgd_bench.common.names import unknown
from psgd_bench.suites.batches import map_tensors, tensors_of
from psgd_bench.suites.problem import Batch, Problem, epoch_indices, placed_items, whole_batches
from psgd_bench.suites.streams import HeldOut, TrainingStream

SPLITS = ("train", "validation", "test")
_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.1, 5000
_KEPT_SPLITS = "_psgd_bench_splits"
_IGNORED_LABEL = -100  # as in torch's cross_entropy


def _checked(split: str, dataset: Any) -> Any:
    call, kind = f"dataset({split!r})", type(dataset).__name__
    if isinstance(dataset, DataLoader):
        raise ValueError(f"{call} returned a DataLoader; return its dataset, and set batch_size and collate_fn")
    if isinstance(dataset, IterableDataset):
        return dataset
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ValueError(
            f"{call} must return a map-style Dataset, with __len__ and __getitem__, or an IterableDataset, whose "
            f"__iter__ can start again; not a {kind}"
        )
    if not len(dataset):
        raise ValueError(f"{call} is empty")
    if isinstance(dataset, tuple) and all(getattr(item, "ndim", 0) for item in dataset):
        raise ValueError(f"{call} returned a tuple of arrays; return TensorDataset(x, y)")
    return dataset


class DatasetProblem(Problem):
    """A subclass needs `model`, `dataset` and `loss`. Shuffling, collation, devices and evaluation are done for it.

    Each epoch is shuffled by the trial's seed, and its last, short batch is left out. The global generators of
    torch, numpy and Python are seeded for each batch, so a Dataset may augment with them. Examples are loaded in the
    trial's own process, and that time is not counted. A batch may be any nest of tuples, lists, dicts and dataclasses.

    An IterableDataset, or stream, yields single examples, and is read in its own order. What its `__iter__` draws from
    the global generators is fixed by the trial's seed. What `dataset` itself draws is the same for all seeds.

    - Each trial calls `dataset("train")` for a stream of its own, so load anything large in the constructor.
    - A training stream may be endless. One that ends starts again, and any `set_epoch` is called before each epoch.
      If it then gives nothing, as when it wraps a generator, `dataset` makes it anew.
    - To train for epochs, the stream needs a `__len__`, or the problem needs `batches_per_epoch`.
    - A resumed trial reads the stream once more up to its checkpoint.
    - A held-out stream is read once and kept in memory, so it may have at most 2 GiB. Without a `__len__`, it must end
      within 50,000 examples and 30 seconds.
    - The check for overlapping splits doesn't recognise examples that a stream has augmented.
    """

    batch_size: int = 32
    # As a DataLoader's: from a list of examples to a batch.
    collate_fn: Any = None
    # Whether its splits are meant to share examples, as when only the training loss is of interest.
    splits_overlap: bool = False

    def __init__(self, batch_size: int | None = None) -> None:
        if batch_size is not None:
            self.batch_size = batch_size

    def dataset(self, split: str) -> Any:
        """The Dataset, map-style or iterable, for "train", "validation" or "test".

        None for "validation" holds out a tenth of a map-style "train", up to 5,000 examples. Those keep any
        augmentation that "train" has. None for "test" does without.
        """
        raise NotImplementedError("a DatasetProblem needs dataset(split)")

    def metrics(self, model: nn.Module, batch: Batch) -> dict[str, Any]:
        """Means over one batch. `evaluate` and `test` average them by `weight`, as val_NAME and test_NAME.

        The first is the score. A metric that is no mean, such as AUC or RMSE, needs an `evaluate` of your own.
        """
        return {"loss": self.loss(model, batch)}

    def weight(self, batch: Batch) -> Any:
        """How much a batch's means count, in evaluation and accumulation: its labels that aren't −100, or examples.

        The labels are a dict's `labels`, or integers that have a −100, or a table of integers that ends a tuple. Where
        `labels` repeats `input_ids`, as for a causal language model, each row's first is left out.

        Write your own if the loss is a mean over something else, such as a mask. A batch of weight 0 counts for
        nothing, and a step that has no other batch is left out.
        """
        labels = _label_count(batch)
        return len(tensors_of(batch)[0]) if labels is None else labels

    def batches(self, split: str) -> Iterator[Batch]:
        """All of a split, in order, on the trial's device."""
        if split not in SPLITS:
            raise ValueError(unknown("split", split, SPLITS))
        return (batch for _, batch in _in_order(self, split))

    def batch(self, step: int, generator: torch.Generator) -> Batch:
        train = splits_of(self)["train"]
        if isinstance(train, TrainingStream):
            return _collate_function(self)(train.examples(self.batch_size, step, generator))
        return collated(self, train, epoch_indices(len(train), self.batch_size, step, generator).tolist())

    def evaluate(self, model: nn.Module) -> dict[str, Any]:
        return _means(self, model, "validation", "val_")

    def test(self, model: nn.Module) -> dict[str, Any]:
        return _means(self, model, "test", "test_")


def _label_count(batch: Batch) -> int | None:
    """The labels are a dict's `labels`, or integers that have a −100, or a table of integers that ends a tuple."""
    fields = batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})
    integers = [x for x in tensors_of(fields.get("labels", batch)) if x.dtype in (torch.int64, torch.int32)]
    labels = next((x for x in integers if (x == _IGNORED_LABEL).any()), None)
    last = batch[-1] if isinstance(batch, tuple | list) and batch else batch
    if (
        labels is None
        and integers
        and (integers[-1] is fields.get("labels") or (integers[-1] is last and last.ndim > 1))
    ):
        labels = integers[-1]
    if labels is None:
        return None
    counts, inputs = labels != _IGNORED_LABEL, fields.get("input_ids")
    # A causal language model is given its inputs as labels, and has no prediction for the first.
    is_shifted = isinstance(inputs, Tensor) and inputs.shape == labels.shape and (inputs == labels)[counts].all()
    return int((counts[..., 1:] if is_shifted else counts).sum())


def has_own_weight(problem: DatasetProblem) -> bool:
    """`weight` may as well be a tensor of the classes' weights."""
    return inspect.isfunction(weight := type(problem).weight) and weight is not DatasetProblem.weight


def weight_of(problem: Problem, batch: Batch, examples: int = 1) -> float:
    """For a batch of any problem. Those of training have equally many examples."""
    if not isinstance(problem, DatasetProblem):
        return 1.0
    weight = float(type(problem).weight(problem, batch)) if has_own_weight(problem) else _label_count(batch)
    if weight is not None and not 0 <= weight < math.inf:
        raise ValueError(f"weight() must be a number of 0 or more, got {weight}")
    return examples if weight is None else weight


def placed(problem: Problem, batch: Batch) -> Batch:
    """A batch of any problem, as its loss takes it."""
    return map_tensors(problem.place, batch) if isinstance(problem, DatasetProblem) else placed_items(problem, batch)


def _loaded(problem: DatasetProblem, split: str) -> Any:
    try:
        # Through the class, as a constructor's option may well be kept in `self.dataset`.
        dataset = type(problem).dataset(problem, split)
    except KeyError as error:
        if error.args != (split,):
            raise
        if split != "test":
            raise ValueError(f"dataset(split) doesn't know {split!r}; it is asked for {', '.join(SPLITS)}") from None
        return None
    return None if dataset is None and split != "train" else _checked(split, dataset)


def _class_numbers(dataset: Any) -> Iterator[tuple[str, int]]:
    """As an ImageFolder has them, however it is wrapped."""
    yield from getattr(dataset, "class_to_idx", {}).items()
    for inner in getattr(dataset, "__dict__", {}).values():
        for part in inner if isinstance(dataset, ConcatDataset) and isinstance(inner, list) else [inner]:
            yield from _class_numbers(part) if isinstance(part, Dataset) else ()


def _refuse_other_numbering(splits: dict[str, Any]) -> None:
    numbers: dict[str, tuple[int, str]] = {}
    for split, dataset in splits.items():
        for name, number in _class_numbers(dataset):
            first, first_split = numbers.setdefault(name, (number, split))
            if first != number:
                raise ValueError(
                    f"the class {name!r} is number {first} in {first_split} and {number} in {split}. Give every split "
                    "a folder for each class, with allow_empty=True if need be"
                )


def _load_splits(problem: DatasetProblem, seed_everything: Callable[[int], None]) -> dict[str, Any]:
    if not isinstance(problem.batch_size, int) or problem.batch_size < 1:
        raise ValueError(f"batch_size must be a whole number of at least 1, got {problem.batch_size!r}")
    splits, given = {}, {}
    for seed, split in enumerate(SPLITS, 1):
        seed_everything(seed)  # Data that is drawn must be the same in every worker, and other in each split.
        splits[split] = given[split] = dataset = _loaded(problem, split)
        if isinstance(dataset, IterableDataset):
            make = partial(_loaded, problem, split)
            splits[split] = TrainingStream(dataset, make, seed) if split == "train" else HeldOut(split, dataset)
    _refuse_other_numbering(given)
    if splits["validation"] is None:
        whole = splits["train"]
        if isinstance(whole, TrainingStream):  # In another order, it would bring back what had been held out.
            raise ValueError(
                "dataset('validation') is None, but nothing can be held out of a stream. Return examples that 'train' "
                "never gives, such as another file's, or .take(n) where 'train' has .skip(n) before any shuffle"
            )
        rows = torch.randperm(len(whole), generator=torch.Generator().manual_seed(0)).tolist()
        count = min(_MAX_HELD_OUT, max(1, int(len(whole) * _HELD_OUT_SHARE)))
        splits |= {"train": _checked("train", Subset(whole, rows[count:])), "validation": Subset(whole, rows[:count])}
    return splits


def splits_of(problem: DatasetProblem, seed_everything: Callable[[int], None] = lambda seed: None) -> dict[str, Any]:
    """Loaded when first asked for, as a subclass's constructor need not call ours."""
    if _KEPT_SPLITS not in vars(problem):
        vars(problem)[_KEPT_SPLITS] = _load_splits(problem, seed_everything)
    return vars(problem)[_KEPT_SPLITS]


def has_training_stream(problem: Problem) -> bool:
    return isinstance(problem, DatasetProblem) and isinstance(splits_of(problem)["train"], TrainingStream)


def batches_in_epoch(problem: Problem) -> float | None:
    """Of any problem, or None if it has no epochs."""
    count = problem.batches_per_epoch
    if count is None and isinstance(problem, DatasetProblem):
        train = splits_of(problem)["train"]
        size = train.checked_length() if isinstance(train, TrainingStream) else len(train)
        return None if size is None else whole_batches(size, problem.batch_size)
    if count is not None and not (isinstance(count, int | float) and 0 < count < math.inf):
        raise ValueError(f"batches_per_epoch must be a number above 0, got {count!r}")
    return count


def _collate_function(problem: DatasetProblem) -> Callable[[list[Any]], Batch]:
    collate = problem.collate_fn
    # `collate_fn = function` in a class body makes a method of it.
    if inspect.ismethod(collate) and collate.__self__ is problem:
        first, *others = inspect.signature(collate.__func__).parameters.values()
        if first.name != "self" and all(other.default is not other.empty for other in others):
            return collate.__func__
    return collate or default_collate


def collated(problem: DatasetProblem, dataset: Any, rows: list[int]) -> Batch:
    while type(dataset) is Subset:
        dataset, rows = dataset.dataset, [dataset.indices[row] for row in rows]
    if type(dataset) is TensorDataset and problem.collate_fn is None:  # The same batch, without a call for each row.
        index = torch.tensor(rows)
        return [x[index] for x in dataset.tensors]
    fetch = getattr(dataset, "__getitems__", None)
    return _collate_function(problem)(fetch(rows) if fetch else [dataset[row] for row in rows])


def _in_order(problem: DatasetProblem, split: str) -> Iterator[tuple[int, Batch]]:
    """Each batch, after its number of examples."""
    dataset = splits_of(problem)[split]
    if isinstance(dataset, TrainingStream):
        examples = dataset.whole()
        while some := list(itertools.islice(examples, problem.batch_size)):
            yield len(some), placed(problem, _collate_function(problem)(some))
        return
    size = 0 if dataset is None else len(dataset)
    for start in range(0, size, problem.batch_size):
        rows = list(range(start, min(start + problem.batch_size, size)))
        yield len(rows), placed(problem, collated(problem, dataset, rows))


def _means(problem: DatasetProblem, model: nn.Module, split: str, prefix: str) -> dict[str, Tensor]:
    totals: dict[str, Any] = {}
    counts: dict[str, float] = {}
    for examples, batch in _in_order(problem, split):
        if not (count := weight_of(problem, batch, examples)):
            continue
        metrics = problem.metrics(model, batch)
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics() must return a dict, such as {{'loss': 0.3}}, not a {type(metrics).__name__}")
        for name, mean in metrics.items():
            mean = torch.as_tensor(mean, dtype=torch.float64).detach()
            if mean.numel() != 1:
                raise ValueError(f"the metric {name!r} must be a batch's mean, but has the shape {tuple(mean.shape)}")
            totals[name] = totals.get(name, 0) + mean * count
            counts[name] = counts.get(name, 0) + count
    return {prefix + name.removeprefix("val_"): total / counts[name] for name, total in totals.items()}
