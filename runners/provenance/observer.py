"""Hooks that fill the ledger: Python's audit events, and wrappers for what raises none.

They are installed when a suite first names code that isn't built in, so built-in trials pay nothing.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

from psgd_bench.runners.provenance import contents
from psgd_bench.runners.provenance.ledger import LEDGER, Reader
from psgd_bench.runners.provenance.names import Kind
from psgd_bench.runners.provenance.stamps import PER_WORKER_VARIABLE
from psgd_bench.suites.plugins import homes, importing
from psgd_bench.suites.plugins.importing import UserFile, user_files

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
_MEMORY_FOLDER = "/dev/shm/"  # People keep data here.
# These read source for tracebacks, or keep caches that don't change a result.
_BYSTANDERS = (
    *("linecache", "inspect", "traceback", "warnings", "tempfile", "platform", "importlib.metadata", "ctypes.util"),
    *("torch._dynamo", "torch._inductor", "torch._functorch", "torch.cuda", "triton"),
    "psgd_bench.suites.plugins",
)
_BYSTANDER_PREFIXES = tuple(f"{name}." for name in _BYSTANDERS)
# torch reads the second in every step of its optimizers.
_OF_NO_INTEREST = {PER_WORKER_VARIABLE, "PYTORCH_NVML_BASED_CUDA_CHECK"}
# Modules that read a variable on their caller's behalf.
_ASKING_FOR_VARIABLES = {
    "os",
    "collections.abc",
    "_collections_abc",
    "posixpath",
    "ntpath",
    "pathlib",
    "pathlib._local",
    "string",
}
_HARNESS = "psgd_bench.runners"
_WRITING = os.O_WRONLY | os.O_TRUNC | os.O_CREAT | os.O_APPEND
# The functions through which a `stat` asks only whether something is there, and not for its size or age.
_ASKING_PRESENCE = {"exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink"}
# Those in which it only serves to spell a path or to make a folder.
_INCIDENTAL = {"realpath", "_joinrealpath", "resolve", "makedirs", "mkdir"}


@dataclass
class Scope:
    """The trial at hand. `paths` are its options' texts as absolute paths, and `roots` the readers that it names."""

    texts: frozenset[str] = frozenset()
    paths: frozenset[str] = frozenset()
    roots: tuple[Reader, ...] = ()


@dataclass
class _Callers:
    """Who is on the stack. The first two fields are about the frames below the innermost reader."""

    functions: set[str] = field(default_factory=set)
    through_package: bool = False
    readers: list[Reader] = field(default_factory=list)
    at_import: bool = False


class _Thread(threading.local):
    paused = False


_thread = _Thread()
_scope = Scope()
# Installed packages that suites name a class in.
_named_packages: set[str] = set()


@contextmanager
def paused() -> Iterator[None]:
    before, _thread.paused = _thread.paused, True
    try:
        yield
    finally:
        _thread.paused = before


@contextmanager
def within(scope: Scope) -> Iterator[None]:
    global _scope
    before, _scope = _scope, scope
    try:
        yield
    finally:
        _scope = before


def _is_import_machinery(frame: FrameType) -> bool:
    # pkgutil.get_data reads data through a loader.
    return frame.f_code.co_filename.startswith("<frozen importlib") and frame.f_code.co_name != "get_data"


def _reader_of(frame: FrameType) -> Reader | None:
    if frame.f_code.co_filename in user_files:
        return frame.f_code.co_filename
    top = str(frame.f_globals.get("__name__")).partition(".")[0]
    return top if top in _named_packages else None


def _callers(frame: FrameType | None, through_imports: bool = False, of_thread: bool = True) -> _Callers:
    """The readers on the stack, out to the harness or to a module that is being imported."""
    found = _Callers()
    while frame:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if reader := _reader_of(frame):
            found.readers.append(reader)
            if code.co_name == "<module>":
                found.at_import = True
                return found
        elif module.startswith(_HARNESS) and module != __name__:
            return found
        elif not found.readers:
            is_bystander = f"{module}.".startswith(_BYSTANDER_PREFIXES)
            if not through_imports and (is_bystander or _is_import_machinery(frame)):
                return found
            found.functions.add(code.co_name)
            found.through_package |= module.partition(".")[0] not in sys.stdlib_module_names and module != __name__
        frame = frame.f_back
    main = threading.main_thread()
    if not found.readers and of_thread and threading.current_thread() is not main:
        # A library's thread works for whoever is waiting for it, or else for any part of the trial.
        waiting = _callers(sys._current_frames().get(main.ident or 0), through_imports=True, of_thread=False)
        found.readers = waiting.readers or list(_scope.roots)
    return found


