"""The data folder, and downloads into it that are checksummed, atomic, time-limited and safe in a race."""

import hashlib
import http.client
import os
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

STALL_SECONDS = 30.0
TOTAL_SECONDS = 1800.0


def data_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "psgd-bench"
    return Path(os.environ.get("PSGD_BENCH_DATA") or default).expanduser()


def _matches(path: Path, algorithm: str, digest: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == digest


def _fetch(url: str, path: Path) -> None:
    deadline = time.monotonic() + TOTAL_SECONDS
    with urllib.request.urlopen(url, timeout=STALL_SECONDS) as response, path.open("wb") as file:
        while chunk := response.read1(1 << 20):
            file.write(chunk)
            if time.monotonic() > deadline:
                raise TimeoutError(f"not finished after {TOTAL_SECONDS:g} s")


def download(urls: Sequence[str], path: Path, algorithm: str, digest: str) -> Path:
    """Make sure that `path` holds the file with this checksum, trying each mirror in turn."""
    if path.is_file() and _matches(path, algorithm, digest):
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock", timeout=TOTAL_SECONDS * len(urls)):
        if path.is_file():
            if _matches(path, algorithm, digest):
                return path
            raise ValueError(f"{path} has the wrong {algorithm} checksum; delete it to have it downloaded again")
        partial, cause = Path(f"{path}.part"), ""
        for url in urls:
            try:
                _fetch(url, partial)
                if _matches(partial, algorithm, digest):
                    return partial.replace(path)
                cause = f"wrong {algorithm} checksum"
            except (OSError, http.client.HTTPException) as error:
                cause = str(error)
            finally:
                partial.unlink(missing_ok=True)
    raise ValueError(f"can't download {urls[0]} ({cause}). Put that file at {path}; PSGD_BENCH_DATA moves the folder")
