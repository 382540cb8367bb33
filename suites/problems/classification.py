"""What the classifiers share: batches, augmentation and metrics."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from psgd_bench.suites.data.labelled import Labelled, load_labelled
from psgd_bench.suites.problem import Batch, Problem, epoch_indices, whole_batches
from psgd_bench.suites.problems.common import cross_entropy, uploaded

_SMALL_ENTRIES = 2**22  # 16 MB in float32
_RESIDENT_BYTES = 2**30
_CIFAR_ENTRIES = 3 * 32 * 32


def crop_and_flip(x: Tensor, flip: bool, generator: torch.Generator) -> Tensor:
    """Shift each image of (N, C, H, W) by up to an eighth of its size, padding with zeros, and mirror half."""
    count, _, height, width = x.shape
    margin = max(1, min(height, width) // 8)
    draws = torch.randint(2 * margin + 1, (2, count), generator=generator)
    if flip:
        draws = torch.cat([draws, torch.rand(1, count, generator=generator) < 0.5])
    top, left, *mirrored = uploaded(draws, x.device)
    windows = functional.pad(x, [margin] * 4).unfold(2, height, 1).unfold(3, width, 1)
    x = windows[torch.arange(count, device=x.device), :, top, left]
    return torch.where(mirrored[0].view(-1, 1, 1, 1) > 0, x.flip(3), x) if flip else x


class Classification(Problem):
    stackable = True
    # For images up to CIFAR's size. Larger ones come in fewer.
    _evaluation_batch = 250

    def __init__(self, dataset: str, batch_size: int, augment: bool = False) -> None:
        self.data: Labelled = load_labelled(dataset)
        self.batch_size, self.augment = batch_size, augment
        self.batches_per_epoch = whole_batches(len(self.data.train[1]), batch_size)
        # Small sets are standardised once. Large ones stay bytes until a batch is needed.
        self._small = self.data.train[0].numel() < _SMALL_ENTRIES
        splits = {"train": self.data.train, "val": self.data.validation, "test": self.data.test}
        self._splits = {name: (self.data.standardised(x) if self._small else x, y) for name, (x, y) in splits.items()}
        self._resident: dict[tuple[str, torch.device], tuple[Tensor, Tensor]] = {}
        self._mirrors = dataset.lower() not in ("digits", "mnist")

    def image_shape(self) -> tuple[int, ...]:
        if self.data.train[0].ndim != 4:
            raise ValueError("this model needs a dataset of images")
        return tuple(self.data.train[0].shape[1:])

    def _split(self, name: str) -> tuple[Tensor, Tensor]:
        """On the trial's device, unless it would crowd the model out."""
        key, (x, y) = (name, self.device), self._splits[name]
        if key not in self._resident:
            self._resident[key] = (x.to(self.device), y.to(self.device)) if x.nbytes <= _RESIDENT_BYTES else (x, y)
        return self._resident[key]

    def _inputs(self, x: Tensor) -> Tensor:
        return x if self._small else self.data.standardised(x)

    def batch(self, step: int, generator: torch.Generator) -> Batch:
        x, y = self._split("train")
        rows = uploaded(epoch_indices(y.shape[0], self.batch_size, step, generator), x.device)
        x = self._inputs(x.index_select(0, rows))
        return crop_and_flip(x, self._mirrors, generator) if self.augment else x, y.index_select(0, rows)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return cross_entropy(model(batch[0]), batch[1])

    def _metrics(self, model: nn.Module, split: str) -> dict[str, Tensor]:
        x, y = self._split(split)
        count = max(1, self._evaluation_batch * _CIFAR_ENTRIES // max(_CIFAR_ENTRIES, x[0].numel()))
        parts = [model(self.place(self._inputs(chunk))) for chunk in x.split(count)]
        logits, labels = parts[0] if len(parts) == 1 else torch.cat(parts), self.place(y)
        accuracy = (logits.max(1).indices == labels).float().mean()
        return {f"{split}_loss": cross_entropy(logits, labels), f"{split}_accuracy": accuracy}

    def evaluate(self, model: nn.Module) -> dict[str, Tensor]:
        return self._metrics(model, "val")

    def test(self, model: nn.Module) -> dict[str, Tensor]:
        return self._metrics(model, "test") if len(self.data.test[1]) else {}

    def fingerprint(self) -> str:
        return self.data.fingerprint