def _absolute(path: Any) -> str | None:
    """None for a descriptor, and for what belongs to the system or to a library."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    try:
        absolute = os.path.abspath(os.fsdecode(path))
    except (OSError, TypeError):
        return None
    is_system = absolute.startswith(_SYSTEM_FOLDERS) and not absolute.startswith(_MEMORY_FOLDER)
    return absolute if not is_system and "\0" not in absolute and homes.is_users(absolute + os.sep) else None


def _note_read(kind: Kind, path: str, callers: _Callers) -> None:
    if not callers.readers or (kind is not Kind.FILE and contents.is_output(path)):
        return
    option = None
    if not callers.at_import:
        naming = [named for named in _scope.paths if path == named or path.startswith(named + os.sep)]
        option = max(naming, key=len, default=None)
    LEDGER.look((kind, path))
    LEDGER.note(callers.readers, (kind, path), option)


def _read(kind: Kind, path: Any) -> None:
    if absolute := _absolute(path):
        _note_read(kind, absolute, _callers(sys._getframe()))


def _written(path: Any, keeps: bool = True) -> None:
    if (absolute := _absolute(path)) and _callers(sys._getframe()).readers:
        LEDGER.wrote(absolute, keeps)


def _opened(path: Any, _mode: Any, flags: int) -> None:
    if flags & _WRITING:
        _written(path, keeps=not flags & os.O_APPEND)
    else:
        _read(Kind.FILE, path)


def _renamed(source: Any, target: Any, *_: Any) -> None:
    _written(source, keeps=False)
    _written(target)


def _made_folder(path: Any, *_: Any) -> None:
    if (absolute := _absolute(path)) and not os.path.isdir(absolute):
        _written(absolute)


def _handed_over(*arguments: Any) -> None:
    """Another program or a C library takes over. Any word that it is given may name a file that it reads."""
    callers = _callers(sys._getframe())
    LEDGER.opaque.update(callers.readers)
    given = [item for value in arguments for item in (value if isinstance(value, list | tuple) else [value])]
    texts = [os.fsdecode(item) for item in given if isinstance(item, str | bytes | os.PathLike)]
    for word in {*texts, *(word.strip("'\"") for text in texts for word in text.split())}:
        if (path := _absolute(word)) and os.path.isfile(path) and not os.path.samefile(path, sys.executable):
            _note_read(Kind.FILE, path, callers)


def _probed(path: Any, asks_presence: bool) -> None:
    absolute = _absolute(path)
    if absolute is None or absolute in user_files:
        return
    callers = _callers(sys._getframe())
    if callers.readers and not callers.functions & _INCIDENTAL:
        # A package that checks for a file may go on to read it from C.
        only_presence = (asks_presence or callers.functions & _ASKING_PRESENCE) and not callers.through_package
        _note_read(Kind.PATH if only_presence or not os.path.isfile(absolute) else Kind.FILE, absolute, callers)


_AUDITED: dict[str, Callable[..., None]] = {
    "open": _opened,
    "os.listdir": lambda path: _read(Kind.LISTING, "." if path is None else path),
    "os.scandir": lambda path: _read(Kind.LISTING, "." if path is None else path),
    "os.rename": _renamed,
    "os.mkdir": _made_folder,
    "os.remove": lambda path, *_: _written(path, keeps=False),
    "os.rmdir": lambda path, *_: _written(path, keeps=False),
    "shutil.rmtree": lambda path, *_: _written(path, keeps=False),
    "subprocess.Popen": lambda _program, arguments, *_: _handed_over(arguments),
    "os.posix_spawn": lambda _program, arguments, *_: _handed_over(arguments),
    "os.system": _handed_over,
    "os.fork": _handed_over,
    "ctypes.dlopen": _handed_over,
    "ctypes.dlsym": lambda *_: _handed_over(),
    "sqlite3.connect": _handed_over,
}


def _unobserved(handler: Callable[..., None], *arguments: Any) -> None:
    """The handlers look at files themselves."""
    if not _thread.paused:
        with paused():
            handler(*arguments)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _AUDITED:
        _unobserved(_AUDITED[event], *arguments)


def _wrap_probe(name: str) -> None:
    plain = getattr(os, name)

    @functools.wraps(plain)
    def probe(path: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("dir_fd") is None:
            _unobserved(_probed, path, name == "access")
        return plain(path, *arguments, **options)

    setattr(os, name, probe)
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if plain in abilities:
            abilities.add(probe)


def _variable_read(name: str | bytes) -> None:
    """Libraries read many variables for their own ends, so only those count that the code asks for itself."""
    if name in _OF_NO_INTEREST:
        return
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__") in _ASKING_FOR_VARIABLES:
        frame = frame.f_back
    if frame and _reader_of(frame) and not _thread.paused:
        LEDGER.note(_callers(frame).readers, (Kind.VARIABLE, os.fsdecode(name)))


def _wrap_environment() -> None:
    mapping: Any = type(os.environ)
    plain_get, plain_iterate = mapping.__getitem__, mapping.__iter__

    def __getitem__(self: Any, name: Any) -> Any:
        if isinstance(name, str | bytes):
            _variable_read(name)
        return plain_get(self, name)

    def __iter__(self: Any) -> Any:
        _variable_read("")
        return plain_iterate(self)

    mapping.__getitem__, mapping.__iter__ = __getitem__, __iter__


def _option_naming(module: str, callers: _Callers) -> str | None:
    naming = [] if callers.at_import else [text for text in _scope.texts if text and module.endswith(text)]
    return max(naming, key=len, default=None)


def note_module(reader: Reader, module: ModuleType | None, option: str | None = None) -> None:
    path = getattr(module, "__dict__", {}).get("__file__") or ""
    if path in user_files:
        LEDGER.note([reader], (Kind.CODE, path), option)
    elif homes.is_users(path):  # A compiled extension.
        LEDGER.note([reader], (Kind.FILE, path), option)
        LEDGER.opaque.add(reader)


def _defining_module(name: str, member: str) -> str:
    """Where in the same library the member of a module comes from. A package's front would stand for all of it."""
    value = getattr(sys.modules.get(name), member, None)
    defining = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    is_near = isinstance(defining, str) and defining.startswith(f"{name}.") and defining in sys.modules
    return str(defining) if is_near else name


