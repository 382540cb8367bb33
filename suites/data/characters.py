"""Character-level text data sets."""

import hashlib
import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from psgd_bench.common.names import match, unknown
from psgd_bench.suites.data.downloads import data_folder, download
from psgd_bench.suites.text import decode

NAMES = ["tiny_shakespeare", "python_docs"]
SHAKESPEARE_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


@dataclass
class Characters:
    """The first 90% of a text, the next 5% and the last 5%, as indices into its sorted alphabet."""

    train: Tensor
    validation: Tensor
    test: Tensor
    alphabet: int
    fingerprint: str


def _text(dataset: str) -> str:
    if dataset == "python_docs":
        from pydoc_data.topics import topics

        return "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    path = Path(dataset)
    if dataset == "tiny_shakespeare":
        path = download([SHAKESPEARE_URL], data_folder() / "tinyshakespeare.txt", "sha256", SHAKESPEARE_SHA256)
    elif not path.is_file():
        raise ValueError(f"there is no file {path}, and {unknown('dataset', path.name, NAMES)}")
    try:
        return decode(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def load_characters(dataset: str) -> Characters:
    return _load(match(dataset, NAMES) or os.path.abspath(os.path.expanduser(dataset)))


@lru_cache(maxsize=4)
def _load(dataset: str) -> Characters:
    raw = _text(dataset).encode("utf-32-le")
    alphabet, indices = np.unique(np.frombuffer(raw, dtype="<u4"), return_inverse=True)
    size = len(indices)
    train, validation, test = torch.from_numpy(indices).tensor_split([size * 18 // 20, size * 19 // 20])
    return Characters(train, validation, test, len(alphabet), hashlib.sha256(raw).hexdigest())
