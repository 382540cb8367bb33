"""On whose behalf something is read, as told by the stack and by the trial at hand."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType

from psgd_bench.runners.provenance.ledger import Reader
from psgd_bench.suites.plugins.importing import user_files

# These read source for tracebacks, or keep caches that don't change a result.
_BYSTANDERS = (
    *("linecache", "inspect", "traceback", "warnings", "tempfile", "platform", "importlib.metadata", "ctypes.util"),
    *("torch._dynamo", "torch._inductor", "torch._functorch", "torch.cuda", "triton"),
    "psgd_bench.suites.plugins",
)
_BYSTANDER_PREFIXES = tuple(f"{name}." for name in _BYSTANDERS)
_HARNESS = "psgd_bench.runners"
_DATASET_PROBLEM = "psgd_bench.suites.datasets"


@dataclass
class Scope:
    """The trial at hand. `paths` are its options' texts as absolute paths, and `roots` the readers that it names."""

    texts: frozenset[str] = frozenset()
    paths: frozenset[str] = frozenset()
    roots: tuple[Reader, ...] = ()


@dataclass
class Callers:
    """Who is on the stack. The first two fields are about the frames below the innermost reader."""

    functions: set[str] = field(default_factory=set)
    through_package: bool = False
    readers: list[Reader] = field(default_factory=list)
    at_import: bool = False


_scope = Scope()
# Installed packages that suites name a class in.
_named_packages: set[str] = set()


def watch_package(top: str) -> None:
    """Note what an installed package reads, as for a user's file."""
    _named_packages.add(top)


def scope() -> Scope:
    return _scope


@contextmanager
def within(inner: Scope) -> Iterator[None]:
    global _scope
    before, _scope = _scope, inner
    try:
        yield
    finally:
        _scope = before


def _is_import_machinery(frame: FrameType) -> bool:
    # pkgutil.get_data reads data through a loader.
    return frame.f_code.co_filename.startswith("<frozen importlib") and frame.f_code.co_name != "get_data"


def reader_of(frame: FrameType) -> Reader | None:
    if frame.f_code.co_filename in user_files:
        return frame.f_code.co_filename
    top = str(frame.f_globals.get("__name__")).partition(".")[0]
    return top if top in _named_packages else None


def callers_of(frame: FrameType | None, through_imports: bool = False, of_thread: bool = True) -> Callers:
    """The readers on the stack, out to the harness or to a module that is being imported."""
    found = Callers()
    while frame:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if reader := reader_of(frame):
            found.readers.append(reader)
            if code.co_name == "<module>":
                found.at_import = True
                return found
        elif module.startswith(__package__):
            pass  # The hooks themselves.
        elif module.startswith(_HARNESS):
            return found
        elif module == _DATASET_PROBLEM and not found.readers:
            found.readers += _scope.roots[:1]  # A library's Dataset reads for the problem, which is the first part.
        elif not found.readers:
            is_bystander = f"{module}.".startswith(_BYSTANDER_PREFIXES)
            if not through_imports and (is_bystander or _is_import_machinery(frame)):
                return found
            found.functions.add(code.co_name)
            found.through_package |= module.partition(".")[0] not in sys.stdlib_module_names
        frame = frame.f_back
    main = threading.main_thread()
    if not found.readers and of_thread and threading.current_thread() is not main:
        # A library's thread works for whoever is waiting for it, or else for any part of the trial.
        waiting = callers_of(sys._current_frames().get(main.ident or 0), through_imports=True, of_thread=False)
        found.readers = waiting.readers or list(_scope.roots)
    return found
