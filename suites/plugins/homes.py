"""Whose a file is, and where a user's file finds the modules that it imports.

Each folder with a file that a suite names is a home. Its code finds what `python file.py` would find there.
"""

import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import BuiltinImporter, FrozenImporter, ModuleSpec, PathFinder

OURS = ("psgd", "psgd_bench")


def _with_real_paths(folders: Sequence[str]) -> tuple[str, ...]:
    return tuple({os.path.join(form(folder), "") for folder in folders for form in (os.path.abspath, os.path.realpath)})


@cache
def library_folders() -> tuple[str, ...]:
    """Of Python, installed packages and this project, each with a closing separator."""
    installed = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    psgd = importlib.util.find_spec("psgd")
    assert psgd and psgd.origin
    # In an editable install our root is a clone, where users keep files too. So only its packages count.
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    ours = [os.path.join(root, name) for name in ("common", "results", "runners", "suites")]
    return _with_real_paths([*installed, *site.getsitepackages(), os.path.dirname(psgd.origin), *ours])


def is_users(path: str | None) -> bool:
    """Whether this is a file of the user's, rather than of ours, Python's or an installed package's."""
    if not path or not os.path.isabs(path):
        return False
    if os.path.dirname(path.rstrip(os.sep)) in _homes and not os.path.isdir(
        path
    ):  # A suite may name a file that lies among ours.
        return True
    if path.startswith(library_folders()):
        return False
    return not any(f"{os.sep}{name}{os.sep}" in path for name in ("site-packages", "dist-packages"))


def origin(spec: ModuleSpec | None) -> str | None:
    """The module's file, or for a package without an __init__.py, its first folder."""
    if spec is None:
        return None
    return spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or []), None)


def is_users_module(spec: ModuleSpec | None) -> bool:
    """psgd_bench has no file of its own, and its folder may be a clone."""
    return spec is not None and spec.name != "psgd_bench" and is_users(origin(spec))


def find_in(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    """The last part of `name`, in those folders. Nothing is imported."""
    spec = PathFinder.find_spec(name.rpartition(".")[2], list(folders))
    if spec and spec.submodule_search_locations is not None:
        # A namespace package would otherwise follow sys.path, and take in other homes' folders of its name.
        spec.submodule_search_locations = list(spec.submodule_search_locations)
    return spec


@dataclass(eq=False)
class Home:
    """`first` and `last` are what its code has put at the start and the end of sys.path."""

    folder: str | None
    first: list[str] = field(default_factory=list)
    last: list[str] = field(default_factory=list)
    found: dict[str, ModuleSpec] = field(default_factory=dict)

    def find(self, top: str) -> ModuleSpec | None:
        """The top-level module of that name, as this home sees it."""
        if top not in self.found:
            shared = [home.folder for home in _shared if home.folder]
            spec = find_from(top, [*self.first, *filter(None, [self.folder])], [*self.last, *shared, *_added()])
            if spec is None:
                return None
            self.found[top] = spec
        return self.found[top]

    def holds(self, top: str) -> bool:
        path = origin(self.find(top))
        return bool(self.folder and path and path.startswith(_on_path(self.folder)) and is_users(path))


# For code that is installed, and so has no neighbours.
NOWHERE = Home(None)
_homes: dict[str | None, Home] = {None: NOWHERE}
_shared: list[Home] = []
_known_path: list[str] = []


def _on_path(folder: str) -> str:
    """The closing separator keeps it apart from the same folder as a user's code would add it."""
    return os.path.join(folder, "")


def _added() -> list[str]:
    return [entry for home in _homes.values() for entry in (*home.first, *home.last)]


def _forget_found() -> None:
    for home in _homes.values():
        home.found.clear()


def home_at(folder: str) -> Home:
    if folder not in _homes:
        note_path_changes(NOWHERE)
        _homes[folder] = Home(folder)
        # For what searches sys.path itself, such as a spawned process. Last, so that it shadows no library.
        sys.path.append(_on_path(folder))
        _known_path.append(_on_path(folder))
    return _homes[folder]


def share(home: Home) -> None:
    """Let every home find this one's modules, after its own and the installed ones."""
    if home not in _shared:
        _shared.append(home)
        _forget_found()


def folders() -> list[str]:
    return [folder for folder in _homes if folder]


def note_path_changes(home: Home) -> None:
    """Take what is new in sys.path as this home's doing."""
    if sys.path == _known_path:
        return
    if _known_path:
        known = [index for index, entry in enumerate(sys.path) if entry in _known_path]
        new = [(index, entry) for index, entry in enumerate(sys.path) if entry not in _known_path]
        home.first[:0] = [entry for index, entry in new if known and index < known[-1]]
        home.last += [entry for index, entry in new if not known or index > known[-1]]
    for each in _homes.values():
        each.first, each.last = ([entry for entry in own if entry in sys.path] for own in (each.first, each.last))
    _known_path[:] = sys.path
    _forget_found()


def find_installed(top: str) -> ModuleSpec | None:
    """The top-level module that Python would find if no user's code had been loaded."""
    not_installed = {*map(_on_path, folders()), *map(str, _added())}
    for finder in sys.meta_path:
        if finder is PathFinder:
            spec = PathFinder.find_spec(top, [entry for entry in sys.path if str(entry) not in not_installed])
        else:
            spec = finder.find_spec(top, None) if hasattr(finder, "find_spec") else None
        if spec:
            return spec
    return None


def find_from(top: str, before: Sequence[str], after: Sequence[str]) -> ModuleSpec | None:
    """As Python would, with those folders before and after the installed ones."""
    if top == "psgd_bench" or BuiltinImporter.find_spec(top) or FrozenImporter.find_spec(top):
        return find_installed(top)
    near = find_in(top, before)
    if near and near.has_location:
        return near
    return find_installed(top) or find_in(top, [*before, *after])
