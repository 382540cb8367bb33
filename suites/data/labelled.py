"""Labelled data sets, split into training, validation and test parts."""

import contextlib
import hashlib
import importlib.util
import os
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psgd_bench.common.files import replacing
from psgd_bench.common.names import match, unknown
from psgd_bench.suites.data.downloads import data_folder, download, stop_a_dry_run, writing_alone
from psgd_bench.suites.data.image_files import ImageSource, content_digest

Arrays = dict[str, np.ndarray]  # SPLIT_x and SPLIT_y
_SPLITS = ("train", "validation", "test")
_TORCHVISION = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion_mnist": "FashionMNIST"}
NAMES = ["digits", "breast_cancer", *_TORCHVISION]
# More examples than these would cost time, and barely change the validation loss or a channel's mean.
_MAX_VALIDATION = 5000
_MOMENT_SAMPLE = 10_000
# A sample of more entries is summed in parts, as it would take 128 MB in float32.
_MOMENT_ENTRIES = 2**25
_PART_ENTRIES = 2**20


@dataclass
class Labelled:
    """Pairs (x, y), where x is (N, C, H, W) for images and (N, F) otherwise."""

    train: tuple[Tensor, Tensor]
    validation: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    classes: int
    _placed_moments: dict[torch.device, list[Tensor]] = field(default_factory=dict, init=False)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for x in (*self.train, *self.validation, *self.test):
            digest.update(x.contiguous().numpy().data)
        return digest.hexdigest()

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        sample = self.train[0][:_MOMENT_SAMPLE]
        axes = [axis for axis in range(sample.ndim) if axis != 1]
        if sample.numel() <= _MOMENT_ENTRIES:
            sample = sample.float()
            return sample.mean(axes, keepdim=True), sample.std(axes, correction=0, keepdim=True).clamp_min(1e-6)
        parts, count = sample.split(max(1, _PART_ENTRIES // sample[0].numel())), sample[:, 0].numel()
        mean, variance = torch.zeros(2, 1, sample.shape[1], *[1] * (sample.ndim - 2), dtype=torch.float64)
        for part in parts:  # In place: a list of small results would pin the freed parts in the heap.
            mean += part.double().sum(axes, keepdim=True) / count
        for part in parts:
            variance += (part - mean).square_().sum(axes, keepdim=True) / count
        return mean.float(), variance.sqrt().float().clamp_min(1e-6)

    def standardised(self, x: Tensor) -> Tensor:
        """By the training set's mean and deviation of each channel or feature."""
        if x.device not in self._placed_moments:
            self._placed_moments[x.device] = [moment.to(x.device) for moment in self._moments]
        mean, deviation = self._placed_moments[x.device]
        return (x - mean).div_(deviation)


def _shuffled(size: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(size)  # The legacy generator never changes.


def _held_out(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a training set that are for training, and for validation."""
    # Small sets hold out more, or their validation loss would be mostly noise.
    count = min(_MAX_VALIDATION, max(1, size // (4 if size < 2000 else 10)))
    validation, train = np.split(_shuffled(size), [count])
    return train, validation


def _with_validation(arrays: Arrays) -> Arrays:
    rows = dict(zip(("train", "validation"), _held_out(len(arrays["train_y"]))))
    return arrays | {f"{split}_{name}": arrays[f"train_{name}"][rows[split]] for split in rows for name in "xy"}


def _from_sklearn(name: str) -> Arrays:
    # Reading its files takes milliseconds, where importing scikit-learn takes a second.
    spec = importlib.util.find_spec("sklearn")
    assert spec is not None and spec.origin is not None
    folder = Path(spec.origin).parent / "datasets" / "data"
    if name == "digits":
        rows = np.loadtxt(folder / "digits.csv.gz", delimiter=",", dtype=np.float32)
        x = rows[:, :-1].reshape(-1, 1, 8, 8)
    else:
        rows = np.loadtxt(folder / "breast_cancer.csv", delimiter=",", skiprows=1, dtype=np.float32)
        x = rows[:, :-1]
    test, train = np.split(_shuffled(len(rows)), [len(rows) // 5])
    return {"train_x": x[train], "train_y": rows[train, -1], "test_x": x[test], "test_y": rows[test, -1]}


def _unpacked(cls: Any, root: Path) -> list[Any] | None:
    try:
        return [cls(root, train=train) for train in (True, False)]
    except (RuntimeError, ValueError, AssertionError):  # Absent, or cut short while being unpacked.
        return None


def _archives(cls: Any, root: Path) -> list[Path]:
    if hasattr(cls, "tgz_md5"):
        return [download([cls.url], root / cls.filename, "md5", cls.tgz_md5)]
    raw = root / cls.__name__ / "raw"
    stop_a_dry_run({raw / file: cls.mirrors[0] + file for file, _ in cls.resources})
    return [download([mirror + file for mirror in cls.mirrors], raw / file, "md5", md5) for file, md5 in cls.resources]


def _from_torchvision(name: str) -> Arrays:
    import torchvision

    cls, root = getattr(torchvision.datasets, _TORCHVISION[name]), data_folder()
    if not (parts := _unpacked(cls, root)):
        archives = _archives(cls, root)
        is_writable = os.access(root, os.W_OK)
        with tempfile.TemporaryDirectory() as scratch:
            target = root if is_writable else Path(scratch)
            with writing_alone(target / name):
                for archive in archives:
                    folder = target / archive.parent.relative_to(root)
                    folder.mkdir(parents=True, exist_ok=True)
                    torchvision.datasets.utils.extract_archive(archive, folder)
                parts = [cls(target, train=train) for train in (True, False)]
    arrays = {}
    for split, part in zip(("train", "test"), parts):
        x = np.asarray(part.data)
        arrays[f"{split}_x"] = x[:, None] if x.ndim == 3 else x.transpose(0, 3, 1, 2)
        arrays[f"{split}_y"] = np.asarray(part.targets)
    return arrays


def _from_images(path: Path) -> Arrays:
    """Each image is decoded straight into its place, so that no split is a copy."""
    from psgd_bench.suites.data.pixels import decode_images

    source = ImageSource(path)
    files = {split: [file for file in source.files if file.split == split] for split in _SPLITS}
    if not files["validation"]:
        everything = files["train"]
        files["train"], files["validation"] = ([everything[row] for row in rows] for rows in _held_out(len(everything)))
    pixels = decode_images(source, [file for split in _SPLITS for file in files[split]])
    classes = {label: index for index, label in enumerate(sorted({file.label for file in source.files}))}
    arrays, ends = {}, np.cumsum([len(files[split]) for split in _SPLITS])
    for split, x in zip(_SPLITS, np.split(pixels, ends[:-1])):
        arrays[f"{split}_x"], arrays[f"{split}_y"] = x, np.array([classes[file.label] for file in files[split]], int)
    return arrays


def _remembered(key: str, make: Callable[[], Arrays]) -> Arrays:
    """Decoded arrays are kept in the data folder, so that only the first worker pays for decoding."""
    path = data_folder() / "decoded" / f"{key}.npz"
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(path) as kept:
        return dict(kept)
    arrays = make()
    with contextlib.suppress(OSError):  # A read-only or full folder only costs time.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
    return arrays


def _from_path(path: Path) -> Arrays:
    decoder = [Path(__file__).with_name(f"{name}.py").read_bytes() for name in ("labelled", "image_files", "pixels")]
    try:
        key = hashlib.sha256(b"".join([*decoder, content_digest(path).encode()])).hexdigest()
        return _remembered(key, lambda: _from_images(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def load_labelled(dataset: str) -> Labelled:
    """A data set by name, or images from a folder or tar archive. The split is the same for every seed."""
    return _load(match(dataset, NAMES) or os.path.abspath(os.path.expanduser(dataset)))


@lru_cache(maxsize=4)
def _load(dataset: str) -> Labelled:
    if dataset in _TORCHVISION:
        arrays = _with_validation(_remembered(dataset, lambda: _from_torchvision(dataset)))
    elif dataset in NAMES:
        arrays = _with_validation(_from_sklearn(dataset))
    elif os.path.exists(dataset):
        arrays = _from_path(Path(dataset))
    else:
        raise ValueError(f"there is nothing at {dataset}, and {unknown('dataset', os.path.basename(dataset), NAMES)}")

    def part(split: str) -> tuple[Tensor, Tensor]:
        x, y = arrays[f"{split}_x"], arrays[f"{split}_y"]
        return torch.from_numpy(np.ascontiguousarray(x)), torch.from_numpy(y.astype(np.int64))

    classes = int(max(arrays["train_y"].max(), arrays["validation_y"].max())) + 1
    return Labelled(part("train"), part("validation"), part("test"), classes)
