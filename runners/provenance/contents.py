"""Digests of files and folders. They leave out what a run writes itself, and what editors and Python scatter."""

import contextlib
import hashlib
import json
import os
import stat
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from psgd_bench.results.storage.folder import OUTPUTS, STORE
from psgd_bench.results.storage.records import digest
from psgd_bench.runners.provenance.names import Kind

ABSENT = "absent"
# Past this, sizes and times of change stand for the content: every worker would take seconds to read it all.
MAX_HASHED_BYTES = 2**30
# Past this, a file is hashed once and not in every run: fifty shards below the limit above make 10 GB.
MIN_REMEMBERED_BYTES = 2**24
# On the coarsest file systems, a file can change twice within this and keep its times.
_CLOCK_TICK_NS = 2 * 10**9
# How deep a results folder may lie in a folder that holds nothing else, as in runs/NAME.
_OUTPUT_DEPTH = 3

# Whatever changes when a file does.
Signature = tuple[int, int, int, int]


def presence(path: str) -> str:
    return "folder" if os.path.isdir(path) else "other" if os.path.exists(path) else ABSENT


def signature(path: str) -> Signature | None:
    """None for anything but a regular file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return (found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino) if stat.S_ISREG(found.st_mode) else None


def _read_digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]


def _remembered_digest(path: str, now: Signature) -> str:
    """From a note in the data folder, for as long as the file keeps its signature."""
    from psgd_bench.suites.data.downloads import data_folder  # Scripts load this module too, and need none of that.

    # The folder is hidden, so it is no part of any digest. It is safe to delete.
    note = data_folder() / ".digests" / digest(os.path.realpath(path))
    with contextlib.suppress(OSError, ValueError):
        then, found = json.loads(note.read_bytes())
        if then == list(now):
            return found
    is_settled, found = time.time_ns() - now[2] > _CLOCK_TICK_NS, _read_digest(path)
    if is_settled and signature(path) == now:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps([now, found]))
    return found


@cache
def _hashed(path: str, now: Signature) -> str:
    return _remembered_digest(path, now) if now[0] > MIN_REMEMBERED_BYTES else _read_digest(path)


def file_digest(path: str) -> str:
    if (now := signature(path)) is None:
        return presence(path)
    try:
        return digest(now[:2]) if now[0] > MAX_HASHED_BYTES else _hashed(path, now)
    except OSError:
        return "unreadable"


def _is_written_by_run(path: str) -> bool:
    folder, name = os.path.split(path)
    return name in OUTPUTS and os.path.isfile(os.path.join(folder, STORE))


def _holds_only_outputs(folder: str, depth: int = _OUTPUT_DEPTH) -> bool:
    found = False
    with contextlib.suppress(OSError), os.scandir(folder) as inside:
        for entry in inside:
            if _is_written_by_run(entry.path) or (
                depth and entry.is_dir() and _holds_only_outputs(entry.path, depth - 1)
            ):
                found = True
            elif not entry.name.startswith("."):
                return False
    return found


def is_output(path: str) -> bool:
    """Whether this is, or lies in, something that a run writes, or is a folder with nothing else."""
    inner = path
    while inner != (outer := os.path.dirname(inner)):
        if _is_written_by_run(inner):
            return True
        inner = outer
    return _holds_only_outputs(path)


def entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        kept = [entry for entry in found if not entry.name.startswith(".") and entry.name != "__pycache__"]
    kept = [entry for entry in kept if not _is_written_by_run(entry.path)]
    return sorted((e for e in kept if not (e.is_dir() and _holds_only_outputs(e.path))), key=lambda e: e.name)


def listing_digest(folder: str) -> str:
    try:
        return digest([entry.name for entry in entries(folder)])
    except OSError:
        return presence(folder)


def _files_below(folder: str, seen: set[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in seen:  # Links may form a loop.
        return
    seen.add(real)
    with contextlib.suppress(OSError):
        for entry in entries(folder):
            if entry.is_dir():
                yield from _files_below(entry.path, seen)
            elif not entry.name.endswith(".py"):  # Code counts by what it does, where it is used.
                yield entry.path


def tree_signatures(folder: str) -> dict[str, Signature | None]:
    return {path: signature(path) for path in _files_below(folder, set())}


def tree_digest(folder: str) -> str:
    """Of the names and contents of all the files below the folder."""
    signatures = tree_signatures(folder)
    is_large = sum(found[0] for found in signatures.values() if found) > MAX_HASHED_BYTES
    return digest(
        [
            (path.removeprefix(folder), found and found[:2] if is_large else file_digest(path))
            for path, found in signatures.items()
        ]
    )


DIGESTS: dict[str, Callable[[str], str]] = {
    Kind.FILE: file_digest,
    Kind.LISTING: listing_digest,
    Kind.TREE: tree_digest,
}
# These read no file, and change whenever the digest does.
SIGNATURES: dict[str, Callable[[str], Any]] = DIGESTS | {Kind.FILE: signature, Kind.TREE: tree_signatures}
