"""Checkpoints of a job in the middle of training."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch

from psgd_bench.results.files import replacing
from psgd_bench.results.store import WriteError, refuse_newer

VERSION = 1


def save(path: Path, state: dict[str, Any]) -> None:
    try:
        with replacing(path) as partial, partial.open("wb") as file:
            torch.save({"version": VERSION, "state": state}, file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        raise WriteError(f"can't write {path}: {error}. Is the disk full? The same command continues") from None


def load(path: Path) -> dict[str, Any] | None:
    """The saved state. None if there is none, or if it is damaged or would run code: the job starts over."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        version = saved["version"]
    except (OSError, RuntimeError, EOFError, ValueError, LookupError, TypeError, pickle.UnpicklingError):
        return None
    refuse_newer(path, version, VERSION)
    return saved["state"]
