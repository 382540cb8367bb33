"""Hooks that fill the ledger: Python's audit events, and wrappers for what raises none.

They are installed when a suite first names code that isn't built in, so built-in trials pay nothing.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from psgd_bench.runners.provenance import contents, forks
from psgd_bench.runners.provenance.callers import Callers, callers_of, reader_of, scope
from psgd_bench.runners.provenance.imports import ImportListener
from psgd_bench.runners.provenance.ledger import LEDGER
from psgd_bench.runners.provenance.names import Kind
from psgd_bench.runners.provenance.stamps import PER_WORKER_VARIABLE
from psgd_bench.suites.plugins import homes, importing
from psgd_bench.suites.plugins.importing import user_files

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
_MEMORY_FOLDER = "/dev/shm/"  # People keep data here.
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
_WRITING = os.O_WRONLY | os.O_TRUNC | os.O_CREAT | os.O_APPEND
# The functions through which a `stat` asks only whether something is there, and not for its size or age.
_ASKING_PRESENCE = {"exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink"}
# Those in which it only serves to spell a path or to make a folder.
_INCIDENTAL = {"realpath", "_joinrealpath", "resolve", "makedirs", "mkdir"}


class _Thread(threading.local):
    paused = False


_thread = _Thread()


@contextmanager
def paused() -> Iterator[None]:
    before, _thread.paused = _thread.paused, True
    try:
        yield
    finally:
        _thread.paused = before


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


def _note_read(kind: Kind, path: str, callers: Callers, opens: bool = False) -> None:
    if not callers.readers or (kind is not Kind.FILE and contents.is_output(path)):
        return
    option = None
    if not callers.at_import:
        naming = [named for named in scope().paths if path == named or path.startswith(named + os.sep)]
        option = max(naming, key=len, default=None)
    LEDGER.look((kind, path), opens)
    LEDGER.note(callers.readers, (kind, path), option)


def _read(kind: Kind, path: Any) -> None:
    if absolute := _absolute(path):
        _note_read(kind, absolute, callers_of(sys._getframe()), opens=kind is Kind.FILE)


def _written(path: Any, keeps: bool = True, is_folder: bool = False) -> None:
    if (absolute := _absolute(path)) and callers_of(sys._getframe()).readers:
        LEDGER.wrote(absolute, keeps, is_folder)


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
        _written(absolute, is_folder=True)


def _made_temporary(path: Any) -> None:
    if absolute := _absolute(path):
        LEDGER.wrote(absolute, keeps=False)


def _handed_over(*arguments: Any) -> None:
    """Another program or a C library takes over. Any word that it is given may name a file that it reads."""
    callers = callers_of(sys._getframe())
    LEDGER.note_opaque(callers.readers)
    given = [item for value in arguments for item in (value if isinstance(value, list | tuple) else [value])]
    texts = [os.fsdecode(item) for item in given if isinstance(item, str | bytes | os.PathLike)]
    for word in {*texts, *(word.strip("'\"") for text in texts for word in text.split())}:
        if (path := _absolute(word)) and os.path.isfile(path) and not os.path.samefile(path, sys.executable):
            _note_read(Kind.FILE, path, callers, opens=True)


def _probed(path: Any, asks_presence: bool = False) -> None:
    absolute = _absolute(path)
    if absolute is None or absolute in user_files:
        return
    callers = callers_of(sys._getframe())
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
    "tempfile.mkdtemp": _made_temporary,
    "tempfile.mkstemp": _made_temporary,
    "os.remove": lambda path, *_: _written(path, keeps=False),
    "os.rmdir": lambda path, *_: _written(path, keeps=False),
    "shutil.rmtree": lambda path, *_: _written(path, keeps=False),
    "subprocess.Popen": lambda _program, arguments, *_: _handed_over(arguments),
    "os.posix_spawn": lambda _program, arguments, *_: _handed_over(arguments),
    "os.system": _handed_over,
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


def _wrap_save() -> None:
    """torch.save writes from C."""
    torch: Any = sys.modules["torch"]
    plain = torch.save

    @functools.wraps(plain)
    def save(obj: Any, f: Any, *arguments: Any, **options: Any) -> None:
        _unobserved(_written, f)
        with paused():
            plain(obj, f, *arguments, **options)

    torch.save = torch.serialization.save = save


def _wrap_probe(name: str, handler: Callable[[Any], None]) -> None:
    plain = getattr(os, name)

    @functools.wraps(plain)
    def probe(path: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("dir_fd") is None:
            _unobserved(handler, path)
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
    if frame and reader_of(frame) and not _thread.paused:
        LEDGER.note(callers_of(frame).readers, (Kind.VARIABLE, os.fsdecode(name)))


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


@functools.cache
def install() -> None:
    homes.library_folders()
    importing.listener = ImportListener()
    _wrap_probe("stat", _probed)
    _wrap_probe("lstat", _probed)
    _wrap_probe("access", functools.partial(_probed, asks_presence=True))
    _wrap_probe("readlink", functools.partial(_read, Kind.LINK))
    _wrap_save()
    forks.install()
    _wrap_environment()
    sys.addaudithook(_audit)
