"""What can go wrong with stored files, and its real cause in words."""

import errno
import os
import sqlite3
from pathlib import Path


class StoreError(ValueError):
    """A store or baseline that can't be used as it is."""


class NoStore(StoreError):
    """There is no store yet, or its creation was interrupted."""


class DamagedStore(StoreError):
    """A value in the store isn't what was written."""


class WriteError(RuntimeError):
    """Something couldn't be written or reached."""


def refuse_newer(path: Path, version: int, known: int) -> None:
    if version > known:
        raise StoreError(f"{path} has format {version}, newer than this release reads ({known}): upgrade psgd-bench")


def is_locked(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))


def _may_be_full(error: BaseException) -> bool:
    if isinstance(error, sqlite3.Error):  # SQLite reports a quota or a size limit as a failed write.
        return getattr(error, "sqlite_errorname", "") in ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_FSYNC")
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_error(path: Path, error: BaseException, folder: Path) -> WriteError:
    """Why `path`, in the results folder `folder`, couldn't be written."""
    intact = "Stored results are intact, and the same command continues"
    if not folder.is_dir():
        cause = f"the folder {folder} was deleted or moved during the run"
    elif getattr(error, "sqlite_errorname", "") == "SQLITE_READONLY_DBMOVED":
        cause = "it was deleted, moved or replaced during the run"
    elif is_locked(error):
        cause = f"another program has locked it; close that program. {intact}"
    elif _may_be_full(error):
        cause = f"{error}. Is the disk full? {intact}"
    elif not all(os.access(place, os.W_OK) for place in (folder, path) if place.exists()):
        cause = "it or its folder is read-only"
    else:
        cause = str(error)
    return WriteError(f"can't write {path}: {cause}")
