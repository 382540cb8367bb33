"""Labelled data sets, split into training, validation and test parts."""

import contextlib
import hashlib
import importlib.util
import io
import os
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torch import Tensor

from psgd_bench.common.files import replacing
from psgd_bench.common.names import match, unknown
from psgd_bench.suites.data.downloads import data_folder, download

Arrays = dict[str, np.ndarray]  # train_x, train_y, test_x and test_y
_TORCHVISION = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion_mnist": "FashionMNIST"}
NAMES = ["digits", "breast_cancer", *_TORCHVISION]
_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
# More examples than these would cost time, and barely change the validation loss or a channel's mean.
_MAX_VALIDATION = 5000
_MOMENT_SAMPLE = 10_000


@dataclass
class Labelled:
    """Pairs (x, y), where x is (N, C, H, W) for images and (N, F) otherwise."""

    train: tuple[Tensor, Tensor]
    validation: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    classes: int

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for x in (*self.train, *self.validation, *self.test):
            digest.update(x.contiguous().numpy().data)
        return digest.hexdigest()

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        sample = self.train[0][:_MOMENT_SAMPLE].float()
        axes = [axis for axis in range(sample.ndim) if axis != 1]
        return sample.mean(axes, keepdim=True), sample.std(axes, correction=0, keepdim=True).clamp_min(1e-6)

    def standardised(self, x: Tensor) -> Tensor:
        """By the training set's mean and deviation of each channel or feature."""
        mean, deviation = self._moments
        return (x - mean).div_(deviation)


def _shuffled(size: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(size)  # The legacy generator never changes.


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


def _from_torchvision(name: str) -> Arrays:
    import torchvision
    from filelock import FileLock

    cls, root = getattr(torchvision.datasets, _TORCHVISION[name]), data_folder()
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f"{name}.lock"):
        try:
            parts = [cls(root, train=train) for train in (True, False)]
        except (RuntimeError, ValueError, AssertionError):  # Absent, or cut short while being unpacked.
            if name.startswith("cifar"):
                archives = [download([cls.url], root / cls.filename, "md5", cls.tgz_md5)]
            else:
                raw = root / cls.__name__ / "raw"
                archives = [
                    download([m + file for m in cls.mirrors], raw / file, "md5", md5) for file, md5 in cls.resources
                ]
            for archive in archives:
                torchvision.datasets.utils.extract_archive(archive)
            parts = [cls(root, train=train) for train in (True, False)]
    arrays = {}
    for split, part in zip(("train", "test"), parts):
        x = np.asarray(part.data)
        arrays[f"{split}_x"] = x[:, None] if x.ndim == 3 else x.transpose(0, 3, 1, 2)
        arrays[f"{split}_y"] = np.asarray(part.targets)
    return arrays


def _is_image(path: PurePosixPath) -> bool:
    placed = len(path.parts) >= 3 and path.parts[-3] in ("train", "test")
    hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
    return placed and not hidden and path.suffix.lower() in _IMAGE_SUFFIXES


def _image_files(path: Path) -> dict[tuple[str, ...], bytes]:
    """By (split, class, file name), the images in a folder or a tar archive."""
    if path.is_dir():
        files = [file for split in ("train", "test") for file in path.glob(f"{split}/*/*") if file.is_file()]
        return {f.parts[-3:]: f.read_bytes() for f in files if _is_image(PurePosixPath(*f.parts[-3:]))}
    try:
        with tarfile.open(path) as archive:
            members = ((PurePosixPath(m.name), archive.extractfile(m)) for m in archive if m.isfile())
            return {name.parts[-3:]: file.read() for name, file in members if file and _is_image(name)}
    except (tarfile.TarError, EOFError):
        raise ValueError(f"{path} is neither a folder of images nor a whole tar archive") from None


def _decode_images(files: dict[tuple[str, ...], bytes], source: Path) -> Arrays:
    """As RGB, at the commonest size."""
    from PIL import Image

    images = {}
    for key in sorted(files):
        try:
            images[key] = Image.open(io.BytesIO(files[key])).convert("RGB")
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            raise ValueError(f"{source}: {'/'.join(key)} is not a readable image") from None
    classes = sorted({key[1] for key in images if key[0] == "train"})
    if len(classes) < 2 or not any(key[0] == "test" for key in images):
        raise ValueError(f"{source} needs images in train/CLASS/, for two classes or more, and in test/CLASS/")
    if strays := {key[1] for key in images} - set(classes):
        raise ValueError(f"{source}: test/{min(strays)} has no class of that name in train/")
    size = Counter(image.size for image in images.values()).most_common(1)[0][0]
    arrays = {}
    for split in ("train", "test"):
        keys = [key for key in images if key[0] == split]
        arrays[f"{split}_x"] = np.stack([np.asarray(images[key].resize(size)) for key in keys]).transpose(0, 3, 1, 2)
        arrays[f"{split}_y"] = np.array([classes.index(key[1]) for key in keys])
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
    digest = hashlib.sha256(Path(__file__).read_bytes())
    if path.is_file():
        digest.update(path.read_bytes())
        return _remembered(digest.hexdigest(), lambda: _decode_images(_image_files(path), path))
    files = _image_files(path)
    for key in sorted(files):
        digest.update(f"{key!r}{len(files[key])}".encode() + files[key])
    return _remembered(digest.hexdigest(), lambda: _decode_images(files, path))


def load_labelled(dataset: str) -> Labelled:
    """A data set by name, or images from a folder or tar archive. The split is the same for every seed."""
    return _load(match(dataset, NAMES) or os.path.abspath(os.path.expanduser(dataset)))


@lru_cache(maxsize=4)
def _load(dataset: str) -> Labelled:
    if dataset in _TORCHVISION:
        arrays = _remembered(dataset, lambda: _from_torchvision(dataset))
    elif dataset in NAMES:
        arrays = _from_sklearn(dataset)
    elif os.path.exists(dataset):
        arrays = _from_path(Path(dataset))
    else:
        raise ValueError(f"there is nothing at {dataset}, and {unknown('dataset', os.path.basename(dataset), NAMES)}")
    size = len(arrays["train_y"])
    # Small sets hold out more, or their validation loss would be mostly noise.
    held_out = min(_MAX_VALIDATION, max(1, size // (4 if size < 2000 else 10)))
    validation, train = np.split(_shuffled(size), [held_out])

    def part(split: str, rows: np.ndarray | slice) -> tuple[Tensor, Tensor]:
        x, y = arrays[f"{split}_x"][rows], arrays[f"{split}_y"][rows]
        return torch.from_numpy(np.ascontiguousarray(x)), torch.from_numpy(y.astype(np.int64))

    classes = int(arrays["train_y"].max()) + 1
    return Labelled(part("train", train), part("train", validation), part("test", slice(None)), classes)
