"""A forked process, such as a DataLoader's worker, has a ledger of its own. This brings its notes home."""

import os
import pickle
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import IO, Any

from psgd_bench.runners.provenance.ledger import LEDGER, Ledger
from psgd_bench.runners.provenance.names import Kind
from psgd_bench.suites.plugins import homes
from psgd_bench.suites.plugins.importing import UserFile, user_files

_FORWARDED = (Ledger.note, Ledger.note_opaque, Ledger.look, Ledger.wrote)
_collected = 0  # bytes of the spool


@cache
def _spool() -> IO[bytes]:
    """Children append a line for each note. It has no name, and goes with the last process that holds it."""
    return tempfile.TemporaryFile("a+b", buffering=0)


def _forwarding(method: Callable[..., None]) -> Callable[..., None]:
    sent: set[bytes] = set()

    def forward(*arguments: Any, **options: Any) -> None:
        line = pickle.dumps((method, arguments, options)).hex().encode() + b"\n"
        if line not in sent:
            sent.add(line)
            _spool().write(line)

    return forward


def _in_child() -> None:
    for method in _FORWARDED:
        setattr(LEDGER, method.__name__, _forwarding(method))


def install() -> None:
    if hasattr(os, "register_at_fork"):
        _spool()
        os.register_at_fork(after_in_child=_in_child)


def collect() -> None:
    """Add to the ledger what children have noted since the last time."""
    global _collected
    if not _spool.cache_info().currsize:
        return
    descriptor = _spool().fileno()
    *lines, _unfinished = os.pread(descriptor, os.fstat(descriptor).st_size - _collected, _collected).split(b"\n")
    _collected += sum(len(line) + 1 for line in lines)
    for line in dict.fromkeys(lines):
        method, arguments, options = pickle.loads(bytes.fromhex(line.decode()))
        if method is Ledger.note and arguments[1][0] is Kind.CODE:
            _adopt(arguments[1][1])
        method(LEDGER, *arguments, **options)


def _adopt(path: str) -> None:
    """A module that only a child has imported."""
    if path not in user_files:
        source = Path(path).read_bytes() if os.path.isfile(path) else None
        user_files[path] = UserFile(path, source, homes.home_around(path))
