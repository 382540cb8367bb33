"""The contract between a problem and the harness."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from psgd_bench.suites.batches import map_tensors
from psgd_bench.suites.roles import default_roles

# Tensors in a tuple, or in any nest of tuples, lists and dicts.
Batch = Any
# Under this name, the harness gives a problem what it has seen in a forward pass.
USAGE = "_psgd_bench_usage"


class Problem:
    """Something to train. A subclass needs `model` and `loss`; its constructor's arguments are its options.

    One instance serves many trials, so it must not change as they run. The working directory is the
    suite's folder. The harness sets `dtype` and `device` after construction.

    `score` names the metric of `evaluate` that ranks trials, by default the first, and `maximize` says whether higher
    is better. A suite may set both. Without `maximize`, a plain name such as `val_loss`, `rmse`, `accuracy` or `auc`
    gives the direction, and any other name is refused. An accuracy that starts below zero is taken to be negated.
    """

    dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")
    # Whether `loss` and `evaluate` work under `torch.func.vmap` and draw no random numbers.
    stackable: bool = False
    # How often a final trial is evaluated, unless the suite sets `eval_every`.
    evaluations: int = 20
    # The metric that ranks trials. By default, the first that `evaluate` returns.
    score: str | None = None
    # Whether a higher score is better. None will do for a plainly named loss, error or accuracy.
    maximize: bool | None = None
    # How many batches make an epoch, for a suite that trains for epochs.
    batches_per_epoch: float | None = None
    # How many tokens a batch predicts, for a suite that trains for tokens.
    tokens_per_batch: float | None = None

    def model(self) -> nn.Module:
        """A new model. The global generators have been seeded for it.

        Lazy layers get their shapes from a first pass, and a layer that is left in eval mode stays there. In a float32
        trial, a float32 model keeps the tensors that it has in other dtypes. Otherwise all real tensors are converted,
        and complex ones stay complex.
        """
        raise NotImplementedError

    def batch(self, step: int, generator: torch.Generator) -> Batch:
        """The tensors for one step, drawn from the given CPU generator or the global ones.

        Under a recipe's `accumulate`, `step` counts batches.
        """
        return ()

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        raise NotImplementedError

    def evaluate(self, model: nn.Module) -> dict[str, Any]:
        """Validation metrics, as numbers or scalar tensors.

        By default it is the loss on one fixed batch of step 0, so write your own if the step picks the examples. It
        runs in eval mode, and under `no_grad` unless it turns out to differentiate the model. A metric that is called
        `step`, `gradients`, `hvps`, `seconds` or `train_loss` is recorded as eval_NAME.
        """
        batch = self.batch(0, torch.Generator().manual_seed(2**31))
        return {"objective": self.loss(model, placed_items(self, batch))}

    def test(self, model: nn.Module) -> dict[str, Any]:
        """Test metrics, which choose nothing. A final trial takes them at the evaluation that gives its score.

        One with the name of a validation metric is recorded as test_NAME. The ranked tables show those that start
        with `test_`, and the exports have them all.
        """
        return {}

    def roles(self, model: nn.Module) -> dict[str, str]:
        """Each parameter's role, by its name. These are the defaults:

        embedding: Tables that are looked up, weights under a name with "embed" in it, and bare parameters whose names
            end like those of positions or class tokens.
        head: The weights of each layer whose output reaches the loss and goes into no other layer. Where there is no
            forward pass to follow, it is the last linear layer, or the last within `head`, `lm_head` or `classifier`.
        norm: The weights and biases of normalisation layers.
        bias: All other biases.
        hidden: The rest.
        """
        roles = default_roles(model, vars(self).get(USAGE))
        return {name: roles[name] for name, _ in model.named_parameters()}

    def fingerprint(self) -> str:
        """Text that changes when the data does. Files that the options name are hashed without it."""
        return ""

    def place(self, x: Tensor) -> Tensor:
        """x on the trial's device and, if it is floating-point, in its dtype. Batches pass through here."""
        dtype = self.dtype if x.is_floating_point() else x.dtype
        if dtype.is_complex and self.dtype is torch.float64:
            dtype = torch.complex128
        return x if x.dtype is dtype and x.device == self.device else x.to(self.device, dtype)


# What only the harness needs is no method: a subclass's own helper could have its name.


def placed_items(problem: Problem, batch: Batch) -> Batch:
    """A batch on the problem's device: a dict, or else a tuple."""
    if not isinstance(batch, tuple) and isinstance(batch, Mapping):
        return map_tensors(problem.place, batch)
    if type(problem).place is not Problem.place:  # A subclass's own may expect any kind of item.
        return tuple(map(problem.place, batch))
    return tuple([problem.place(x) if isinstance(x, Tensor) else map_tensors(problem.place, x) for x in batch])


def _shuffled(size: int, batch_size: int, seed: int, epoch: int) -> tuple[Tensor, ...]:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed * 1_000_003 + epoch)).split(batch_size)


# A stack needs one for each of its seeds. Fewer are kept of those that take megabytes.
_short_epoch, _long_epoch = lru_cache(maxsize=64)(_shuffled), lru_cache(maxsize=8)(_shuffled)
_LONG_EPOCH = 2**18


def whole_batches(size: int, batch_size: int) -> int:
    """Those of an epoch, which leaves out a short last one."""
    return max(1, size // batch_size)


def epoch_indices(size: int, batch_size: int, step: int, generator: torch.Generator) -> Tensor:
    """The examples of one step, without replacement within an epoch. It depends on the seed and step alone."""
    batch_size = min(batch_size, size)
    epoch, position = divmod(step, whole_batches(size, batch_size))
    shuffled = _long_epoch if size > _LONG_EPOCH else _short_epoch
    return shuffled(size, batch_size, generator.initial_seed(), epoch)[position]
