"""The data folder, and downloads into it that are checksummed, atomic, time-limited and safe in a race."""

import hashlib
import http.client
import os
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from psgd_bench.common.files import remove_unfinished, replacing

STALL_SECONDS = 30.0
TOTAL_SECONDS = 1800.0
_CHUNK_BYTES = 1 << 20


def data_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "psgd-bench"
    return Path(os.environ.get("PSGD_BENCH_DATA") or default).expanduser()


def _matches(path: Path, algorithm: str, digest: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == digest


def _fetch(url: str, path: Path, algorithm: str, digest: str) -> None:
    deadline, checksum = time.monotonic() + TOTAL_SECONDS, hashlib.new(algorithm)
    with urllib.request.urlopen(url, timeout=STALL_SECONDS) as response, replacing(path) as file:
        while chunk := response.read1(_CHUNK_BYTES):
            file.write(chunk)
            checksum.update(chunk)
            if time.monotonic() > deadline:
                raise TimeoutError(f"not finished after {TOTAL_SECONDS:g} s")
        if checksum.hexdigest() != digest:
            raise OSError(f"wrong {algorithm} checksum")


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
        remove_unfinished(path)
        cause = ""
        for url in urls:
            try:
                _fetch(url, path, algorithm, digest)
                return path
            except (OSError, http.client.HTTPException) as error:
                cause = str(error)
    raise ValueError(f"can't download {urls[0]} ({cause}). Put that file at {path}; PSGD_BENCH_DATA moves the folder")