class _ImportListener(importing.Listener):
    def __init__(self) -> None:
        self._heard: set[tuple[str, str, tuple[str, ...]]] = set()

    def compiled(self, file: UserFile, caller: FrameType) -> None:
        callers = _callers(caller, through_imports=True)
        stem = file.path.removesuffix(".py").removesuffix(f"{os.sep}__init__")
        option = _option_naming(stem, callers) or _option_naming(file.path, callers)
        LEDGER.note(callers.readers[:1], (Kind.CODE, file.path), option)

    def imported(self, importer: UserFile, name: str, members: Sequence[str], caller: FrameType | None) -> None:
        if caller is None:  # A statement in a step runs again and again.
            if (statement := (importer.path, name, tuple(members))) in self._heard:
                return
            self._heard.add(statement)
        option = _option_naming(name, _callers(caller, through_imports=True)) if caller else None
        reader, parts = importer.path, name.split(".")
        LEDGER.note([reader], (Kind.IMPORT, f"{name}@{importer.home.folder or ''}"), option)
        if homes.is_users_module(getattr(sys.modules.get(parts[0]), "__spec__", None)):
            listed = getattr(sys.modules.get(name), "__all__", ()) if "*" in members else members
            inner = [f"{name}.{member}" for member in listed] if hasattr(sys.modules.get(name), "__path__") else []
            for module in inner:  # One that is absent now may be there next time.
                LEDGER.note([reader], (Kind.IMPORT, f"{module}@{importer.home.folder or ''}"), option)
            for module in [*(".".join(parts[:end]) for end in range(1, len(parts) + 1)), *inner]:
                note_module(reader, sys.modules.get(module), option)
        elif parts[0] == "multiprocessing" or name.startswith("concurrent.futures.process"):
            LEDGER.opaque.add(reader)
        elif name in sys.modules and parts[0] != "torch" and parts[0] not in sys.stdlib_module_names:
            for module in {_defining_module(name, member) for member in members} or {name}:
                LEDGER.note([reader], (Kind.MODULE, module), option)


@functools.cache
def install() -> None:
    homes.library_folders()
    importing.listener = _ImportListener()
    for name in ("stat", "lstat", "access"):
        _wrap_probe(name)
    _wrap_environment()
    sys.addaudithook(_audit)


def watch_package(top: str) -> None:
    """Note what an installed package reads, as for a user's file."""
    _named_packages.add(top)
