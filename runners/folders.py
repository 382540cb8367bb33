"""The folders of a run: its own, which it locks, and those that it only reads."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from psgd_bench.results.formatting import file_stem
from psgd_bench.results.storage.errors import NoStore, StoreError
from psgd_bench.results.storage.folder import LOCK
from psgd_bench.results.storage.store import Store
from psgd_bench.suites.format.schema import Suite

_MAX_NAME_BYTES = 200  # File systems allow 255.


def default_folder(suite: Suite) -> Path:
    is_plain = suite.name[0] not in ".-" and all(c.isalnum() or c in "_-. " for c in suite.name)
    return Path("runs") / (
        suite.name if is_plain and len(suite.name.encode()) < _MAX_NAME_BYTES else file_stem(suite.name)
    )


def locked(folder: Path) -> AbstractContextManager[object]:
    """For one writer at a time. The system frees the lock when its process dies."""
    from filelock import FileLock, Timeout

    try:
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / LOCK, timeout=0).acquire()
    except Timeout:
        raise StoreError(f"another psgd-bench is running in {folder}; wait for it, or use another --out") from None
    except OSError as error:
        raise StoreError(f"can't use {folder} for results: {error.strerror}") from None


@contextmanager
def exclusive_store(folder: Path) -> Iterator[Store]:
    with locked(folder), Store(folder, create=True) as store:
        yield store


@contextmanager
def stores_to_reuse(folders: Iterable[Path], own: Path, rerun: bool) -> Iterator[list[Store]]:
    """The run's own folder is left out, so that `--reuse runs/*` works."""
    distinct = {folder.resolve(): folder for folder in folders}
    if distinct and rerun:
        raise StoreError("--rerun runs every trial, so it can't go with --reuse")
    distinct.pop(own.resolve(), None)
    with ExitStack() as cleanup:
        try:
            stores = [cleanup.enter_context(Store(folder, read_only=True)) for folder in distinct.values()]
        except NoStore as error:
            raise StoreError(f"--reuse: {error}") from None
        yield stores
