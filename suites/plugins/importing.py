"""Imports by users' code: each home gets its own modules, and each file remembers what it has imported.

Python has one table of modules, and two homes may each have a `helpers.py`. So before an import, the importer's
module of that name is put in the table, and any other is set aside.
"""

import builtins
import importlib
import importlib.util
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from psgd_bench.suites.plugins import homes
from psgd_bench.suites.plugins.homes import Home


@dataclass(eq=False)
class UserFile:
    """A user's module. `source` is as this process first read it, which is what it runs whatever is edited later."""

    path: str
    source: bytes
    home: Home
    # The names that it has imported, well or not, and the files that it has run by any route.
    imported: set[str] = field(default_factory=set)
    ran: set[str] = field(default_factory=set)


user_files: dict[str, UserFile] = {}
# The homes whose imports are under way, innermost last.
_acting: list[Home] = []
# Top-level names that some home has a module of its own for, and whether a library has that name too.
_claimed: dict[str, bool] = {}
# By top-level name and origin, the modules that are set aside.
_aside: dict[tuple[str, str | None], dict[str, ModuleType]] = {}


def user_file(path: str, home: Home) -> UserFile:
    if path not in user_files:
        user_files[path] = UserFile(path, Path(path).read_bytes(), home)
    return user_files[path]


def _loaded() -> Iterator[tuple[dict[str, ModuleType], str, str]]:
    """For each of users' modules, the table that has it, its name and its file."""
    for table in (sys.modules, *_aside.values()):
        for name, module in list(table.items()):
            if type(module) is ModuleType and (path := vars(module).get("__file__")) in user_files:
                yield table, name, path


def user_modules() -> dict[str, ModuleType]:
    return {path: table[name] for table, name, path in _loaded()}


def forget_modules(kept: Container[str]) -> None:
    """Users' modules will run anew when they are next imported, but for the files in `kept`."""
    for table, name, path in _loaded():
        if path not in kept:
            del table[name]
            package, _, member = name.rpartition(".")
            if package in table:
                vars(table[package]).pop(member, None)


def _origin_of(module: ModuleType | None) -> str | None:
    return homes.origin(getattr(module, "__spec__", None))


def _bring_forward(top: str, wanted: str | None) -> None:
    present = _origin_of(sys.modules.get(top))
    if top in sys.modules and present != wanted:
        names = [name for name in list(sys.modules) if name == top or name.startswith(f"{top}.")]
        _aside[top, present] = {name: sys.modules.pop(name) for name in names}
    if top not in sys.modules:
        sys.modules.update(_aside.pop((top, wanted), {}))


def _run(top: str, spec: ModuleSpec) -> None:
    sys.modules[top] = module = importlib.util.module_from_spec(spec)
    try:
        if spec.loader:
            spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(top, None)
        raise


def _is_planted(top: str) -> bool:
    """Whether code has put a module of its own making in the table, which Python would then give to any import."""
    if top not in sys.modules:
        return False
    origin = _origin_of(sys.modules[top])
    return origin is None or (top not in _claimed and homes.is_users(origin))


@contextmanager
def as_seen_from(home: Home, top: str) -> Iterator[None]:
    """Within this, importing `top` gives the home's module of that name."""
    homes.note_path_changes(home)
    if _is_planted(top):
        yield
        return
    spec = home.find(top)
    wanted = homes.origin(spec)
    is_own = top != "__main__" and homes.is_users_module(spec)
    if spec is None and (top in _claimed or (top not in sys.modules and homes.find_in(top, homes.folders()))):
        raise ModuleNotFoundError(f"No module named {top!r}", name=top)  # Only another home has it.
    if not is_own and top not in _claimed:
        yield
        return
    if top not in _claimed:
        installed = homes.find_installed(top)
        _claimed[top] = installed is not None and not homes.is_users_module(installed)
    _bring_forward(top, wanted)
    try:
        if spec and is_own and top not in sys.modules:
            _run(top, spec)
        yield
    finally:
        if is_own and _claimed[top]:  # The harness and other libraries go on with the installed one.
            _bring_forward(top, homes.origin(homes.NOWHERE.find(top)))


def nearest_user(frame: FrameType | None) -> UserFile | None:
    """The user's file that a library is working for, unless that library is only being imported."""
    while frame and frame.f_code.co_filename not in user_files and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return user_files.get(frame.f_code.co_filename) if frame else None


def _importer(caller: FrameType, top: str) -> UserFile | None:
    """Whose import this is. Libraries such as pickle import users' modules for them, but keep their own."""
    if file := user_files.get(caller.f_code.co_filename):
        return file
    may_be_users = not _claimed[top] if top in _claimed else top not in sys.modules
    file = nearest_user(caller) if may_be_users else None
    installed = homes.find_installed(top) if file else None
    return None if installed and not homes.is_users_module(installed) else file


def _import_for(caller: FrameType, name: str, members: Sequence[str], do_import: Callable[[], Any]) -> Any:
    top = name.partition(".")[0]
    if (file := _importer(caller, top)) is None:
        return do_import()
    file.imported.update([f"{name}.{member}" for member in members] or [name])
    _acting.append(file.home)
    try:
        with as_seen_from(file.home, top):
            module = do_import()
    finally:
        _acting.pop()
    if "*" in members:
        file.imported.update(f"{name}.{member}" for member in getattr(module, "__all__", ()))
    return module


@cache
def _install() -> None:
    plain_import, plain_import_module = builtins.__import__, importlib.import_module
    plain_get_code = SourceFileLoader.get_code

    def __import__(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        # torch imports within its steps, so the common case looks at no frames.
        is_librarys = globals and globals.get("__file__") not in user_files
        if is_librarys and (level or (name in sys.modules and name.partition(".")[0] not in _claimed)):
            return plain_import(name, globals, locals, fromlist, level)
        absolute = importlib.util.resolve_name("." * level + name, (globals or {}).get("__package__"))
        do_import = partial(plain_import, name, globals, locals, fromlist, level)
        return _import_for(sys._getframe(1), absolute, fromlist or (), do_import)

    def import_module(name: str, package: str | None = None) -> ModuleType:
        absolute = importlib.util.resolve_name(name, package)
        return _import_for(sys._getframe(1), absolute, (), partial(plain_import_module, absolute))

    def get_code(loader: SourceFileLoader, fullname: str) -> Any:
        """Users' files skip the bytecode cache, which misses an edit that keeps the size and the second."""
        if not homes.is_users(loader.path):
            return plain_get_code(loader, fullname)
        asker = nearest_user(sys._getframe(1))
        if asker:
            asker.ran.add(loader.path)
        home = _acting[-1] if _acting else asker.home if asker else homes.NOWHERE
        return loader.source_to_code(user_file(loader.path, home).source, loader.path)

    builtins.__import__ = __import__
    importlib.import_module = import_module
    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


@contextmanager
def on_behalf_of(home: Home) -> Iterator[None]:
    """Users' modules that first run within this belong to that home."""
    _install()
    homes.note_path_changes(homes.NOWHERE)
    _acting.append(home)
    try:
        yield
    finally:
        _acting.pop()
        homes.note_path_changes(home)
