"""Checkpoints of a job in the middle of training."""

import pickle
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from psgd_bench.common.files import replacing
from psgd_bench.results.storage.errors import refuse_newer, write_error
from psgd_bench.results.storage.records import Inputs
from psgd_bench.runners.training.snapshots import NotResumable

VERSION = 2


@dataclass
class Checkpoint:
    """Format 1 has only `state`."""

    state: dict[str, Any]
    inputs: Inputs = field(default_factory=dict)
    seconds_waiting: float | None = None


def save(path: Path, checkpoint: Checkpoint) -> None:
    try:
        path.parent.mkdir(exist_ok=True)  # The docs call it safe to delete.
        with replacing(path) as file:
            torch.save({"version": VERSION, **vars(checkpoint)}, file)
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise write_error(path, cause, path.parents[1]) from None


def load(path: Path) -> Checkpoint:
    """Raises NotResumable if the file is damaged, or would run code."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but doesn't read them.
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        saved = torch.load(path, map_location="cpu", weights_only=True)
        version = int(saved.pop("version"))
    except pickle.UnpicklingError:
        raise NotResumable("it holds more than tensors and plain values") from None
    except Exception:  # Damage can surface as any error.
        raise NotResumable("it is damaged") from None
    refuse_newer(path, version, VERSION)
    return Checkpoint(**saved)
