"""Writing a file whole or not at all."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which then takes the place of `path`. A kill or an error leaves the old one whole."""
    partial = Path(f"{path}.{os.getpid()}.part")  # Processes may race to write one path.
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_unfinished(path: Path) -> None:
    """Remove what was left by processes that were killed while replacing `path`."""
    for partial in path.parent.glob(f"{glob.escape(path.name)}.*.part"):
        partial.unlink(missing_ok=True)
