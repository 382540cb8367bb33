"""Checkpoints of a job in the middle of training."""

import hashlib
import io
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from psgd_bench.common.files import replacing
from psgd_bench.results.storage.errors import refuse_newer, write_error
from psgd_bench.results.storage.records import Inputs
from psgd_bench.runners.training.snapshots import NotResumable

VERSION = 3
# From format 2, the file ends with this and a SHA-256 of the rest: torch reads damaged tensors without complaint.
_SEAL = b"sha256:"
_SEAL_BYTES = len(_SEAL) + hashlib.sha256().digest_size


@dataclass
class Checkpoint:
    """`sequel` is the stamp of the steps up to `sequel_step`. Format 2 has none, and format 1 has only `state`."""

    state: Any
    inputs: Inputs = field(default_factory=dict)
    seconds_waiting: float | None = None
    sequel: str = ""
    sequel_step: int = 0
    # A value outside the model and the optimizer that was seen to change.
    moved: str | None = None


def frozen(state: dict[str, Any]) -> torch.Tensor:
    """A copy to save as a checkpoint's state, which stays as it is while training goes on. `load` thaws it."""
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def save(path: Path, checkpoint: Checkpoint) -> None:
    body = frozen({"version": VERSION, **vars(checkpoint)}).numpy().data
    try:
        path.parent.mkdir(exist_ok=True)  # A user may delete it at any time.
        with replacing(path) as file:
            file.write(body)
            file.write(_SEAL + hashlib.sha256(body).digest())
    except OSError as error:
        raise write_error(path, error, path.parents[1]) from None


def load(path: Path) -> Checkpoint:
    """Raises NotResumable if the file is damaged, or would run code."""
    try:
        content = path.read_bytes()
        body, seal = memoryview(content)[:-_SEAL_BYTES], content[-_SEAL_BYTES:]
        is_sealed = seal.startswith(_SEAL)
        if is_sealed and seal != _SEAL + hashlib.sha256(body).digest():
            raise ValueError("wrong checksum")
        saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        version = int(saved.pop("version"))
        if version == VERSION:
            saved["state"] = torch.load(io.BytesIO(saved["state"].numpy()), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise NotResumable("it holds more than tensors and plain values") from None
    except Exception:  # Damage can surface as any error.
        raise NotResumable("it is damaged") from None
    refuse_newer(path, version, VERSION)
    if version > 1 and not is_sealed:
        raise NotResumable("it is damaged")
    return Checkpoint(**saved)
