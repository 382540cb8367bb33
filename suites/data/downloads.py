"""The data folder, and downloads into it that are checksummed, resumable and safe in a race."""

import hashlib
import http.client
import os
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from http import HTTPStatus
from pathlib import Path

from filelock import FileLock, Timeout

from psgd_bench.suites.errors import SuiteError

STALL_SECONDS = 30.0
PROGRESS_SECONDS = 5.0
_CHUNK_BYTES = 1 << 20
# A variable, so that workers inherit it.
_DRY_RUN = "PSGD_BENCH_DRY_RUN"


class WouldDownload(SuiteError):
    """A dry run needs files that aren't here. Each argument is a line about one."""


def data_folder() -> Path:
    """It may be read-only if it has the data. Its folder decoded/ is a cache, and is safe to delete."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "psgd-bench"
    return Path(os.environ.get("PSGD_BENCH_DATA") or default).expanduser()


@contextmanager
def dry_run() -> Iterator[None]:
    """Within this, and in the processes that start within it, a download raises WouldDownload."""
    os.environ[_DRY_RUN] = "1"
    try:
        yield
    finally:
        del os.environ[_DRY_RUN]


def stop_a_dry_run(urls: dict[Path, str]) -> None:
    """If any of these files is missing."""
    missing = [f"would download {url} to {path}" for path, url in urls.items() if not path.is_file()]
    if missing and _DRY_RUN in os.environ:
        raise WouldDownload(*missing)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def writing_alone(path: Path) -> AbstractContextManager[object]:
    """Waits while another process makes `path`. Raises ValueError if its folder can't be written."""
    lock = FileLock(f"{path}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return lock.acquire(timeout=PROGRESS_SECONDS)
    except Timeout:
        _say(f"waiting for another process to fetch {path.name}")
        return lock.acquire()
    except OSError as error:
        cause = f"{path} is missing or damaged, and its folder can't be written ({error.strerror})"
        raise ValueError(f"{cause}; PSGD_BENCH_DATA moves the folder") from None


def _matches(path: Path, algorithm: str, digest: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == digest


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _continue(url: str, partial: Path) -> None:
    """Add the rest of the file, by one request."""
    held = _size(partial)
    request = urllib.request.Request(url, headers={"Range": f"bytes={held}-"} if held else {})
    with urllib.request.urlopen(request, timeout=STALL_SECONDS) as response:
        with partial.open("ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb") as file:
            total, shown = response.length and file.tell() + response.length, time.monotonic()
            while chunk := response.read1(_CHUNK_BYTES):
                file.write(chunk)
                if time.monotonic() - shown > PROGRESS_SECONDS:
                    whole = f" of {total / 1e6:.1f}" if total else ""
                    _say(f"downloading {partial.stem}: {file.tell() / 1e6:.1f}{whole} MB")
                    shown = time.monotonic()
        if response.length:
            raise ConnectionError("the connection was closed early")


def _fetch(url: str, partial: Path) -> None:
    """Ask again for as long as each request brings more."""
    while True:
        before = _size(partial)
        try:
            return _continue(url, partial)
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return None  # There is no more.
            if _size(partial) <= before:
                raise


def _fetch_whole(url: str, partial: Path, algorithm: str, digest: str) -> None:
    # What an earlier run left may be the part that is wrong, so it gets a second try from the start.
    for _ in range(2 if _size(partial) else 1):
        _fetch(url, partial)
        if _matches(partial, algorithm, digest):
            return
        partial.unlink()
    raise OSError(f"wrong {algorithm} checksum")


def download(urls: Sequence[str], path: Path, algorithm: str, digest: str) -> Path:
    """Make sure that `path` holds the file with this checksum, trying each mirror in turn."""
    if path.is_file() and _matches(path, algorithm, digest):
        return path
    stop_a_dry_run({path: urls[0]})
    partial, cause = Path(f"{path}.part"), ""
    with writing_alone(path):
        if path.is_file():
            if _matches(path, algorithm, digest):
                return path
            raise ValueError(f"{path} has the wrong {algorithm} checksum; delete it to have it downloaded again")
        for url in urls:
            try:
                _fetch_whole(url, partial, algorithm, digest)
                return partial.replace(path)
            except (OSError, http.client.HTTPException) as error:
                cause = str(error)
    kept = f" The same command continues from {_size(partial) / 1e6:.1f} MB." if _size(partial) else ""
    raise ValueError(
        f"can't download {urls[0]} ({cause}).{kept} Put that file at {path}; PSGD_BENCH_DATA moves the folder"
    )
